"""Takes snapshots of the processes that are young enough to belong to a run, with what each carries."""

from collections.abc import Collection, Container
from typing import NamedTuple

from jobtrack.base.settings import RUN_VARIABLE, SPARED_VARIABLE
from jobtrack.linux import label, mark, place, procfs
from jobtrack.linux.procfs import Process

# A process that is in the middle of exec shows no environment, so one that is younger than this is read again.
_EXEC_TICKS = procfs.TICKS // 4


class SeenProcess(NamedTuple):
    process: Process
    # Its mark's tag and run, and without a mark the run in its environment.
    tag: int = mark.NONE
    marked: str = ""
    variable: str = ""
    # "12;cluster" when its environment says that it runs inside a Slurm job.
    slurm_job: str = ""
    label: str = ""
    # All that job's IDs: its own, "12_4" for an array's task, and those of a heterogeneous job's components.
    slurm_names: tuple[str, ...] = ()
    # Else it only knows of the job, as salloc's command does.
    is_from_slurmd: bool = False

    @property
    def run(self) -> str:
        """The run that it names, if any."""
        return "" if self.marked == mark.NO_RUN else self.marked or self.variable


class Scan(NamedTuple):
    processes: dict[int, SeenProcess]
    # No process was born while it was taken. If it is also steady, none slipped away unseen.
    calm: bool
    steady: bool
    listed: Container[int]
    too_old: Collection[int] = ()


def look_at(process: Process, *, with_environment: bool = False) -> SeenProcess:
    tag, marked = mark.read(process.pid)
    if tag and not with_environment:
        return SeenProcess(process, tag, marked)
    raw = procfs.raw_environ(process)
    run_id = procfs.variable(raw, RUN_VARIABLE)
    if not tag and not run_id and procfs.variable(raw, SPARED_VARIABLE):
        tag = mark.SPARED
    job = procfs.variable(raw, "SLURM_JOB_ID")
    if not run_id and not job:
        return SeenProcess(process, tag, marked)
    if tag or not mark.is_run_id(run_id):
        run_id = ""
    environ = procfs.environ(process) if job else {}
    names = (job, place.slurm_alias(environ), *place.slurm_components(environ)) if job else ()
    if job and (cluster := procfs.variable(raw, "SLURM_CLUSTER_NAME")):
        job += f";{cluster}"
    return SeenProcess(
        process, tag, marked, run_id, job, procfs.variable(raw, label.VARIABLE), names, "SLURMD_NODENAME" in environ
    )


class Scanner:
    """Later scans read only what is new or was asked for."""

    def __init__(self, oldest: int, *, with_environment: bool = False) -> None:
        self.oldest = oldest
        self._with_environment = with_environment
        # The processes that need not be read again.
        self._inodes: dict[int, int] = {}
        self._last_seen: dict[int, SeenProcess | None] = {}
        self._too_old: set[int] = set()
        self._own_lineage = procfs.own_lineage()

    def scan(self, refresh: Collection[int] = ()) -> Scan:
        last_pid = procfs.last_pid()
        self._dead_before_listing = set(filter(_is_dead, refresh))
        self._may_have_missed = False
        self._past_exec = procfs.now() - _EXEC_TICKS
        inodes = procfs.inodes()
        for pid, inode in inodes.items():
            if self._inodes.get(pid) != inode or pid in refresh:
                self._last_seen[pid] = self._read(pid, inode)
        found = {pid: seen for pid in inodes if (seen := self._last_seen[pid])}
        calm = last_pid != 0 and last_pid == procfs.last_pid()
        return Scan(found, calm, calm and not self._may_have_missed, inodes, self._too_old)

    def _read(self, pid: int, inode: int) -> SeenProcess | None:
        """None for a process that is too old or is dead."""
        self._too_old.discard(pid)
        self._inodes[pid] = inode
        process = procfs.process(pid)
        if process and process.start < self.oldest:
            self._too_old.add(pid)
            return None
        if not process:
            del self._inodes[pid]
        if not process or process.dead:
            # It may have forked after the listing.
            self._may_have_missed |= pid not in self._dead_before_listing
            return None
        seen = look_at(process, with_environment=self._with_environment)
        if process.start >= self._past_exec:
            del self._inodes[pid]
            # This process and those that it runs under get no signal, whatever they turn out to carry.
            self._may_have_missed |= seen == SeenProcess(process) and pid not in self._own_lineage
        return seen


def _is_dead(pid: int) -> bool:
    process = procfs.process(pid)
    return process is None or process.dead
