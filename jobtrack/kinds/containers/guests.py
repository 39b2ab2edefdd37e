"""podman's containers that a run has started: their conmon has the run's mark, and says how to reach their podman."""

from typing import NamedTuple

from jobtrack.engine import address, calls
from jobtrack.engine.address import Address
from jobtrack.kinds.containers.claims import Claim, Verdict
from jobtrack.kinds.interface import Scene
from jobtrack.kinds.table import CONTAINERS
from jobtrack.linux import container_processes, label, procfs
from jobtrack.linux.procfs import Identity


class Started(NamedTuple):
    conmon: Identity
    engine: Address
    claim: Claim


def new_in(scene: Scene, known: set[str]) -> dict[str, Started]:
    """By the container's ID."""
    runs, found = {run.id: run for run in scene.runs}, {}
    for guest in scene.guests_of(CONTAINERS):
        assert guest.inside
        _, container_id = guest.inside
        process = None if container_id in known else procfs.process(int(guest.item.id))
        monitor = container_processes.monitor(process) if process else None
        if process and monitor and monitor.container == container_id:
            options = calls.Call([calls.PODMAN, *monitor.words]).options
            engine = address.of_local_podman(options, procfs.environ(process), monitor.podman)
            run, its_label = runs[guest.item.run], label.read(process.pid)
            claim = Claim(run, guest.item.evidence, Verdict.STOP, label=its_label, since=procfs.wall_time(run.began))
            found[container_id] = Started(process.identity, engine, claim)
    return found
