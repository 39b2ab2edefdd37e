"""Slurm jobs as a kind: lists the queue, matches it with the ledger, cancels, and watches the jobs leave."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence

from jobtrack.base import settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.groups import grouped
from jobtrack.kinds.slurm import config, ids, matching, sessions
from jobtrack.kinds.slurm.cli_backend import CommandClient
from jobtrack.kinds.slurm.client import SlurmAbsent, SlurmError, SlurmNotCalled
from jobtrack.kinds.slurm.connect import SlurmConnection, connect
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.jobs import Cancel, SpecialParts, TrackedJob
from jobtrack.kinds.slurm.matching import Part, Queue
from jobtrack.kinds.slurm.recorded import RecordedJob, jobs_of, spares_of, unknown
from jobtrack.kinds.slurm.sessions import OtherClaims, Window
from jobtrack.kinds.slurm.unrecorded import Unrecorded
from jobtrack.ledger.records import Session
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import search_path
from jobtrack.reap.interface import Kind, Look, Request, Scene, told
from jobtrack.results import UNRECORDED, Evidence, Health, Item, Outcome, Status
from jobtrack.rules.permission import Permit, State
from jobtrack.table import PROCESSES, SLURM_JOBS

_MOST_OWNERS_ASKED = 10_000
_RETRY_PAUSE, _LONGEST_RETRY_PAUSE = 0.05, 1.0


class Query:
    """What one look wants to know of one cluster."""

    def __init__(self) -> None:
        self.uids: set[int] = set()
        self.jobs: list[TrackedJob] = []
        # Sessions that may have submitted a job which nobody recorded.
        self.windows: list[Window] = []
        # The runs whose unrecorded jobs are looked for here.
        self.searched: list[Run] = []
        # Jobs that other kinds' things are inside, by the name that those give them.
        self.hosts: dict[str, JobId] = {}

    @property
    def is_precaution(self) -> bool:
        """No run is known to have submitted anything there."""
        if self.jobs or self.hosts or any(run.condition.is_damaged for run in self.searched):
            return False
        return all(window.session.kind in sessions.OF_A_WHOLE_RUN for window in self.windows)


class SlurmJobs(Kind):
    def __init__(self, request: Request, login: CommandClient | None = None) -> None:
        super().__init__(request)
        self._slurm = SlurmConnection(request.options, request.deadline, login)
        # Both by user and ID. The ID's cluster is empty for the local one.
        self._jobs: dict[tuple[int, JobId], TrackedJob] = {}
        self._unrecorded: dict[str, Unrecorded] = {}
        # By the ID of each run whose unrecorded jobs could not be looked for.
        self._unsearched: dict[str, Item] = {}
        self._hosts: dict[str, Outcome | None] = {}
        # By the own number of each job that may be cancelled. It differs from the item's ID for an array's task.
        self._item_ids: dict[str, str] = {}
        self._searches = 0

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        self._slurm.deadline = deadline
        self._unsearched = {}
        runs = () if self._request.policy.this_host_only else scene.runs
        recorded, malformed = jobs_of(runs)
        for job in recorded:
            as_called_from_here = job.id._replace(cluster=self._slurm.target(job.id.cluster))
            self._track(job._replace(id=as_called_from_here), scene)
        # While a run's processes live, they may go on submitting from their sessions.
        searched = [] if PROCESSES in scene.in_turn else list(filter(_may_have_unrecorded_jobs, runs))
        seen: list[Entry] = []
        for cluster, query in self._queries(scene, searched).items():
            try:
                seen += self._look_at(cluster, query, scene)
            except SlurmError as error:
                self._could_not_look(query, error)
        findings = [finding for job in self._jobs.values() for finding in job.findings()]
        doubtful = (one for unrecorded in self._unrecorded.values() for one in unrecorded.doubtful.values())
        findings += map(told, (*malformed, *doubtful, *self._unsearched.values()))
        self._searches += bool(searched)
        # An sbatch that was killed in flight may land after the first search.
        may_land_late = self._searches == 1 and bool(searched) and PROCESSES in scene.have_ended
        # The end of the processes' turn brings another look. Polling before that would only load the controller.
        awaits_a_job = PROCESSES not in scene.in_turn and any(one.state is State.LEAVING for one in findings)
        return Look(findings, may_land_late or awaits_a_job, dict(self._hosts), dict(self._item_ids), seen)

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> None:
        self._slurm.deadline = deadline
        due = (finding.handle for (finding,) in permits if not finding.last)
        for cluster, cancels in grouped(due, lambda cancel: cancel.job.recorded.id.cluster).items():
            self._cancel(cluster, cancels)
        if own := [part.id for (finding,) in permits if finding.last for part in finding.handle.parts]:
            self._cancel_own_job(own)

    def _track(self, job: RecordedJob, scene: Scene) -> TrackedJob:
        key = job.run.uid, job.id
        if key in self._jobs:
            self._jobs[key].recorded = self._jobs[key].recorded.merged_with(job)
        else:
            self._jobs[key] = TrackedJob(job, scene.ledger.test_name(job.run, job.label), self._request)
        return self._jobs[key]

    def _queries(self, scene: Scene, searched: Sequence[Run]) -> dict[str, Query]:
        queries: dict[str, Query] = defaultdict(Query)
        for (uid, job_id), job in self._jobs.items():
            queries[job_id.cluster].uids.add(uid)
            queries[job_id.cluster].jobs.append(job)
        for run in searched:
            for window in sessions.windows(run, root_lives=self._request.view.root_lives(run)):
                query = queries[self._slurm.target(window.session.cluster)]
                query.uids.add(run.uid)
                query.windows.append(window)
            if run.condition.is_damaged:
                queries[""].uids.add(run.uid)
        for query in queries.values():
            query.searched = [run for run in searched if run.uid in query.uids]
        for name, run_id in {(name, guest.run) for name, guest in scene.guests_of(SLURM_JOBS)}:
            if self._hosts.get(name) is not Outcome.GONE and (host := ids.from_record(name)):
                query = queries[self._slurm.target(host.cluster)]
                query.uids.update(run.uid for run in scene.runs if run.id == run_id)
                query.hosts[name] = host
        return queries

    def _look_at(self, cluster: str, query: Query, scene: Scene) -> list[Entry]:
        with_steps = any(job.recorded.id.step is not None for job in query.jobs)
        rows = self._slurm.jobs_of(query.uids, cluster, glance=query.is_precaution and not self._slurm.login)
        queue = Queue(rows, self._slurm.steps_of(query.uids, cluster) if with_steps else ())
        unrecorded = self._unrecorded.setdefault(cluster, Unrecorded(cluster, self._slurm, self._request.options))
        unseen = [job for job in query.jobs if not job.was_looked_for and not job.recorded.seen_gone]
        self._name_other_users_jobs(cluster, [job for job in unseen if not queue.parts(job.recorded.id)], scene)
        found = unrecorded.by_session(queue.rows, query.windows, self._jobs, scene)
        query.jobs += (self._track(job, scene) for job in found if (job.run.uid, job.id) not in self._jobs)
        special = {uid: self._special_parts(uid, cluster, queue, scene) for uid in query.uids}
        for job in query.jobs:
            job.look_in(queue, special[job.recorded.run.uid])
        self._item_ids |= {str(part.row.number): job.finding.item.id for job in query.jobs for part in job.listed}
        spared = [part.row for some in special.values() for _, part in some.spared]
        sessions_of_jobs = unrecorded.look_further(query.searched, query.jobs, queue.rows, scene)
        # A job's successor has to be found before the job is cancelled, or else it starts.
        if any(row.session == session.sid for _, session in sessions_of_jobs for row in queue.rows):
            query.windows += (Window(run, session, math.inf, open_ended=False) for run, session in sessions_of_jobs)
            return [*sessions_of_jobs, *self._look_at(cluster, query, scene)]
        unrecorded.drop_settled(spared, self._jobs)
        outcomes: dict[int, Outcome | None] = {part.row.number: None for job in query.jobs for part in job.listed}
        outcomes |= {row.allocation: Outcome.SPARED for row in spared}
        outcomes |= {part.row.number: job.outcome_for_guests for job in query.jobs for part in job.wanted}
        for name, host in query.hosts.items():
            is_gone = queue.is_leaving_or_gone(host.number)
            self._hosts[name] = Outcome.GONE if is_gone else outcomes.get(host.number, Outcome.REMAINS)
            self._item_ids[name] = self._item_ids.get(str(host.number), str(host.number))
        return list(sessions_of_jobs)

    def _could_not_look(self, query: Query, error: SlurmError) -> None:
        reason = text.masked(str(error))
        for job in query.jobs:
            job.could_not_look(reason)
        # Where the run itself had no Slurm configuration, nothing can have been submitted.
        windows = [window for window in query.windows if window.session.cluster or not isinstance(error, SlurmAbsent)]
        damaged = [run for run in query.searched if run.condition.is_damaged and not isinstance(error, SlurmAbsent)]
        for run in (*(window.run for window in windows), *damaged):
            unsearched = unknown(run, UNRECORDED, Evidence.SESSION, f"cannot look for them: {reason}")
            self._unsearched.setdefault(run.id, unsearched._replace(worth_retrying=True))

    def _special_parts(self, uid: int, cluster: str, queue: Queue, scene: Scene) -> SpecialParts:
        def is_on_cluster(name: str) -> bool:
            return self._slurm.target(name) == cluster

        def parts_of(owner: int, job: JobId) -> list[Part]:
            return queue.parts(job) if owner == uid and is_on_cluster(job.cluster) else []

        spares = spares_of(scene.ledger.runs.values())
        has_bare_lines = any(run.origin is Origin.JOBS_FILE for run in scene.runs)
        plain_spares = scene.ledger.plainly_spared if has_bare_lines else []
        return SpecialParts(
            spared=[(spare, part) for spare in spares for part in parts_of(spare.run.uid, spare.job)],
            plainly_spared=[
                part
                for owner, job, time in plain_spares
                for part in parts_of(owner, job)
                if part.row.restarts or part.row.submitted <= time + self._request.options.clock_skew
            ],
            own=[] if cluster else queue.allocations([config.own_job()]),
            hosting=queue.allocations({run.opened.slurm_job for run in scene.runs}),
            claims=OtherClaims(scene, is_on_cluster, self._request.options.clock_skew),
        )

    def _name_other_users_jobs(self, cluster: str, missing: Sequence[TrackedJob], scene: Scene) -> None:
        """A job that is not among its user's may still be the run's, as after `sudo sbatch`."""
        spared = {spare.job.number for spare in spares_of(scene.all_runs())}
        asked = sorted({job.recorded.id.number for job in missing} - spared)[-_MOST_OWNERS_ASKED:]
        owners = self._slurm.owners(asked, cluster) if asked else {}
        for job in missing:
            job.is_another_users = owners.get(job.recorded.id.number) not in (None, job.recorded.run.uid)

    def _cancel(self, cluster: str, cancels: Sequence[Cancel]) -> None:
        attempt = 1 + max(cancel.job.attempts for cancel in cancels)
        time.sleep(min(_RETRY_PAUSE * (attempt - 1), _LONGEST_RETRY_PAUSE, self._slurm.deadline.left))
        error = ""
        for wave in matching.waves(part for cancel in cancels for part in cancel.parts):
            # A failed wave is tried again before its parents go, but not for ever: the parents hold the nodes.
            if error and attempt < self._request.options.slurm_tries:
                break
            try:
                self._slurm.cancel_once(wave, cluster)
            except SlurmError as failure:
                error = text.masked(str(failure))
        for cancel in cancels:
            cancel.job.note_attempt(cancel, error)

    def _cancel_own_job(self, own: Sequence[JobId]) -> None:
        """No look can follow, so this one is tried again at once, and its failure is raised."""
        try:
            self._slurm.cancel(own, "")
        except SlurmError as error:
            raise SlurmError(f"cannot cancel job {own[0]}, which this reap runs in: {error}") from None


def _may_have_unrecorded_jobs(run: Run) -> bool:
    """A run that began with no Slurm in sight may have been found clean by a reap that had none either."""
    return run.may_have_jobs and (not run.finished or any(not session.cluster for session in run.all(Session)))


def _check_slurm(deadline: Deadline) -> Health:
    backend = settings.SLURM_BACKEND.read()
    try:
        slurm = connect(backend)
    except SlurmAbsent as error:
        if search_path.which("sbatch") or backend != "auto":
            return Health(Status.FAIL, str(error), "put Slurm's commands on PATH, or install jobtrack[pyslurm]")
        return Health(Status.OK, "not installed; needed only by runs that submit jobs")
    if not config.configured() and not os.environ.get("SLURM_CONF"):
        remedy = "if jobs are submitted from here, set SLURM_CONF or SLURM_CONF_SERVER"
        return Health(Status.WARN, "installed, but no configuration was found", remedy)
    try:
        jobs = slurm.jobs_of([os.getuid()], "", deadline)
    except SlurmNotCalled as error:
        return Health(Status.FAIL, cause(error), "reap what has used up this user's limit on processes, `ulimit -u`")
    except SlurmError as error:
        return Health(Status.FAIL, cause(error), "check SLURM_CONF and `scontrol ping`")
    return Health(Status.OK, f"the controller answers; this user has {len(jobs)} in the queue")


CHECKS = {"slurm": _check_slurm}
