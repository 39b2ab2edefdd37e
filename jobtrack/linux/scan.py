"""Takes snapshots of the processes that are young enough to belong to a run, with what each carries."""

import os
from collections.abc import Container
from typing import NamedTuple

from jobtrack.base.settings import RUN_VARIABLE
from jobtrack.linux import label, mark, procfs
from jobtrack.linux.procfs import Process

# A process that is in the middle of exec shows no environment, so a new one is looked at again.
_SETTLED_AFTER = procfs.TICKS // 4


class SeenProcess(NamedTuple):
    process: Process
    tag: int = 0
    marked: str = ""
    variable: str = ""
    # "12;cluster" when its environment says that it runs inside a Slurm job.
    slurm_job: str = ""
    label: str = ""


class Details(NamedTuple):
    uid: int
    argv: tuple[str, ...] = ()
    ignores_interrupt: bool = False
    label: int = 0


class Scan(NamedTuple):
    sightings: dict[int, SeenProcess]
    # No process was born, and none slipped away unseen, while it was taken.
    steady: bool
    listed: Container[int]


def sighting_of(process: Process, *, with_environment: bool = False) -> SeenProcess:
    tag, marked = mark.read(process.pid)
    if tag and not with_environment:
        return SeenProcess(process, tag, marked)
    raw = procfs.raw_environ(process)
    if not with_environment and b"\0JOBTRACK_RUN=" not in raw:
        return SeenProcess(process)
    run_id, job = procfs.variable(raw, RUN_VARIABLE), procfs.variable(raw, "SLURM_JOB_ID")
    if job and (cluster := procfs.variable(raw, "SLURM_CLUSTER_NAME")):
        job += f";{cluster}"
    run_id = run_id if mark.is_run_id(run_id) and not tag else ""
    return SeenProcess(process, tag, marked, run_id, job, procfs.variable(raw, label.VARIABLE))


def details_of(sighting: SeenProcess) -> Details | None:
    process = sighting.process
    if not (status := procfs.status(process.pid)):
        return None
    return Details(status.uid, procfs.argv(process), status.ignores(2), label.read(process.pid, sighting.label))


class Scanner:
    """Later scans read only what is new or was asked for."""

    def __init__(self, oldest: int, *, with_environment: bool = False) -> None:
        self.oldest = oldest
        self._with_environment = with_environment
        # By PID: the inode of its /proc entry, which is new when the PID is reused, and what was seen.
        self._settled: dict[int, tuple[int, SeenProcess | None]] = {}
        self._newest_before = 0

    def scan(self, refresh: Container[int] = ()) -> Scan:
        newest, settled_before = procfs.last_pid(), procfs.now() - _SETTLED_AFTER
        sightings, listed, blurred = {}, set(), False
        with os.scandir("/proc") as entries:
            for entry in entries:
                if not entry.name.isdigit():
                    continue
                listed.add(pid := int(entry.name))
                inode, sighting = self._settled.get(pid, (None, None))
                if inode != entry.inode() or pid in refresh:
                    stat = procfs.stat(pid)
                    if stat and procfs.start_in(stat) < self.oldest:
                        self._settled[pid] = entry.inode(), None
                        continue
                    sighting = self._sighting(procfs.parse(pid, stat))
                    if not sighting:
                        # It may have forked after the listing, unless nothing at all has since the scan before.
                        blurred |= newest != self._newest_before
                    elif sighting.process.start < settled_before:
                        self._settled[pid] = entry.inode(), sighting
                    else:
                        blurred |= sighting == SeenProcess(sighting.process)
                    if stat and not sighting:
                        self._settled[pid] = entry.inode(), None
                if sighting:
                    sightings[pid] = sighting
        self._newest_before = newest
        return Scan(sightings, not blurred and 0 != newest == procfs.last_pid(), listed)

    def _sighting(self, process: Process | None) -> SeenProcess | None:
        return sighting_of(process, with_environment=self._with_environment) if process and not process.dead else None
