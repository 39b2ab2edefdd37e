"""Matches recorded job IDs with the queue, and orders their cancellation. Pure functions."""

import contextlib
import graphlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jobtrack.base.groups import by_first, grouped
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.client import QueuedJob
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.recorded import RecordedJob
from jobtrack.rules.permission import Ground, Objection

_MOST_WAVES = 256
# PIDs wrap around, so they are compared as on a dial. It may be of any size above the largest PID.
_PID_DIAL = 1 << 32
# Slurm keeps whole seconds, and a login host's clock is known to about one more.
_TIME_GRAIN = 2.0


def doubt(reason: str, ground: Ground = Ground.DOUBT) -> Objection:
    return Objection(ground, f"left: {reason}. If it is the run's, scancel it")


OF_ANOTHER_USER = Objection(Ground.DOUBT, "left: it is another user's job. If it is the run's, scancel it as that user")


class Part(NamedTuple):
    """As much of one row of the queue as a job ID means."""

    row: QueuedJob
    id: JobId


class Queue:
    def __init__(self, rows: Sequence[QueuedJob], steps: Collection[tuple[int, int]] = ()) -> None:
        self.rows = _with_first_submit_times(rows)
        self._steps = steps
        # Each row is under its own number, and under that of its array or its leader.
        self._under = by_first((number, row) for row in self.rows for number in {row.whole, row.number})

    def parts(self, job: JobId) -> list[Part]:
        return [part for row in self._under.get(job.number, ()) if (part := self._part(job, row))]

    def allocations(self, numbers: Collection[str]) -> list[Part]:
        """For each SLURM_JOB_ID its own row, or all components when it is heterogeneous."""
        own_numbers = (int(number) for number in numbers if number.isdecimal())
        rows = [row for number in own_numbers for row in self._under.get(number, ()) if row.number == number]
        return [part for row in rows for part in self.parts(JobId(row.leader) if row.leader else row.id)]

    def is_leaving_or_gone(self, number: int) -> bool:
        """For a SLURM_JOB_ID, which does not tell the components of a heterogeneous job apart."""
        return all(row.is_leaving for row in self._under.get(number, ()) if number in (row.number, row.leader))

    def _part(self, job: JobId, row: QueuedJob) -> Part | None:
        tasks = ids.common(job.tasks, row.tasks) if job.tasks else row.tasks
        if job.tasks and not (tasks and row.array == job.number):
            return None
        if job.component is not None and job.component != row.component:
            return None
        if job.step is not None:
            is_meant = job.tasks or job.component is not None or row.number == job.number
            is_running = (row.number, job.step) in self._steps
            return Part(row, JobId(row.number, step=job.step)) if is_meant and is_running else None
        if row.leader and row.state == "PENDING":  # Slurm cancels a waiting heterogeneous job only as a whole.
            return Part(row, JobId(row.leader))
        return Part(row, JobId(row.whole, tasks, row.component))


def _with_first_submit_times(rows: Sequence[QueuedJob]) -> list[QueuedJob]:
    """A requeue resets the submit time of a task or a component, and the others of its job keep theirs.

    When one component fails to start, Slurm requeues those that did, and counts no restart.
    """
    submit_times = by_first((row.whole, row.submitted) for row in rows)
    first = {whole: min(times) for whole, times in submit_times.items()}
    return [row._replace(submitted=first[row.whole]) for row in rows]


def objections(job: RecordedJob, row: QueuedJob, skew: float) -> Iterator[Objection]:
    """Why the job that now has this ID may not be the recorded one. A requeue resets the submit time."""
    yield from _mismatches(job, row, skew)
    if row.restarts and not came_from_the_call(job, row):
        yield doubt("sbatch printed this ID, but it came from another session, and a requeue has reset its time")
    if row.restarts and job.is_only_listed:
        yield doubt("only jobs.txt has this ID, and a requeue has reset the job's time")
    if not job.call and row.submitted < job.not_before - skew - _TIME_GRAIN:
        yield doubt("its ID was read from a command's output, but the job is older than the run")


