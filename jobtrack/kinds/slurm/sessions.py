"""Finds the jobs that nobody recorded, by the session that submitted them.

Session IDs are PIDs: they are reused, and equal in different namespaces. So one counts only if jobtrack made the
session for this run, and only together with the user, the submit host and the time.
"""

import functools
import math
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import clock
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.base.settings import Options
from jobtrack.base.thread import Task
from jobtrack.kinds.slurm import matching
from jobtrack.kinds.slurm.client import QueuedJob, SlurmAbsent, SlurmError
from jobtrack.kinds.slurm.connect import SlurmConnection
from jobtrack.kinds.slurm.record import record_session
from jobtrack.kinds.slurm.recorded import RecordedJob, jobs_of, spares_of
from jobtrack.ledger.records import (
    JOB_SESSION,
    RUN_SESSION,
    RUNNER_SESSION,
    SHARED_SESSION,
    SUBMIT_SESSION,
    TERMINAL_SESSION,
    Job,
    Opened,
    Reaped,
    Seen,
    Session,
    SessionEnd,
)
from jobtrack.ledger.run import Run
from jobtrack.linux import procfs, programs
from jobtrack.linux.mark import short
from jobtrack.linux.mounts import is_within
from jobtrack.reap.interface import Scene
from jobtrack.record.runs import Recorded
from jobtrack.results import Evidence
from jobtrack.rules.permission import Ground, Objection

# Slurm keeps whole seconds, on another host's clock.
_TOLERANCE = 2.0
# A controller that was too slow to answer sbatch may make the job this much later.
_LATE_SUBMISSION = 120.0
_RESOLVER_TIMEOUT = 5.0
_QUEUE_TIMEOUT = 2.0
# These were there before the run, and go on after it.
_OUTLASTING = (TERMINAL_SESSION, RUNNER_SESSION)
# These last for the whole run, and are recorded whether or not it submits anything.
OF_A_WHOLE_RUN = (RUN_SESSION, *_OUTLASTING)


class Window(NamedTuple):
    """A session, and the time in which it may have submitted jobs."""

    run: Run
    session: Session
    until: float
    # Nothing says that the session was over by `until`.
    open_ended: bool


class Lead(NamedTuple):
    """A job that has the ID of one of a run's sessions."""

    window: Window
    row: QueuedJob
    # What speaks against it. With nothing it is the run's, and with one thing it probably is.
    doubts: Sequence[str]


def windows(run: Run, *, root_lives: bool = False) -> Iterator[Window]:
    """The sessions of a run that may have made a job which is not in its journal."""
    ends = {(end.sid, end.since): end for end in run.all(SessionEnd)}
    # A job's session has ended with the job, so after a reap that has found no job left its ID may be anyone's.
    all_gone = max((one.time for one in run.all(Reaped) if one.jobs_seen and not one.open_jobs), default=0)
    for session in (one for one in run.all(Session) if one.kind != JOB_SESSION or one.time > all_gone):
        end = ends.get((session.sid, session.time))
        if session.kind in OF_A_WHOLE_RUN:
            seen = [record.time for record in run.all(Seen)]
            until = clock.now() if root_lives else max([session.time, *seen])
            if run.root not in run.spared_processes:
                yield Window(run, session, until + _TOLERANCE, open_ended=not seen)
        elif not (end and end.job):
            latest = session.time + _LATE_SUBMISSION
            yield Window(run, session, min(end.time, latest) if end else latest, open_ended=False)


def leads(rows: Iterable[QueuedJob], ours: Sequence[Window], other_runs: Sequence[Run], skew: float) -> Iterator[Lead]:
    own = by_session(ours)
    others = (window for run in other_runs if not run.finished for window in windows(run))
    of_others = by_session(window._replace(until=math.inf) if window.open_ended else window for window in others)
    taken = {(run.uid, job.id) for run in other_runs for job in run.all(Job)}
    for row in rows:
        near = [window for window in own.get((row.uid, row.session), ()) if _is_near(window, row, skew)]
        if not near or (row.uid, str(row.whole)) in taken:
            continue
        lead = min((Lead(window, row, doubts(window, row)) for window in near), key=lambda lead: len(lead.doubts))
        fits_another_run = any(not doubts(window, row) for window in of_others.get((row.uid, row.session), ()))
        if lead.doubts:
            if not fits_another_run:
                yield lead
        elif fits_another_run:
            yield lead._replace(doubts=["another run had a session with the same ID"])
        elif not lead.window.session.repeats:
            yield lead
        elif not row.is_leaving:  # Else the job of each srun that has just ended would be unknown.
            yield lead._replace(doubts=["another container may have a session with the same ID"])


def by_session(found: Iterable[Window]) -> dict[tuple[int, int], list[Window]]:
    return grouped(found, lambda window: (window.run.uid, window.session.sid))


def _is_near(window: Window, row: QueuedJob, skew: float) -> bool:
    session = window.session
    if window.run.opened.slurm_job in (str(row.whole), str(row.number)) or row.whole in session.before:
        return False
    if session.kind in _OUTLASTING and _was_searched_without_finding(window.run, row):  # That reap has drawn the line.
        return False
    margin = _TOLERANCE if session.kind in (SHARED_SESSION, *_OUTLASTING) else skew
    in_time = window.open_ended or row.restarts > 0 or row.submitted <= window.until + margin
    return in_time and row.submitted >= (session.since or session.time) - margin


