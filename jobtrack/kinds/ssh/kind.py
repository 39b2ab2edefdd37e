"""ssh hosts as a kind. The far end is jobtrack itself, which proves ownership there by the mark."""

from collections.abc import Iterator, Sequence

from jobtrack.base import text, thread
from jobtrack.base.clock import Deadline
from jobtrack.kinds.ssh import calls, connections
from jobtrack.kinds.ssh.calls import SshCall
from jobtrack.kinds.ssh.connections import FamilyRoute, NoRoute, Unreachable
from jobtrack.kinds.ssh.record import HostUse, host_of
from jobtrack.kinds.ssh.remote_command import RemoteCommand, has_marking, without_prefixes
from jobtrack.kinds.ssh.visit import (
    VERSION_FOR_LEAKS,
    VISIT_VERSION,
    NoAnswer,
    NotInstalled,
    RecordedThere,
    VisitAnswer,
    VisitQuestion,
    visit,
)
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Opened, Owns
from jobtrack.ledger.run import Run
from jobtrack.linux import procfs
from jobtrack.linux.place import Visibility
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Kind, Look, Request, Scene, Summary, Thing, told
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.record.handover import HandedRun
from jobtrack.results import UNSETTLED, Evidence, Item, ItemKey, ItemKind, Outcome
from jobtrack.rules.permission import SPARED_ON_REQUEST, Finding, Ground, Objection, Permit, permits_for
from jobtrack.table import PROCESSES

# pytest's teardown may use its workers there, and a client that still lives could start more.
_AFTER = (PROCESSES,)
# Each connection takes three descriptors.
_MOST_AT_ONCE = 200
_OVERTIME = 1.0
_UNMARKED = "an ssh without a command could not carry the mark, so what it started may live on"


class Host:
    """One host, for one family of runs."""

    def __init__(self, key: FamilyRoute) -> None:
        self.key = key
        self.records: Sequence[RecordedThing] = ()
        # The records that its last visit has answered, or has failed to.
        self.visited_for: list[Owns] = []
        self.answer: VisitAnswer | None = None
        # Of all visits: what an earlier one has ended, a later one no longer sees.
        self.found: dict[ItemKey, Item] = {}
        # Why it has no answer.
        self.error: NoAnswer | Unreachable | None = None
        self.needs: tuple[str, ...] = ()

    @property
    def runs(self) -> list[Run]:
        """Those that have been there, the oldest first."""
        return sorted({one.run.id: one.run for one in self.records}.values(), key=lambda run: run.opened.time)

    @property
    def is_due(self) -> bool:
        return self.visited_for != [one.record for one in self.records]

    @property
    def is_only_a_login(self) -> bool:
        """It has run only Slurm's commands and `source`, and has no jobtrack."""
        return isinstance(self.error, NotInstalled) and all(one.data.only_sourced for one in self.records)

    @property
    def is_settled(self) -> bool:
        if self.is_due:
            return False
        if not self.answer:
            return self.is_only_a_login
        return not self.answer.postponed and not any(item.outcome in UNSETTLED for item in self.answer.items)

    def items(self) -> Iterator[Item]:
        yield from self.found.values()
        if self.is_due or self.is_only_a_login:
            return
        if not self.answer:
            obstacle = f"cannot be reached: {self.error}" if isinstance(self.error, Unreachable) else str(self.error)
            yield from self.own_items(Outcome.UNKNOWN, obstacle)
        elif any(one.data.unmarked for one in self.records):
            yield self.own_items(Outcome.UNKNOWN, _UNMARKED)[0]._replace(evidence=Evidence.NONE, worth_retrying=False)
        elif not self.found:
            yield self.own_items(Outcome.GONE, "nothing of the run is left there")[0]

    def own_items(self, outcome: Outcome, detail: str) -> list[Item]:
        """Each keeps a run in the ledger. The outermost run's mark finds its nested runs' processes too."""
        runs = [run for run in self.runs if run.id == self.key.family] or self.runs
        item = Item(
            kind=ItemKind.HOST,
            id=self.key.host,
            outcome=outcome,
            evidence=Evidence.RECORDED,
            detail=text.masked(detail),
            worth_retrying=not isinstance(self.error, NoAnswer | NoRoute),
            via=self.key.route_id,
        )
        return [item._replace(run=run.id) for run in runs]

    def take(self, answer: VisitAnswer, scene: Scene) -> None:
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
                via=self.key.route_id,
            )
            self.found.setdefault(here.key, here)


