"""One engine during one reap: its latest listing, and the run's things that were ever seen on it."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from jobtrack.base.clock import Deadline
from jobtrack.kinds.containers import claims, connect
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.claims import ContainerClaim, ContainerVerdict, Records
from jobtrack.kinds.containers.client import Container, EngineError, Network
from jobtrack.kinds.containers.processes import id_by_cgroup
from jobtrack.ledger.run import Run
from jobtrack.linux import open_files, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.reap.interface import State
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.resources.gpu_watch import GpuWatch
from jobtrack.results import DEAD, GpuUse, Item, ItemKind, Outcome

_QUERY_TIMEOUT = 30.0
_SHORTEST_TIMEOUT = 0.5
# What an engine may need beyond the grace in order to kill a container.
_KILL_TIMEOUT = 15.0
# For how long NVML may put off the stop.
_NVML_TIMEOUT = 3.0
# The first can fail because another container of the run still depended on this one.
_MOST_ATTEMPTS = 2
_OUTCOMES = {
    ContainerVerdict.SPARED: Outcome.SPARED,
    ContainerVerdict.IN_USE: Outcome.SPARED,
    ContainerVerdict.ANOTHERS: Outcome.NOT_OURS,
    ContainerVerdict.DOUBTFUL: Outcome.UNKNOWN,
    ContainerVerdict.UNTRACKED: Outcome.UNTRACKED,
}


class Tracked:
    """A container or a network that some run has a claim on."""

    def __init__(self, engine: "Engine", listed: Container | Network, claim: ContainerClaim) -> None:
        self.engine, self.listed, self.claim = engine, listed, claim
        self.kind = ItemKind.CONTAINER if isinstance(listed, Container) else ItemKind.NETWORK
        self.first_state = listed.state if isinstance(listed, Container) else ""
        self.attempts = 0
        self.complaint = ""

    @property
    def is_listed(self) -> bool:
        return self.listed.id in self.engine.listed_ids

    @property
    def may_have_processes(self) -> bool:
        return self.is_listed and isinstance(self.listed, Container) and self.listed.may_have_processes

    @property
    def needs(self) -> tuple[str, ...]:
        """One that stays cannot be started again without what is mounted into it."""
        stays = self.is_listed and self.claim.verdict in _OUTCOMES
        return self.listed.mounted if stays and isinstance(self.listed, Container) else ()

    @property
    def is_over(self) -> bool:
        return not self.is_listed or (self.claim.verdict is ContainerVerdict.STOP and not self.may_have_processes)

    @property
    def state(self) -> State:
        if self.is_over or self.engine.error or self.claim.verdict in _OUTCOMES:
            return State.SETTLED
        if self.attempts and isinstance(self.listed, Container) and self.listed.state == "removing":
            return State.LEAVING  # The engine was removing it already, as after --rm.
        return State.LIVE if self.attempts < _MOST_ATTEMPTS else State.SETTLED

    def fate(self, *, dry_run: bool) -> tuple[Outcome, str]:
        if self.is_over and not self.attempts:
            return Outcome.GONE, "ended meanwhile"
        if self.is_over and self.is_listed:
            return Outcome.ENDED, "stopped, and not removed: it lacks the label that --containers adds"
        if self.is_over:
            return Outcome.ENDED, f"was {self.first_state}" if self.first_state else ""
        if outcome := _OUTCOMES.get(self.claim.verdict):
            return outcome, self.claim.detail
        if self.engine.error:
            return Outcome.UNKNOWN, self.engine.failure
        if dry_run:
            state = f"is {self.first_state}" if self.first_state else ""
            return (
                Outcome.PLANNED,
                f"{state}; only to be stopped" if self.claim.verdict is ContainerVerdict.STOP else state,
            )
        return Outcome.REMAINS, self.complaint or ("still listed" if self.attempts else "time ran out")


class Engine:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._client = connect.connect(address)
        # The taken runs' records that name it.
        self.followed: list[RecordedThing] = []
        self.recorded: list[RecordedThing] = []
        # After one failure it is left alone: each further call could take as long.
        self.error = ""
        self.listed_ids: set[str] = set()
        self._containers: list[Container] = []
        self._networks: list[Network] = []
        self._image_labels: dict[str, Mapping[str, str]] = {}

    @property
    def failure(self) -> str:
        return f"not checked: {connect.title(self.address)}: {self.error}"

    def list_again(self, records: Records, deadline: Deadline) -> None:
        """It takes no more than a quarter of the time, since the deferred commands and the paths wait for it."""
        if self.error:
            return
        timeout = deadline.within(min(_QUERY_TIMEOUT, deadline.left / 4), at_least=_SHORTEST_TIMEOUT)
        try:
            containers = self._client.containers(timeout)
            self._networks = self._client.networks(timeout) if self.followed else []
            images = {container.image_id for container in containers if records.run_in(container.labels)}
            for image in images - self._image_labels.keys():
                self._image_labels[image] = self._client.labels_of_image(image, timeout)
        except EngineError as error:
            self.error = str(error)
        else:
            self._containers = containers  # Only now: none may be judged without the labels of its image.
            self.listed_ids = {one.id for one in containers} | {one.id for one in self._networks}

    def claims(self, records: Records) -> Iterator[tuple[Container | Network, ContainerClaim]]:
        staying = []
        for container in self._containers:
            claim = claims.of_container(container, records, self._image_labels.get(container.image_id, {}))
            if claim:
                yield container, claim
            if not claim or claim.verdict is not ContainerVerdict.REMOVE:
                staying.append(container)
        for network in self._networks:
            if claim := claims.of_network(network, records, staying):
                yield network, claim

    def end(self, things: Sequence[Tracked], grace: float, deadline: Deadline) -> None:
        """Each step leaves half of the time to those after it."""
        containers = [one for one in things if one.kind is ItemKind.CONTAINER]
        running = [one.listed.id for one in containers if one.may_have_processes]
        removable = [one.listed.id for one in containers if one.claim.verdict is ContainerVerdict.REMOVE]
        networks = [one.listed.id for one in things if one.kind is ItemKind.NETWORK]
        # Engines count in whole seconds.
        seconds = int(min(max(grace, 1) if grace else 0, deadline.left / 4))
        complaints = self._client.stop(running, seconds, _half_of(deadline).within(seconds + _KILL_TIMEOUT))
        complaints |= self._client.remove(removable, _half_of(deadline)) if removable else {}
        complaints |= self._client.remove_networks(networks, _half_of(deadline)) if networks else {}
        for one in things:
            one.attempts += 1
            one.complaint = complaints.get(one.listed.id, "")


def _half_of(deadline: Deadline) -> Deadline:
    return Deadline(max(deadline.left / 2, _SHORTEST_TIMEOUT))


class ContainerGpus:
    """Confirms the GPU memory of containers whose processes are not the run's own, as under Docker."""

    def __init__(self, deadline: Deadline) -> None:
        self._watch = GpuWatch(deadline)
        self._noted: set[str] = set()
        self._container_of: dict[Identity, str] = {}

    def note(self, container_ids: Collection[str], deadline: Deadline) -> None:
        """Before they are stopped. Their processes are found by their cgroups, which anyone may read."""
        new = set(container_ids) - self._noted
        self._noted |= new
        if not new or not open_files.has_gpu():
            return
        places = {process: id_by_cgroup(process.pid) for process in procfs.everyone()}
        inside = [process for process, container in places.items() if container in new]
        self._container_of |= {process.identity: places[process] for process in inside}
        devices = {process.identity: open_files.of(process).devices for process in inside}
        forebears = {pid for process in inside for pid in (process.group, process.session)}
        self._watch.note_in_a_hurry(devices, forebears, min(_NVML_TIMEOUT, deadline.left / 4))

    def of(self, container_id: str) -> tuple[GpuUse, ...]:
        holders = (identity for identity, container in self._container_of.items() if container == container_id)
        return tuple(use for identity in holders for use in self._watch.uses_of(identity))

    def items(self, containers: Mapping[str, Item], runs: Sequence[Run]) -> list[Item]:
        """`containers` says what became of each, by its ID."""
        self._watch.catch_up()
        holders = {}
        for identity, container in self._container_of.items():
            item = containers[container]
            has_survived = item.outcome in DEAD and procfs.living(identity)
            holders[identity] = item._replace(outcome=Outcome.REMAINS) if has_survived else item
        # For any other run the processes' kind looks again.
        return self._watch.items(holders, [run for run in runs if not run.has_processes])
