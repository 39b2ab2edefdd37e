"""Containers as a kind."""

import math
import os
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from jobtrack.base import text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.kinds.containers import address, calls, connect
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.claims import LEFT_RUNNING, ContainerClaim, Records
from jobtrack.kinds.containers.client import Container
from jobtrack.kinds.containers.engine import Claimed, ContainerGpus, Engine
from jobtrack.kinds.containers.processes import id_by_cgroup, monitor_of
from jobtrack.kinds.containers.record import ONLY_LABELS, ContainerData, EngineUse, address_of
from jobtrack.ledger.run import Run
from jobtrack.linux import label, mark, procfs, programs, signals
from jobtrack.linux.procfs import Identity
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Kind, Look, Request, Scene, Summary, Thing, told
from jobtrack.reap.lane import plan
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.resources import clients
from jobtrack.results import DEAD, UNSETTLED, Evidence, Item, ItemKey, ItemKind, Outcome
from jobtrack.rules.permission import Finding, Ground, Objection, Permit, Proof, State
from jobtrack.table import CONTAINERS, PROCESSES, ROWS

# conmon runs podman's clean-up when its container has ended, and must not be ended in the middle of that.
_CONMON_TIMEOUT = 5.0
# For a removal that the engine had begun by itself.
_REMOVAL_TIMEOUT = 15.0
# Each call to an engine keeps to its deadline. This is for a thread that the kernel holds.
_OVERTIME = 2.0
# The first can fail because another container of the run still depended on this one.
_TRIES = 2
_SHAPES = {ItemKind.ENGINE: EngineUse, ItemKind.CONTAINER: ContainerData}
_NO_ADDRESS = "not checked: the engine's address is not in this state directory. Reap with the one that the run had"
_LACKS_LABEL = "it is of the run's Compose project and as young, but lacks the run's label"
_PROOFS: dict[str, Proof] = {Evidence.NONE: Proof.NONE, Evidence.LABELLED: Proof.STRONG}
_REMOTE = ("-r", "--remote", "--url", "-c", "--connection")


class _StartedByPodman(NamedTuple):
    """A container whose conmon has a run's mark, and says how to reach its podman."""

    conmon: Identity
    engine: Engine
    claim: ContainerClaim


