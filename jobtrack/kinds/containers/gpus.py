"""Confirms the GPU memory of containers whose processes are not the run's own, as under Docker."""

from collections.abc import Collection, Mapping, Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.gpu.watch import GpuWatch
from jobtrack.ledger.run import Run
from jobtrack.linux import container_processes, gpu_files, open_files, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.results import DEAD, GpuUse, Item, Outcome

# For how long NVML may put off the stop.
_LONGEST_WAIT = 3.0


class ContainerGpus:
    def __init__(self, deadline: Deadline) -> None:
        self._watch = GpuWatch(deadline)
        self._noted: set[str] = set()
        self._container_of: dict[Identity, str] = {}

    def note(self, container_ids: Collection[str], deadline: Deadline) -> None:
        """Before they are stopped. Their processes are found by their cgroups, which anyone may read."""
        new = set(container_ids) - self._noted
        self._noted |= new
        if not new or not gpu_files.any_present():
            return
        places = {process: container_processes.id_by_cgroup(process.pid) for process in procfs.everyone()}
        inside = [process for process, container in places.items() if container in new]
        self._container_of |= {process.identity: places[process] for process in inside}
        devices = {process.identity: open_files.of(process).devices for process in inside}
        forebears = {pid for process in inside for pid in (process.group, process.session)}
        self._watch.note_in_a_hurry(devices, forebears, min(_LONGEST_WAIT, deadline.left / 4))

    def of(self, container_id: str) -> tuple[GpuUse, ...]:
        holders = (identity for identity, container in self._container_of.items() if container == container_id)
        return tuple(share.use for identity in holders for share in self._watch.shares.get(identity, ()))

    def items(self, containers: Mapping[str, Item], runs: Sequence[Run]) -> list[Item]:
        """`containers` says what became of each, by its ID."""
        self._watch.catch_up()
        holders = {}
        for identity, container in self._container_of.items():
            item = containers[container]
            has_survived = item.outcome in DEAD and procfs.living(identity)
            holders[identity] = item._replace(outcome=Outcome.REMAINS) if has_survived else item
        items = self._watch.items(holders)
        for run in runs:  # For any other run the processes' kind looks again.
            if run.unfreed and not run.has_processes and all(item.run != run.id for item in items):
                items += self._watch.look_again(run.id, run.unfreed)
        return items
