"""One engine during one reap: its latest listing, and the run's things on it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.clock import Deadline
from jobtrack.kinds.containers import claims, connect
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.claims import ContainerClaim, Records
from jobtrack.kinds.containers.client import Client, Container, EngineError, Network
from jobtrack.kinds.containers.processes import id_by_cgroup
from jobtrack.ledger.run import Run
from jobtrack.linux import open_files, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.resources.gpu_watch import GpuWatch
from jobtrack.results import DEAD, GpuUse, Item, ItemKey, Outcome
from jobtrack.rules.permission import Permit

_QUERY_TIMEOUT = 30.0
_SHORTEST_TIMEOUT = 0.5
# What an engine may need beyond the grace in order to kill a container.
_KILL_TIMEOUT = 15.0
# For how long NVML may put off the stop.
_NVML_TIMEOUT = 3.0


class Claimed(NamedTuple):
    """A container or a network that some run has a claim on."""

    engine: "Engine"
    listed: Container | Network
    claim: ContainerClaim

    @property
    def may_have_processes(self) -> bool:
        return isinstance(self.listed, Container) and self.listed.may_have_processes


class Engine:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._client = Client(address)
        # The taken runs' records that name it.
        self.followed: list[RecordedThing] = []
        self.recorded: list[RecordedThing] = []
        # After one failure it is left alone: each further call could take as long.
        self.error = ""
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

    def claims(self, records: Records) -> Iterator[Claimed]:
        """By the latest listing that it has given."""
        staying = []
        for container in self._containers:
            claim = claims.of_container(container, records, self._image_labels.get(container.image_id, {}))
            if claim:
                yield Claimed(self, container, claim)
            if not claim or claim.stays:
                staying.append(container)
        for network in self._networks:
            if claim := claims.of_network(network, records, staying):
                yield Claimed(self, network, claim)

    def end(self, permits: Sequence[Permit], grace: float, deadline: Deadline) -> dict[ItemKey, str]:
        """Returns why each may still be there. Each step leaves half of the time to those after it."""
        due: list[Claimed] = [permit.finding.handle for permit in permits]
        running = [one.listed.id for one in due if one.may_have_processes]
        removable = [one.listed.id for one in due if isinstance(one.listed, Container) and not one.claim.only_stop]
        networks = [one.listed.id for one in due if isinstance(one.listed, Network)]
        # Engines count in whole seconds.
        seconds = int(min(max(grace, 1) if grace else 0, deadline.left / 4))
        self._client.end_execs(running if seconds else (), Deadline(seconds))
        complaints = self._client.stop(running, seconds, _half_of(deadline).within(seconds + _KILL_TIMEOUT))
        complaints |= self._client.remove(removable, _half_of(deadline))
        complaints |= self._client.remove_networks(networks, _half_of(deadline))
        items = (permit.finding.item for permit in permits)
        return {item.key: text.masked(complaints.get(item.id) or "still listed") for item in items}


def _half_of(deadline: Deadline) -> Deadline:
    return Deadline(max(deadline.left / 2, _SHORTEST_TIMEOUT))


class ContainerGpus:
    """Confirms the GPU memory of containers whose processes are not the run's own, as under Docker."""

    def __init__(self, deadline: Deadline, *, is_patient: bool) -> None:
        self._watch = GpuWatch(deadline, is_patient=is_patient)
        self._container_of: dict[Identity, str] = {}

    def note(self, container_ids: Collection[str], deadline: Deadline) -> None:
        """Before they are stopped. Their processes are found by their cgroups, which anyone may read."""
        new = set(container_ids).difference(self._container_of.values())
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
