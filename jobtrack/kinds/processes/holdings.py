"""What the next job needs back from a run's processes: GPU memory, ports and shared memory.

None of these has a proof of its own. Each is the run's because a process of the run held or made it before its signal.
"""

from collections.abc import Collection, Mapping, Sequence

from jobtrack.base import clock, helper_process
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.ownership import Claim, Claims
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import open_files, procfs
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity, Process
from jobtrack.reap.interface import Request, Scene
from jobtrack.resources import shm, system_v
from jobtrack.resources.gpu_watch import Devices, GpuWatch
from jobtrack.results import DEAD, GpuUse, Item
from jobtrack.rules.permission import Finding

# For how long NVML may put off the first signal.
_SHORTEST_FIRST_WAIT, _LONGEST_FIRST_WAIT = 0.5, 3.0
# How much of the grace it may take in all, for the processes that are found after that.
_SHARE_OF_GRACE = 0.25


class Holdings:
    def __init__(self, request: Request) -> None:
        self.gpus = GpuWatch(request.deadline, is_patient=bool(request.policy.only))
        self._request = request
        self._is_first_note = True
        self._grace_for_nvml = request.options.grace * _SHARE_OF_GRACE
        # For each process, the port of each of its listening sockets.
        self._ports: dict[Identity, dict[int, int]] = {}
        self._segments: dict[shm.Key, Run] = {}
        self._of_system_v: dict[int, Run] = {}

    def note(self, claims: Sequence[Claim], files_of: Mapping[Identity, OpenFiles]) -> None:
        files = {claim.process.identity: files_of[claim.process.identity] for claim in claims}
        ports = open_files.listening_ports() if any(its.sockets for its in files.values()) else {}
        for claim in claims:
            its = files[claim.process.identity]
            if listening := {socket: ports[socket] for socket in its.sockets if socket in ports}:
                self._ports[claim.process.identity] = listening
            if claim.is_to_be_ended and its.segments:
                # Between two tests, one that is older than the leak may be a fixture's.
                own = shm.made_since(claim.process, its.segments) if self._request.policy.only else its.segments
                self._segments.update(dict.fromkeys(own, claim.trace.run))
        self._of_system_v |= system_v.made_by(
            {one.process.identity: one.trace.run for one in claims if one.is_to_be_ended}
        )
        # A forked child keeps the group and the session of its dead parent, whose PID the driver still lists.
        forebears = {pid for claim in claims for pid in (claim.process.group, claim.process.session)}
        forebears |= {claim.trace.run.root.pid for claim in claims if claim.trace.run.root}
        self._note_gpus({identity: its.devices for identity, its in files.items()}, forebears)

    def _note_gpus(self, devices: Devices, forebears: Collection[int]) -> None:
        options = self._request.options
        if options.dry_run:
            self.gpus.note(devices, forebears)
        elif self._is_first_note:
            time_to_spare = self._request.deadline.left - options.grace
            seconds = max(_SHORTEST_FIRST_WAIT, min(time_to_spare / 3, _LONGEST_FIRST_WAIT))
            self.gpus.note_in_a_hurry(devices, forebears, seconds)
        else:
            began = clock.monotonic()
            self.gpus.note_in_a_hurry(devices, forebears, self._grace_for_nvml)
            self._grace_for_nvml -= clock.monotonic() - began
        self._is_first_note = False

    def _with_ports(self, items: Mapping[Identity, Item]) -> dict[Identity, Item]:
        """A dead process is given only the ports that are now free."""
        still_listening = open_files.listening_ports() if self._ports else {}
        updated = dict(items)
        for identity, listening in self._ports.items():
            if items[identity].outcome in DEAD:
                listening = {socket: port for socket, port in listening.items() if socket not in still_listening}
            updated[identity] = items[identity]._replace(ports=tuple(sorted(set(listening.values()))))
        return updated

    def segments(self, present: Claims, scene: Scene) -> list[Finding]:
        """Those that the run's processes have had. In a dry run, the processes that it would end count as gone."""
        doomed = {pid for pid, claim in present.items() if claim.is_to_be_ended and self._request.options.dry_run}
        files = shm.findings(self._segments, doomed, scene, self._request) if self._segments else []
        of_roots = system_v.made_by_dead_roots(self._here(scene.runs))
        return [*files, *system_v.findings(of_roots | self._of_system_v, doomed)]

    def _here(self, runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if self._request.view.visibility(run) is Visibility.HERE]

    def confirm(self, processes: Mapping[Identity, Item], others: Sequence[Item], runs: Sequence[Run]) -> list[Item]:
        """Confirms that the GPU memory and the ports came back, and adds the segments that no process leads to."""
        self.gpus.catch_up()
        with_gpus = {identity: item._replace(gpus=self.gpus.uses_of(identity)) for identity, item in processes.items()}
        items = [*self._with_ports(with_gpus).values(), *self.gpus.items(processes, runs), *others]
        items += shm.still_there(runs, {item.id for item in others})
        here, looked_at = self._here(runs), {item.id for item in items}
        return [*items, *shm.unused_newcomers(here, looked_at), *system_v.unused_newcomers(here, looked_at)]

    def untracked_holders(self, finder: Finder) -> list[tuple[Process, Run, tuple[GpuUse, ...]]]:
        """GPU holders of a run's user that were born during it and belong to no run."""
        if not open_files.has_gpu():
            return []
        explained = {*finder.present, *finder.anchors, *procfs.own_lineage(), *helper_process.pids()}
        seen = finder.last_scan.processes
        unexplained = [seen[pid].process for pid in seen if pid not in explained and not seen[pid].run]
        runs = {process: run for process in unexplained if (run := _run_at_birth(process, finder.index.runs))}
        devices = {process.identity: open_files.of(process).devices for process in runs}
        self.gpus.note({identity: names for identity, names in devices.items() if names})
        return [(process, run, gpus) for process, run in runs.items() if (gpus := self.gpus.uses_of(process.identity))]


def _run_at_birth(process: Process, runs: Sequence[Run]) -> Run | None:
    """A run of the process's user that was going when it was born."""
    with_root = (run for run in runs if run.root and run.origin in (Origin.JOURNAL, Origin.PID_FILE))
    going = [run for run in with_root if shm.was_going(run, procfs.wall_time(process.start))]
    status = procfs.status(process.pid) if going else None
    return next((run for run in going if status and run.uid == status.uid), None)
