"""Searches one cluster's queue for the jobs that no journal names."""

from collections.abc import Collection, Iterator, Sequence

from jobtrack.base.settings import Options
from jobtrack.kinds.interface import Scene
from jobtrack.kinds.slurm_jobs import sessions, suspects
from jobtrack.kinds.slurm_jobs.jobs import TrackedJob, shown_name
from jobtrack.kinds.slurm_jobs.offspring import Offspring, Parent, Suspicion
from jobtrack.kinds.slurm_jobs.recorded import RecordedJob
from jobtrack.kinds.slurm_jobs.sessions import Window
from jobtrack.kinds.slurm_jobs.suspects import Suspect
from jobtrack.ledger.run import Run
from jobtrack.results import DEAD, Evidence, Item, ItemKind, Outcome
from jobtrack.slurm.client import QueuedJob
from jobtrack.slurm.connect import Connection
from jobtrack.slurm.ids import JobId


class Unrecorded:
    def __init__(self, cluster: str, slurm: Connection, options: Options) -> None:
        # As of the last look: the jobs that may be a run's, and are left.
        self.doubtful: dict[tuple[int, JobId], Item] = {}
        self._cluster = cluster
        self._slurm = slurm
        self._skew = options.clock_skew
        self._offspring = Offspring()

    def by_session(self, rows: Sequence[QueuedJob], windows: Sequence[Window], scene: Scene) -> Iterator[RecordedJob]:
        """Those that a session proves to be a run's. Each look begins with this."""
        self.doubtful = {}
        for lead in sessions.leads(rows, windows, scene.other_runs(), self._skew) if windows else ():
            run = lead.window.run
            if not lead.doubts:
                yield RecordedJob(
                    run, self._id_of(lead.row), lead.row.submitted, Evidence.SESSION, lead.window.session.label
                )
            else:
                outcome = Outcome.UNKNOWN if len(lead.doubts) == 1 else Outcome.UNTRACKED
                self._doubt(Suspect(run, lead.row, lead.doubts[0]), outcome, Evidence.SESSION)

    def note_sessions(self, jobs: Sequence[TrackedJob], rows: Sequence[QueuedJob], scene: Scene) -> None:
        """Before the jobs are cancelled. The next look searches these sessions."""
        parents = [] if self._cluster else _running(jobs)
        if parents:
            unclaimed = self._unclaimed(rows, jobs, scene)
            scene.record(self._offspring.new_sessions(parents, unclaimed, self._slurm.deadline))

    def find_suspects(
        self, runs: Sequence[Run], jobs: Sequence[TrackedJob], rows: Sequence[QueuedJob], scene: Scene
    ) -> None:
        """Once the runs' processes can submit no more."""
        has_captured = any(not job.recorded.is_weak for job in jobs)
        worth_it = [run for run in runs if run.condition.is_damaged or any(one.open_jobs for one in run.latest_reaps)]
        unclaimed = self._unclaimed(rows, jobs, scene) if worth_it or has_captured else []
        if not unclaimed:
            return
        for suspect in (suspect for run in worth_it for suspect in suspects.of_run(run, unclaimed, self._skew)):
            self._doubt(suspect, Outcome.UNKNOWN, Evidence.NONE)
        for parent, row in Suspicion().probable(self._parents(runs, jobs, unclaimed), unclaimed):
            reason = f"it came from the node of the run's job {parent.row.id}, while that ran"
            self._doubt(Suspect(parent.run, row, reason), Outcome.UNKNOWN, Evidence.NONE)

    def without_spared(self, spared: Collection[QueuedJob], tracked: Collection[tuple[int, JobId]]) -> None:
        numbers = {(row.uid, self._id_of(row)) for row in spared}
        self.doubtful = {key: item for key, item in self.doubtful.items() if key not in numbers and key not in tracked}

    def _parents(self, runs: Sequence[Run], jobs: Sequence[TrackedJob], unclaimed: Sequence[QueuedJob]) -> list[Parent]:
        """The captured jobs that are running or over, with their runs as the ledger has them now."""
        current = {run.key: run for run in runs}
        captured = [job for job in jobs if not job.recorded.is_weak and job.recorded.run.key in current]
        newest = max(row.whole for row in unclaimed)
        over = {job.recorded.id.number: job.recorded for job in captured if job.item.outcome in DEAD}
        parents = _running(captured)
        if over and min(over) < newest:
            ended = self._slurm.ended_jobs_of({job.run.uid for job in over.values()}, self._cluster)
            parents += [Parent(job.run, row, job.label) for row in ended if (job := over.get(row.whole))]
        return [parent._replace(run=current[parent.run.key]) for parent in parents]

    def _unclaimed(self, rows: Sequence[QueuedJob], jobs: Sequence[TrackedJob], scene: Scene) -> list[QueuedJob]:
        tracked = {job.recorded.id.number for job in jobs}
        others = [row for row in rows if row.whole not in tracked]
        return suspects.unclaimed(others, [*scene.other_runs(), *scene.runs]) if others else []

    def _id_of(self, row: QueuedJob) -> JobId:
        return JobId(row.whole, cluster=self._cluster)

    def _doubt(self, suspect: Suspect, outcome: Outcome, evidence: Evidence) -> None:
        job = self._id_of(suspect.row)
        known = self.doubtful.get((suspect.run.uid, job))
        if not known or known.outcome is not Outcome.UNKNOWN:
            remedy = ". If it is the run's, scancel it" if outcome is Outcome.UNKNOWN else ""
            self.doubtful[suspect.run.uid, job] = Item(
                kind=ItemKind.JOB,
                id=str(job),
                outcome=outcome,
                evidence=evidence,
                run=suspect.run.id,
                name=shown_name(suspect.row.name),
                detail=f"left: {suspect.reason}{remedy}",
            )


def _running(jobs: Sequence[TrackedJob]) -> list[Parent]:
    """Only a captured job passes capture on to what it submits."""
    captured = (job for job in jobs if not job.recorded.is_weak)
    parts = ((job.recorded, part.row) for job in captured for part in job.wanted)
    return [Parent(job.run, row, job.label) for job, row in parts if row.batch_host and row.state != "PENDING"]
