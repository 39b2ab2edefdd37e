"""Containers as a kind."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jobtrack.base import text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.kinds.containers import address, calls, connect
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.claims import ContainerClaim, ContainerVerdict, Records
from jobtrack.kinds.containers.client import Container
from jobtrack.kinds.containers.engine import ContainerGpus, Engine, Tracked
from jobtrack.kinds.containers.processes import id_by_cgroup, monitor_of
from jobtrack.kinds.containers.record import ContainerData, EngineUse, address_of
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import SparedThing
from jobtrack.ledger.run import Run
from jobtrack.linux import label, mark, procfs, programs, signals
from jobtrack.linux.procfs import Identity
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import ALARMING, UNSETTLED, Evidence, Item, ItemKind, Outcome
from jobtrack.table import CONTAINERS, PROCESSES

# conmon runs podman's clean-up when its container has ended, and must not be ended in the middle of that.
_CONMON_TIMEOUT = 5.0
# For a removal that the engine had begun by itself.
_REMOVAL_TIMEOUT = 15.0
# Each call to an engine keeps to its deadline. This is for a thread that the kernel holds.
_OVERTIME = 2.0
_SHAPES = {ItemKind.ENGINE: EngineUse, ItemKind.CONTAINER: ContainerData}
_NO_ADDRESS = "not checked: the engine's address is not in this state directory. Reap with the one that the run had"
_PROVED = (ContainerVerdict.REMOVE, ContainerVerdict.SPARED, ContainerVerdict.IN_USE)
_REMOTE_PODMAN = ("-r", "--remote", "--url", "-c", "--connection")


class _StartedByPodman(NamedTuple):
    """A container whose conmon has a run's mark, and says how to reach its podman."""

    conmon: Identity
    engine: Engine
    claim: ContainerClaim


