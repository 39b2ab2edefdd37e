"""Reads from the ledger which jobs to look for, and which to leave."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.ledger.records import Job, Session
from jobtrack.ledger.run import Origin, Run
from jobtrack.results import Evidence, Item, ItemKind, Outcome

# A user, and the SLURM_JOB_ID of one of their jobs.
Allocation = tuple[int, str]


class Spare(NamedTuple):
    # The run whose journal says so. It speaks for its own user.
    run: Run
    job: JobId
    time: float


def spares_of(runs: Iterable[Run]) -> list[Spare]:
    records = [(run, spared) for run in runs for spared in run.spares(ItemKind.JOB)]
    return [Spare(run, job, spared.time) for run, spared in records if (job := ids.from_record(spared.id))]


def spared_allocations(runs: Collection[Run]) -> set[Allocation]:
    """The spared jobs that some of these runs were recorded in."""
    pairs = ((run, spare) for spare in spares_of(runs) for run in runs if run.uid == spare.run.uid)
    return {(run.uid, run.opened.slurm_job) for run, spare in pairs if _ran_in(run, spare.job)}


def is_spared_with_its_job(spared: Collection[Allocation], run: Run) -> bool:
    """Whether the run was started by another, inside one of these jobs. It is then spared with its job."""
    return bool(run.opened.parent) and (run.uid, run.opened.slurm_job) in spared


def _ran_in(run: Run, job: JobId) -> bool:
    return is_in(job, (run.opened.slurm_job, run.opened.slurm_alias, *run.opened.slurm_components))


def is_in(job: JobId, names: Iterable[str]) -> bool:
    """For something whose variables give its allocation these names. They do not tell one step from another."""
    own_ids = filter(None, map(ids.from_record, names)) if job.step is None else ()
    return any(own.number == job.number and (not job.tasks or ids.common(job.tasks, own.tasks)) for own in own_ids)


class RecordedJob(NamedTuple):
    """A job that a run lays claim to."""

    run: Run
    id: JobId
    time: float
    evidence: Evidence
    label: int = 0
    # The record of the sbatch that printed the ID, with its session and its start.
    call: Job | None = None
    # When it was first recorded, and when somebody last named it to record-job.
    first: float = 0
    typed: float = 0
    # An earlier reap has settled it.
    seen_gone: bool = False
    # If the ID is known only from a command's output: when the run began.
    not_before: float = 0

    @property
    def is_weak(self) -> bool:
        """Anyone can write down any ID."""
        return self.evidence in (Evidence.RECORDED, Evidence.JOBS_FILE)

    @property
    def is_only_listed(self) -> bool:
        """Only a jobs.txt has it."""
        return self.is_weak and not self.typed

    @property
    def sessions_repeat(self) -> bool:
        """As in a container. With a Slurm of its own, both a job's ID and its session then come again."""
        return any(session.repeats for session in self.run.all(Session)[:1])

    def overrules(self, spare: Spare) -> bool:
        """A later record-job does. But a run may spare a job before it records it, and still means the spare."""
        is_spared_ahead = spare.run.family == self.run.family and spare.time < self.first
        return self.typed > spare.time and not is_spared_ahead

    def merged_with(self, again: "RecordedJob") -> "RecordedJob":
        """The latest record of an ID dates it, but the earliest knows best which test submitted it.

        An ID that someone has also recorded by hand no longer has to come from the sbatch that printed it.
        """
        if self.seen_gone != again.seen_gone:
            return again if self.seen_gone else self
        return self._replace(
            time=max(self.time, again.time),
            evidence=again.evidence if self.is_weak and not again.is_weak else self.evidence,
            call=again.call if self.call else None,
            first=min(self.first, again.first),
            typed=max(self.typed, again.typed),
            not_before=min(self.not_before, again.not_before),
        )


def jobs_of(runs: Iterable[Run]) -> tuple[list[RecordedJob], list[Item]]:
    """The jobs of these runs, and an unknown item for each record whose ID cannot be read."""
    jobs, malformed = [], []
    for run in runs:
        for record in run.all(Job):
            if job_id := ids.from_record(record.id, record.cluster):
                jobs.append(_recorded(run, job_id, record))
            else:
                malformed.append(unknown(run, record.id[:60], Evidence.RECORDED, "not a job ID"))
    return jobs, malformed


def _recorded(run: Run, job_id: JobId, record: Job) -> RecordedJob:
    evidence = Evidence.CAPTURED if record.sid else Evidence.RECORDED
    if run.origin is Origin.JOBS_FILE:
        evidence = Evidence.JOBS_FILE
    is_typed = evidence is Evidence.RECORDED and not record.since
    return RecordedJob(
        run=run,
        id=job_id,
        time=record.time,
        evidence=evidence,
        label=record.label,
        call=record if record.sid else None,
        first=record.time,
        typed=record.time if is_typed else 0,
        seen_gone=run.is_settled(record),
        not_before=_start_of(run, record),
    )


def _start_of(run: Run, record: Job) -> float:
    """0 for an ID that did not come from a command's output."""
    start = record.since if record.sid else record.not_before
    # Such a run stands for a directory or a host, so its first record may be of any age.
    if run.has_no_root and not run.ci:
        return start
    return min(start, run.opened.time)


def unknown(run: Run, job: str, evidence: Evidence, detail: str) -> Item:
    return Item(kind=ItemKind.JOB, id=job, outcome=Outcome.UNKNOWN, evidence=evidence, run=run.id, detail=detail)
