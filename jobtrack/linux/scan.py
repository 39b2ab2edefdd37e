"""Takes snapshots of the processes that are young enough to belong to a run, with what each carries."""

import os
from collections.abc import Container, Mapping
from typing import NamedTuple

from jobtrack.base.settings import RUN_VARIABLE, SPARED_VARIABLE
from jobtrack.linux import container_processes, label, mark, place, procfs
from jobtrack.linux.procfs import Process

# A process that is in the middle of exec shows no environment, so one that is younger than this is read again.
_EXEC_TICKS = procfs.TICKS // 4
_SIGINT = 2


class SeenProcess(NamedTuple):
    process: Process
    # Its mark's tag and run, and without a mark the run in its environment.
    tag: int = mark.NONE
    marked: str = ""
    variable: str = ""
    # "12;cluster" when its environment says that it runs inside a Slurm job.
    slurm_job: str = ""
    label: str = ""
    # If that job is heterogeneous, the own IDs of its components.
    slurm_components: tuple[str, ...] = ()

    @property
    def run(self) -> str:
        """The run that it names, if any."""
        return "" if self.marked == mark.NO_RUN else self.marked or self.variable


class Details(NamedTuple):
    uid: int
    argv: tuple[str, ...] = ()
    ignores_interrupt: bool = False
    label: int = 0
    # Empty unless a decision may rest on it.
    environ: Mapping[str, str] = {}
    # For podman's conmon, if it is this user's: the ID of its container.
    monitors: str = ""
    # Without a label: the test that pytest's own variable names.
    test: str = ""


class Scan(NamedTuple):
    processes: dict[int, SeenProcess]
    # No process was born while it was taken. If it is also steady, none slipped away unseen.
    calm: bool
    steady: bool
    listed: Container[int]
    too_old: Container[int] = ()


def look_at(process: Process, *, with_environment: bool = False) -> SeenProcess:
    tag, marked = mark.read(process.pid)
    if tag and not with_environment:
        return SeenProcess(process, tag, marked)
    raw = procfs.raw_environ(process)
    run_id = procfs.variable(raw, RUN_VARIABLE)
    if not tag and not run_id and procfs.variable(raw, SPARED_VARIABLE):
        tag = mark.SPARED
    if not run_id and not with_environment:
        return SeenProcess(process, tag)
    if tag or not mark.is_run_id(run_id):
        run_id = ""
    job = procfs.variable(raw, "SLURM_JOB_ID")
    if job and (cluster := procfs.variable(raw, "SLURM_CLUSTER_NAME")):
        job += f";{cluster}"
    components = place.slurm_components(procfs.Environ(raw)) if job and with_environment else ()
    return SeenProcess(process, tag, marked, run_id, job, procfs.variable(raw, label.VARIABLE), components)


def details_of(seen: SeenProcess, *, with_environment: bool = False) -> Details | None:
    process = seen.process
    if not (status := procfs.status(process.pid)):
        return None
    its_label = label.read(process.pid, seen.label)
    raw = procfs.raw_environ(process) if with_environment or not its_label else b""
    environ = procfs.Environ(raw) if with_environment else {}
    test = "" if its_label else label.test_in(procfs.variable(raw, label.TEST_VARIABLE))
    monitor = container_processes.monitor(process) if status.uid == os.geteuid() else None
    monitors = monitor.container if monitor else ""
    return Details(status.uid, procfs.argv(process), status.ignores(_SIGINT), its_label, environ, monitors, test)


class Scanner:
    """Later scans read only what is new or was asked for."""

    def __init__(self, oldest: int, *, with_environment: bool = False) -> None:
        self.oldest = oldest
        self._with_environment = with_environment
        # For each PID that need not be read again: the inode of its /proc entry, which is new when the PID is reused,
        # and what was seen there.
        self._inodes: dict[int, int] = {}
        self._remembered: dict[int, SeenProcess] = {}
        self._too_old: set[int] = set()
        self._last_pid_before = 0

    def scan(self, refresh: Container[int] = ()) -> Scan:
        last_pid = procfs.last_pid()
        self._any_born = last_pid != self._last_pid_before
        self._may_have_missed = False
        self._past_exec = procfs.now() - _EXEC_TICKS
        self._last_pid_before = last_pid
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        found = {}
        for pid, inode in inodes.items():
            is_known = self._inodes.get(pid) == inode and pid not in refresh
            seen = self._remembered.get(pid) if is_known else self._read(pid, inode)
            if seen:
                found[pid] = seen
        calm = last_pid != 0 and last_pid == procfs.last_pid()
        return Scan(found, calm, calm and not self._may_have_missed, inodes, self._too_old)

    def _read(self, pid: int, inode: int) -> SeenProcess | None:
        """None for a process that is too old or is dead."""
        self._remembered.pop(pid, None)
        self._too_old.discard(pid)
        self._inodes[pid] = inode
        stat = procfs.stat(pid)
        if stat and procfs.start_in(stat) < self.oldest:
            self._too_old.add(pid)
            return None
        process = procfs.parse(pid, stat)
        if not process:
            del self._inodes[pid]
        if not process or process.dead:
            # It may have forked after the listing, unless nothing at all has since the scan before.
            self._may_have_missed |= self._any_born
            return None
        seen = look_at(process, with_environment=self._with_environment)
        if process.start < self._past_exec:
            self._remembered[pid] = seen
        else:
            del self._inodes[pid]
            self._may_have_missed |= seen == SeenProcess(process)
        return seen
