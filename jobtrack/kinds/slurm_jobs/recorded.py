"""Reads from the ledger which jobs to look for."""

from collections.abc import Iterable
from typing import NamedTuple

from jobtrack.ledger.records import Job
from jobtrack.ledger.run import Origin, Run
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

    def merged_with(self, again: "RecordedJob") -> "RecordedJob":
        """The latest record of an ID dates it, but the earliest knows best which test submitted it.

        An ID that someone has also recorded by hand no longer has to come from the sbatch that printed it.
        """
        return self._replace(time=max(self.time, again.time), sid=again.sid if self.sid else 0)


def jobs_of(runs: Iterable[Run]) -> tuple[list[RecordedJob], list[Item]]:
    """The jobs of these runs, and an unknown item for each record whose ID cannot be read."""
    jobs, malformed = [], []
    for run in runs:
        for record in run.all(Job):
            if job_id := ids.from_record(record.id, record.cluster):
                evidence = _evidence(run, record)
                jobs.append(RecordedJob(run, job_id, record.time, evidence, record.label, record.sid, record.since))
            else:
                malformed.append(unknown(run, record.id[:60], Evidence.RECORDED, "not a job ID"))
    return jobs, malformed


def unknown(run: Run, job: str, evidence: Evidence, detail: str) -> Item:
    return Item(kind=ItemKind.JOB, id=job, outcome=Outcome.UNKNOWN, evidence=evidence, run=run.id, detail=detail)


def _evidence(run: Run, record: Job) -> Evidence:
    if run.origin is Origin.JOBS_FILE:
        return Evidence.JOBS_FILE
    return Evidence.CAPTURED if record.sid else Evidence.RECORDED