class Containers(Kind):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._engines: dict[str, Engine] = {}
        # Those that any listing has shown, and that a run has a claim on.
        self._seen: dict[str, Container] = {}
        self._started: dict[str, _StartedByPodman] = {}
        self._gpus = ContainerGpus(request.deadline, is_patient=bool(request.policy.only))
        self._removals = Deadline(0)

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        self._scene = scene
        out_of_reach = self._follow_ledger()
        self._follow_conmons()
        claimed = self._list(deadline)
        self._seen |= {one.listed.id: one.listed for one in claimed.values() if isinstance(one.listed, Container)}
        hosts = {
            host: self._outcome_for_guests(host, claimed)
            for host in {*self._started, *dict(scene.guests_of(CONTAINERS))}
        }
        self._wait_for_conmons(hosts, deadline)
        if scene.is_turn_after([PROCESSES]):  # That kind notes the GPUs of the containers whose processes it sees.
            running = (one.listed.id for one in claimed.values() if one.may_have_processes and not one.claim.stays)
            self._gpus.note(set(running) - self._started.keys(), deadline)
        findings = [*map(self._finding, claimed.values()), *self._findings_of_records(), *out_of_reach]
        return Look(findings, again=any(finding.state is State.LEAVING for finding in findings), hosts=hosts)

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> Mapping[ItemKey, str]:
        by_engine, grace = grouped(permits, lambda permit: permit.finding.handle.engine), self._request.options.grace
        complaints = _on_each(by_engine, lambda engine: engine.end(by_engine[engine], grace, deadline), deadline)
        self._removals = deadline.within(min(_REMOVAL_TIMEOUT, deadline.left / 4))
        return ChainMap(*complaints.values())

    def confirm(self, things: Sequence[Thing], scene: Scene, deadline: Deadline) -> Summary:
        items = [thing.item._replace(gpus=self._gpus.of(thing.item.id)) for thing in things]
        items += self._gpus.items({item.id: item for item in items}, scene.runs)
        # A run's things may be on an engine that only a run around it has recorded.
        open_runs = {item.run for item in items if item.outcome in UNSETTLED and not item.is_lost_trail}
        open_runs |= {thing.item.run for thing in things if thing.is_postponed}
        open_families = {run.family for run in scene.runs if run.id in open_runs}
        answering = (engine for engine in self._engines.values() if not engine.error)
        records = (one for engine in answering for one in (*engine.followed, *engine.recorded))
        recorded_things.release(scene, [one for one in records if one.run.family not in open_families])
        return Summary(items, partly_traced=any(item.outcome is Outcome.UNTRACKED for item in items))

    def _list(self, deadline: Deadline) -> dict[str, Claimed]:
        records = self._records_by_engine()
        _on_each(records, lambda engine: engine.list_again(records[engine], deadline), deadline)
        claimed: dict[str, Claimed] = {}
        for engine in sorted(records, key=lambda engine: bool(engine.error)):
            for one in engine.claims(records[engine]):
                has_ended_by_itself = one.claim.only_stop and not one.may_have_processes
                if one.listed.id in self._seen or not has_ended_by_itself:
                    claimed.setdefault(one.listed.id, one)  # Two addresses may lead to one engine.
        return claimed

    def _outcome_for_guests(self, container_id: str, claimed: Mapping[str, Claimed]) -> Outcome | None:
        one, started = claimed.get(container_id), self._started.get(container_id)
        if one and one.may_have_processes:
            return None
        # Without a conmon, podman could not stop it either.
        return Outcome.UNKNOWN if not one and started and started.engine.error else Outcome.GONE

    def _finding(self, one: Claimed) -> Finding:
        engine, listed, claim = one
        item = Item(
            kind=ItemKind.CONTAINER if isinstance(listed, Container) else ItemKind.NETWORK,
            id=listed.id,
            outcome=Outcome.REMAINS,
            evidence=claim.evidence,
            run=claim.run.id,
            host=self._request.view.here.host,
            name=text.without_secrets(
                f"{listed.name} ({listed.image})" if isinstance(listed, Container) else listed.name
            ),
            detail=_LACKS_LABEL if claim.evidence is Evidence.NONE else "",
            test=self._scene.ledger.test_name(claim.run, claim.label),
            label=claim.label,
            worth_retrying=not claim.objections,
            has_warning=one.may_have_processes and claim.objections == (LEFT_RUNNING,),
        )
        finding = Finding(
            item,
            claim.objections or ([Objection(Ground.OUT_OF_SIGHT, text.masked(engine.failure))] if engine.error else []),
            proof=_PROOFS.get(claim.evidence, Proof.WEAK),
            words={Outcome.GONE: "ended meanwhile"},
            tries=_TRIES,
            may_vanish=True,
            after=(PROCESSES,),
            handle=one,
        )
        return self._as_container(finding, listed, claim) if isinstance(listed, Container) else finding

    def _as_container(self, finding: Finding, listed: Container, claim: ContainerClaim) -> Finding:
        """One that stays cannot be started again without what is mounted into it."""
        words = {**finding.words, Outcome.PLANNED: f"is {listed.state}", Outcome.ENDED: f"was {listed.state}"}
        state = State.THERE
        if claim.only_stop:
            words[Outcome.PLANNED] += "; only to be stopped"
        if claim.only_stop and not listed.may_have_processes:
            words[Outcome.ENDED] = "stopped, and not removed"
            state = State.GONE
        elif listed.state == "removing" and not self._removals.over:
            state = State.LEAVING  # The engine was removing it already, as after --rm.
        return finding._replace(words=words, state=state, needs=listed.mounted if claim.stays else ())

    def _findings_of_records(self) -> Iterable[Finding]:
        """For the engines that did not answer, the recorded containers that no listing has shown, and lost trails."""
        findings = [finding for engine in self._engines.values() for finding in self._unlisted(engine)]
        for container_id, (_, engine, claim) in self._started.items():
            if engine.error and container_id not in self._seen:
                item = Item(ItemKind.CONTAINER, container_id, Outcome.UNKNOWN, claim.evidence, claim.run.id)
                findings.append(told(item._replace(detail=text.masked(engine.failure), worth_retrying=True)))
        # As items, since `run` and a guard hand only those on to the job's own reap.
        calls = (one for engine in self._engines.values() for one in engine.followed if one.data.unlabelled)
        lost = Item(
            ItemKind.CONTAINER,
            "?",
            Outcome.UNKNOWN,
            Evidence.NONE,
            detail="a call of Compose got no label, so its containers may live on. To look: docker ps",
        )
        return [*findings, *(told(lost._replace(run=one.run.id)) for one in calls)]

    def _unlisted(self, engine: Engine) -> list[Finding]:
        unreleased = (one for one in engine.recorded if not one.is_settled)
        seen = self._seen.values()
        unseen = [
            one for one in unreleased if not any(known.is_meant_by(one.record.id, one.record.time) for known in seen)
        ]
        if not engine.error:
            return [told(one.item(self._scene, Outcome.GONE)) for one in unseen]
        followed = [one for one in engine.followed if not one.is_settled]
        return [self._unchecked(one, engine.failure, may_pass=True) for one in (*followed, *unseen)]

    def _unchecked(self, one: RecordedThing, reason: str, *, may_pass: bool = False) -> Finding:
        remedy = f"If it is gone for good: jobtrack spare --container {one.record.id}"
        finding = one.unchecked(self._scene, f"{text.masked(reason)}. {remedy}")
        item = finding.item._replace(worth_retrying=may_pass)
        return finding._replace(item=item._replace(test="", label=0) if item.kind == ItemKind.ENGINE else item)

    def _engine_at(self, address: Address) -> Engine:
        return self._engines.setdefault(address.id, Engine(address))

    def _follow_ledger(self) -> list[Finding]:
        """Tells each engine which records name it. Returns a finding for each of the others."""
        for known in self._engines.values():
            known.followed, known.recorded = [], []
        out_of_reach = []
        for kind, shape in _SHAPES.items():
            in_reach, others = recorded_things.sort_out(
                self._scene, self._request, kind, shape, from_any_namespace=True
            )
            out_of_reach += others
            for one in in_reach:
                if engine := self._engine_of(one):
                    (engine.followed if kind is ItemKind.ENGINE else engine.recorded).append(one)
                elif not one.is_settled:
                    out_of_reach.append(self._unchecked(one, _NO_ADDRESS))
        return out_of_reach

    def _engine_of(self, one: RecordedThing) -> Engine | None:
        engine_id = one.record.id if one.record.kind == ItemKind.ENGINE else one.data.engine
        if engine_id in self._engines:
            return self._engines[engine_id]
        address = address_of(engine_id, one.data.socket, self._scene.ledger.directories, one.run.id)
        return self._engine_at(address) if address else None

    def _follow_conmons(self) -> None:
        runs = {run.id: run for run in self._scene.runs}
        for container_id, guest in self._scene.guests_of(CONTAINERS):
            process = None if container_id in self._started else procfs.process(int(guest.id))
            monitor = monitor_of(process) if process else None
            if process and monitor and monitor.container == container_id:
                options = calls.EngineCall([calls.PODMAN, *monitor.words]).options
                engine = self._engine_at(address.of_local_podman(options, procfs.environ(process), monitor.podman))
                run = runs[guest.run]
                claim = ContainerClaim(
                    run,
                    guest.evidence,
                    label=label.read(process.pid),
                    since=procfs.wall_time(run.began),
                    only_stop=True,
                )
                self._started[container_id] = _StartedByPodman(process.identity, engine, claim)

    def _records_by_engine(self) -> dict[Engine, Records]:
        """Those that the ledger names come first, since it may allow more than a stop."""
        scene, uid = self._scene, self._request.view.uid
        others = recorded_things.other_live_runs(scene)
        of_others = [
            one for kind, shape in _SHAPES.items() for one in recorded_things.decoded(others, kind, shape) if one.data
        ]
        here = [one for one in of_others if one.record.place.host == self._request.view.here.host]
        spared = {one.id for run in scene.all_runs() if run.uid == uid for one in run.spares(ItemKind.CONTAINER)}
        marked = {container_id: started.claim for container_id, started in self._started.items()}
        in_use = cache(partial(clients.ports_in_use, scene.ledger, scene.runs))
        spared_pids = {one.item.id for one in scene.things.get(PROCESSES, ()) if one.item.outcome is Outcome.SPARED}
        in_order = sorted(self._engines.values(), key=lambda engine: not (engine.followed or engine.recorded))
        return {
            engine: Records(
                scene.runs,
                engine.followed,
                engine.recorded,
                marked,
                here,
                spared,
                self._is_another_live_run,
                in_use,
                spared_pids,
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

    def _wait_for_conmons(self, hosts: Mapping[str, Outcome | None], deadline: Deadline) -> None:
        if not self._request.options.dry_run:
            ended = [started.conmon for one, started in self._started.items() if hosts[one] is Outcome.GONE]
            timeout = deadline.within(min(_CONMON_TIMEOUT, deadline.left / 4))
            signals.wait_for_all(ended, timeout)


def _on_each(engines: Collection[Engine], work: Callable[[Engine], Any], deadline: Deadline) -> dict[Engine, Any]:
    return thread.for_each(work, list(engines), len(engines), Deadline(deadline.left + _OVERTIME))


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
        for finding, item, *_ in plan(ROWS[CONTAINERS], scene, request):
            if item.id in ids and finding.handle and item.outcome in (Outcome.PLANNED, Outcome.SPARED):
                _, listed, claim = finding.handle
                found[item.id] = Inside(item.id, text.without_secrets(listed.name), run=claim.run, item=item)
    for engine in connect.usual_engines() if set(ids) - found.keys() else ():
        listed, _ = connect.containers_on(engine, request.deadline.within(request.deadline.left / 4))
        found = {one.id: _by_label(one) for one in listed if one.id in ids} | found
    return {one: found.get(one, Inside(one)) for one in ids}


def _by_label(container: Container) -> Inside:
    run_id = container.labels.get(address.RUN_LABEL, "")
    return Inside(container.id, text.without_secrets(container.name), run_id if mark.is_run_id(run_id) else "")


def lost_trail(argv: Sequence[str], run: Run, scene: Scene, *, sudo: str) -> Item | None:
    """For an ended client, if nothing has followed what it has started. Local podman's are found by their mark."""
    program, arguments = programs.target_of(argv)
    call = calls.EngineCall([program, *arguments])
    is_remote = program != calls.PODMAN or os.environ.get("CONTAINER_HOST") or calls.value_of(call.options, *_REMOTE)
    if call.command not in calls.STARTING or not is_remote or _is_followed(call, run, scene):
        return None
    docker = sudo + (calls.DOCKER if call.is_compose else program)
    name = next(filter(calls.is_reference, (*call.values_of("--name"), *call.containers_used())), "")
    if call.command == "exec":
        detail = f"the command of an exec may live on in it. To look: {docker} top {name or 'CONTAINER'}"
    else:
        step = f"To end it: {docker} stop {name}" if name else f"To look: {docker} ps"
        detail = f"its client was ended, and it may live on. {step}"
    return Item(ItemKind.CONTAINER, name or "?", Outcome.UNKNOWN, Evidence.NONE, run.id, detail=detail)


def _is_followed(call: calls.EngineCall, run: Run, scene: Scene) -> bool:
    engines = [record for outer in scene.ledger.lineage(run) for record in outer.owned(ItemKind.ENGINE)]
    if call.is_compose:
        return any(record.version != ONLY_LABELS for record in engines)
    if call.creates:
        return bool(engines) and any(one.startswith(address.RUN_LABEL) for one in call.values_of("--label"))
    over = (one.finding.handle for one in scene.things.get(CONTAINERS, ()) if one.item.outcome in DEAD)
    listed = [one.listed for one in over if one and isinstance(one.listed, Container)]
    return all(any(one.is_meant_by(name, math.inf) for one in listed) for name in call.containers_used())


CHECKS = {"containers": connect.check_engines}
