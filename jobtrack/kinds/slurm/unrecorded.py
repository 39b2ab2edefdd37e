"""Searches one cluster's queue for the jobs that no journal names.

Among them are those that a run's own jobs submit around the stand-ins, as when a login shell has reset PATH.
Each step of a job has a session of its own on its node, and its slurmstepd is in it, with the job's ID in its title.
So while a job runs, its sessions can be read there. A job from one of them is the run's.
"""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from jobtrack.base import clock, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.slurm import ids, sessions
from jobtrack.kinds.slurm.cli_backend import CommandClient
from jobtrack.kinds.slurm.client import QueuedJob, SlurmError
from jobtrack.kinds.slurm.connect import SlurmConnection
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.jobs import TrackedJob, shown_name
from jobtrack.kinds.slurm.recorded import RecordedJob, spares_of
from jobtrack.kinds.slurm.sessions import Window, same_host
from jobtrack.ledger.records import JOB_SESSION, Job, Reaped, Session
from jobtrack.ledger.run import Run
from jobtrack.linux import place, procfs
from jobtrack.reap.interface import Scene
from jobtrack.results import Evidence, Item, ItemKind, Outcome

_PROBE_TIMEOUT = 5.0
_MOST_PROBES = 32


class Parent(NamedTuple):
    """A job of the run that has started."""

    job: RecordedJob
    row: QueuedJob


class Unrecorded:
    def __init__(self, cluster: str, slurm: SlurmConnection, options: Options) -> None:
        # As of the last look: the jobs that may be a run's, and are left.
        self.doubtful: dict[tuple[int, JobId], Item] = {}
        self._cluster = cluster
        self._slurm = slurm
        self._options = options
        # Each job and host that this reap has asked about.
        self._probed: set[tuple[int, str]] = set()

    def by_session(
        self, rows: Sequence[QueuedJob], windows: Sequence[Window], tracked: Collection[tuple[int, JobId]], scene: Scene
    ) -> Iterator[RecordedJob]:
        """Those that a session proves to be a run's. Each look begins with this."""
        self.doubtful = {}
        others, skew = scene.other_runs(), self._options.clock_skew
        leads = list(sessions.leads(rows, windows, others, skew))
        has_new_job = any(not lead.doubts and (lead.row.uid, self._id_of(lead.row)) not in tracked for lead in leads)
        if has_new_job and not self._options.dry_run:
            # The queue is newer than the scene's ledger. A run with the same session ID may have submitted since.
            others += scene._replace(ledger=scene.ledger.again(self._slurm.deadline)).other_runs()
            leads = list(sessions.leads(rows, windows, others, skew))
        for window, row, doubts in leads:
            if doubts:
                outcome = Outcome.UNKNOWN if len(doubts) == 1 else Outcome.UNTRACKED
                self._doubt(window.run, row, doubts[0], outcome, Evidence.SESSION)
            else:
                yield RecordedJob(window.run, self._id_of(row), row.submitted, Evidence.SESSION, window.session.label)

    def look_further(
        self, searched: Sequence[Run], jobs: Sequence[TrackedJob], rows: Sequence[QueuedJob], scene: Scene
    ) -> list[tuple[Run, Session]]:
        """Among the jobs that no run claims. `searched` are the runs whose processes can submit no more.

        Returns the sessions of the running jobs, which can be read only before those are cancelled.
        """
        unclaimed = _unclaimed(rows, {job.recorded.id.number for job in jobs}, scene.all_runs())
        found = self._new_sessions([] if self._cluster else _running(jobs), unclaimed)
        for run in searched:
            self._doubt_those_of_its_time(run, unclaimed)
        if unclaimed:
            self._doubt_those_from_nodes(searched, jobs, unclaimed)
        return found

    def _new_sessions(self, parents: Sequence[Parent], unclaimed: Sequence[QueuedJob]) -> list[tuple[Run, Session]]:
        """Those on this host, and on any node from which a job has come that no run knows of."""
        here, login, deadline = place.hostname(), self._slurm.login, self._slurm.deadline
        local = [] if login else [parent for parent in parents if (parent.row.number, here) not in self._probed]
        self._probed.update((parent.row.number, here) for parent in local)
        unasked = (parent for parent in parents if (parent.row.number, parent.row.batch_host) not in self._probed)
        asks_all = login and not self._options.dry_run  # No stand-in there hears of a job's last submission.
        suspected = (one for one in unasked if asks_all or any(_came_from_node_of(one.row, row) for row in unclaimed))
        remote = list(suspected)[:_MOST_PROBES]
        self._probed.update((parent.row.number, parent.row.batch_host) for parent in remote)

        probe = partial(
            _steps_on_node, login or CommandClient(), deadline.within(min(_PROBE_TIMEOUT, deadline.left / 4))
        )
        at_once = 1 if login else _MOST_PROBES  # A login host has one connection.
        listings = thread.for_each(probe, [parent.row for parent in remote], at_once, deadline)
        listing = _local_steps() if local else ""
        entries = [entry for parent in local for entry in _sessions_of(parent, here, listing)]
        for parent in remote:
            entries += _sessions_of(parent, parent.row.batch_host, listings.get(parent.row, ""))
        return entries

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
        self, runs: Sequence[Run], tracked: Sequence[TrackedJob], unclaimed: Sequence[QueuedJob]
    ) -> None:
        keys = {run.key for run in runs}
        jobs = [job for job in tracked if job.recorded.run.key in keys]
        parents = _running(jobs)
        cancelled = {job.recorded.id for job in jobs if job.attempts}
        if any(job.is_gone and job.recorded.id.number < unclaimed[-1].whole for job in jobs):
            over = {job.recorded.id.number: job.recorded for job in jobs if job.is_gone}
            remembered = self._slurm.jobs_of({run.uid for run in runs}, self._cluster, ended=True)
            parents += [Parent(over[row.whole], row) for row in remembered if row.whole in over]
        for parent, row in _probable_children(parents, unclaimed, runs, is_local=not self._slurm.login):
            # On a node that is also the login host, every job comes from there. Only a cancelled job's are doubted.
            if not self._slurm.login or parent.job.id in cancelled or row.submit_host != parent.row.submit_host:
                reason = f"it came from the node of the run's job {parent.row.id}, while that ran"
                self._doubt(parent.job.run, row, reason)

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


