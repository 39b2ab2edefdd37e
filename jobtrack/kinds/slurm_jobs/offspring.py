"""The jobs that a run's own jobs submit around the stand-ins, as when a login shell has reset PATH.

Each step of a job has a session of its own on its node, and its slurmstepd is in it, with the job's ID in its title.
So while a job runs, its sessions can be read there. A job from one of them is the run's.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.thread import Task
from jobtrack.kinds.slurm_jobs.sessions import same_host
from jobtrack.ledger.records import JOB_SESSION, Session
from jobtrack.ledger.run import Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import place, procfs
from jobtrack.linux.procfs import Process
from jobtrack.slurm import call
from jobtrack.slurm.client import QueuedJob, SlurmError

_PROBE_TIMEOUT = 5.0
_MOST_PROBES = 32
_STEP = re.compile(r"^ *(\d+) +slurmstepd: \[(\d+)\.", re.MULTILINE)


class Parent(NamedTuple):
    """A job of the run that has started."""

    run: Run
    row: QueuedJob
    label: int


class Offspring:
    def __init__(self) -> None:
        self._asked: set[tuple[int, str]] = set()

    def new_sessions(
        self, parents: Sequence[Parent], unclaimed: Sequence[QueuedJob], deadline: Deadline
    ) -> list[Entry]:
        """Those on this host, and on any node from which a job has come that no run knows of."""
        here = place.hostname()
        entries = []
        if local := self._first_time(parents, lambda parent: here):
            steps = _steps_in(_local_steps())
            entries += [entry for parent in local for entry in _sessions_of(parent, here, steps)]
        suspected = [parent for parent in parents if any(_came_from_node_of(parent.row, row) for row in unclaimed)]
        remote = self._first_time(suspected[:_MOST_PROBES], lambda parent: parent.row.batch_host)
        timeout = deadline.within(min(_PROBE_TIMEOUT, deadline.left / 4))
        probes = [(parent, Task(partial(_steps_on_node, parent.row, timeout))) for parent in remote]
        for parent, probe in probes:
            entries += _sessions_of(parent, parent.row.batch_host, _steps_in(probe.result(timeout) or ""))
        return entries

    def _first_time(self, parents: Iterable[Parent], host_of: Callable[[Parent], str]) -> list[Parent]:
        new = [parent for parent in parents if (parent.row.number, host_of(parent)) not in self._asked]
        self._asked.update((parent.row.number, host_of(parent)) for parent in new)
        return new


class Suspicion:
    """For the jobs whose sessions could not be read, mostly because they were over. It gives no proof."""

    def probable(self, parents: Sequence[Parent], unclaimed: Sequence[QueuedJob]) -> Iterator[tuple[Parent, QueuedJob]]:
        for row in unclaimed:
            if parent := next((parent for parent in parents if self._may_have_submitted(parent, row)), None):
                yield parent, row

    def _may_have_submitted(self, parent: Parent, row: QueuedJob) -> bool:
        job = parent.row
        in_time = job.started <= row.submitted <= (job.ended or row.submitted)
        if not job.batch_host or row.whole <= job.whole or not in_time:
            return False
        read = (session for session in parent.run.all(Session) if session.job == job.number)
        if any(same_host(row.submit_host, session.host) for session in read):
            return False
        if not same_host(row.submit_host, place.hostname()):
            return same_host(row.submit_host, job.batch_host)
        # A node's name need not be its host's. But a session that outlives the job is not the job's.
        names, sessions = {one.name for one in self._processes}, {one.session for one in self._processes}
        return "slurmd" in names and row.session not in sessions

    @cached_property
    def _processes(self) -> list[Process]:
        return list(procfs.everyone())


def _came_from_node_of(job: QueuedJob, row: QueuedJob) -> bool:
    return row.submitted >= job.started and same_host(row.submit_host, job.batch_host)


def _sessions_of(parent: Parent, host: str, steps: Iterable[tuple[int, int]]) -> list[Entry]:
    job = parent.row
    session = Session(clock.now(), host, 0, JOB_SESSION, label=parent.label, job=job.number, since=job.started)
    return [(parent.run, session._replace(sid=sid)) for sid, number in steps if number == job.number]


def _steps_in(listing: str) -> list[tuple[int, int]]:
    """The session and the job of each step."""
    return [(int(sid), int(number)) for sid, number in _STEP.findall(listing)]


def _local_steps() -> str:
    steps = (process for process in procfs.everyone() if process.name.startswith("slurmstepd"))
    return "\n".join(f"{process.session} {' '.join(procfs.argv(process))}" for process in steps)


def _steps_on_node(job: QueuedJob, timeout: Deadline) -> str:
    listing = ["ps", "-C", "slurmstepd", "-o", "sid=", "-o", "args="]
    try:
        return os.fsdecode(call.run([*call.step_on(str(job.number), job.batch_host), *listing], timeout).output)
    except SlurmError:
        return ""
