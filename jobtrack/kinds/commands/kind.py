"""Deferred commands as a kind. To end one is to run it."""

import contextlib
import fcntl
import os
import pwd
from collections.abc import Sequence
from functools import partial

from jobtrack.base import log, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds.commands import running
from jobtrack.kinds.commands.record import CommandFiles, Deferred, named_in, would_be_public
from jobtrack.kinds.commands.running import CommandEnding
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


class _TrackedCommand:
    """One deferred command, and what this reap has made of it."""

    def __init__(self, record: RecordedThing, stored: CommandFiles, scene: Scene, request: Request) -> None:
        self.owned, self.stored = record, stored
        self.label = record.record.label
        self.is_own_job = recorded_things.is_own_job(record.run, request)
        self.is_postponed = False
        self.tmpdir = _own_tmpdir(scene, record.run)
        self.deferred: Deferred | None = None
        self.output: tuple[str, ...] = ()
        # In a dry run: what would keep it from running.
        self.obstacle = ""
        # None while it is yet to be run.
        self.fate: tuple[Outcome, str] | None = None
        try:
            self.deferred = stored.read()
        except FileNotFoundError:
            self.fate = (
                Outcome.UNKNOWN,
                "not run: it is not in this state directory. Reap with the one that the run had",
            )
        except (OSError, ValueError) as error:
            self.fate = Outcome.UNKNOWN, f"not run: {stored.path} cannot be read: {cause(error)}"
        else:
            if not self.deferred:
                self.fate = Outcome.GONE, "another reap has run it"
            elif self.deferred.host != request.view.here.host:
                self.fate = Outcome.UNKNOWN, f"not run: it was recorded on {self.deferred.host}. Reap there"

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
        things = [Thing(self._as_command(item), State.SETTLED) for item in out_of_reach]
        last_first = sorted(self._commands.values(), key=lambda command: command.owned.record.time, reverse=True)
        return Look([*(self._thing(command, scene) for command in last_first), *things])

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        for index, thing in enumerate(things):
            still_to_come = len(things) - index  # With the paths.
            kept_back = min(_TIME_KEPT_FOR_EACH * still_to_come, deadline.left / 2)
            self._run(thing.handle, Deadline(deadline.left - kept_back))

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        done = (command for command in self._commands.values() if command.fate and command.fate[0] in DEAD)
        recorded_things.release(scene, [command.owned for command in done])
        items = [thing.item for thing in self.look(scene, deadline).things]
        waiting = (command for command in self._commands.values() if command.is_postponed)
        return Findings(items, postponed={one.owned.run.id for one in waiting if not one.is_spared(scene)})

    def _examine(self, command: _TrackedCommand, neighbours: Neighbours, deadline: Deadline) -> None:
        """This comes before any command runs, so that what one of them changes is not taken for a neighbour's."""
        if command.fate or not command.deferred:
            return
        if reason := reason_to_wait(command.deferred, command.owned, neighbours, _short(deadline)):
            command.fate, command.is_postponed = (Outcome.SPARED, f"kept for a later sweep: {reason}"), True
        elif self._request.options.dry_run:
            command.obstacle = _foreseen_obstacle(command.deferred, command.is_own_job, _short(deadline))

    def _run(self, command: _TrackedCommand, timeout: Deadline) -> None:
        assert command.deferred
        if timeout.over:
            command.fate = Outcome.REMAINS, "time ran out"
            return
        environ = of_own_job() if command.is_own_job else minimal(command.deferred)
        if command.tmpdir:  # Else "$TMPDIR" would mean the one that the neighbours share.
            environ["TMPDIR"] = command.tmpdir
        work = partial(running.run, command.stored, environ, timeout, command.is_own_job)
        try:
            with log.timed(f"deferred command {command.stored.id}"):
                ending, detail = Helper(work, unsafe=True).result(Deadline(timeout.left + 2 * running.STOP_TIMEOUT))
        except HelperFailed as error:
            command.fate = Outcome.UNKNOWN, f"not known to have run: {error}"
            return
        if ending is CommandEnding.SUCCEEDED:
            command.fate = Outcome.ENDED, ""
        elif ending is CommandEnding.DONE_BEFORE:
            command.fate = Outcome.GONE, "another reap has run it"
        else:
            command.fate = Outcome.REMAINS, f"{detail}. To drop it: jobtrack spare --deferred {command.stored.id}"
        if ending is CommandEnding.FAILED:
            command.output = self._last_lines(command.stored)

    def _last_lines(self, stored: CommandFiles) -> tuple[str, ...]:
        try:
            with open(stored.output_path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _BYTES_READ))
                printed = os.fsdecode(file.read(_BYTES_READ))
        except OSError:
            return ()
        for secret in self._secrets:
            printed = printed.replace(secret, text.MASK)
        lines = [line for line in printed.splitlines() if line.strip()][-_LINES_SHOWN:]
        return tuple(text.shortened(text.masked(line), _LONGEST_LINE) for line in lines)

    def _thing(self, command: _TrackedCommand, scene: Scene) -> Thing:
        fate = command.fate
        is_done = fate is not None and fate[0] in DEAD
        if not is_done and command.is_spared(scene):
            fate, is_done = (Outcome.SPARED, recorded_things.SPARED_ON_REQUEST), True
        planned = Outcome.PLANNED, f"as things are, it would remain: {command.obstacle}" if command.obstacle else ""
        waiting = planned if self._request.options.dry_run else (Outcome.REMAINS, "time ran out")
        item = self._as_command(command.owned.item(scene, *(fate or waiting)))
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
        needs = () if is_done else tuple(filter(None, (*command.deferred.paths, command.tmpdir)))
        return Thing(item, State.SETTLED if fate else State.LIVE, _AFTER, handle=command, needs=needs)

    def _as_command(self, item: Item) -> Item:
        return item._replace(evidence=Evidence.DEFERRED, is_janitor=True)


