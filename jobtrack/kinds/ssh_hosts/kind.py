"""ssh hosts as a kind. The far end is jobtrack itself, which proves ownership there by the mark."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds import over_ssh, owned
from jobtrack.kinds.health import Check
from jobtrack.kinds.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.kinds.over_ssh import Way
from jobtrack.kinds.owned import Owned
from jobtrack.kinds.ssh_hosts import sparing
from jobtrack.kinds.ssh_hosts.visit import NoAnswer, NotInstalled, visit
from jobtrack.kinds.table import PROCESSES
from jobtrack.ledger import ssh_visit
from jobtrack.ledger.handover import HandedRun
from jobtrack.ledger.records import Opened, Owns
from jobtrack.ledger.run import Run
from jobtrack.ledger.ssh_records import HostUse
from jobtrack.ledger.ssh_visit import Answer, Question, RecordedThere
from jobtrack.results import UNSETTLED, Caller, Evidence, Item, ItemKind, Outcome
from jobtrack.ssh.shell import NoRoute, Unreachable

# pytest's teardown may use its workers there, and a client that still lives could start more.
_AFTER = (PROCESSES,)
_UNMARKED = "an ssh without a command could not carry the mark, so what it started may live on"


class Handle(NamedTuple):
    way: Way
    label: int = 0


class Host:
    """One host, for one family of runs."""

    def __init__(self, way: Way) -> None:
        self.way = way
        self.records: Sequence[Owned] = ()
        # The records that its last visit has answered, or has failed to.
        self.visited_for: list[Owns] = []
        self.answer: Answer | None = None
        # Of all visits: what an earlier one has ended, a later one no longer sees.
        self.found: dict[tuple[str, str, str, str], Item] = {}
        # Why it has no answer.
        self.fate: tuple[Outcome, str] = Outcome.UNKNOWN, "time ran out"
        self.is_worth_retrying = True
        # It has run only Slurm's commands and `source`, and has no jobtrack.
        self.is_only_a_login = False
        self.needs: tuple[str, ...] = ()

    @property
    def runs(self) -> list[Run]:
        """Those that have been there, the oldest first."""
        return sorted({one.run.id: one.run for one in self.records}.values(), key=lambda run: run.opened.time)

    @property
    def is_due(self) -> bool:
        return self.visited_for != [one.record for one in self.records]

    @property
    def is_settled(self) -> bool:
        if self.is_due:
            return False
        if not self.answer:
            return self.is_only_a_login
        return not self.answer.postponed and not any(item.outcome in UNSETTLED for item in self.answer.items)

    def items(self) -> Iterator[Item]:
        yield from self.found.values()
        if self.is_due:
            yield from self.own_items(Outcome.UNKNOWN, "time ran out")
        elif self.is_only_a_login:
            return
        elif not self.answer:
            yield from self.own_items(*self.fate)
        elif any(one.data.unmarked for one in self.records):
            yield self.own_items(Outcome.UNTRACKED, _UNMARKED)[0]
        elif not self.found:
            yield self.own_items(Outcome.GONE, "nothing of the run is left there")[0]

    def own_items(self, outcome: Outcome, detail: str) -> list[Item]:
        """Each keeps a run in the ledger. The outermost run's mark finds its nested runs' processes too."""
        runs = [run for run in self.runs if run.id == self.way.family] or self.runs
        item = Item(
            kind=ItemKind.HOST, id=self.way.host, outcome=outcome, evidence=Evidence.RECORDED, via=self.way.route_id
        )
        item = item._replace(detail=text.masked(detail), worth_retrying=self.is_worth_retrying)
        return [item._replace(run=run.id) for run in runs]

    def take(self, answer: Answer, scene: Scene) -> None:
        self.answer = answer
        self.found = {key: item for key, item in self.found.items() if item.outcome is Outcome.ENDED}
        runs = {run.id: run for run in scene.runs}
        visiting, secrets = [run.id for run in self.runs], text.secret_values()
        for item in answer.items:
            run = runs.get(item.run, self.records[0].run)
            here = _without_secrets(item, secrets)._replace(
                # A run that was recorded there has no record of the host, by which a later reap would come again.
                run=item.run if item.run in visiting else visiting[0],
                host=item.host or answer.host,
                test=item.test or scene.ledger.test_name(run, item.label),
                via=self.way.route_id,
            )
            self.found.setdefault(here.key, here)


class Hosts:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._hosts: dict[Way, Host] = {}

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        """Only a dry run connects for this. A reap has each host look and end in one visit."""
        self._scene = scene
        records, self._out_of_reach = owned.sort_out(scene, self._request, ItemKind.HOST, HostUse, from_any_host=True)
        for way, its_records in over_ssh.by_way(records).items():
            if way in self._hosts or not all(one.is_released for one in its_records):
                self._hosts.setdefault(way, Host(way)).records = its_records
        if self._request.options.dry_run:
            self._visit_all([way for way, host in self._hosts.items() if host.is_due], deadline)
        things = [thing for host in self._hosts.values() for thing in self._things_of(host)]
        return Look([*things, *(Thing(item, State.SETTLED) for item in self._out_of_reach)])

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        self._visit_all([thing.handle.way for thing in things], deadline)

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        hosts = self._hosts.values()
        answers = [(host, host.answer) for host in hosts if host.answer]
        findings = Findings(
            items=[*over_ssh.once_each(item for host in hosts for item in host.items()), *self._out_of_reach],
            notes=[f"on {host.way.host}: {note}" for host, answer in answers for note in answer.notes],
            partly_traced=any(answer.partly_traced for _, answer in answers),
            postponed={one.run.id for host, answer in answers if answer.postponed for one in host.records},
            answered_for={key for _, answer in answers for key in _answered_for(answer)},
        )
        settled = [one for host in hosts if host.is_settled for one in host.records]
        owned.release(scene, [*settled, *(one for _, answer in answers for one in _settled_there(answer, scene))])
        return findings

    def _things_of(self, host: Host) -> Iterator[Thing]:
        if host.is_due:
            item = host.own_items(Outcome.UNKNOWN, "time ran out")[0]
            yield Thing(item, State.LIVE, _AFTER, handle=Handle(host.way))
            return
        for item in host.items():
            state = State.LIVE if item.outcome is Outcome.PLANNED else State.SETTLED
            needs = host.needs if item.outcome in UNSETTLED else ()
            yield Thing(item, state, handle=Handle(host.way, item.label), needs=needs)

    def _visit_all(self, ways: Sequence[Way], deadline: Deadline) -> None:
        over_ssh.all_at_once(lambda way: self._visit(self._hosts[way], deadline), ways, deadline)

    def _visit(self, host: Host, deadline: Deadline) -> None:
        scene, records = self._scene, host.records
        host.answer, host.is_only_a_login, host.is_worth_retrying = None, False, True
        try:
            if reason := sparing.reason_to_spare(host.way, records[0].run, scene, self._request):
                host.fate = Outcome.SPARED, reason
            else:
                route = over_ssh.route_of(host.way, records, scene, self._request)
                host.needs = route.files
                host.take(visit(route, self._question(host), deadline), scene)
        except NoAnswer as error:
            host.fate = Outcome.UNKNOWN, str(error)
            host.is_worth_retrying = False
            host.is_only_a_login = isinstance(error, NotInstalled) and all(one.data.only_sourced for one in records)
        except Unreachable as error:
            host.fate = Outcome.UNKNOWN, f"cannot be reached: {error}"
            host.is_worth_retrying = not isinstance(error, NoRoute)
        host.visited_for = [one.record for one in records]

    def _question(self, host: Host) -> Question:
        request, marking = self._request, host.runs
        family = (run for run in self._scene.runs if run.family == host.way.family and run not in marking)
        nested = (run for run in family if run.root and not request.view.sight(run).in_view and not run.processes_gone)
        return Question(
            version=ssh_visit.VERSION,
            uid=request.view.uid,
            runs=tuple(HandedRun(run.id, _outline_of(run)) for run in marking),
            age=0,
            options=request.options,
            is_sweep=request.caller is Caller.SWEEP,
            nested=tuple(HandedRun(run.id, run.opened) for run in nested),
        )


def _outline_of(run: Run) -> Opened:
    return Opened(run.opened.time, run.place)


def _without_secrets(item: Item, secrets: Sequence[str]) -> Item:
    """Only this end knows which words the CI job keeps secret. The far end may have cut one short."""
    command = item.full_command
    for secret in secrets:
        command = command.replace(secret, text.MASK)
        cut_forms = (f"{secret[:length]}..." for length in range(min(len(secret), len(command)), 3, -1))
        if cut := next(filter(command.endswith, cut_forms), ""):
            command = f"{command.removesuffix(cut)}{text.MASK}"
    return item._replace(name=text.title(item.name), command=text.without_secrets(item.command), full_command=command)


def _dealt_with(answer: Answer) -> list[RecordedThere]:
    """What was recorded there by the runs of which nothing is left open, or would be after a dry run."""
    open_runs = {item.run for item in answer.items if item.outcome in UNSETTLED and item.outcome is not Outcome.PLANNED}
    return [thing for thing in answer.recorded if thing.run not in open_runs]


def _answered_for(answer: Answer) -> Iterator[tuple[str, str, str, str]]:
    """The item of a job names no host."""
    for run_id, kind, thing_id in _dealt_with(answer):
        yield run_id, "" if kind == ItemKind.JOB else answer.host, kind, thing_id


def _settled_there(answer: Answer, scene: Scene) -> Iterator[Owned]:
    """The far end drops its own copy of these records, and writes nothing into the reap's output directory."""
    known = set() if answer.postponed else set(_dealt_with(answer))
    for run in scene.runs:
        there = (record for record in run.all(Owns) if record.place.host == answer.host)
        yield from (Owned(run, record) for record in there if (run.id, record.kind, record.id) in known)


def open_kind(request: Request) -> Hosts:
    return Hosts(request)


def checks(options: Options, deadline: Deadline) -> Mapping[str, Check]:
    """Patterns name no host that could be tried. `ssh HOST jobtrack doctor` checks one."""
    return {}
