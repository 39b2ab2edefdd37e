"""What the ledger and the other kinds have against removing a path. `linux/path_users.py` asks the processes."""

import contextlib
from collections.abc import Iterator

from jobtrack.kinds import owned
from jobtrack.kinds.interface import Request, Scene
from jobtrack.kinds.neighbours import Neighbours
from jobtrack.kinds.owned import Owned
from jobtrack.ledger.deferred import CommandFiles
from jobtrack.ledger.run import Run
from jobtrack.linux.mark import short
from jobtrack.linux.mounts import is_within
from jobtrack.results import ItemKind, Outcome


class Needs:
    def __init__(self, scene: Scene, request: Request, neighbours: Neighbours) -> None:
        self._neighbours = neighbours
        things = [thing for look in scene.looks.values() for thing in look.things]
        self._needed = list(_of_other_runs(scene, request))
        for thing in things:
            if thing.item.outcome is not Outcome.PLANNED:
                self._needed += [(path, f"{thing.item.kind} {thing.item.id} still needs it") for path in thing.needs]
        jobs = (thing.item for thing in things if thing.item.kind == ItemKind.JOB)
        spared_jobs = {job.run: job.id for job in jobs if job.outcome is Outcome.SPARED}
        self._spared_job_of = {run.family: spared_jobs[run.id] for run in scene.runs if run.id in spared_jobs}

    def reason_to_keep(self, recorded: Owned) -> str:
        path, run = recorded.record.id, recorded.run
        if job := self._spared_job_of.get(run.family):  # What it does on its nodes cannot be seen from here.
            return f"the spared job {job} may use it"
        if not recorded.data.is_tmpdir and (title := self._neighbours.working_at(path, recorded)):
            return f"{title}, which is still going, works there"
        return next((reason for needed, reason in self._needed if is_within(needed, path)), "")


def _of_other_runs(scene: Scene, request: Request) -> Iterator[tuple[str, str]]:
    yield from owned.paths_of_other_runs(scene, request)
    for run in scene.other_runs():
        if run.opened.output and not run.finished:
            yield run.opened.output, f"it holds the output directory of run {short(run.id)}"
        if run.uid == request.view.uid and not run.finished:
            yield from _of_commands_to_come(run, scene)


def _of_commands_to_come(run: Run, scene: Scene) -> Iterator[tuple[str, str]]:
    """As when a job defers a command before its `jobtrack run`, which takes only its own run."""
    ids = {record.id for record in run.owned(ItemKind.COMMAND) if not run.is_released(record)}
    spared = owned.kept(scene, run, ItemKind.COMMAND) if ids else set()
    for command_id in ids - spared:
        with contextlib.suppress(OSError, ValueError):  # Then no reap from here can run it either.
            if command := CommandFiles(scene.ledger.directories, run.id, command_id).read():
                yield from ((path, f"command {command_id} still needs it") for path in command.paths)
