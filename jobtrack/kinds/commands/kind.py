"""Deferred commands as a kind. To end one is to run it."""

import contextlib
import fcntl
import os
import pwd
from collections.abc import Callable, Sequence
from functools import partial

from jobtrack.base import log, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds.commands import running
from jobtrack.kinds.commands.record import CommandFiles, Deferred, named_in, would_be_public
from jobtrack.kinds.commands.running import CommandFate
from jobtrack.kinds.paths.record import PathData
from jobtrack.ledger.directories import Directories, state_dir
from jobtrack.ledger.run import Run
from jobtrack.linux import file_identity, label, mounts, search_path
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.reap.neighbours import Neighbours, start_of
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import ALARMING, DEAD, Evidence, Health, Item, ItemKind, Outcome, Status
from jobtrack.table import CONTAINERS, NODES, PROCESSES, SSH_HOSTS

_AFTER = (NODES, PROCESSES, SSH_HOSTS, CONTAINERS)
# A command that hangs leaves this much of the deadline to each that comes after it, and to the paths.
_TIME_KEPT_FOR_EACH = 10.0
_EXAMINE_TIMEOUT = 15.0
_LINES_SHOWN, _LONGEST_LINE, _BYTES_READ = 10, 200, 1 << 14
_MINIMAL_ENVIRON = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
_OUT_OF_TIME = CommandFate(Outcome.REMAINS, "time ran out")
_OTHER_STATE_DIRECTORY = "not run: it is not in this state directory. Reap with the one that the run had"


class _TrackedCommand:
    """One deferred command, and what this reap has made of it."""

    def __init__(self, record: RecordedThing, stored: CommandFiles, scene: Scene, request: Request) -> None:
        self.owned, self.stored = record, stored
        self.is_own_job = recorded_things.is_own_job(record.run, request)
        self.tmpdir = _own_tmpdir(scene, record.run)
        self.deferred: Deferred | None = None
        self.output: tuple[str, ...] = ()
        # In a dry run: what would keep it from running.
        self.obstacle = ""
        # None while it is yet to be run.
        self.fate: CommandFate | None = None
        try:
            self.deferred = stored.read()
        except FileNotFoundError:
            self.fate = CommandFate(Outcome.UNKNOWN, _OTHER_STATE_DIRECTORY)
        except (OSError, ValueError) as error:
            self.fate = CommandFate(Outcome.UNKNOWN, f"not run: {stored.path} cannot be read: {cause(error)}")
        else:
            if not self.deferred:
                self.fate = running.DONE_BEFORE
            elif (host := self.deferred.host) != request.view.here.host:
                self.fate = CommandFate(Outcome.UNKNOWN, f"not run: it was recorded on {host}. Reap there")

    @property
    def is_done(self) -> bool:
        return self.fate is not None and self.fate.outcome in DEAD

    def is_spared(self, scene: Scene) -> bool:
        return self.stored.id in recorded_things.spared_ids(scene, self.owned.run, ItemKind.COMMAND)


class Commands:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._commands: dict[tuple[tuple[int, str], str], _TrackedCommand] = {}
        self._secrets = text.secret_values()

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        in_reach, out_of_reach = recorded_things.sort_out(scene, self._request, ItemKind.COMMAND, None)
        neighbours = Neighbours(scene, self._request)
        for one in in_reach:
            key = one.run.key, one.record.id
            if key not in self._commands and not one.is_released:
                stored = CommandFiles(scene.ledger.directories, one.run.id, one.record.id)
                self._commands[key] = _TrackedCommand(one, stored, scene, self._request)
                self._examine(self._commands[key], neighbours, deadline)
        things = [Thing(_as_command(item), State.SETTLED) for item in out_of_reach]
        last_first = sorted(self._commands.values(), key=lambda command: command.owned.record.time, reverse=True)
        return Look([*(self._thing(command, scene) for command in last_first), *things])

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        for index, thing in enumerate(things):
            still_to_come = len(things) - index  # With the paths.
            kept_back = min(_TIME_KEPT_FOR_EACH * still_to_come, deadline.left / 2)
            thing.handle.fate = self._run(thing.handle, Deadline(deadline.left - kept_back))

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        recorded_things.release(scene, [command.owned for command in self._commands.values() if command.is_done])
        items = [thing.item for thing in self.look(scene, deadline).things]
        waiting = (
            command for command in self._commands.values() if command.fate and command.fate.outcome is Outcome.SPARED
        )
        return Findings(items, postponed={one.owned.run.id for one in waiting if not one.is_spared(scene)})

    def _examine(self, command: _TrackedCommand, neighbours: Neighbours, deadline: Deadline) -> None:
        """This comes before any command runs, so that what one of them changes is not taken for a neighbour's."""
        if command.fate or not command.deferred:
            return
        if reason := _reason_to_wait(command.deferred, command.owned, neighbours, _short(deadline)):
            command.fate = CommandFate(Outcome.SPARED, f"kept for a later sweep: {reason}")
        elif self._request.options.dry_run:
            obstacle = partial(running.obstacle, command.deferred, command.is_own_job)
            command.obstacle = _ask_disk(obstacle, _short(deadline), if_failed="its files cannot be examined")

    def _run(self, command: _TrackedCommand, timeout: Deadline) -> CommandFate:
        if timeout.over:
            return _OUT_OF_TIME
        work = partial(running.run, command.stored, _environ_for(command), timeout, command.is_own_job)
        try:
            with log.timed(f"deferred command {command.stored.id}"):
                fate = Helper(work, unsafe=True).result(Deadline(timeout.left + 2 * running.STOP_TIMEOUT))
        except HelperFailed as error:
            return CommandFate(Outcome.UNKNOWN, f"not known to have run: {error}")
        if fate.has_failed:
            command.output = self._last_lines(command.stored)
        remedy = f"To drop it: jobtrack spare --deferred {command.stored.id}"
        return fate._replace(detail=f"{fate.detail}. {remedy}") if fate.outcome is Outcome.REMAINS else fate

    def _last_lines(self, stored: CommandFiles) -> tuple[str, ...]:
        try:
            with open(stored.output_path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _BYTES_READ))
                printed = os.fsdecode(file.read(_BYTES_READ))
        except OSError:
            return ()
        lines = [line for line in text.without(self._secrets, printed).splitlines() if line.strip()][-_LINES_SHOWN:]
        return tuple(text.shortened(text.masked(line), _LONGEST_LINE) for line in lines)

    def _thing(self, command: _TrackedCommand, scene: Scene) -> Thing:
        is_spared = not command.is_done and command.is_spared(scene)
        fate = CommandFate(Outcome.SPARED, recorded_things.SPARED_ON_REQUEST) if is_spared else command.fate
        foreseen = f"as things are, it would remain: {command.obstacle}" if command.obstacle else ""
        waiting = CommandFate(Outcome.PLANNED, foreseen) if self._request.options.dry_run else _OUT_OF_TIME
        outcome, detail, _ = fate or waiting
        item = _as_command(command.owned.item(scene, outcome, detail))
        if not command.deferred:
            return Thing(item, State.SETTLED)
        item = item._replace(
            worth_retrying=item.outcome in ALARMING and command.deferred.host == self._request.view.here.host
        )
        # The log of another CI job is for another project's eyes.
        if command.is_own_job or not self._request.view.ci:
            line = text.command_line(command.deferred.argv, self._secrets)
            item = item._replace(full_command=line, output=command.output)
        elif command.output:
            item = item._replace(output=(f"its output is in {command.stored.output_path}",))
        needs = () if command.is_done or is_spared else tuple(filter(None, (*command.deferred.paths, command.tmpdir)))
        return Thing(item, State.SETTLED if fate else State.LIVE, _AFTER, handle=command, needs=needs)