def _running(jobs: Iterable[TrackedJob]) -> list[Parent]:
    parents = (Parent(job.recorded, part.row) for job in jobs for part in job.wanted)
    return [parent for parent in parents if parent.row.batch_host and parent.row.state != "PENDING"]


def _probable_children(
    parents: Sequence[Parent], unclaimed: Sequence[QueuedJob], runs: Iterable[Run], *, is_local: bool
) -> Iterator[tuple[Parent, QueuedJob]]:
    """For the jobs whose sessions could not be read, mostly because they were over. It gives no proof."""
    read = [session for run in runs for session in run.all(Session) if session.job]
    live_sessions = cache(_live_sessions_on_a_node)  # It reads all of /proc, and is seldom needed.

    def may_have_submitted(job: QueuedJob, row: QueuedJob) -> bool:
        in_time = job.started <= row.submitted <= (job.ended or row.submitted)
        if not job.batch_host or row.whole <= job.whole or not in_time:
            return False
        if any(session.job == job.number and same_host(row.submit_host, session.host) for session in read):
            return False
        if not is_local or not same_host(row.submit_host, place.hostname()):
            return same_host(row.submit_host, job.batch_host)
        # A node's name need not be its host's. But a session that outlives the job is not the job's.
        return (live := live_sessions()) is not None and row.session not in live

    for row in unclaimed:
        if parent := next((parent for parent in parents if may_have_submitted(parent.row, row)), None):
            yield parent, row


def _live_sessions_on_a_node() -> set[int] | None:
    """None when this host is no node."""
    processes = list(procfs.everyone())
    return {one.session for one in processes} if any(one.name == "slurmd" for one in processes) else None


def _came_from_node_of(job: QueuedJob, row: QueuedJob) -> bool:
    return row.submitted >= job.started and same_host(row.submit_host, job.batch_host)


def _sessions_of(parent: Parent, host: str, listing: str) -> list[tuple[Run, Session]]:
    """`listing` has the session and the title of each slurmstepd on that host."""
    job = parent.row
    session = Session(clock.now(), host, 0, JOB_SESSION, label=parent.job.label, job=job.number, since=job.started)
    sids = re.findall(rf"^ *(\d+) +slurmstepd: \[{job.number}\.", listing, re.MULTILINE)
    return [(parent.job.run, session._replace(sid=int(sid))) for sid in sids]


def _local_steps() -> str:
    steps = (process for process in procfs.everyone() if process.name.startswith("slurmstepd"))
    return "\n".join(f"{process.session} {' '.join(procfs.argv(process))}" for process in steps)


def _steps_on_node(client: CommandClient, timeout: Deadline, job: QueuedJob) -> str:
    listing = ["ps", "-C", "slurmstepd", "-o", "sid=", "-o", "args="]
    try:
        return os.fsdecode(client.run_on_node(str(job.allocation), job.batch_host, listing, timeout).output)
    except SlurmError:
        return ""
