"""The jobs that a run's own jobs submit around the stand-ins, as when a login shell has reset PATH.

Each step of a job has a session of its own on its node, and its slurmstepd is in it, with the job's ID in its title.
So while a job runs, its sessions can be read there. A job from one of them is the run's.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.base.clock import Deadline
from jobtrack.base.thread import Task
from jobtrack.kinds.slurm.cli_backend import CommandClient
from jobtrack.kinds.slurm.client import QueuedJob, SlurmError
from jobtrack.kinds.slurm.jobs import TrackedJob
from jobtrack.kinds.slurm.recorded import RecordedJob
from jobtrack.kinds.slurm.sessions import same_host
from jobtrack.ledger.records import JOB_SESSION, Session
from jobtrack.ledger.run import Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import place, procfs

_PROBE_TIMEOUT = 5.0
_MOST_PROBES = 32


class Parent(NamedTuple):
    """A job of the run that has started."""

    job: RecordedJob
    row: QueuedJob


def running(jobs: Iterable[TrackedJob]) -> list[Parent]:
    parents = (Parent(job.recorded, part.row) for job in jobs for part in job.wanted)
    return [parent for parent in parents if parent.row.batch_host and parent.row.state != "PENDING"]


def ended(jobs: Iterable[TrackedJob], rows: Iterable[QueuedJob]) -> list[Parent]:
    """`rows` are the ended jobs that the controller remembers."""
    over = {job.recorded.id.number: job.recorded for job in jobs if job.is_gone}
    return [Parent(job, row) for row in rows if (job := over.get(row.whole))]


def new_sessions(
    parents: Sequence[Parent], unclaimed: Sequence[QueuedJob], probed: set[tuple[int, str]], deadline: Deadline
) -> list[Entry]:
    """Those on this host, and on any node from which a job has come that no run knows of.

    `probed` has each job and host that this reap has asked about already, and is added to.
    """
    here = place.hostname()
    local = [parent for parent in parents if (parent.row.number, here) not in probed]
    unasked = (parent for parent in parents if (parent.row.number, parent.row.batch_host) not in probed)
    remote = [parent for parent in unasked if any(_came_from_node_of(parent.row, row) for row in unclaimed)][
        :_MOST_PROBES
    ]
    probed.update((parent.row.number, here) for parent in local)
    probed.update((parent.row.number, parent.row.batch_host) for parent in remote)

    timeout = deadline.within(min(_PROBE_TIMEOUT, deadline.left / 4))
    probes = [
        (parent, Task(partial(_steps_on_node, parent.row, timeout)))
        for parent in remote
        if parent.row.batch_host != here
    ]
    listing = _local_steps() if local else ""
    entries = [entry for parent in local for entry in _sessions_of(parent, here, listing)]
    for parent, probe in probes:
        entries += _sessions_of(parent, parent.row.batch_host, probe.result(timeout) or "")
    return entries


def probable_children(
    parents: Sequence[Parent], unclaimed: Sequence[QueuedJob], runs: Iterable[Run]
) -> Iterator[tuple[Parent, QueuedJob]]:
    """For the jobs whose sessions could not be read, mostly because they were over. It gives no proof."""
    read = [session for run in runs for session in run.all(Session) if session.job]
    live_sessions = cache(_live_sessions_on_a_node)  # It reads all of /proc, and is seldom needed.

    def may_have_submitted(job: QueuedJob, row: QueuedJob) -> bool:
        in_time = job.started <= row.submitted <= (job.ended or row.submitted)
        if not job.batch_host or row.whole <= job.whole or not in_time:
            return False
        if any(session.job == job.number and same_host(row.submit_host, session.host) for session in read):
            return False
        if not same_host(row.submit_host, place.hostname()):
            return same_host(row.submit_host, job.batch_host)
        # A node's name need not be its host's. But a session that outlives the job is not the job's.
        return (live := live_sessions()) is not None and row.session not in live

    for row in unclaimed:
        if parent := next((parent for parent in parents if may_have_submitted(parent.row, row)), None):
            yield parent, row


def _live_sessions_on_a_node() -> set[int] | None:
    """None when this host is no node."""
    processes = list(procfs.everyone())
    return {one.session for one in processes} if any(one.name == "slurmd" for one in processes) else None


def _came_from_node_of(job: QueuedJob, row: QueuedJob) -> bool:
    return row.submitted >= job.started and same_host(row.submit_host, job.batch_host)


def _sessions_of(parent: Parent, host: str, listing: str) -> list[Entry]:
    """`listing` has the session and the title of each slurmstepd on that host."""
    job = parent.row
    session = Session(clock.now(), host, 0, JOB_SESSION, label=parent.job.label, job=job.number, since=job.started)
    sids = re.findall(rf"^ *(\d+) +slurmstepd: \[{job.number}\.", listing, re.MULTILINE)
    return [(parent.job.run, session._replace(sid=int(sid))) for sid in sids]


def _local_steps() -> str:
    steps = (process for process in procfs.everyone() if process.name.startswith("slurmstepd"))
    return "\n".join(f"{process.session} {' '.join(procfs.argv(process))}" for process in steps)


def _steps_on_node(job: QueuedJob, timeout: Deadline) -> str:
    listing = ["ps", "-C", "slurmstepd", "-o", "sid=", "-o", "args="]
    try:
        return os.fsdecode(CommandClient().run_on_node(str(job.allocation), job.batch_host, listing, timeout).output)
    except SlurmError:
        return ""