class Hosts(Kind):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._hosts: dict[FamilyRoute, Host] = {}

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        """Only a dry run connects for this. A reap has each host look and end in one visit."""
        self._scene = scene
        records, out_of_reach = recorded_things.sort_out(
            scene, self._request, ItemKind.HOST, HostUse, from_any_host=True
        )
        for key, its_records in connections.by_family_route(records).items():
            only = self._request.policy.only
            if only and all(one.via != key.route_id for one in only):  # Another route may lead to the same host.
                continue
            if key in self._hosts or not all(one.is_settled for one in its_records):
                self._hosts.setdefault(key, Host(key)).records = its_records
        if self._request.options.dry_run:
            errands = (errand for host in self._hosts.values() for errand in self._errands(host))
            self.end(permits_for(errands, self._request.policy), scene, deadline)
        return Look([*(finding for host in self._hosts.values() for finding in self._findings_of(host)), *out_of_reach])

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> None:
        """A host that does not answer delays no other."""
        due = list(dict.fromkeys(permit.finding.handle for permit in permits))
        thread.for_each(
            lambda host: self._visit(host, deadline), due, _MOST_AT_ONCE, Deadline(deadline.left + _OVERTIME)
        )

    def confirm(self, things: Sequence[Thing], scene: Scene, deadline: Deadline) -> Summary:
        hosts = self._hosts.values()
        answers = [(host, host.answer) for host in hosts if host.answer]
        summary = Summary(
            items=[thing.item for thing in things],
            notes=[f"on {host.key.host}: {note}" for host, answer in answers for note in answer.notes],
            partly_traced=any(answer.partly_traced for _, answer in answers),
            postponed={one.run.id for host, answer in answers if answer.postponed for one in host.records},
            answered_for={key for _, answer in answers for key in _answered_for(answer)},
        )
        settled = [one for host in hosts if host.is_settled for one in host.records]
        recorded_things.release(
            scene, [*settled, *(one for _, answer in answers for one in _settled_there(answer, scene))]
        )
        return summary

    def _findings_of(self, host: Host) -> list[Finding]:
        answers = (told(item, host.needs if item.outcome in UNSETTLED else ()) for item in host.items())
        return [*answers, *self._errands(host)]

    def _errands(self, host: Host) -> list[Finding]:
        items = host.own_items(Outcome.UNKNOWN, "time ran out") if host.is_due else []
        spares = list(_spares(host, self._scene, self._request)) if items else []
        return [Finding(item, spares, after=_AFTER, handle=host) for item in items]

    def _visit(self, host: Host, deadline: Deadline) -> None:
        scene, records = self._scene, host.records
        host.answer = host.error = None
        try:
            route = connections.route_of(host.key, records, scene, self._request)
            host.needs = route.files
            answer = visit(route, self._question(host), deadline)
            host.take(answer, scene)
            self._request.locating.note(
                one._replace(run=host.runs[0].id, name=text.without_secrets(one.name)) for one in answer.whereabouts
            )
        except (NoAnswer, Unreachable) as error:
            host.error = error
        host.visited_for = [one.record for one in records]

    def _question(self, host: Host) -> VisitQuestion:
        request, marking = self._request, host.runs
        family = (run for run in self._scene.runs if run.family == host.key.family and run not in marking)
        nested = (
            run for run in family if run.root and not request.view.visibility(run).in_view and not run.processes_gone
        )
        only = tuple(one._replace(via="") for one in request.policy.only if one.via == host.key.route_id)
        return VisitQuestion(
            version=VERSION_FOR_LEAKS if request.policy.only else VISIT_VERSION,
            uid=request.view.uid,
            runs=tuple(HandedRun(run.id, Opened(run.opened.time, run.place)) for run in marking),
            age=0,
            options=request.options,
            is_sweep=not request.policy.has_chosen and not recorded_things.is_own_job(marking[0], request),
            nested=tuple(HandedRun(run.id, run.opened) for run in nested),
            only=only,
            time_to_locate=request.locating.seconds,
        )