class Containers:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._engines: dict[str, Engine] = {}
        self._tracked: dict[str, Tracked] = {}
        self._started: dict[str, _StartedByPodman] = {}
        self._awaited: set[str] = set()
        self._out_of_reach: dict[tuple[str, str], Item] = {}
        self._gpus = ContainerGpus(request.deadline)
        self._removals = Deadline(0)

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        self._scene = scene
        self._follow_ledger()
        self._follow_conmons()
        self._list_and_judge(deadline)
        with_guests = (guest.inside[1] for guest in scene.guests_of(CONTAINERS) if guest.inside)
        hosts = {one: self._outcome_for_guests(one) for one in {*self._started, *with_guests}}
        self._wait_for_conmons(hosts, deadline)
        things = [
            Thing(self._item(one), one.state, (PROCESSES,), handle=one, needs=one.needs)
            for one in self._tracked.values()
        ]
        if self._removals.over:
            things = [one._replace(state=State.SETTLED) if one.state is State.LEAVING else one for one in things]
        things += [Thing(item, State.SETTLED) for item in (*self._items_of_records(), *self._out_of_reach.values())]
        return Look(things, again=any(thing.state is State.LEAVING for thing in things), hosts=hosts)

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        due: list[Tracked] = [thing.handle for thing in things]
        self._note_gpus(due, deadline)
        by_engine, grace = grouped(due, lambda one: one.engine), self._request.options.grace
        _on_each(by_engine, lambda engine: engine.end(by_engine[engine], grace, deadline), deadline)
        self._removals = deadline.within(min(_REMOVAL_TIMEOUT, deadline.left / 4))

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        """The last look has listed each engine after all ending."""
        self._scene = scene
        if self._request.options.dry_run:
            self._note_gpus([one for one in self._tracked.values() if one.state is State.LIVE], deadline)
        tracked = {thing_id: self._item(one) for thing_id, one in self._tracked.items()}
        items = [*tracked.values(), *self._gpus.items(tracked, scene.runs), *self._items_of_records()]
        in_use = (
            one for one in self._tracked.values() if one.claim.verdict is ContainerVerdict.IN_USE and not one.is_over
        )
        postponed = {one.claim.run.id for one in in_use}
        self._release(postponed | {item.run for item in items if item.outcome in UNSETTLED})
        return Findings([*items, *self._unlabelled_calls(), *self._out_of_reach.values()], postponed=postponed)

    def _engine_at(self, address: Address) -> Engine:
        return self._engines.setdefault(address.id, Engine(address))

    def _follow_ledger(self) -> None:
        """Tells each engine which records name it."""
        for known in self._engines.values():
            known.followed, known.recorded = [], []
        self._out_of_reach = {}
        for kind, shape in _SHAPES.items():
            in_reach, others = recorded_things.sort_out(
                self._scene, self._request, kind, shape, from_any_namespace=True
            )
            self._out_of_reach |= {(item.run, item.id): item for item in others}
            for one in in_reach:
                if engine := self._engine_of(one):
                    (engine.followed if kind is ItemKind.ENGINE else engine.recorded).append(one)
                elif not one.is_released:
                    self._out_of_reach[one.run.id, one.record.id] = self._unchecked(one, _NO_ADDRESS)

    def _engine_of(self, one: RecordedThing) -> Engine | None:
        engine_id = one.record.id if one.record.kind == ItemKind.ENGINE else one.data.engine
        if engine_id in self._engines:
            return self._engines[engine_id]
        address = address_of(engine_id, one.data.socket, self._scene.ledger.directories, one.run.id)
        return self._engine_at(address) if address else None

    def _follow_conmons(self) -> None:
        runs = {run.id: run for run in self._scene.runs}
        for guest in self._scene.guests_of(CONTAINERS):
            assert guest.inside
            _, container_id = guest.inside
            process = None if container_id in self._started else procfs.process(int(guest.item.id))
            monitor = monitor_of(process) if process else None
            if process and monitor and monitor.container == container_id:
                options = calls.EngineCall([calls.PODMAN, *monitor.words]).options
                engine = self._engine_at(address.of_local_podman(options, procfs.environ(process), monitor.podman))
                run = runs[guest.item.run]
                claim = ContainerClaim(
                    run,
                    guest.item.evidence,
                    ContainerVerdict.STOP,
                    label=label.read(process.pid),
                    since=procfs.wall_time(run.began),
                )
                self._started[container_id] = _StartedByPodman(process.identity, engine, claim)

    def _list_and_judge(self, deadline: Deadline) -> None:
        records = self._records_by_engine()
        _on_each(records, lambda engine: engine.list_again(records[engine], deadline), deadline)
        claimed: set[str] = set()
        for engine, its_records in records.items():
            for listed, claim in engine.claims(its_records) if not engine.error else ():
                if listed.id not in claimed:  # Two addresses may lead to one engine.
                    claimed.add(listed.id)
                    one = self._tracked.setdefault(listed.id, Tracked(engine, listed, claim))
                    one.engine, one.listed, one.claim = engine, listed, claim

    def _records_by_engine(self) -> dict[Engine, Records]:
        """Those that the ledger names come first, since it may allow more than a stop."""
        scene, uid = self._scene, self._request.view.uid
        others = recorded_things.other_live_runs(scene)
        of_others = [
            one for kind, shape in _SHAPES.items() for one in recorded_things.decoded(others, kind, shape) if one.data
        ]
        here = [one for one in of_others if one.record.place.host == self._request.view.here.host]
        all_spared = (spared for run in scene.all_runs() if run.uid == uid for spared in run.all(SparedThing))
        spared = {one.id for one in all_spared if one.kind == ItemKind.CONTAINER}
        marked = {container_id: started.claim for container_id, started in self._started.items()}
        in_order = sorted(self._engines.values(), key=lambda engine: not (engine.followed or engine.recorded))
        return {
            engine: Records(
                scene.runs, engine.followed, engine.recorded, marked, here, spared, self._is_another_live_run
            )
            for engine in in_order
        }

    def _is_another_live_run(self, run_id: str, own: Run) -> bool:
        """Where its ledger is not in reach, only its processes can show that it is still going."""
        ledger = self._scene.ledger
        if mark.same_family(run_id, own.id) or any(mark.same_family(run_id, run.id) for run in self._scene.runs):
            return False
        if other := ledger.named(run_id):
            return ledger.lives.is_live_neighbour(other, own)
        return bool(ledger.living.carriers_of(run_id))

    def _outcome_for_guests(self, container_id: str) -> Outcome:
        one, started = self._tracked.get(container_id), self._started.get(container_id)
        if one and one.may_have_processes:
            return self._item(one).outcome
        # Without a conmon, podman could not stop it either.
        return Outcome.UNKNOWN if not one and started and started.engine.error else Outcome.GONE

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
            test=self._scene.ledger.test_name(run, one.claim.label),
            label=one.claim.label,
            gpus=self._gpus.of(listed.id),
            worth_retrying=outcome in ALARMING and one.claim.verdict is not ContainerVerdict.DOUBTFUL,
        )

    def _items_of_records(self) -> list[Item]:
        """For the engines that did not answer, and the recorded containers that no listing has shown."""
        items = {(item.run, item.id): item for engine in self._engines.values() for item in self._unlisted(engine)}
        for container_id, started in self._started.items():
            if started.engine.error and container_id not in self._tracked:
                items[started.claim.run.id, container_id] = Item(
                    kind=ItemKind.CONTAINER,
                    id=container_id,
                    outcome=Outcome.UNKNOWN,
                    evidence=started.claim.evidence,
                    run=started.claim.run.id,
                    detail=text.masked(started.engine.failure),
                    worth_retrying=True,
                )
        return list(items.values())

    def _unlisted(self, engine: Engine) -> list[Item]:
        seen = [one.listed for one in self._tracked.values() if isinstance(one.listed, Container)]
        unseen = [
            one
            for one in engine.recorded
            if not one.is_released and not any(known.is_meant_by(one.record.id, one.record.time) for known in seen)
        ]
        if not engine.error:
            return [one.item(self._scene, Outcome.GONE) for one in unseen]
        followed = [one for one in engine.followed if not one.is_released]
        return [self._unchecked(one, engine.failure)._replace(worth_retrying=True) for one in (*followed, *unseen)]

    def _unchecked(self, one: RecordedThing, reason: str) -> Item:
        remedy = f"If it is gone for good: jobtrack spare --container {one.record.id}"
        item = one.unchecked_item(self._scene, f"{text.masked(reason)}. {remedy}")
        return item._replace(test="") if one.record.kind == ItemKind.ENGINE else item

    def _release(self, open_runs: set[str]) -> None:
        """A run's things may be on an engine that only a run around it has recorded."""
        open_families = {run.family for run in self._scene.runs if run.id in open_runs}
        answering = (engine for engine in self._engines.values() if not engine.error)
        records = (one for engine in answering for one in (*engine.followed, *engine.recorded))
        recorded_things.release(self._scene, [one for one in records if one.run.family not in open_families])

    def _unlabelled_calls(self) -> list[Item]:
        """As items, since `run` and a guard hand those on to the job's own reap."""
        detail = "a call of Compose got no label, so its containers may live on"
        calls = (one for engine in self._engines.values() for one in engine.followed if one.data.unlabelled)
        return list(dict.fromkeys(one.item(self._scene, Outcome.UNTRACKED, detail) for one in calls))


