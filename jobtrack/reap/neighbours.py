"""The other jobs at work on this host. They may have reused a name that a run has recorded, or its whole checkout."""

import os
from collections.abc import Iterable
from functools import cache, cached_property
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import clock
from jobtrack.base.groups import by_first
from jobtrack.ledger.living import LivingProcesses
from jobtrack.ledger.records import Superseded
from jobtrack.ledger.run import Run
from jobtrack.linux import mounts, procfs
from jobtrack.linux.mark import short
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity, Process
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Request, Scene
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import Life


class Start(NamedTuple):
    # Of what, in a report's words.
    title: str
    # In seconds since the epoch.
    time: float


class Neighbours:
    """It looks at each process once, so it serves for one moment."""

    def __init__(self, scene: Scene, request: Request) -> None:
        self._scene, self._request = scene, request
        self._directories_of = cache(_directories_of)

    def working_at(self, path: str, recorded: RecordedThing) -> str:
        """Says which of them works in this directory, above it or below it. Empty when none does."""
        places = {f"run {short(run.id)}": self._directories_of(run) for run in self.runs_at_work(recorded)}
        if not recorded_things.is_own_job(recorded.run, self._request):
            places |= self._directories_of_ci_jobs
        return next((title for title, folders in places.items() if mounts.overlap([path], folders)), "")

    def runs_at_work(self, recorded: RecordedThing) -> list[Run]:
        """A run's own `run` and guard reap it while the run that supersedes it still waits."""
        if self._request.policy.own_job:
            return []
        return [run for run in self._runs_that_count(recorded) if not _waits_for_this_reap(run)]

    def first_start_since(self, recorded: RecordedThing) -> Start | None:
        """The reaper's job counts too, since it may have set things up before it has a run."""
        later = (run for run in self._runs_that_count(recorded) if run.opened.time > recorded.record.time)
        starts = list(map(start_of, later))
        own = None if recorded_things.is_own_job(recorded.run, self._request) else self._start_of_reapers_job
        if own and own.time > recorded.record.time:
            starts.append(own)
        return min(starts, key=lambda start: start.time, default=None)

    def _runs_that_count(self, recorded: RecordedThing) -> list[Run]:
        """A job may undo its own things whoever works beside it, unless that one has taken its place."""
        if not recorded_things.is_own_job(recorded.run, self._request):
            return self._live_runs
        successors = {
            superseded.by
            for run in self._scene.all_runs()
            if run.family == recorded.run.family or ci.same_job(run.ci, recorded.run.ci)
            for superseded in run.all(Superseded)
        }
        return [run for run in self._live_runs if run.id in successors] if successors else []

    @cached_property
    def _live_runs(self) -> list[Run]:
        view = self._request.view
        with_process = (run for run in self._scene.other_runs() if run.opened.shell or run.root)
        here = (run for run in with_process if view.visibility(run) is Visibility.HERE)
        return list(filter(self._scene.ledger.lives.is_protected, here))

    @cached_property
    def _directories_of_ci_jobs(self) -> dict[str, set[str]]:
        """The ledger lacks a job before its first run, and between two. Between two commands its shell names no job."""
        living = LivingProcesses()
        taken = {run.ci for run in self._scene.runs if self._scene.ledger.lives.of(run) is not Life.OVER}
        others = (pair for pair in living.jobs.items() if not any(ci.same_job(pair[1], job) for job in taken))
        at_work = by_first(
            (job.title, process) for process, job in others if process.pid == os.getpid() or living.shows_at_work(job)
        )
        nameless = living.nameless_steps
        in_their_groups = [process for process in procfs.everyone() if process.group in nameless] if nameless else []
        at_work["another job"] = in_their_groups
        return {title: _working_directories(processes) for title, processes in at_work.items()}

    @cached_property
    def _start_of_reapers_job(self) -> Start | None:
        job = self._request.view.ci
        shell = ci.job_shell(job, os.getpid()) if job else None
        return _start(job.title, shell.identity) if job and shell else None


def start_of(run: Run) -> Start:
    """That of its CI job, where that is known."""
    return _start(f"run {short(run.id)}", _first_process(run))


def _start(title: str, process: Identity) -> Start:
    return Start(title, procfs.wall_time(process.start) - clock.FILE_TIME_LAG)


def _first_process(run: Run) -> Identity:
    first = run.opened.shell or run.root
    assert first
    return first


def _directories_of(run: Run) -> set[str]:
    """Not that of its job's shell, which may be the runner's own, above all checkouts."""
    return _working_directories(filter(None, (procfs.living(run.root), *procfs.descendants(_first_process(run).pid))))


def _waits_for_this_reap(run: Run) -> bool:
    """A run that supersedes another starts its command only when it has reaped that one."""
    return run.root is not None and any(ancestor.pid == os.getpid() for ancestor in procfs.ancestors(run.root.pid))


def _working_directories(processes: Iterable[Process]) -> set[str]:
    """With the checkout of their CI job, which they may have left for a while. Resolving its links could hang."""
    found = set()
    for process in processes:
        found.add(procfs.link(f"{procfs.directory(process)}/cwd"))
        checkout = ci.checkout_of(procfs.environ(process))
        if os.path.isabs(checkout):
            found.add(os.path.normpath(checkout))
    return found - {""}