def _without_secrets(item: Item, secrets: Sequence[str]) -> Item:
    """Only this end knows which words the CI job keeps secret. The far end may have cut one short."""
    command = item.full_command
    for secret in secrets:
        command = command.replace(secret, text.MASK)
        cut_forms = (f"{secret[:length]}..." for length in range(min(len(secret), len(command)), 3, -1))
        if cut := next(filter(command.endswith, cut_forms), ""):
            command = f"{command.removesuffix(cut)}{text.MASK}"
    return item._replace(name=text.title(item.name), command=text.without_secrets(item.command), full_command=command)


def _dealt_with(answer: VisitAnswer) -> list[RecordedThere]:
    """What was recorded there by the runs of which nothing is left open, or would be after a dry run."""
    open_runs = {item.run for item in answer.items if item.outcome in UNSETTLED and item.outcome is not Outcome.PLANNED}
    return [thing for thing in answer.recorded if thing.run not in open_runs]


def _answered_for(answer: VisitAnswer) -> list[ItemKey]:
    """The item of a job names no host."""
    return [(one.run, "" if one.kind == ItemKind.JOB else answer.host, one.kind, one.id) for one in _dealt_with(answer)]


def _settled_there(answer: VisitAnswer, scene: Scene) -> Iterator[RecordedThing]:
    """The far end drops its own copy of these records, and writes nothing into the reap's output directory."""
    known = set() if answer.postponed else set(_dealt_with(answer))
    for run in scene.runs:
        there = (record for record in run.all(Owns) if record.place.host == answer.host)
        yield from (RecordedThing(run, record) for record in there if (run.id, record.kind, record.id) in known)


def _spares(host: Host, scene: Scene, request: Request) -> Iterator[Objection]:
    """The mark does not tell one command there from another, so a spared client keeps all of them."""
    family, name = host.key.family, host.key.host
    if name.lower() in recorded_things.spared_ids(scene, host.records[0].run, ItemKind.HOST):
        yield SPARED_ON_REQUEST
    here = (run for run in scene.runs if run.family == family and request.view.visibility(run) is Visibility.HERE)
    clients = (procfs.living(spared) for run in here for spared in run.spared_processes)
    for client in filter(None, clients):
        call = SshCall(list(procfs.argv(client)[1:]))
        if client.name == "ssh" and call.host == name and has_marking(call.command):
            yield Objection(Ground.SPARED, f"the spared pid {client.pid} runs a command there")


def lost_trail(argv: Sequence[str], run: Run, scene: Scene, *, sudo: str) -> Item | None:
    """For an ended client, if nothing has followed its remote command."""
    call = SshCall(list(argv[1:]))
    remote = RemoteCommand(call.remote_command)
    may_leave_something = call.starts_a_shell and (remote.may_leave_processes or remote.submissions)
    if not may_leave_something or _is_followed(call, run, scene.ledger):
        return None
    host = call.host if calls.is_host_name(call.host) else "HOST"
    user = f"{call.user}@" if calls.is_user_name(call.user) else ""
    detail = f"its command may live on. To look: {sudo}ssh {user}{host} ps x. `run --ssh {host}` follows a plain `ssh`"
    return Item(ItemKind.HOST, host, Outcome.UNKNOWN, Evidence.NONE, run.id, detail=detail)


def _is_followed(call: SshCall, run: Run, ledger: Ledger) -> bool:
    if call.remote_command:
        return without_prefixes(call.command[0]) != call.command[0]
    recorded = (record for outer in ledger.lineage(run) for record in outer.owned(ItemKind.HOST))
    return any(host_of(record.id) == call.host for record in recorded)