def _foreseen_obstacle(command: Deferred, is_own_job: bool, timeout: Deadline) -> str:
    try:
        return Helper(partial(running.obstacle, command, is_own_job)).result(timeout)
    except HelperFailed as error:
        return f"its files cannot be examined: {error}"


def _short(deadline: Deadline) -> Deadline:
    return deadline.within(min(_EXAMINE_TIMEOUT, deadline.left / 4))


def _check(deadline: Deadline) -> Health:
    directories = Directories(settings.output_dir(), state_dir())
    remedy = f"move {settings.STATE_DIR.variable}"

    def obstacle() -> str:
        import tempfile

        if would_be_public(directories):
            return "the state directory is inside the output directory"
        os.makedirs(directories.state, 0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=directories.state) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
        return ""

    try:
        found = Helper(obstacle).result(deadline)
    except HelperFailed as error:
        found = f"no file can be locked in the state directory: {error}"
    if found:
        return Health(Status.WARN, f"`defer` cannot work: {found}", remedy)
    return Health(Status.OK, "the state directory can keep and lock them")


# Whether a dead job's command could hit a live one, as `docker compose down` would in a reused checkout.


def reason_to_wait(command: Deferred, recorded: RecordedThing, neighbours: Neighbours, timeout: Deadline) -> str:
    """Empty when there is none. It names no file, since the report may be another project's."""
    if title := neighbours.working_at(command.directory.path, recorded):
        return f"{title}, which is still going, works in its directory"
    if not (runs := neighbours.runs_at_work(recorded)):
        return ""
    try:
        return Helper(partial(_conflict_over_a_path, command, recorded.record.time, runs)).result(timeout)
    except HelperFailed as error:
        return f"it is not known whether another run uses what it names: {error}"


def _conflict_over_a_path(command: Deferred, recorded_at: float, runs: Sequence[Run]) -> str:
    """This reads the disk, which can hang."""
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


# Which environment a deferred command gets. One project's command must never get another's secrets.

_MINIMAL = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}


def of_own_job() -> dict[str, str]:
    """Without what would make the command a part of the run that is being ended."""
    environ = {name: value for name, value in os.environ.items() if name not in (settings.RUN_VARIABLE, label.VARIABLE)}
    return environ | {"PATH": search_path.without_stand_ins()}


def minimal(command: Deferred) -> dict[str, str]:
    environ = _MINIMAL | {"HOME": command.home}
    with contextlib.suppress(KeyError):
        environ["USER"] = environ["LOGNAME"] = pwd.getpwuid(os.geteuid()).pw_name
    return environ


CHECKS = {"deferred commands": _check}


def _own_tmpdir(scene: Scene, run: Run) -> str:
    """The one that `run --tmp` gave to this run, else to the nearest around it. Empty if there is none."""
    paths = recorded_things.decoded(scene.ledger.lineage(run), ItemKind.PATH, PathData)
    return next((one.record.id for one in paths if one.data and one.data.is_tmpdir), "")
