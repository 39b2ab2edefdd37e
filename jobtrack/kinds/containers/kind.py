"""Containers as a kind."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from jobtrack.base import text
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.base.thread import Task
from jobtrack.engine.address import Address
from jobtrack.engine.client import Container
from jobtrack.kinds import owned
from jobtrack.kinds.containers import guests
from jobtrack.kinds.containers.claims import Records, Verdict
from jobtrack.kinds.containers.engine import Engine, Tracked
from jobtrack.kinds.containers.gpus import ContainerGpus
from jobtrack.kinds.health import Check
from jobtrack.kinds.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.kinds.owned import Owned
from jobtrack.kinds.table import CONTAINERS, PROCESSES
from jobtrack.ledger import engines
from jobtrack.ledger.engines import ContainerData, EngineUse
from jobtrack.ledger.records import Keeps
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, signals
from jobtrack.results import ALARMING, UNSETTLED, Item, ItemKind, Outcome

# conmon runs podman's clean-up when its container has ended, and must not be ended in the middle of that.
_CONMON_TIMEOUT = 5.0
# For a removal that the engine had begun by itself.
_REMOVAL_TIMEOUT = 15.0
# Each call to an engine keeps to its deadline. This is for a thread that the kernel holds.
_OVERTIME = 2.0
_SHAPES = {ItemKind.ENGINE: EngineUse, ItemKind.CONTAINER: ContainerData}
_NO_ADDRESS = "not checked: the engine's address is not in this state directory. Reap with the one that the run had"


class Containers:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._engines: dict[str, Engine] = {}
        self._tracked: dict[str, Tracked] = {}
        self._started: dict[str, guests.Started] = {}
        self._awaited: set[str] = set()
        self._out_of_reach: list[Item] = []
        self._gpus = ContainerGpus(request.deadline)
        self._removals = Deadline(0)

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        self._scene = scene
        self._follow_ledger()
        self._started |= guests.new_in(scene, set(self._started))
        for started in self._started.values():
            self._engine_at(started.engine)
        self._list_and_judge(deadline)
        hosts = {container_id: self._outcome_for_guests(container_id) for container_id in self._hosts()}
        self._wait_for_conmons(hosts, deadline)
        things = [self._thing(one) for one in self._tracked.values()]
        if self._removals.over:
            things = [one._replace(state=State.SETTLED) if one.state is State.LEAVING else one for one in things]
        things += [Thing(item, State.SETTLED) for item in (*self._items_of_records(), *self._out_of_reach)]
        return Look(things, again=any(thing.state is State.LEAVING for thing in things), hosts=hosts)

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        by_engine = defaultdict(list)
        for thing in things:
            by_engine[thing.handle.engine].append(thing.handle)
        self._note_gpus([thing.handle for thing in things], deadline)
        grace = self._request.options.grace
        for task in [Task(partial(engine.end, its, grace, deadline)) for engine, its in by_engine.items()]:
            task.result(Deadline(deadline.left + _OVERTIME))
        self._removals = deadline.within(min(_REMOVAL_TIMEOUT, deadline.left / 4))

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        """The last look has listed each engine after all ending."""
        self._scene = scene
        if self._request.options.dry_run:
            self._note_gpus([one for one in self._tracked.values() if one.state is State.LIVE], deadline)
        tracked = {thing_id: self._item(one) for thing_id, one in self._tracked.items()}
        items = [*tracked.values(), *self._gpus.items(tracked, scene.runs), *self._items_of_records()]
        in_use = (one for one in self._tracked.values() if one.claim.verdict is Verdict.IN_USE and not one.is_over)
        postponed = {one.claim.run.id for one in in_use}
        self._release(postponed | {item.run for item in items if item.outcome in UNSETTLED})
        return Findings([*items, *self._unlabelled_calls(), *self._out_of_reach], postponed=postponed)

    def _engine_at(self, address: Address) -> Engine:
        if address.id not in self._engines:
            self._engines[address.id] = Engine(address)
        return self._engines[address.id]

    def _follow_ledger(self) -> None:
        """Tells each engine which records name it."""
        scene = self._scene
        for known in self._engines.values():
            known.followed, known.recorded = [], []
        unreachable: dict[tuple[str, str], Item] = {}
        for kind, shape in _SHAPES.items():
            in_reach, others = owned.sort_out(scene, self._request, kind, shape, from_any_namespace=True)
            unreachable |= {(item.run, item.id): item for item in others}
            for one in in_reach:
                if engine := self._engine_of(one):
                    (engine.followed if kind is ItemKind.ENGINE else engine.recorded).append(one)
                elif not one.is_released:
                    unreachable[one.run.id, one.record.id] = self._unchecked(one, _NO_ADDRESS)
        self._out_of_reach = list(unreachable.values())

    def _engine_of(self, one: Owned) -> Engine | None:
        engine_id = one.record.id if one.record.kind == ItemKind.ENGINE else one.data.engine
        if engine_id in self._engines:
            return self._engines[engine_id]
        address = engines.address_of(engine_id, one.data.socket, self._scene.ledger.directories, one.run.id)
        return self._engine_at(address) if address else None

    def _list_and_judge(self, deadline: Deadline) -> None:
        records = self._records_by_engine()
        due = [engine for engine in records if not self._listing_serves(engine)]
        for task in [Task(partial(engine.list_again, records[engine], deadline)) for engine in due]:
            task.result(Deadline(deadline.left + _OVERTIME))
        listed_ids = {engine: engine.listed_ids() for engine in records}
        for one in self._tracked.values():
            one.is_listed = one.listed.id in listed_ids[one.engine]
        claimed: set[str] = set()
        for engine, its_records in records.items():
            for listed, claim in engine.claims(its_records) if not engine.error else ():
                if listed.id not in claimed:  # Two addresses may lead to one engine.
                    claimed.add(listed.id)
                    one = self._tracked.setdefault(listed.id, Tracked(engine, listed, claim))
                    one.engine, one.listed, one.claim, one.is_listed = engine, listed, claim, True

    def _listing_serves(self, engine: Engine) -> bool:
        """Whether the latest one will do for this look. With many containers, podman takes long to list them."""
        if not engine.has_listed:
            return False
        if PROCESSES in self._scene.in_turn:  # No container is ended until then.
            return True
        # Another listing follows their ending, and shows whatever has come since.
        untried = (one for one in self._tracked.values() if one.state is State.LIVE and not one.attempts)
        return PROCESSES not in self._scene.have_ended and any(one.engine is engine for one in untried)

    def _records_by_engine(self) -> dict[Engine, Records]:
        """Those that the ledger names come first, since it may allow more than a stop."""
        scene, uid = self._scene, self._request.view.uid
        others = owned.other_live_runs(scene, self._request)
        of_others = [one for kind, shape in _SHAPES.items() for one in owned.decoded(others, kind, shape) if one.data]
        here = [one for one in of_others if one.record.place.host == self._request.view.here.host]
        all_keeps = (keeps for run in scene.all_runs() if run.uid == uid for keeps in run.all(Keeps))
        spared = {keeps.id for keeps in all_keeps if keeps.kind == ItemKind.CONTAINER}
        marked = {container_id: started.claim for container_id, started in self._started.items()}
        in_order = sorted(self._engines.values(), key=lambda engine: not (engine.followed or engine.recorded))
        return {
            engine: Records(scene.runs, engine.followed, engine.recorded, marked, here, spared, self._is_rival)
            for engine in in_order
        }

    def _is_rival(self, run_id: str, own: Run) -> bool:
        """Where its ledger is not in reach, only its processes can show that it is still going."""
        ledger = self._scene.ledger
        if mark.same_family(run_id, own.id) or any(mark.same_family(run_id, run.id) for run in self._scene.runs):
            return False
        if other := ledger.named(run_id):
            return self._request.view.is_rival(other, own)
        return bool(ledger.witnesses.carriers_of(run_id))

    def _hosts(self) -> set[str]:
        return {*self._started, *(guest.inside[1] for guest in self._scene.guests_of(CONTAINERS) if guest.inside)}

    def _outcome_for_guests(self, container_id: str) -> Outcome:
        one, started = self._tracked.get(container_id), self._started.get(container_id)
        if one and one.may_have_processes:
            return self._item(one).outcome
        # Without a conmon, podman could not stop it either.
        return Outcome.UNKNOWN if not one and started and self._engine_at(started.engine).error else Outcome.GONE

    def _wait_for_conmons(self, hosts: Mapping[str, Outcome], deadline: Deadline) -> None:
        ended = {one for one in self._started if hosts[one] is Outcome.GONE} - self._awaited
        self._awaited |= ended
        if not self._request.options.dry_run:
            timeout = deadline.within(min(_CONMON_TIMEOUT, deadline.left / 4))
            signals.wait_for_all([self._started[one].conmon for one in ended], timeout)

    def _note_gpus(self, things: Sequence[Tracked], deadline: Deadline) -> None:
        """The processes' kind does that for the containers whose processes it sees."""
        running = [one.listed.id for one in things if one.may_have_processes]
        self._gpus.note([container_id for container_id in running if container_id not in self._started], deadline)

    def _thing(self, one: Tracked) -> Thing:
        return Thing(self._item(one), one.state, (PROCESSES,), handle=one, needs=one.needs)

    def _item(self, one: Tracked) -> Item:
        outcome, detail = one.fate(dry_run=self._request.options.dry_run)
        listed, run = one.listed, one.claim.run
        return Item(
            kind=one.kind,
            id=listed.id,
            outcome=outcome,
            evidence=one.claim.evidence,
            run=run.id,
            host=self._request.view.here.host,
            name=text.without_secrets(
                f"{listed.name} ({listed.image})" if isinstance(listed, Container) else listed.name
            ),
            detail=text.masked(detail),
            test=self._scene.ledger.test_name(run, one.label),
            gpus=self._gpus.of(listed.id),
            worth_retrying=outcome in ALARMING and one.claim.verdict is not Verdict.DOUBTFUL,
        )

    def _items_of_records(self) -> list[Item]:
        """For the engines that did not answer, and the recorded containers that no listing has shown."""
        items = {(item.run, item.id): item for engine in self._engines.values() for item in self._unlisted(engine)}
        for container_id, started in self._started.items():
            engine = self._engine_at(started.engine)
            if engine.error and container_id not in self._tracked:
                run_id, evidence = started.claim.run.id, started.claim.evidence
                item = Item(kind=ItemKind.CONTAINER, id=container_id, outcome=Outcome.UNKNOWN, evidence=evidence)
                items[run_id, container_id] = item._replace(
                    run=run_id, detail=text.masked(engine.failure), worth_retrying=True
                )
        return list(items.values())

    def _unlisted(self, engine: Engine) -> Iterator[Item]:
        for one in engine.followed if engine.error else ():
            if not one.is_released:
                yield self._unanswered(one, engine)
        seen = [one.listed for one in self._tracked.values() if isinstance(one.listed, Container)]
        for one in engine.recorded:
            if not one.is_released and not any(known.is_meant_by(one.record.id, one.record.time) for known in seen):
                yield self._unanswered(one, engine) if engine.error else one.item(self._scene, Outcome.GONE)

    def _unanswered(self, one: Owned, engine: Engine) -> Item:
        return self._unchecked(one, engine.failure)._replace(worth_retrying=True)

    def _unchecked(self, one: Owned, reason: str) -> Item:
        remedy = f"If it is gone for good: jobtrack spare --container {one.record.id}"
        item = one.unchecked_item(self._scene, f"{text.masked(reason)}. {remedy}")
        return item._replace(test="") if one.record.kind == ItemKind.ENGINE else item

    def _release(self, open_runs: set[str]) -> None:
        """A run's things may be on an engine that only a run around it has recorded."""
        open_families = {run.family for run in self._scene.runs if run.id in open_runs}
        answering = (engine for engine in self._engines.values() if not engine.error)
        records = (one for engine in answering for one in (*engine.followed, *engine.recorded))
        owned.release(self._scene, [one for one in records if one.run.family not in open_families])

    def _unlabelled_calls(self) -> list[Item]:
        """As items, since `run` and a guard hand those on to the job's own reap."""
        detail = "a call of Compose got no label, so its containers may live on"
        calls = (one for engine in self._engines.values() for one in engine.followed if one.data.unlabelled)
        return list(dict.fromkeys(one.item(self._scene, Outcome.UNTRACKED, detail) for one in calls))


def open_kind(request: Request) -> Containers:
    return Containers(request)


def checks(options: Options, deadline: Deadline) -> Mapping[str, Check]:
    from jobtrack.kinds.containers import check

    return {"containers": partial(check.engines, deadline)}
