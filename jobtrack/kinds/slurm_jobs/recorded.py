"""Reads from the ledger which jobs to look for."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jobtrack.ledger.records import Job
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.spared_jobs import Spare
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId


class RecordedJob(NamedTuple):
    """A job that a run lays claim to."""

    run: Run
    id: JobId
    time: float
    evidence: Evidence
    label: int = 0
    # The session and the start of the sbatch that printed the ID.
    sid: int = 0
    since: float = 0
    last_pid: int = 0
    # When it was first recorded, and when somebody last named it to record-job.
    first: float = 0
    typed: float = 0
    # An earlier reap has settled it.
    seen_gone: bool = False

    @property
    def is_weak(self) -> bool:
        """Anyone can write down any ID."""
        return self.evidence in (Evidence.RECORDED, Evidence.JOBS_FILE)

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
        call = again if self.sid else self
        return self._replace(
            time=max(self.time, again.time),
            evidence=again.evidence if self.is_weak and not again.is_weak else self.evidence,
            sid=call.sid,
            since=call.since,
            last_pid=call.last_pid,
            first=min(self.first, again.first),
            typed=max(self.typed, again.typed),
        )


def jobs_of(runs: Iterable[Run], address: Callable[[str], str] | None = None) -> tuple[list[RecordedJob], list[Item]]:
    """The jobs of these runs, and an unknown item for each record whose ID cannot be read.

    `address` gives the name by which each job's cluster is called from here.
    """
    jobs, malformed = [], []
    for run in runs:
        for record in run.all(Job):
            if not (job_id := ids.from_record(record.id, record.cluster)):
                malformed.append(unknown(run, record.id[:60], Evidence.RECORDED, "not a job ID"))
                continue
            if address:
                job_id = job_id.on(address(job_id.cluster))
            jobs.append(_recorded(run, job_id, record))
    return jobs, malformed


def _recorded(run: Run, job_id: JobId, record: Job) -> RecordedJob:
    evidence = _evidence(run, record)
    is_typed = evidence is Evidence.RECORDED and not record.since
    return RecordedJob(
        run=run,
        id=job_id,
        time=record.time,
        evidence=evidence,
        label=record.label,
        sid=record.sid,
        since=record.since,
        last_pid=record.last_pid,
        first=record.time,
        typed=record.time if is_typed else 0,
        seen_gone=record in run.jobs_seen_gone,
    )


def unknown(run: Run, job: str, evidence: Evidence, detail: str) -> Item:
    return Item(kind=ItemKind.JOB, id=job, outcome=Outcome.UNKNOWN, evidence=evidence, run=run.id, detail=detail)


def _evidence(run: Run, record: Job) -> Evidence:
    if run.origin is Origin.JOBS_FILE:
        return Evidence.JOBS_FILE
    return Evidence.CAPTURED if record.sid else Evidence.RECORDED
