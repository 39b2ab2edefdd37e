"""Matches recorded job IDs with the queue, and orders their cancellation. Pure functions."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jobtrack.ledger.run import Run
from jobtrack.slurm import ids
from jobtrack.slurm.client import QueuedJob
from jobtrack.slurm.ids import JobId

_MOST_WAVES = 256


class RecordedJob(NamedTuple):
    """A job that a run lays claim to."""

    run: Run
    id: JobId
    recorded: float
    evidence: str
    label: int = 0
    # The session and the start of the sbatch that printed the ID.
    sid: int = 0
    since: float = 0


class Part(NamedTuple):
    """As much of one row of the queue as a job ID means."""

    row: QueuedJob
    id: JobId


class Queue:
    def __init__(self, rows: Sequence[QueuedJob], steps: Collection[tuple[int, int]] = ()) -> None:
        self.rows = rows
        self._steps = steps
        self._by_number: dict[int, list[QueuedJob]] = defaultdict(list)
        for row in rows:
            self._by_number[row.whole].append(row)
            if row.number != row.whole:
                self._by_number[row.number].append(row)

    def parts(self, job: JobId) -> list[Part]:
        return [part for row in self._by_number.get(job.number, ()) if (part := self._part(job, row))]

    def _part(self, job: JobId, row: QueuedJob) -> Part | None:
        tasks = ids.common(job.tasks, row.tasks) if job.tasks else row.tasks
        if (job.tasks and not (tasks and row.array == job.number)) or job.component not in (None, row.component):
            return None
        if job.step is not None:
            meant = job.tasks or job.component is not None or row.number == job.number
            running = meant and (row.number, job.step) in self._steps
            return Part(row, JobId(row.number, step=job.step)) if running else None
        if row.leader and row.state == "PENDING":  # Slurm cancels a waiting heterogeneous job only as a whole.
            return Part(row, JobId(row.leader))
        return Part(row, row.id._replace(tasks=tasks))


def objection(want: RecordedJob, row: QueuedJob, skew: float) -> str:
    """Why the job that now has this ID is not the recorded one. A requeue resets the submit time."""
    if row.uid != want.run.uid:
        return "it is another user's job"
    if row.submitted > want.recorded + skew and not row.restarts:
        return f"the ID now belongs to a job submitted {row.submitted - want.recorded:.0f} s after the record"
    # A test's mock sbatch prints any number. A site's wrapper may submit from another session, but not at another time.
    if want.sid and row.session != want.sid and not int(want.since) <= row.submitted <= want.recorded + 1:
        return "sbatch printed this ID, but the job came from another session at another time"
    return ""


def without(parts: Iterable[Part], exempt: Sequence[Part]) -> list[Part]:
    left = []
    for part in parts:
        for other in exempt:
            # Slurm may take a cancel of one component for a cancel of all.
            if other.row.leader and other.row.leader == part.row.leader and other.id.step is None:
                break
            if other.row.number == part.row.number and other.id.step in (None, part.id.step):
                tasks = ids.without(part.id.tasks, other.id.tasks)
                if not tasks:
                    break
                part = Part(part.row, part.id._replace(tasks=tasks))
        else:
            left.append(part)
    return left


def to_cancel(job: JobId, everything: Sequence[Part], chosen: Sequence[Part]) -> list[Part]:
    """A whole array goes by its own number, which also takes the tasks that start in the meantime."""
    if chosen and chosen == everything and job.local == JobId(chosen[0].row.whole):
        waiting = next((part.row for part in chosen if part.row.state == "PENDING"), chosen[0].row)
        return [Part(waiting, job.local)]
    return list(chosen)


def waves(parts: Iterable[Part]) -> list[list[JobId]]:
    """Dependents before what they wait for, else an `afterany` job starts. scancel works on ten IDs at once, so each
    depth is a call of its own. Within a call, waiting jobs go first, so that none starts on a freed node.
    """
    rows = {part.id: part.row for part in parts}
    parents = {row.whole: row.depends_on for row in rows.values() if row.depends_on}
    present = {row.whole for row in rows.values()}
    depth = dict.fromkeys(present, 0)
    for _ in range(_MOST_WAVES):
        deeper = {
            job: 1 + max((depth[one] for one in some if one in present), default=-1) for job, some in parents.items()
        }
        if deeper.items() <= depth.items():
            break
        depth |= deeper
    by_depth = defaultdict(list)
    for job, row in sorted(rows.items(), key=lambda pair: (pair[1].state != "PENDING", -pair[1].number)):
        by_depth[depth[row.whole]].append(job)
    return [by_depth[level] for level in sorted(by_depth, reverse=True)]
