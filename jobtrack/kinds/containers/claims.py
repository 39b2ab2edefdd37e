"""Decides whose each container and network is. Pure functions of the records and an engine's listing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from jobtrack.kinds.containers import address
from jobtrack.kinds.containers.client import PROJECT_LABEL, Container, Network
from jobtrack.kinds.containers.record import ONLY_LABELS
from jobtrack.ledger.run import Run
from jobtrack.linux import label, mark
from jobtrack.linux.mark import short
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import Evidence, ItemKind
from jobtrack.rules.permission import OLDER, SPARED_ON_REQUEST, Ground, Objection

LEFT_RUNNING = Objection(Ground.KEPT, "left running: `jobtrack run --containers` removes a run's containers")


class ContainerClaim(NamedTuple):
    run: Run
    evidence: str
    objections: tuple[Objection, ...] = ()
    # Of the test that made it.
    label: int = 0
    # Of a claim by the mark: when its run began, in seconds since the epoch.
    since: float = 0
    # It is not to be removed.
    only_stop: bool = False

    def but(self, *objections: Objection) -> "ContainerClaim":
        return self._replace(objections=(*self.objections, *objections))

    @property
    def stays(self) -> bool:
        return bool(self.objections) or self.only_stop or self.evidence is Evidence.NONE


class Records(NamedTuple):
    """What the ledger and the processes say about one engine's things."""

    runs: Sequence[Run]
    # Those of the taken runs, on this engine.
    followed: Sequence[RecordedThing]
    recorded: Sequence[RecordedThing]
    # By container, the claim of the run whose mark podman's conmon has.
    marked: Mapping[str, ContainerClaim]
    # The engine and container records of other live runs.
    of_others: Sequence[RecordedThing]
    spared: Collection[str]
    # Gets a run's ID from a label, and the taken run that would lose to it.
    is_another_live_run: Callable[[str, Run], bool]
    # The ports of this host that other live runs and CI jobs are connected to.
    ports_in_use: Callable[[], set[int]]
    # Of the runs' processes, those that this reap leaves alone.
    spared_pids: Collection[str]

    def removes_for(self, run: Run) -> bool:
        """Whether it has --containers, or a run around it has."""
        asking = {one.run.id for one in self.followed if one.record.version != ONLY_LABELS}
        return not asking.isdisjoint((run.id, run.opened.parent, run.family))

    def run_in(self, its_labels: Mapping[str, str]) -> Run | None:
        """The label counts only on an engine that the run has recorded, or one that it is nested in has."""
        run_id = its_labels.get(address.RUN_LABEL, "")
        if not mark.is_run_id(run_id) or all(one.run.family != mark.outermost(run_id) for one in self.followed):
            return None
        by_id = {run.id: run for run in self.runs}
        return by_id.get(run_id) or by_id.get(mark.outermost(run_id))


def of_container(container: Container, records: Records, image_labels: Mapping[str, str]) -> ContainerClaim | None:
    if not (claim := _by_evidence(container, records, image_labels)):
        return None
    if any(container.id.startswith(spared) for spared in records.spared):
        claim = claim.but(SPARED_ON_REQUEST)
    named_run = container.labels.get(address.RUN_LABEL, "")
    if mark.is_run_id(named_run) and records.is_another_live_run(named_run, claim.run):
        claim = claim.but(
            Objection(Ground.CLAIMED, f"it has the label of run {short(named_run)}, which is still going")
        )
    if container.ports and container.may_have_processes and records.ports_in_use().intersection(container.ports):
        claim = claim.but(Objection(Ground.IN_USE, "kept for a later sweep: another run or CI job is connected to it"))
    return claim.but(*(_taken_over(one.run) for one in records.of_others if _has_taken_over(one, container)))


def _taken_over(by: Run) -> Objection:
    return Objection(
        Ground.IN_USE, f"kept for a later sweep: run {short(by.id)}, which is still going, has taken it over"
    )