def _mismatches(job: RecordedJob, row: QueuedJob, skew: float) -> Iterator[Objection]:
    """Its ID may have been reused. But a clock may also be wrong, and a wrapper may submit as another user."""
    if row.uid != job.run.uid:
        yield OF_ANOTHER_USER
    if row.restarts or (_has_session_of_the_call(job, row) and not job.sessions_repeat):
        return
    if (later := row.submitted - job.time) > skew:
        yield doubt(f"by Slurm's clock it was submitted {later:.0f} s after the record, so the ID may have been reused")
    elif not came_from_the_call(job, row):
        yield doubt("sbatch printed this ID, but the job came from another session at another time")


def may_be(job: RecordedJob, row: QueuedJob, skew: float) -> bool:
    return not job.seen_gone and not any(_mismatches(job, row, skew))


def came_from_the_call(job: RecordedJob, row: QueuedJob) -> bool:
    """A test's mock sbatch prints any number. A site's wrapper submits during the call, maybe from a new session."""
    return not job.call or _has_session_of_the_call(job, row) or int(job.call.since) <= row.submitted <= job.time + 1


def _has_session_of_the_call(job: RecordedJob, row: QueuedJob) -> bool:
    """Or one that began during the call."""
    if not (call := job.call):
        return False
    return (row.session - call.sid) % _PID_DIAL <= ((call.last_pid or call.sid) - call.sid) % _PID_DIAL


def without(parts: Iterable[Part], exempt: Sequence[Part]) -> list[Part]:
    return [rest for part in parts if (rest := _rest_of(part, exempt))]


def touched_by(parts: Iterable[Part], others: Sequence[Part]) -> list[Part]:
    return [part for part in parts if _rest_of(part, others) != part]


def _rest_of(part: Part, exempt: Sequence[Part]) -> Part | None:
    for other in exempt:
        # Slurm may take a cancel of one component for a cancel of all.
        if other.row.leader and other.row.leader == part.row.leader and other.id.step is None:
            return None
        if other.row.number == part.row.number and other.id.step in (None, part.id.step):
            if not (tasks := ids.without(part.id.tasks, other.id.tasks)):
                return None
            part = Part(part.row, part.id._replace(tasks=tasks))
    return part


def to_cancel(job: JobId, everything: Sequence[Part], chosen: Sequence[Part]) -> list[Part]:
    """A whole array goes by its own number, which also takes the tasks that start in the meantime."""
    if chosen and set(chosen) == set(everything) and job.local == JobId(chosen[0].row.whole):
        waiting = next((part.row for part in chosen if part.row.state == "PENDING"), chosen[0].row)
        return [Part(waiting, job.local)]
    return list(chosen)


def waves(parts: Iterable[Part]) -> list[list[JobId]]:
    """Dependents come before what they wait for, else an `afterany` job starts.

    scancel works on ten IDs at once, so each depth is a call of its own. Within a call, waiting jobs go first, so that
    none starts on a freed node.
    """
    rows = {part.id: part.row for part in parts}
    present = {row.whole for row in rows.values()}
    depths = _depths({row.whole: present.intersection(row.depends_on) for row in rows.values() if row.depends_on})
    in_order = sorted(rows, key=lambda job: (rows[job].state != "PENDING", -rows[job].number))
    by_depth = grouped(in_order, lambda job: depths.get(rows[job].whole, 0))
    return [by_depth[depth] for depth in sorted(by_depth, reverse=True)]


def _depths(parents: Mapping[int, Collection[int]]) -> dict[int, int]:
    """The length of the longest chain that each job waits for. Jobs behind a cycle count as the deepest."""
    sorter = graphlib.TopologicalSorter(parents)
    with contextlib.suppress(graphlib.CycleError):  # The sorter still gives all that is not behind the cycle.
        sorter.prepare()
    depths = dict.fromkeys(parents, _MOST_WAVES)
    for depth in range(_MOST_WAVES):
        ready = sorter.get_ready()
        depths.update(dict.fromkeys(ready, depth))
        sorter.done(*ready)
    return depths
