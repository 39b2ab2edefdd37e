"""Slurm jobs behind login hosts, as a kind. Each host gets the kind of the local jobs, with another client."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

from jobtrack import ci
from jobtrack.base import settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.groups import by_first, grouped
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.client import SlurmError
from jobtrack.kinds.slurm.kind import SlurmJobs
from jobtrack.kinds.slurm.login_backend import LoginClient, NoSlurmThere
from jobtrack.kinds.slurm.record import JobCall, LoginSession, job_of
from jobtrack.kinds.ssh import connections
from jobtrack.kinds.ssh.connections import FamilyRoute, Unreachable
from jobtrack.kinds.ssh.record import route_to
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import RUN_SESSION, SUBMIT_SESSION, Job, Reaped, Record, Scope, Session, SessionEnd, Spared
from jobtrack.ledger.run import Run
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.ledger.updates import Entry
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Kind, Look, Request, Scene, Summary, Thing, told
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import UNRECORDED, UNSETTLED, Evidence, Health, Item, ItemKind, Outcome, Status
from jobtrack.rules.permission import Finding, Ground, Objection, Permit
from jobtrack.table import LOGIN, NODES, PROCESSES, SSH_HOSTS

# The run's own ssh may hold the connection that this reap would share, and may go on submitting.
_AFTER = (NODES, PROCESSES)
_IN_FLIGHT_TIMEOUT = 10.0
# Slurm keeps whole seconds, and the difference between the clocks is known to about one more.
_CLOCK_GRAIN = 1.0
_NO_ROUTE = FamilyRoute("", "")
_STILL_SUBMITTING = "a command of the run still runs there, and may submit"


class LoginJobs(Kind):
    """One login host, for one family of runs. Without a route, it has the records that cannot be acted on from here."""

    def __init__(self, request: Request, route: FamilyRoute) -> None:
        super().__init__(request)
        self._route = route
        self._records: Sequence[RecordedThing] = ()
        self._client: LoginClient | None = None
        self._in_flight: Deadline | None = None
        # Those of the running jobs. They are not written down, since the ledger's are those of this host's Slurm.
        self._sessions_of_jobs: list[Entry] = []
        self._planned: Look | None = None

    @classmethod
    def places(cls, scene: Scene, request: Request) -> Mapping[Hashable, Callable[[], Kind]]:
        in_reach, out_of_reach = _sort_out(scene, request)
        routes = [connections.family_route_of(one) for one in in_reach if not one.is_settled]
        return {route: partial(cls, request, route) for route in routes + [_NO_ROUTE] * bool(out_of_reach)}

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        in_reach, out_of_reach = _sort_out(scene, self._request)
        if self._route == _NO_ROUTE:
            return Look(
                [one._replace(item=one.item._replace(kind=ItemKind.JOB, via=one.item.id)) for one in out_of_reach]
            )
        self._records = connections.by_family_route(in_reach).get(self._route, [])
        after = (*_AFTER, SSH_HOSTS) if self._has_only_scripts else _AFTER
        if not scene.is_turn_after(after):
            return Look([Finding(item, after=after) for item in self._unchecked(scene, "time ran out")])
        try:
            client = self._client or self._connect(scene)
        except Unreachable as error:
            return self._unreachable(scene, f"{self._route.host} cannot be reached: {error}")
        look = self._planned or self._look_there(client, scene, deadline)
        if self._request.options.dry_run:  # One look is enough, and none may follow.
            self._planned = look
            client.close()
        return self._unreachable(scene, "") if client.refusal and self._is_given_up() else look

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> None:
        self._jobs.end(permits, scene, deadline)

    def confirm(self, things: Sequence[Thing], scene: Scene, deadline: Deadline) -> Summary:
        if self._client:
            self._client.close()
        open_numbers = {ids.number_in(thing.item.id) for thing in things if thing.item.outcome in UNSETTLED}
        jobs = (one for one in self._records if one.record.kind == ItemKind.JOB)
        settled_jobs = [one for one in jobs if ids.number_in(job_of(one.record)) not in open_numbers]
        recorded_things.release(scene, settled_jobs if open_numbers else self._records)
        return super().confirm(things, scene, deadline)

    @property
    def _has_only_scripts(self) -> bool:
        return all(one.record.kind == LOGIN and one.data.is_script for one in self._records)

    def _connect(self, scene: Scene) -> LoginClient:
        self._client = LoginClient(connections.route_of(self._route, self._records, scene, self._request))
        self._jobs = SlurmJobs(self._request, self._client)
        return self._client

    def _look_there(self, client: LoginClient, scene: Scene, deadline: Deadline) -> Look:
        calls = [one for one in self._records if one.record.kind == LOGIN and not one.is_settled]
        client.sessions = {call.data.sid: call.data.host for call in calls}
        client.printed = {(call.data.sid, job) for call in calls for job in call.data.printed}
        # First, so that the queue shows all that such a call has made. A visit to the host may yet end the call.
        may_ask = not self._request.options.dry_run and SSH_HOSTS not in scene.in_turn
        is_submitting = may_ask and _is_submitting(client, [call.data for call in calls], deadline)
        own = _runs_there(self._records, scene, self._sessions_of_jobs)
        look = self._jobs.look(
            Scene(own, LedgerThere(self._route.host, own, scene), have_ended=scene.have_ended), deadline
        )
        self._sessions_of_jobs += look.seen
        if isinstance(client.refusal, NoSlurmThere) and self._has_only_scripts:
            return Look()
        host, via = self._route.host, self._route.route_id
        findings = [
            one._replace(item=one.item._replace(host=host, via=via), needs=client.route.files) for one in look.findings
        ]
        if not is_submitting:
            return Look(findings, look.again or bool(look.seen))
        self._in_flight = self._in_flight or deadline.within(_IN_FLIGHT_TIMEOUT)
        findings += (told(_unchecked_item(call, scene, _STILL_SUBMITTING)) for call in calls)
        return Look(findings, look.again or not self._in_flight.over)

    def _unreachable(self, scene: Scene, reason: str) -> Look:
        spares = [Objection(Ground.SPARED, "its login host is given up")] if self._is_given_up() else []
        objections = [*spares, Objection(Ground.OUT_OF_SIGHT, reason)]
        return Look([Finding(item, objections) for item in self._unchecked(scene, reason)])

    def _is_given_up(self) -> bool:
        """Only after a reap has failed at it. A run that spares the host beforehand means its processes."""
        runs = dict.fromkeys(one.run for one in self._records)
        reaps = [reaped.time for run in runs for reaped in run.all(Reaped)]
        spares = (spared for run in runs for spared in run.spares(ItemKind.HOST))
        return bool(reaps) and any(one.id == self._route.host.lower() and one.time > min(reaps) for one in spares)

    def _unchecked(self, scene: Scene, reason: str) -> list[Item]:
        return [_unchecked_item(one, scene, reason) for one in self._records if not one.is_settled]


def _sort_out(scene: Scene, request: Request) -> tuple[list[RecordedThing], list[Finding]]:
    jobs, other_jobs = recorded_things.sort_out(scene, request, ItemKind.JOB, JobCall, from_any_host=True)
    sessions, other_sessions = recorded_things.sort_out(scene, request, LOGIN, LoginSession, from_any_host=True)
    return jobs + sessions, other_jobs + other_sessions


def _is_submitting(client: LoginClient, sessions: Sequence[LoginSession], deadline: Deadline) -> bool:
    """What a script has left there is for the visit to end or to name."""
    direct = [session for session in sessions if not session.is_script]
    over = {(session.sid, session.since) for session in sessions if session.is_over}
    began = {session.sid: session.since for session in direct if (session.sid, session.since) not in over}
    try:
        return bool(began and client.still_submitting(began, deadline))
    except SlurmError:  # The listing will say why.
        return False


def _unchecked_item(one: RecordedThing, scene: Scene, reason: str) -> Item:
    family_route, is_job = connections.family_route_of(one), one.record.kind == ItemKind.JOB
    return one.item(scene, Outcome.UNKNOWN, reason)._replace(
        kind=ItemKind.JOB,
        worth_retrying=True,
        id=job_of(one.record) if is_job else UNRECORDED,
        evidence=Evidence.RECORDED if is_job else Evidence.SESSION,
        host=family_route.host,
        via=family_route.route_id,
    )


class RunThere(Run):
    """A run with its records for one login host turned into those of local jobs, so that one proof serves both.

    What a reap has written of the run is left out, since that concerns this host's Slurm.
    """

    def __init__(self, run: Run, records: Sequence[RecordedThing], others: Iterable[Record]) -> None:
        jobs = [one for one in records if one.record.kind == ItemKind.JOB]
        super().__init__(
            run.id,
            run.uid,
            [run.opened, *run.all(Scope), *others, *_sessions_there(records), *map(_job, jobs)],
            has_no_root=run.has_no_root,
        )
        self._jobs_seen_gone = frozenset(_job(one) for one in jobs if one.is_settled)


class LedgerThere(Ledger):
    """The reap's own runs at one login host, and all others that have jobs behind a host of that name."""

    def __init__(self, host: str, own: Sequence[Run], scene: Scene) -> None:
        super().__init__(scene.ledger.directories, Snapshot(), view=scene.ledger.view)
        self.lives = scene.ledger.lives
        self._host, self._own, self._scene = host, own, scene
        unfinished = [run for run in scene.other_runs() if run.owned_counts and not run.finished]
        of_others = (
            *recorded_things.decoded(unfinished, ItemKind.JOB, JobCall),
            *recorded_things.decoded(unfinished, LOGIN, LoginSession),
        )
        at_host = [one for one in of_others if one.data and connections.family_route_of(one).host == host]
        self.runs = {run.key: run for run in (*_runs_there(at_host, scene), *own)}

    def again(self, deadline: Deadline) -> Ledger:
        latest = self._scene._replace(ledger=self._scene.ledger.again(deadline))
        return LedgerThere(self._host, self._own, latest)