def _was_searched_without_finding(run: Run, row: QueuedJob) -> bool:
    searches = [reaped for reaped in run.latest_reaps if reaped.jobs_seen]
    return bool(searches) and not any(str(row.whole) in search.open_jobs for search in searches)


def doubts(window: Window, row: QueuedJob) -> list[str]:
    session, found = window.session, []
    outlasts = session.kind in _OUTLASTING
    if session.kind not in (*OF_A_WHOLE_RUN, SUBMIT_SESSION, JOB_SESSION) or row.whole in session.before:
        found.append("it came from a terminal's session, which is not the run's alone")
    elif outlasts and window.run.spared_processes:
        found.append("it came from the CI job's session, which a spared process is in too")
    # The runner's last job may have worked in the same checkout.
    earliest = int(session.time) if session.kind == RUNNER_SESSION else (session.since or session.time) - _TOLERANCE
    latest = window.until - _TOLERANCE if outlasts else window.until + _TOLERANCE
    if not earliest <= row.submitted <= latest:
        found.append("its submit time is outside the time that the session is known to have lasted")
    if not same_host(row.submit_host, session.host):
        found.append(f"it was submitted from {row.submit_host}, and the session was on {session.host}")
    if session.directory and not is_within(row.directory, session.directory):
        found.append("its directory is outside the run's, and another CI job may have the same session ID")
    return found


def same_host(one: str, other: str) -> bool:
    """The controller names a host after its address, which need not give the host's own name."""
    if one.lower() == other.lower() or other.lower().startswith(f"{one.lower()}."):
        return True
    return bool(_addresses(one) & _addresses(other))


@functools.cache
def _addresses(host: str) -> frozenset[str]:
    """On a thread, since the resolver takes no timeout."""
    try:
        found = Task(functools.partial(socket.getaddrinfo, host, None)).result(Deadline(_RESOLVER_TIMEOUT))
    except (OSError, ValueError):
        return frozenset()
    return frozenset(str(address[4][0]) for address in found or ())


class OtherClaims:
    def __init__(self, scene: Scene, is_on_cluster: Callable[[str], bool], skew: float) -> None:
        runs = [run for run in scene.other_runs() if run.is_recorded and run.submissions and not run.finished]
        self._jobs = grouped(jobs_of(runs)[0], lambda job: job.id.number)
        self._windows = by_session(window for run in runs for window in windows(run))
        self._lives = scene.ledger.lives
        self._is_on_cluster = is_on_cluster
        self._skew = skew

    def objections(self, ours: RecordedJob, row: QueuedJob) -> Iterator[Objection]:
        """Those of live runs that have captured the job, or have its session. Against jobs.txt, any record counts."""
        named = (job for number in {row.whole, row.number} for job in self._jobs.get(number, ()))
        jobs = (job for job in named if not job.is_weak or ours.evidence is Evidence.JOBS_FILE)
        claimants = [
            job.run for job in jobs if self._is_on_cluster(job.id.cluster) and matching.may_be(job, row, self._skew)
        ]
        windows = (window for window in self._windows.get((row.uid, row.session), ()) if not doubts(window, row))
        by_session = [window.run for window in windows if self._is_on_cluster(window.session.cluster)]
        for run in (*claimants, *by_session):
            has_spared_it = any(spare.job.number == row.whole for spare in spares_of([run]))
            if has_spared_it or not self._lives.is_live_neighbour(run, ours.run):
                continue
            if row.restarts and run not in claimants:  # Session IDs repeat, and a requeue has reset the job's time.
                reason = f"it has been requeued, and run {short(run.id)} may have submitted it"
                yield matching.doubt(reason, Ground.MAY_BE_CLAIMED)
            else:
                yield Objection(Ground.CLAIMED, f"it belongs to run {short(run.id)}, which is still going")


def record_terminal_session(recorded: Recorded, options: Options) -> Session | None:
    """Some CI systems run a job on a terminal. The command has to stay in that terminal's session, which is the job's.

    The record has the jobs that it has submitted so far: Slurm's whole seconds cannot tell those from the run's.
    """
    sid = os.getsid(0)
    if not _is_the_jobs_own(sid, recorded.opened):
        return None
    try:
        queue = SlurmConnection(options, Deadline(_QUEUE_TIMEOUT)).jobs_of([os.getuid()], "", glance=True)
    except SlurmAbsent:
        queue = []
    except SlurmError:
        return record_session(recorded.journal, sid, SHARED_SESSION)
    before = tuple(sorted({job.whole for job in queue if job.session == sid}))
    return record_session(recorded.journal, sid, TERMINAL_SESSION, before=before)


def _is_the_jobs_own(sid: int, opened: Opened) -> bool:
    """Not when a person works in it, or when the CI agent itself was started there."""
    if not (leader := procfs.process(sid)) or programs.is_interactive_shell(leader):
        return False
    return leader.identity == opened.shell or ci.same_job(ci.job_of_process(leader), opened.ci)
