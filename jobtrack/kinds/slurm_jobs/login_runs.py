"""Turns the records of jobs behind a login host into those of local jobs, so that one proof serves both."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from jobtrack.base import ci
from jobtrack.kinds import over_ssh, owned
from jobtrack.kinds.interface import Scene
from jobtrack.kinds.over_ssh import Way
from jobtrack.kinds.owned import Owned
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import LOGIN, SUBMIT_SESSION, Job, Record, Session, SessionEnd, Spared
from jobtrack.ledger.run import Run
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.ledger.ssh_records import JobCall, LoginSession, job_of
from jobtrack.results import ItemKind

# Slurm keeps whole seconds, and the difference between the clocks is known to about one more.
_CLOCK_GRAIN = 1.0


class RunThere(Run):
    """A run as it concerns one login host. What a reap has written of it concerns this host's Slurm."""

    def __init__(self, run: Run, records: Sequence[Owned], spares: Iterable[Spared]) -> None:
        translated = [record for one in _without_outdated(records) for record in _as_local(one)]
        super().__init__(
            run.id,
            run.uid,
            [run.opened, *spares, *translated],
            is_rootless=run.is_rootless,
            label_names=run.label_names,
        )
        self._released = [one for one in records if one.record.kind == ItemKind.JOB and one.is_released]

    @cached_property
    def jobs_seen_gone(self) -> frozenset[Job]:
        return frozenset(map(_job, self._released))


def scene_at(way: Way, records: Sequence[Owned], scene: Scene) -> Scene:
    """Its other runs are all that have jobs behind a host of that name."""
    own = _runs_there(records, scene)
    unfinished = [run for run in scene.other_runs_that_own() if not run.finished]
    of_others = (*owned.decoded(unfinished, ItemKind.JOB, JobCall), *owned.decoded(unfinished, LOGIN, LoginSession))
    others = _runs_there([one for one in of_others if one.data and over_ssh.way_of(one).host == way.host], scene)
    ledger = Ledger(scene.ledger.directories, Snapshot())
    ledger.runs = {run.key: run for run in (*others, *own)}
    return Scene(own, ledger, have_ended=scene.have_ended)


def _runs_there(records: Sequence[Owned], scene: Scene) -> list[Run]:
    by_run = defaultdict(list)
    for one in records:
        by_run[one.run].append(one)
    return [RunThere(run, its_records, _spares_for(run, scene)) for run, its_records in by_run.items()]


def _spares_for(run: Run, scene: Scene) -> Iterator[Spared]:
    """`spare --job` does not say which Slurm it means. So a stranger's counts only if it is younger than the run."""
    for other in (other for other in scene.all_runs() if other.uid == run.uid):
        is_related = other.family == run.family or ci.same_job(other.ci, run.ci)
        for spared in other.all(Spared):
            if spared.job and (is_related or spared.time >= run.opened.time):
                yield spared
                yield spared._replace(job=spared.job.partition(";")[0])


def _without_outdated(records: Sequence[Owned]) -> list[Owned]:
    """The latest record of a session says for how long it lasted."""
    in_order = sorted(records, key=lambda one: one.record.time)
    sessions = {(one.data.sid, one.data.since): one for one in in_order if one.record.kind == LOGIN}
    return [*sessions.values(), *(one for one in records if one.record.kind != LOGIN)]


def _as_local(one: Owned) -> Iterator[Record]:
    if one.record.kind == ItemKind.JOB:
        yield _job(one)
    elif not one.is_released:
        yield from _session(one)


def _session(one: Owned) -> Iterator[Record]:
    """A command there may work for long before it submits. So the session counts up to each sign of it."""
    record, data = one.record, one.data
    for cluster in data.clusters:
        yield Session(record.time, data.host, data.sid, SUBMIT_SESSION, cluster, record.label, since=data.since)
    if data.is_over:
        yield SessionEnd(record.time, data.sid, record.time)


def _job(one: Owned) -> Job:
    call: JobCall = one.data
    since = call.since and call.since - _CLOCK_GRAIN
    return Job(one.record.time, job_of(one.record), label=one.record.label, sid=call.sid, since=since)
