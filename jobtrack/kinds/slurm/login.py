"""Slurm jobs behind login hosts, as a kind. For each host it drives the kind of the local jobs, with another client."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.groups import grouped
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.client import SlurmError
from jobtrack.kinds.slurm.kind import SlurmJobs
from jobtrack.kinds.slurm.login_backend import LoginClient
from jobtrack.kinds.slurm.record import JobCall, LoginSession, job_of
from jobtrack.kinds.ssh import connections
from jobtrack.kinds.ssh.connections import FamilyRoute
from jobtrack.kinds.ssh.route import route_to
from jobtrack.kinds.ssh.shell import Unreachable
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import SUBMIT_SESSION, Job, Reaped, Record, Scope, Session, SessionEnd, Spared, SparedThing
from jobtrack.ledger.run import Run
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import UNRECORDED, UNSETTLED, Evidence, Health, Item, ItemKind, Outcome, Status
from jobtrack.table import LOGIN, NODES, PROCESSES, SSH_HOSTS

# The run's own ssh may hold the connection that this reap would share, and may go on submitting.
_AFTER = (NODES, PROCESSES)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_IN_FLIGHT_TIMEOUT = 10.0
# Slurm keeps whole seconds, and the difference between the clocks is known to about one more.
_CLOCK_GRAIN = 1.0
_STILL_SUBMITTING = "a command of the run still runs there, and may submit"


class _JobHandle(NamedTuple):
    family_route: FamilyRoute
    # As the kind of the local jobs has found it.
    there: Thing | None = None


class LoginHost:
    """One login host, for one family of runs."""

    def __init__(
        self, family_route: FamilyRoute, records: Sequence[RecordedThing], scene: Scene, request: Request
    ) -> None:
        self.family_route = family_route
        self.records = records
        self.scene = scene
        # What was known when it was last asked. None before that.
        self.asked_with: object = None
        self.things: Sequence[Thing] = ()
        self.obstacle = ""
        self._is_dry_run = request.options.dry_run
        self._is_submitting = False
        try:
            route = connections.route_of(family_route, records, scene, request)
        except Unreachable as error:
            self.obstacle = f"{family_route.host} cannot be reached: {error}"
            return
        self.client = LoginClient(route)
        self.jobs = SlurmJobs(request, self.client)

    @property
    def knowledge(self) -> object:
        """A command on a host may submit until a visit has ended it, so sessions are searched again after that."""
        return [one.record for one in self.records], SSH_HOSTS in self.scene.in_turn and bool(self._sessions())

    @property
    def is_due(self) -> bool:
        is_open = not all(one.is_released for one in self.records)  # Another reap may have finished meanwhile.
        return is_open and not self.obstacle and self.asked_with != self.knowledge

    def _sessions(self) -> list[LoginSession]:
        return [one.data for one in self.records if one.record.kind == LOGIN and not one.is_released]

    def look(self, deadline: Deadline) -> Look:
        self.client.sessions = {session.sid: session.host for session in self._sessions()}
        self.client.printed = {(session.sid, job) for session in self._sessions() for job in session.printed}
        self._is_submitting = self._has_a_call_under_way(deadline)  # First, so that the queue shows all it has made.
        look = self.jobs.look(_scene_at(self.family_route, self.records, self.scene), deadline)
        self.things, self.asked_with = look.things, self.knowledge
        return look

    def _has_a_call_under_way(self, deadline: Deadline) -> bool:
        sessions = self._sessions()
        over = {(session.sid, session.since) for session in sessions if session.is_over}
        began = {session.sid: session.since for session in sessions if (session.sid, session.since) not in over}
        if not began or self._is_dry_run or SSH_HOSTS in self.scene.in_turn:
            return False
        try:
            return bool(self.client.still_submitting(began, deadline))
        except SlurmError:  # The listing will say why.
            return False

    def end_all(self, deadline: Deadline) -> None:
        """As the driver would, but at this host's own pace."""
        in_flight = deadline.within(_IN_FLIGHT_TIMEOUT)
        for _ in deadline.polls(_FIRST_PAUSE, _LONGEST_PAUSE):
            look = self.look(deadline)
            while due := [thing for thing in look.things if thing.state is State.LIVE and not thing.last]:
                self.jobs.end(due, deadline)
                look = self.look(deadline)
                if deadline.over:
                    return
            if not look.again and (in_flight.over or not self._is_submitting):
                return

    def things_here(self) -> Iterator[Thing]:
        if self.is_due:
            yield Thing(self._unchecked("time ran out")[0], State.LIVE, _AFTER, handle=_JobHandle(self.family_route))
        for thing in self.things:
            is_open = thing.last or thing.item.outcome is Outcome.PLANNED
            state = thing.state if is_open else State.SETTLED
            needs = self.client.route.files if thing.item.outcome in UNSETTLED else ()
            handle = _JobHandle(self.family_route, thing)
            yield Thing(self._item_here(thing.item), state, last=thing.last, handle=handle, needs=needs)

    def items(self) -> list[Item]:
        if (self.obstacle or self.client.refusal) and self._is_given_up():
            return [item._replace(outcome=Outcome.SPARED) for item in self._unchecked("its login host is given up")]
        found = connections.once_each(self._item_here(thing.item) for thing in self.things)
        if self._is_submitting:
            calls = (one for one in self.records if one.record.kind == LOGIN)
            found += connections.once_each(_unchecked_item(call, self.scene, _STILL_SUBMITTING) for call in calls)
        if not self.obstacle and not self.is_due:
            return found
        named = {item.id for item in found}
        return [*found, *(item for item in self._unchecked(self.obstacle or "time ran out") if item.id not in named)]

    def _is_given_up(self) -> bool:
        """Only after a reap has failed at it. A run that spares the host beforehand means its processes."""
        runs = dict.fromkeys(one.run for one in self.records)
        reaps = [reaped.time for run in runs for reaped in run.all(Reaped)]
        spares = (spared for run in runs for spared in run.all(SparedThing) if spared.kind == ItemKind.HOST)
        return bool(reaps) and any(one.id == self.family_route.host.lower() and one.time > min(reaps) for one in spares)

    def _item_here(self, item: Item) -> Item:
        return item._replace(host=self.family_route.host, via=self.family_route.route_id)

    def _unchecked(self, reason: str) -> list[Item]:
        unreleased = (one for one in self.records if not one.is_released)
        return connections.once_each(_unchecked_item(one, self.scene, reason) for one in unreleased)

    def settled_records(self) -> list[RecordedThing]:
        if self.is_due:
            return []
        unsettled = [item for item in self.items() if item.outcome in UNSETTLED]
        if not unsettled:
            return list(self.records)
        open_numbers = {ids.number_in(item.id) for item in unsettled}
        jobs = (one for one in self.records if one.record.kind == ItemKind.JOB)
        return [one for one in jobs if ids.number_in(job_of(one.record)) not in open_numbers]


