"""Records and spares Slurm jobs, and the sessions that may submit some."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from jobtrack import ci
from jobtrack.base import clock
from jobtrack.base.log import never_raising, warn
from jobtrack.kinds.slurm import config
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.ssh.record import Route, latest_route_to, route_to, store_route
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal, owns_record
from jobtrack.ledger.records import Job, Owns, Released, Session, Spared
from jobtrack.linux import label, place, procfs
from jobtrack.record import hooked
from jobtrack.record.runs import current_journal
from jobtrack.results import ItemKind


class JobCall(NamedTuple):
    """Of the kind "job", whose ID is "JOB@ROUTE". For a captured job: the call's session there, and when it began."""

    sid: int = 0
    since: float = 0
    # As in a `Job` record.
    not_before: float = 0


class LoginSession(NamedTuple):
    """Of the kind "login", whose ID is a route's: a session there, from which jobs may have been submitted."""

    sid: int
    host: str
    since: float
    clusters: tuple[str, ...] = ("",)
    # The call has succeeded.
    is_over: bool = False
    # Job IDs in output that was not only sbatch's. Each counts only if its job came from this session.
    printed: tuple[str, ...] = ()
    # The call names no command of Slurm's. It may have run one all the same, and the host may have no Slurm.
    is_script: bool = False


def job_of(record: Owns) -> str:
    return record.id.partition("@")[0]


def record_jobs(job_ids: Sequence[JobId], directories: Directories, via: str, *, from_output: bool) -> bool:
    """`via` is the login host through which they are reached, if any."""
    journal = current_journal(directories)
    not_before = _start_of_the_caller() if from_output else 0
    if via:
        return _record_behind_login(job_ids, via, journal, JobCall(not_before=not_before))
    now, usual, scope = clock.now(), config.submit_cluster(), label.for_a_record()[0]
    added = (Job(now, str(job.local), job.cluster or usual, scope, not_before=not_before) for job in job_ids)
    written = journal.add_or_note_loss(*added)
    journal.add_plain_jobs(_plain_ids(job_ids))
    return written


def _start_of_the_caller() -> float:
    """That of its CI job, else of this process. In a pipeline that is as old as sbatch, however slow sbatch is."""
    job = ci.own_job()
    first = (job and ci.job_shell(job, os.getpid())) or procfs.process(os.getpid())
    age = (procfs.now() - first.start) / procfs.TICKS if first else 0
    return clock.now() - age  # Not `procfs.wall_time`, since a test may have frozen `time.time`.


def spare_jobs(job_ids: Sequence[JobId], directories: Directories) -> bool:
    journal = current_journal(directories)
    written = hooked.add_spares(journal, list(map(spare_record, job_ids)))
    journal.add_plain_spares(_plain_ids(job_ids))
    return written


def _plain_ids(job_ids: Sequence[JobId]) -> list[str]:
    return [config.plain_id(str(job.local), job.cluster) for job in job_ids]


def spare_record(job: JobId) -> Spared:
    return Spared(clock.now(), ItemKind.JOB, str(job._replace(cluster=job.cluster or config.submit_cluster())))


def record_session(journal: Journal, sid: int, kind: str, **more: Any) -> Session:
    """For submissions that go around the stand-ins. Also with no Slurm in sight: the run may yet load its module."""
    session = config.new_session(sid, kind, clock.now())._replace(**more)
    journal.add(session)
    return session


def _record_behind_login(job_ids: Sequence[JobId], via: str, journal: Journal, call: JobCall) -> bool:
    route = _route(via, journal)
    with never_raising(f"write down how {route.host} is reached", OSError):
        store_route(route, journal.directories, journal.run_id)
    return journal.add_or_note_loss(*(owns_record(ItemKind.JOB, f"{job}@{route.id}", call) for job in job_ids))


def take_back(job_ids: Sequence[JobId], via: str, journal: Journal) -> None:
    """For numbers that have turned out not to be sbatch's."""
    route_id, now = _route(via, journal).id, clock.now()
    journal.add(*(Released(now, ItemKind.JOB, f"{job}@{route_id}", place.hostname(), now) for job in job_ids))
    warn(f"{' '.join(map(str, job_ids))} came before sbatch's own line, and is not taken for a job ID")


def _route(via: str, journal: Journal) -> Route:
    """If the run's ssh has been followed to that host, its options hold here too."""
    route = route_to(via)
    return latest_route_to(route.id, journal.directories, journal.run_id) or route