def _as_command(item: Item) -> Item:
    return item._replace(evidence=Evidence.DEFERRED, is_janitor=True)


def _environ_for(command: _TrackedCommand) -> dict[str, str]:
    """One project's command must never get another's secrets."""
    assert command.deferred
    if command.is_own_job:
        of_the_run = (settings.RUN_VARIABLE, label.VARIABLE)  # They would make it a part of what is being ended.
        environ = {name: value for name, value in os.environ.items() if name not in of_the_run}
        environ["PATH"] = search_path.without_stand_ins()
    else:
        environ = _MINIMAL_ENVIRON | {"HOME": command.deferred.home}
        with contextlib.suppress(KeyError):
            environ["USER"] = environ["LOGNAME"] = pwd.getpwuid(os.geteuid()).pw_name
    if command.tmpdir:  # Else "$TMPDIR" would mean the one that the neighbours share.
        environ["TMPDIR"] = command.tmpdir
    return environ


def _own_tmpdir(scene: Scene, run: Run) -> str:
    """The one that `run --tmp` gave to this run, else to the nearest around it. Empty if there is none."""
    paths = recorded_things.decoded(scene.ledger.lineage(run), ItemKind.PATH, PathData)
    return next((one.record.id for one in paths if one.data and one.data.is_tmpdir), "")


def _ask_disk(find_obstacle: Callable[[], str], timeout: Deadline, *, if_failed: str) -> str:
    """In a helper, since a disk can hang. A failure is an obstacle too."""
    return Helper(find_obstacle).result_or(timeout, lambda failure: f"{if_failed}: {failure}")


def _short(deadline: Deadline) -> Deadline:
    return deadline.within(min(_EXAMINE_TIMEOUT, deadline.left / 4))


def _reason_to_wait(command: Deferred, recorded: RecordedThing, neighbours: Neighbours, timeout: Deadline) -> str:
    """A dead job's command could hit a live one, as `docker compose down` would in a reused checkout.

    Empty when there is no such risk. It names no file, since the report may be another project's.
    """
    if title := neighbours.working_at(command.directory.path, recorded):
        return f"{title}, which is still going, works in its directory"
    if not (runs := neighbours.runs_at_work(recorded)):
        return ""
    conflict = partial(_conflict_over_a_path, command, recorded.record.time, runs)
    return _ask_disk(conflict, timeout, if_failed="it is not known whether another run uses what it names")


def _conflict_over_a_path(command: Deferred, recorded_at: float, runs: Sequence[Run]) -> str:
    named_files = named_in(command.arguments, command.directory.path)
    named = {os.path.realpath(one.path) for one in named_files} - mounts.common_folders()
    for run in runs:
        start = start_of(run)
        if mounts.overlap(named, [record.id for record in run.owned(ItemKind.PATH)]):
            return f"{start.title}, which is still going, has recorded a path that it names"
        if run.opened.time > recorded_at and any(_has_changed(path, start.time) for path in named):
            return f"a path that it names has changed since {start.title} began, which is still going"
    return ""


def _has_changed(path: str, moment: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return file_identity.has_changed_since(path, moment)
    return False


def _check(deadline: Deadline) -> Health:
    directories = Directories(settings.output_dir(), state_dir())

    def obstacle() -> str:
        import tempfile

        if would_be_public(directories):
            return "the state directory is inside the output directory"
        os.makedirs(directories.state, 0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=directories.state) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
        return ""

    if found := _ask_disk(obstacle, deadline, if_failed="no file can be locked in the state directory"):
        return Health(Status.WARN, f"`defer` cannot work: {found}", f"move {settings.STATE_DIR.variable}")
    return Health(Status.OK, "the state directory can keep and lock them")


CHECKS = {"deferred commands": _check}
