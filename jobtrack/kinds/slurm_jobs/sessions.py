"""Finds the jobs that nobody recorded, by the session that submitted them.

Session IDs are PIDs: they are reused, and equal in different namespaces. So one counts only if jobtrack made the
session for this run, and only together with the user, the submit host and the time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack.kinds.slurm_jobs.host_names import same_host
from jobtrack.ledger.records import (
    JOB_SESSION,
    RUN_SESSION,
    SHARED_SESSION,
    SUBMIT_SESSION,
    TERMINAL_SESSION,
    Job,
    Seen,
    Session,
    SessionEnd,
    Spared,
)
from jobtrack.ledger.run import Run
from jobtrack.linux.mounts import is_within
from jobtrack.slurm.client import QueuedJob

# Slurm keeps whole seconds, on another host's clock.
_TOLERANCE = 2.0
# A controller that was too slow to answer sbatch may make the job this much later.
_LATE_SUBMISSION = 120.0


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


def windows(run: Run) -> Iterator[Window]:
    """The sessions of a run that may have made a job which is not in its journal."""
    ends = {(end.sid, end.since): end for end in run.all(SessionEnd)}
    for session in run.all(Session):
        end = ends.get((session.sid, session.time))
        if session.kind in (RUN_SESSION, TERMINAL_SESSION):
            if any(spared.process and spared.process == run.root for spared in run.all(Spared)):
                continue
            seen = [record.time for record in run.all(Seen)]
            yield Window(run, session, max([session.time, *seen]) + _TOLERANCE, open_ended=not seen)
        elif not (end and end.job):
            latest = session.time + _LATE_SUBMISSION
            yield Window(run, session, min(end.time, latest) if end else latest, open_ended=False)


def leads(rows: Iterable[QueuedJob], ours: Sequence[Window], other_runs: Sequence[Run], skew: float) -> Iterator[Lead]:
    own = by_session(ours)
    rivals = by_session(window for run in other_runs if not run.finished for window in windows(run))
    taken = {(run.uid, job.id) for run in other_runs for job in run.all(Job)}
    for row in rows:
        if (row.uid, str(row.whole)) in taken:
            continue
        near = [window for window in own.get((row.uid, row.session), ()) if _is_near(window, row, skew)]
        if not near:
            continue
        lead = min((Lead(window, row, doubts(window, row)) for window in near), key=lambda lead: len(lead.doubts))
        is_rivals_too = any(not doubts(rival, row) for rival in rivals.get((row.uid, row.session), ()))
        if not is_rivals_too:
            yield lead
        elif not lead.doubts:
            yield lead._replace(doubts=["another run had a session with the same ID"])


def by_session(found: Iterable[Window]) -> dict[tuple[int, int], list[Window]]:
    index = defaultdict(list)
    for window in found:
        index[window.run.uid, window.session.sid].append(window)
    return index


def _is_near(window: Window, row: QueuedJob, skew: float) -> bool:
    session = window.session
    if window.run.opened.slurm_job in (str(row.whole), str(row.number)) or row.whole in session.before:
        return False
    # A terminal's session goes on after the run, and was there before it. The run's first reap has drawn the line.
    if session.kind == TERMINAL_SESSION and _was_searched_without_finding(window.run, row):
        return False
    margin = _TOLERANCE if session.kind in (SHARED_SESSION, TERMINAL_SESSION) else skew
    in_time = window.open_ended or row.restarts > 0 or row.submitted <= window.until + margin
    return in_time and row.submitted >= (session.since or session.time) - margin


def _was_searched_without_finding(run: Run, row: QueuedJob) -> bool:
    searches = [reaped for reaped in run.latest_reaps if reaped.jobs_seen]
    return bool(searches) and not any(str(row.whole) in search.open_jobs for search in searches)


def doubts(window: Window, row: QueuedJob) -> list[str]:
    session, found = window.session, []
    is_terminal = session.kind == TERMINAL_SESSION
    if session.kind not in (RUN_SESSION, SUBMIT_SESSION, TERMINAL_SESSION, JOB_SESSION) or row.whole in session.before:
        found.append("it came from a terminal's session, which is not the run's alone")
    elif is_terminal and any(spared.process for spared in window.run.all(Spared)):
        found.append("it came from the terminal's session, which a spared process is in too")
    latest = window.until - _TOLERANCE if is_terminal else window.until + _TOLERANCE
    if not (session.since or session.time) - _TOLERANCE <= row.submitted <= latest:
        found.append("its submit time is outside the time that the session is known to have lasted")
    if not same_host(row.submit_host, session.host):
        found.append(f"it was submitted from {row.submit_host}, and the session was on {session.host}")
    if session.directory and not is_within(row.directory, session.directory):
        found.append("its directory is outside the run's, and another container may have the same session ID")
    return found
