"""`jobtrack who --job`: whose is this Slurm job."""

from jobtrack.base import clock, settings, text
from jobtrack.base.deadline import Deadline
from jobtrack.explain.holders import Answer, Holder
from jobtrack.explain.ledgers import LOOK_TIMEOUT, Ledgers
from jobtrack.kinds.owned import SPARED_ON_REQUEST
from jobtrack.kinds.slurm_jobs.jobs import shown_name
from jobtrack.kinds.slurm_jobs.kind import SlurmJobs
from jobtrack.kinds.slurm_jobs.matching import Queue
from jobtrack.ledger.journal import Directories
from jobtrack.linux import users
from jobtrack.results import Evidence, ItemKind, Outcome
from jobtrack.slurm.client import QueuedJob, SlurmError
from jobtrack.slurm.connect import Connection
from jobtrack.slurm.ids import JobId


def about_job(job: JobId, directories: Directories) -> Answer:
    try:
        row = _in_queue(job)
    except SlurmError as error:
        return Answer([], [f"cannot ask Slurm: {text.masked(str(error))}"])
    if not row:
        return Answer([])
    holder = Holder(
        id=str(job),
        outcome=Outcome.UNTRACKED,
        evidence=Evidence.NONE,
        kind=ItemKind.JOB,
        command=text.columns(shown_name(row.name), row.state, row.nodes and f"on {row.nodes}"),
        user=users.name_of(row.uid),
        age=round(clock.now() - row.submitted, 1),
        uid=row.uid,
    )
    return Answer([_with_run(holder, row, Ledgers([row.uid], directories))])


def _in_queue(job: JobId) -> QueuedJob | None:
    slurm = Connection(settings.options(), Deadline(LOOK_TIMEOUT))
    cluster = slurm.target(job.cluster)
    uids = set(slurm.owners([job.number], cluster).values())
    parts = Queue(slurm.jobs_of(uids, cluster, glance=False)).parts(job._replace(step=None)) if uids else []
    return parts[0].row if parts else None


def _with_run(holder: Holder, row: QueuedJob, ledgers: Ledgers) -> Holder:
    """By the same look as a reap's, so a record of an earlier job with this ID does not count."""
    for scene in ledgers.scenes[::-1]:
        runs = [run for run in scene.runs if run.uid == row.uid and run.is_recorded and run.may_have_jobs]
        if not runs:
            continue
        request = ledgers.request()._replace(options=settings.options(dry_run=True))
        for thing in SlurmJobs(request).look(scene._replace(runs=runs), request.deadline).things:
            job, item = thing.handle and thing.handle.job, thing.item
            is_this_job = job and job.recorded.id.number in (row.whole, row.number)
            if is_this_job and item.outcome in (Outcome.PLANNED, Outcome.SPARED):
                why_left = SPARED_ON_REQUEST if item.outcome is Outcome.SPARED else ""
                return holder.of_run(ledgers.owner(job.recorded.run), item, why_left)
    is_out_of_reach = ledgers.view.uid not in (0, row.uid)
    return holder._replace(detail="that user's ledger may not be in reach" if is_out_of_reach else "")