class LoginJobs:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._logins: dict[FamilyRoute, LoginHost] = {}
        self._out_of_reach: list[Item] = []

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        """Only a dry run connects for this. A reap does in `end`, where it may wait for each host by itself."""
        self._follow(scene)
        if self._request.options.dry_run:
            due = [family_route for family_route, login in self._logins.items() if login.is_due]
            connections.all_at_once(lambda family_route: self._logins[family_route].look(deadline), due, deadline)
            self._close()
        things = [thing for login in self._logins.values() for thing in login.things_here()]
        unchecked = [item for login in self._logins.values() if login.obstacle for item in login.items()]
        return Look([*things, *(Thing(item, State.SETTLED) for item in (*unchecked, *self._out_of_reach))])

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        due = [thing.handle.family_route for thing in things if not thing.last]
        connections.all_at_once(lambda family_route: self._logins[family_route].end_all(deadline), due, deadline)
        for handle in (thing.handle for thing in things if thing.last):
            self._logins[handle.family_route].jobs.end([handle.there], deadline)

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        self._close()
        logins = self._logins.values()
        items = connections.once_each(item for login in logins for item in login.items())
        recorded_things.release(scene, (one for login in logins for one in login.settled_records()))
        return Findings([*items, *self._out_of_reach])

    def _follow(self, scene: Scene) -> None:
        jobs, other_jobs = recorded_things.sort_out(scene, self._request, ItemKind.JOB, JobCall, from_any_host=True)
        sessions, other_sessions = recorded_things.sort_out(
            scene, self._request, LOGIN, LoginSession, from_any_host=True
        )
        self._out_of_reach = [item._replace(kind=ItemKind.JOB, via=item.id) for item in (*other_jobs, *other_sessions)]
        for family_route, records in connections.by_family_route((*jobs, *sessions)).items():
            if login := self._logins.get(family_route):
                login.records, login.scene = records, scene
            elif not all(one.is_released for one in records):
                self._logins[family_route] = LoginHost(family_route, records, scene, self._request)

    def _close(self) -> None:
        for login in self._logins.values():
            if not login.obstacle:
                login.client.close()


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

    def __init__(self, run: Run, records: Sequence[RecordedThing], spares: Iterable[Spared]) -> None:
        jobs = [one for one in records if one.record.kind == ItemKind.JOB]
        super().__init__(
            run.id,
            run.uid,
            [run.opened, *run.all(Scope), *spares, *_sessions_there(records), *map(_job, jobs)],
            has_no_root=run.has_no_root,
        )
        self.jobs_seen_gone = frozenset(_job(one) for one in jobs if one.is_released)