def _on_each(engines: Collection[Engine], work: Callable[[Engine], None], deadline: Deadline) -> None:
    thread.for_each(work, list(engines), len(engines), Deadline(deadline.left + _OVERTIME))


class Inside(NamedTuple):
    id: str
    name: str = ""
    # The run in its label, for when no ledger is in reach.
    labelled: str = ""
    run: Run | None = None
    item: Item | None = None


def container_ids_of(pids: Iterable[int]) -> dict[int, str]:
    """The container that this process runs in says nothing about its neighbours there."""
    own = id_by_cgroup(os.getpid())
    return {pid: found for pid in pids if (found := id_by_cgroup(pid)) not in ("", own)}


def describe_containers(ids: Collection[str], scenes: Iterable[Scene], request: Request) -> Mapping[str, Inside]:
    """By the ledgers, else by the usual engines. If none answers, the ID alone is known."""
    found = {}
    for scene in scenes:
        for thing in Containers(request).look(scene, request.deadline).things:
            if thing.item.id in ids and thing.handle and thing.handle.claim.verdict in _PROVED:
                name = text.without_secrets(thing.handle.listed.name)
                found[thing.item.id] = Inside(thing.item.id, name, run=thing.handle.claim.run, item=thing.item)
    for engine in connect.usual_engines() if set(ids) - found.keys() else ():
        listed, _ = connect.containers_on(engine, request.deadline.within(request.deadline.left / 4))
        found = {one.id: _by_label(one) for one in listed if one.id in ids} | found
    return {one: found.get(one, Inside(one)) for one in ids}


def _by_label(container: Container) -> Inside:
    run_id = container.labels.get(address.RUN_LABEL, "")
    return Inside(container.id, text.without_secrets(container.name), run_id if mark.is_run_id(run_id) else "")


def lost_trail(argv: Sequence[str], run: Run, ledger: Ledger) -> Item | None:
    """For a client that a reap ends, if nothing follows its container. Local podman's are found by their mark."""
    program, arguments = programs.target_of(argv)
    if program not in calls.CLIENTS or any(outer.owned(ItemKind.ENGINE) for outer in ledger.lineage(run)):
        return None
    call = calls.EngineCall([program, *arguments])
    is_local_podman = program == calls.PODMAN and not calls.value_of(call.options, *_REMOTE_PODMAN)
    if call.command not in calls.STARTING or is_local_podman:
        return None
    words = f"{'compose' if call.is_compose else program} {call.command}"
    detail = f"the container of a `{words}` may live on. `jobtrack run --containers` ends those too"
    return Item(ItemKind.CONTAINER, "?", Outcome.UNTRACKED, Evidence.NONE, run.id, detail=detail)


CHECKS = {"containers": connect.check_engines}
