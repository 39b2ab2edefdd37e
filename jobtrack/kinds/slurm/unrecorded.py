"""Searches one cluster's queue for the jobs that no journal names."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from jobtrack.base.settings import Options
from jobtrack.kinds.slurm import ids, job_sessions, sessions
from jobtrack.kinds.slurm.client import QueuedJob
from jobtrack.kinds.slurm.connect import SlurmConnection
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.jobs import TrackedJob, shown_name
from jobtrack.kinds.slurm.recorded import RecordedJob, spares_of
from jobtrack.kinds.slurm.sessions import Window
from jobtrack.ledger.records import Job, Reaped
from jobtrack.ledger.run import Run
from jobtrack.ledger.updates import Entry
from jobtrack.reap.interface import Scene
from jobtrack.results import Evidence, Item, ItemKind, Outcome


class Unrecorded:
    def __init__(self, cluster: str, slurm: SlurmConnection, options: Options) -> None:
        # As of the last look: the jobs that may be a run's, and are left.
        self.doubtful: dict[tuple[int, JobId], Item] = {}
        self._cluster = cluster
        self._slurm = slurm
        self._options = options
        self._probed: set[tuple[int, str]] = set()

    def by_session(
        self, rows: Sequence[QueuedJob], windows: Sequence[Window], tracked: Collection[tuple[int, JobId]], scene: Scene
    ) -> Iterator[RecordedJob]:
        """Those that a session proves to be a run's. Each look begins with this."""
        self.doubtful = {}
        others = scene.other_runs()
        leads = list(sessions.leads(rows, windows, others, self._options.clock_skew))
        if any(not lead.doubts and (lead.row.uid, self._id_of(lead.row)) not in tracked for lead in leads):
            leads = list(
                sessions.leads(rows, windows, [*others, *self._latest_other_runs(scene)], self._options.clock_skew)
            )
        for window, row, doubts in leads:
            if doubts:
                outcome = Outcome.UNKNOWN if len(doubts) == 1 else Outcome.UNTRACKED
                self._doubt(window.run, row, doubts[0], outcome, Evidence.SESSION)
            else:
                yield RecordedJob(window.run, self._id_of(row), row.submitted, Evidence.SESSION, window.session.label)

    def _latest_other_runs(self, scene: Scene) -> list[Run]:
        """The queue is newer than the scene's ledger. A run with the same session ID may have submitted since."""
        if self._options.dry_run:
            return []
        return scene._replace(ledger=scene.ledger.again(self._slurm.deadline)).other_runs()

    def look_further(
        self, searched: Sequence[Run], jobs: Sequence[TrackedJob], rows: Sequence[QueuedJob], scene: Scene
    ) -> list[Entry]:
        """Among the jobs that no run claims. `searched` are the runs whose processes can submit no more.

        Returns the sessions of the running jobs, which can be read only before those are cancelled.
        """
        # Only a captured job has stand-ins on its PATH, and none has behind a login host.
        captured = [] if self._slurm.is_elsewhere else [job for job in jobs if not job.recorded.is_weak]
        with_doubts = [
            run for run in searched if run.condition.is_damaged or any(one.open_jobs for one in run.latest_reaps)
        ]
        if not (captured or with_doubts):
            return []
        unclaimed = _unclaimed(rows, {job.recorded.id.number for job in jobs}, scene.all_runs())
        running = [] if self._cluster else job_sessions.running(captured)
        found = job_sessions.new_sessions(running, unclaimed, self._probed, self._slurm.deadline)
        for run in with_doubts:
            self._doubt_those_of_its_time(run, unclaimed)
        if unclaimed:
            self._doubt_those_from_nodes(searched, captured, unclaimed)
        return found

    def _doubt_those_of_its_time(self, run: Run, unclaimed: Sequence[QueuedJob]) -> None:
        """Where records are lost, the first one that is left does not say when the run began."""
        began = 0 if run.condition.has_lost_records else run.opened.time
        over = min((reaped.time for reaped in run.all(Reaped)), default=math.inf)
        skew = self._options.clock_skew
        in_time = (row for row in unclaimed if row.restarts or began - skew <= row.submitted <= over + skew)
        left_open = {ids.number_in(job) for reaped in run.latest_reaps for job in reaped.open_jobs}
        for row in (row for row in in_time if row.uid == run.uid):
            if run.condition.is_damaged:
                self._doubt(run, row, "the run's journal is damaged, and no other run has recorded this job")
            elif row.whole in left_open:
                self._doubt(run, row, "an earlier reap could not tell whether it is the run's")

    def _doubt_those_from_nodes(
        self, runs: Sequence[Run], captured: Sequence[TrackedJob], unclaimed: Sequence[QueuedJob]
    ) -> None:
        keys = {run.key for run in runs}
        jobs = [job for job in captured if job.recorded.run.key in keys]
        parents = job_sessions.running(jobs)
        if any(job.is_gone and job.recorded.id.number < unclaimed[-1].whole for job in jobs):
            parents += job_sessions.ended(
                jobs, self._slurm.jobs_of({run.uid for run in runs}, self._cluster, ended=True)
            )
        for parent, row in job_sessions.probable_children(parents, unclaimed, runs):
            self._doubt(parent.job.run, row, f"it came from the node of the run's job {parent.row.id}, while that ran")

    def drop_settled(self, spared: Collection[QueuedJob], tracked: Collection[tuple[int, JobId]]) -> None:
        """There is no doubt about a job that is spared, or that a record names."""
        settled = {(row.uid, self._id_of(row)) for row in spared}
        self.doubtful = {key: item for key, item in self.doubtful.items() if key not in settled and key not in tracked}

    def _id_of(self, row: QueuedJob) -> JobId:
        return JobId(row.whole, cluster=self._cluster)

    def _doubt(
        self,
        run: Run,
        row: QueuedJob,
        reason: str,
        outcome: Outcome = Outcome.UNKNOWN,
        evidence: Evidence = Evidence.NONE,
    ) -> None:
        job = self._id_of(row)
        known = self.doubtful.get((run.uid, job))
        if not known or known.outcome is not Outcome.UNKNOWN:
            remedy = ". If it is the run's, scancel it" if outcome is Outcome.UNKNOWN else ""
            self.doubtful[run.uid, job] = Item(
                kind=ItemKind.JOB,
                id=str(job),
                outcome=outcome,
                evidence=evidence,
                run=run.id,
                name=shown_name(row.name),
                detail=f"left: {reason}{remedy}",
            )


def _unclaimed(rows: Iterable[QueuedJob], tracked: Collection[int], runs: Sequence[Run]) -> list[QueuedJob]:
    """Those that no journal names, by their ID or by their session, and in which no run was recorded. Oldest first."""
    recorded = [run for run in runs if run.is_recorded]
    named = {(run.uid, ids.number_in(record.id)) for run in recorded for record in run.all(Job)}
    named |= {(spare.run.uid, spare.job.number) for spare in spares_of(recorded)}
    spared_sessions = {spared.pid for run in recorded for spared in run.spared_processes}
    hosting = {run.opened.slurm_job for run in runs}
    windows = sessions.by_session(window for run in recorded for window in sessions.windows(run))

    def is_claimed(row: QueuedJob) -> bool:
        if (row.uid, row.whole) in named or (row.uid, row.number) in named or str(row.allocation) in hosting:
            return True
        if row.session in spared_sessions:
            return True
        return any(not sessions.doubts(window, row) for window in windows.get((row.uid, row.session), ()))

    others = (row for row in rows if row.whole not in tracked and not row.is_leaving and not is_claimed(row))
    return sorted(others, key=lambda row: row.whole)