class LedgerThere(Ledger):
    """The reap's own runs at one login host, and all others that have jobs behind a host of that name."""

    def __init__(self, host: str, own: Sequence[Run], scene: Scene) -> None:
        super().__init__(scene.ledger.directories, Snapshot(), view=scene.ledger.view)
        self.lives = scene.ledger.lives
        self._host, self._own, self._scene = host, own, scene
        unfinished = [run for run in scene.other_runs_that_own() if not run.finished]
        of_others = (
            *recorded_things.decoded(unfinished, ItemKind.JOB, JobCall),
            *recorded_things.decoded(unfinished, LOGIN, LoginSession),
        )
        at_host = [one for one in of_others if one.data and connections.family_route_of(one).host == host]
        self.runs = {run.key: run for run in (*_runs_there(at_host, scene), *own)}

    def again(self, deadline: Deadline) -> Ledger:
        latest = self._scene._replace(ledger=self._scene.ledger.again(deadline))
        return LedgerThere(self._host, self._own, latest)


def _scene_at(family_route: FamilyRoute, records: Sequence[RecordedThing], scene: Scene) -> Scene:
    own = _runs_there(records, scene)
    return Scene(own, LedgerThere(family_route.host, own, scene), have_ended=scene.have_ended)


def _runs_there(records: Sequence[RecordedThing], scene: Scene) -> list[Run]:
    by_run = grouped(records, lambda one: one.run)
    return [RunThere(run, its_records, _spares_for(run, scene)) for run, its_records in by_run.items()]


def _spares_for(run: Run, scene: Scene) -> Iterator[Spared]:
    """`spare --job` does not say which Slurm it means. So an unrelated run's counts only if made after this began."""
    for other in (other for other in scene.all_runs() if other.uid == run.uid):
        is_related = other.family == run.family or ci.same_job(other.ci, run.ci)
        for spared in other.all(Spared):
            if spared.job and (is_related or spared.time >= run.opened.time):
                yield spared
                yield spared._replace(job=spared.job.partition(";")[0])


def _sessions_there(records: Sequence[RecordedThing]) -> Iterator[Record]:
    """A command there may work for long before it submits. So a session counts up to its latest record."""
    in_order = sorted(records, key=lambda one: one.record.time)
    latest = {(one.data.sid, one.data.since): one for one in in_order if one.record.kind == LOGIN}
    for _, record, data in (one for one in latest.values() if not one.is_released):
        for cluster in data.clusters:
            yield Session(record.time, data.host, data.sid, SUBMIT_SESSION, cluster, record.label, since=data.since)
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