def _runs_there(records: Sequence[RecordedThing], scene: Scene, more: Sequence[Entry] = ()) -> list[Run]:
    by_run, added = grouped(records, lambda one: one.run), by_first((run.id, record) for run, record in more)
    return [RunThere(run, its, [*_spares_for(run, scene), *added.get(run.id, ())]) for run, its in by_run.items()]


def _spares_for(run: Run, scene: Scene) -> Iterator[Spared]:
    """`spare --job` does not say which Slurm it means. So an unrelated run's counts only if made after this began."""
    for other in (other for other in scene.all_runs() if other.uid == run.uid):
        is_related = other.family == run.family or ci.same_job(other.ci, run.ci)
        for spared in other.spares(ItemKind.JOB):
            if is_related or spared.time >= run.opened.time:
                yield spared
                yield spared._replace(id=spared.id.partition(";")[0])


def _sessions_there(records: Sequence[RecordedThing]) -> Iterator[Record]:
    """A command there may work for long before it submits. So a session counts up to its latest record."""
    in_order = sorted(records, key=lambda one: one.record.time)
    latest = {(one.data.sid, one.data.since): one for one in in_order if one.record.kind == LOGIN}
    for _, record, data in (one for one in latest.values() if not one.is_settled):
        kind = RUN_SESSION if data.is_script else SUBMIT_SESSION
        for cluster in data.clusters:
            yield Session(record.time, data.host, data.sid, kind, cluster, record.label, since=data.since)
        if data.is_over:
            yield SessionEnd(record.time, data.sid, record.time)


def _job(one: RecordedThing) -> Job:
    call: JobCall = one.data
    since = call.since and call.since - _CLOCK_GRAIN
    record = one.record
    return Job(record.time, job_of(record), label=record.label, sid=call.sid, since=since, not_before=call.not_before)


def _check_login(deadline: Deadline) -> Health | None:
    if not (host := settings.SLURM_HOST.read()):
        return None
    try:
        with closing(LoginClient(route_to(host))) as client:
            jobs = client.jobs_of((), "", deadline)
    except WrongCall as error:
        return Health(Status.FAIL, str(error), f"correct {settings.SLURM_HOST.variable}")
    except SlurmError as error:
        return Health(Status.FAIL, text.masked(str(error)), f"make `ssh {host} squeue` work without a prompt")
    return Health(Status.OK, f"the controller answers through {host}; this user has {len(jobs)} in the queue")


CHECKS = {"slurm host": _check_login}
