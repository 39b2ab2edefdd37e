"""Finds the jobs that nobody recorded, by the session that submitted them.

Session IDs are PIDs: they are reused, and equal in different namespaces. So one counts only if jobtrack made the
session for this run, and only together with the user, the submit host and the time.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack.ledger.records import RUN_SESSION, SHARED_SESSION, SUBMIT_SESSION, Job, Seen, Session, SessionEnd, Spared
from jobtrack.ledger.run import Run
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
    # Why the job is only reported. Empty when it is the run's.
    doubt: str


def windows(run: Run) -> Iterator[Window]:
    """The sessions of a run that may have made a job which is not in its journal."""
    ends = {(end.sid, end.since): end for end in run.all(SessionEnd)}
    for session in run.all(Session):
        end = ends.get((session.sid, session.time))
        if session.kind == RUN_SESSION:
            if any(spared.process and spared.process == run.root for spared in run.all(Spared)):
                continue
            seen = [record.time for record in run.all(Seen)]
            yield Window(run, session, max([session.time, *seen]) + _TOLERANCE, open_ended=not seen)
        elif not (end and end.job):
            latest = session.time + _LATE_SUBMISSION
            yield Window(run, session, min(end.time, latest) if end else latest, open_ended=False)


def leads(rows: Iterable[QueuedJob], ours: Sequence[Window], other_runs: Sequence[Run], skew: float) -> Iterator[Lead]:
    by_session, rivals = _by_session(ours), _by_session(window for run in other_runs for window in windows(run))
    taken = {(run.uid, job.id) for run in other_runs for job in run.all(Job)}
    for row in rows:
        if (row.uid, str(row.whole)) in taken:
            continue
        near = [window for window in by_session.get((row.uid, row.session), ()) if _is_near(window, row, skew)]
        if not near:
            continue
        found = [Lead(window, row, _doubt(window, row)) for window in near]
        lead = next((lead for lead in found if not lead.doubt), found[0])
        its_rivals = rivals.get((row.uid, row.session), ())
        if not lead.doubt and not all(_doubt(rival, row) for rival in its_rivals):
            lead = lead._replace(doubt="another run had a session with the same ID")
        yield lead


def _by_session(found: Iterable[Window]) -> dict[tuple[int, int], list[Window]]:
    index = defaultdict(list)
    for window in found:
        index[window.run.uid, window.session.sid].append(window)
    return index


def _is_near(window: Window, row: QueuedJob, skew: float) -> bool:
    if window.run.opened.slurm_job in (str(row.whole), str(row.number)):
        return False
    lead_in = _TOLERANCE if window.session.kind == SHARED_SESSION else skew
    in_time = window.open_ended or row.restarts > 0 or row.submitted <= window.until + skew
    return in_time and row.submitted >= window.session.time - lead_in


def _doubt(window: Window, row: QueuedJob) -> str:
    session = window.session
    if session.kind not in (RUN_SESSION, SUBMIT_SESSION):
        return "it came from a terminal's session, which is not the run's alone"
    if not session.time - _TOLERANCE <= row.submitted <= window.until + _TOLERANCE:
        return "its submit time is outside the time that the session is known to have lasted"
    if not _same_host(row.submit_host, session.host):
        return f"it was submitted from {row.submit_host}, and the session was on {session.host}"
    if session.directory and not os.path.join(row.directory, "").startswith(os.path.join(session.directory, "")):
        return "its directory is outside the run's, and another container may have the same session ID"
    return ""


def _same_host(one: str, other: str) -> bool:
    """The controller names a host after its address, which need not give the host's own name."""
    if one.lower() == other.lower() or other.lower().startswith(f"{one.lower()}."):
        return True
    return bool(_addresses(one) & _addresses(other))


@functools.cache
def _addresses(host: str) -> frozenset[str]:
    import socket

    try:
        return frozenset(str(address[4][0]) for address in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return frozenset()
