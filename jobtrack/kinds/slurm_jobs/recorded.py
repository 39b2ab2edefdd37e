"""Reads from the ledger which jobs to look for, and which to leave."""

from collections.abc import Collection, Iterable

from jobtrack.base.errors import WrongCall
from jobtrack.kinds.slurm_jobs.matching import RecordedJob
from jobtrack.ledger.records import Job, Spared
from jobtrack.ledger.run import Origin, Run
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId


def parsed(text: str, cluster: str = "") -> JobId | None:
    """None for what no release would have written."""
    try:
        job = ids.parse(text)
    except WrongCall:
        return None
    if cluster and not ids.is_cluster(cluster):
        return None
    return job._replace(cluster=cluster) if cluster else job


def recorded(runs: Iterable[Run]) -> tuple[list[RecordedJob], list[tuple[Run, str]]]:
    """The jobs of these runs, and the IDs among their records that cannot be read."""
    wants, malformed = [], []
    for run in runs:
        for job in run.all(Job):
            if job_id := parsed(job.id, job.cluster):
                plain = run.origin is Origin.JOBS_FILE
                evidence = run.evidence if plain else "captured" if job.sid else "recorded"
                wants.append(RecordedJob(run, job_id, job.time, evidence, job.label, job.sid, job.since))
            else:
                malformed.append((run, job.id[:60]))
    return wants, malformed


def spared(runs: Iterable[Run]) -> list[tuple[int, JobId]]:
    """With the user whose record says so."""
    return [(run.uid, job) for run in runs for one in run.all(Spared) if one.job and (job := parsed(one.job))]


def spared_allocations(runs: Collection[Run]) -> set[tuple[int, str]]:
    """The users and the SLURM_JOB_IDs of the spared jobs that some of these runs were recorded in."""
    asked = spared(runs)
    return {
        (run.uid, run.opened.slurm_job)
        for run in runs
        for inside in (parsed(run.opened.slurm_job), parsed(run.opened.slurm_alias))
        for uid, job in (asked if inside else ())
        if inside and uid == run.uid and job.number == inside.number and job.step is None
        if not job.tasks or ids.common(job.tasks, inside.tasks)
    }
