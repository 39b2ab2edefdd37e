"""`jobtrack who --job` and `--jobs`: which run each Slurm job belongs to."""

import os
from collections.abc import Collection, Mapping, Sequence

from jobtrack.base import clock, log, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.explain import holders
from jobtrack.explain.holders import LOOK_TIMEOUT, Holder, HoldersFound, Ledgers
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.client import QueuedJob, SlurmError
from jobtrack.kinds.slurm.connect import SlurmConnection
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.jobs import shown_name
from jobtrack.kinds.slurm.matching import Queue
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.run import Run
from jobtrack.linux import users
from jobtrack.linux.mark import short
from jobtrack.reap.lane import plan
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.table import ROWS, SLURM_JOBS

# What a dry run may say of a job that is in the queue. Of two runs that name one job, the earlier here counts.
_CLAIMING_OUTCOMES = (Outcome.SPARED, Outcome.PLANNED, Outcome.REMAINS, Outcome.UNKNOWN)
# By a job's user and number: the run that it may be, and what a dry run says of it. The number 0 stands for any job.
_Claims = Mapping[tuple[int, int], Sequence[tuple[Run, Item]]]


def about(typed: Sequence[str], directories: Directories) -> HoldersFound:
    """Without IDs, it is about the whole queue."""
    try:
        return _about_these(typed, directories) if typed else _about_all(directories)
    except SlurmError as error:
        return HoldersFound([], [f"cannot ask Slurm: {text.masked(str(error))}"])


def _about_these(typed: Sequence[str], directories: Directories) -> HoldersFound:
    asked = [job for one in typed for job in ids.parse_given(one)]
    slurm = SlurmConnection(settings.options(), Deadline(LOOK_TIMEOUT))
    rows = {}
    for job in asked:
        cluster = slurm.target(job.cluster)
        uids = set(slurm.owners([job.number], cluster).values())
        if uids and (parts := Queue(slurm.jobs_of(uids, cluster)).parts(job._replace(step=None))):
            rows[job._replace(cluster=cluster)] = parts[0].row
        elif len(asked) > 1:
            log.warn(f"job {job} is not in the queue")
    return _describe(rows, directories)


def _about_all(directories: Directories) -> HoldersFound:
    """The oldest first. An array, and a heterogeneous job, count as one."""
    found = holders.state_dirs_for_root()
    uids = {os.geteuid(), *(one.user.uid for one in found.state_dirs)}
    queue = Queue(SlurmConnection(settings.options(), Deadline(LOOK_TIMEOUT)).jobs_of(uids, ""))
    # Of an array that has begun, a task that has nodes says more than those that wait.
    in_order = sorted(queue.rows, key=lambda row: (row.submitted, row.whole, bool(row.nodes)))
    listed, problems = _describe({JobId(row.whole): row for row in in_order}, directories)
    return HoldersFound(listed, [*problems, *(f"{one.id} {one.detail}" for one in found.problems)])


def next_steps(listed: Sequence[Holder]) -> list[tuple[str, str]]:
    """For a whole queue. Nobody has asked about a live job there, so no command ends one."""
    abandoned = [holder for holder in listed if holder.is_abandoned]
    unclaimed = [holder for holder in listed if not holder.owner and holder.item.outcome is not Outcome.SPARED]
    if abandoned or unclaimed or not listed:
        return holders.next_steps(abandoned or unclaimed, "")
    return [
        ("jobtrack status --all-users" if os.geteuid() == 0 else "jobtrack status", "no job is seen to be abandoned")
    ]


def _describe(rows: Mapping[JobId, QueuedJob], directories: Directories) -> HoldersFound:
    """The ledgers are read after the queue, so that they have what was submitted a moment ago."""
    uids = {row.uid for row in rows.values()}
    ledgers = Ledgers(uids, directories)
    claims = _claims(uids, ledgers)
    listed = [_holder(job, row, claims, ledgers) for job, row in rows.items()]
    unknown = (one.item.detail for one in listed if one.item.outcome is Outcome.UNKNOWN)
    return HoldersFound(listed, list(dict.fromkeys(unknown)))


def _claims(uids: Collection[int], ledgers: Ledgers) -> _Claims:
    """By the same look as a reap's, so a record of an earlier job with the same ID does not count."""
    found = []
    for scene in ledgers.scenes:
        runs = {run.id: run for run in scene.runs if run.uid in uids and run.is_recorded and run.may_have_jobs}
        request = ledgers.request()._replace(options=settings.options(dry_run=True))
        things = plan(ROWS[SLURM_JOBS], scene._replace(runs=list(runs.values())), request) if runs else []
        found += [(runs[one.item.run], one.item) for one in things if one.item.outcome in _CLAIMING_OUTCOMES]
    return grouped(found, lambda claim: (claim[0].uid, ids.number_in(claim[1].id)))


def _holder(job: JobId, row: QueuedJob, claims: _Claims, ledgers: Ledgers) -> Holder:
    command = text.columns(shown_name(row.name), row.state, row.nodes and f"on {row.nodes}")
    holder = Holder(
        Item(ItemKind.JOB, str(job), Outcome.UNTRACKED, Evidence.NONE, command=command),
        users.name_of(row.uid),
        age=round(clock.now() - row.submitted, 1),
        uid=row.uid,
        directory=text.without_secrets(row.directory),
    )
    named = (claim for number in (row.whole, row.number) for claim in claims.get((row.uid, number), ()))
    its = [(run, item) for run, item in named if ids.parse(item.id).cluster == job.cluster]
    if proved := [(run, item) for run, item in its if item.outcome is not Outcome.UNKNOWN]:
        run, item = min(proved, key=lambda claim: _CLAIMING_OUTCOMES.index(claim[1].outcome))
        return holder.of_run(
            ledgers.owner(run), item._replace(detail=Outcome.SPARED.value) if item.outcome is Outcome.SPARED else item
        )
    if _was_spared(row, ledgers):
        return holder.with_outcome(Outcome.SPARED, Outcome.SPARED.value)
    doubts = [f"nothing proves or rules out that it is run {short(run.id)}'s" for run, _ in its]
    doubts += [item.detail for _, item in claims.get((row.uid, 0), ())]
    if reason := ledgers.why_unread(row.uid) or next(iter(doubts), ""):
        return holder.with_outcome(Outcome.UNKNOWN, f"cannot tell whose it is: {reason}")
    return holder


def _was_spared(row: QueuedJob, ledgers: Ledgers) -> bool:
    """By a run that has been reaped since."""
    spares = (spare for scene in ledgers.scenes for spare in scene.ledger.plainly_spared)
    earliest = row.submitted - settings.CLOCK_SKEW.read()
    return any((uid, job.number) == (row.uid, row.whole) and time >= earliest for uid, job, time in spares)