def _by_evidence(container: Container, records: Records, image_labels: Mapping[str, str]) -> ContainerClaim | None:
    labelled = records.run_in(container.labels)
    is_inherited = image_labels.get(address.RUN_LABEL) == container.labels.get(address.RUN_LABEL)
    by_label = ContainerClaim(labelled, Evidence.LABELLED, label=_test_in(container.labels)) if labelled else None
    if by_label and not is_inherited and records.removes_for(by_label.run):
        return by_label
    for one in sorted(records.recorded, key=lambda one: one.data.is_older):
        if container.is_meant_by(one.record.id, one.record.time):
            return ContainerClaim(one.run, Evidence.RECORDED, (OLDER,) if one.data.is_older else (), one.record.label)
    if by_label and not is_inherited:
        return _without_the_flag(by_label, container, records)
    if marked := records.marked.get(container.id):
        was_used = any(_any_refers_to(call.data.uses, call.record.time, container) for call in records.followed)
        if container.created < int(marked.since) or was_used:
            return marked.but(Objection(Ground.ANOTHER_THING, "the run has only started it"))
        # With a label, the run's journal is gone. Its last reap has left this one running.
        return _without_the_flag(marked, container, records) if container.labels.get(address.RUN_LABEL) else marked
    if by_label:
        detail = "left: its label may come from its image, and so anyone may have started it"
        return by_label.but(Objection(Ground.DOUBT, detail))
    return _replaced_by_compose(container, records)


def _without_the_flag(claim: ContainerClaim, container: Container, records: Records) -> ContainerClaim:
    """A container that outlives its attached client is stopped. Any other may be meant to outlive the run."""
    starts = (one for one in records.followed if _any_refers_to(one.data.uses, one.record.time, container))
    clients = {container.labels.get(address.CLIENT_LABEL, ""), *(str(one.data.client or "") for one in starts)} - {""}
    is_interrupted = bool(clients) and clients.isdisjoint(records.spared_pids)
    return claim._replace(only_stop=True, objections=() if is_interrupted else (LEFT_RUNNING,))


def _replaced_by_compose(container: Container, records: Records) -> ContainerClaim | None:
    """A service keeps the label of the container that it had before the run, also when Compose replaces that."""
    for one in records.followed:
        if _is_of_project(one, container.labels) and container.created >= int(one.record.time):
            return ContainerClaim(one.run, Evidence.NONE)
    return None


def _has_taken_over(other: RecordedThing, container: Container) -> bool:
    references = (other.record.id,) if other.record.kind == ItemKind.CONTAINER else other.data.uses
    return _any_refers_to(references, other.record.time, container) or _is_of_project(other, container.labels)


def _any_refers_to(references: Sequence[str], when: float, container: Container) -> bool:
    """This only ever keeps a container, so the shortest start of an ID counts too."""
    return any(container.is_meant_by(one, when) or container.id.startswith(one) for one in references)


def _is_of_project(call: RecordedThing, its_labels: Mapping[str, str]) -> bool:
    project = its_labels.get(PROJECT_LABEL)
    return call.record.kind == ItemKind.ENGINE and bool(project) and call.data.project == project


def of_network(network: Network, records: Records, staying: Sequence[Container]) -> ContainerClaim | None:
    """`staying` are the containers that this reap does not remove. One that is stopped needs its network to start."""
    if not (run := records.run_in(network.labels)) or not records.removes_for(run):
        return None
    connected = (container for container in staying if any(map(network.is_meant_by, container.networks)))
    return ContainerClaim(run, Evidence.LABELLED, label=_test_in(network.labels)).but(
        *(Objection(Ground.IN_USE, f"kept for a later sweep: container {one.name} is connected") for one in connected),
        *(_taken_over(one.run) for one in records.of_others if _has_used(one, network)),
    )


def _has_used(other: RecordedThing, network: Network) -> bool:
    named = other.data.networks if other.record.kind == ItemKind.ENGINE else ()
    return _is_of_project(other, network.labels) or any(map(network.is_meant_by, named))


def _test_in(its_labels: Mapping[str, str]) -> int:
    return label.from_text(its_labels.get(address.TEST_LABEL, ""))
