"""The jobs that have begun since something was recorded. They may have reused its name, or its whole checkout."""

import os
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.kinds import owned
from jobtrack.kinds.interface import Request, Scene
from jobtrack.kinds.owned import Owned
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import RunState
from jobtrack.linux import callers, procfs
from jobtrack.linux.mark import short
from jobtrack.linux.place import Sight
from jobtrack.linux.procfs import Identity


class Start(NamedTuple):
    # Of what, in a report's words.
    title: str
    # In seconds since the epoch.
    time: float


def live_runs(recorded: Owned, scene: Scene, request: Request) -> list[Run]:
    """Those on this host. None counts in a reap by the recording job itself."""
    if owned.is_own_job(recorded.run, request):
        return []
    view = request.view
    later = (run for run in scene.other_runs() if run.opened.time > recorded.record.time)
    in_sight = (run for run in later if (run.opened.shell or run.root) and view.sight(run) is Sight.HERE)
    return [run for run in in_sight if view.state(run) is RunState.RUNNING]


def start_of(run: Run) -> Start:
    """That of its CI job, where that is known."""
    first = run.opened.shell or run.root
    assert first
    return _start(f"run {short(run.id)}", first)


def first_start(recorded: Owned, scene: Scene, request: Request) -> Start | None:
    """The reaper's own job counts too, since it may have set things up before it has a run."""
    starts = list(map(start_of, live_runs(recorded, scene, request)))
    job = None if owned.is_own_job(recorded.run, request) else request.view.ci
    if job and (shell := callers.job_shell(job, os.getpid())):
        own = _start(job.title, shell.identity)
        starts += [own] if own.time > recorded.record.time else []
    return min(starts, key=lambda start: start.time, default=None)


def _start(title: str, process: Identity) -> Start:
    return Start(title, procfs.wall_time(process.start) - clock.FILE_TIME_LAG)
