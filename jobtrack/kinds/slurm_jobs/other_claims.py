"""The claims of other live runs, which win over a job ID that somebody has typed or written into jobs.txt."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from jobtrack.kinds.interface import Request
from jobtrack.kinds.slurm_jobs import matching, recorded, sessions
from jobtrack.kinds.slurm_jobs.recorded import RecordedJob
from jobtrack.ledger import spared_jobs
from jobtrack.ledger.run import Run
from jobtrack.results import Evidence
from jobtrack.slurm.client import QueuedJob


class Rival(NamedTuple):
    run: Run
    # It has only a session with the job's ID and time. Those IDs repeat, and a requeue has reset that time.
    is_doubtful: bool


class OtherClaims:
    def __init__(self, other_runs: Sequence[Run], is_on_cluster: Callable[[str], bool], request: Request) -> None:
        self._runs = [run for run in other_runs if run.is_recorded and run.submissions and not run.finished]
        self._is_on_cluster = is_on_cluster
        self._request = request

    @cached_property
    def _jobs(self) -> dict[int, list[RecordedJob]]:
        by_number = defaultdict(list)
        for job in recorded.jobs_of(self._runs)[0]:
            by_number[job.id.number].append(job)
        return by_number

    @cached_property
    def _windows(self) -> dict[tuple[int, int], list[sessions.Window]]:
        return sessions.by_session(window for run in self._runs for window in sessions.windows(run))

    def rival_for(self, weak: RecordedJob, row: QueuedJob) -> Rival | None:
        """A capture wins over both. A line of jobs.txt also loses to another run's record-job."""
        if not self._runs:
            return None
        skew = self._request.options.clock_skew
        named = (job for number in {row.whole, row.number} for job in self._jobs.get(number, ()))
        jobs = (job for job in named if not job.is_weak or weak.evidence is Evidence.JOBS_FILE)
        claimants = [
            job.run for job in jobs if self._is_on_cluster(job.id.cluster) and not matching.objection(job, row, skew)
        ]
        windows = (
            window for window in self._windows.get((row.uid, row.session), ()) if not sessions.doubts(window, row)
        )
        by_session = [window.run for window in windows if self._is_on_cluster(window.session.cluster)]
        for run in (*claimants, *by_session):
            has_spared_it = any(spare.job.number == row.whole for spare in spared_jobs.of([run]))
            if not has_spared_it and self._request.view.is_rival(run, weak.run):
                return Rival(run, is_doubtful=row.restarts > 0 and run not in claimants)
        return None
