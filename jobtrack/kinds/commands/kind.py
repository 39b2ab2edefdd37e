"""Deferred commands as a kind. To end one is to run it."""

import fcntl
import os
from collections.abc import Mapping, Sequence
from functools import partial

from jobtrack.base import log, settings, text
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.base.settings import Options
from jobtrack.kinds import owned
from jobtrack.kinds.commands import conflicts, environment, running
from jobtrack.kinds.commands.running import Ending
from jobtrack.kinds.health import Check, Health, Status
from jobtrack.kinds.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.kinds.neighbours import Neighbours
from jobtrack.kinds.owned import Owned
from jobtrack.kinds.table import CONTAINERS, PROCESSES, REMOTE, SSH_HOSTS
from jobtrack.ledger import deferred, locations
from jobtrack.ledger.deferred import CommandFiles, Deferred
from jobtrack.ledger.journal import Directories
from jobtrack.results import ALARMING, DEAD, Evidence, Item, ItemKind, Outcome

_AFTER = (REMOTE, PROCESSES, SSH_HOSTS, CONTAINERS)
# A command that hangs leaves this much of the deadline to each that comes after it, and to the paths.
_TIME_KEPT_FOR_EACH = 10.0
_EXAMINE_TIMEOUT = 15.0
_LINES_SHOWN, _LONGEST_LINE, _BYTES_READ = 10, 200, 1 << 14


class Command:
    """One deferred command, and what this reap has made of it."""

    def __init__(self, record: Owned, stored: CommandFiles, scene: Scene, request: Request) -> None:
        self.owned, self.stored = record, stored
        self.label = record.record.label
        self.is_own_job = owned.is_own_job(record.run, request)
        self.is_postponed = False
        self.tmpdir = owned.own_tmpdir(scene, record.run)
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
        return self.stored.id in owned.kept(scene, self.owned.run, ItemKind.COMMAND)


class Commands:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._commands: dict[tuple[tuple[int, str], str], Command] = {}
        self._secrets = text.secret_values()

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        in_reach, out_of_reach = owned.sort_out(scene, self._request, ItemKind.COMMAND, None)
        neighbours = Neighbours(scene, self._request)
        for one in in_reach:
            key = one.run.key, one.record.id
            if key not in self._commands and not one.is_released:
                stored = CommandFiles(scene.ledger.directories, one.run.id, one.record.id)
                self._commands[key] = Command(one, stored, scene, self._request)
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
        owned.release(scene, [command.owned for command in done])
        items = [thing.item for thing in self.look(scene, deadline).things]
        waiting = (command for command in self._commands.values() if command.is_postponed)
        return Findings(items, postponed={one.owned.run.id for one in waiting if not one.is_spared(scene)})

    def _examine(self, command: Command, neighbours: Neighbours, deadline: Deadline) -> None:
        """This comes before any command runs, so that what one of them changes is not taken for a neighbour's."""
        if command.fate or not command.deferred:
            return
        if reason := conflicts.reason_to_wait(command.deferred, command.owned, neighbours, _short(deadline)):
            command.fate, command.is_postponed = (Outcome.SPARED, f"kept for a later sweep: {reason}"), True
        elif self._request.options.dry_run:
            command.obstacle = _foreseen_obstacle(command.deferred, command.is_own_job, _short(deadline))

    def _run(self, command: Command, timeout: Deadline) -> None:
        assert command.deferred
        if timeout.over:
            command.fate = Outcome.REMAINS, "time ran out"
            return
        environ = environment.of_own_job() if command.is_own_job else environment.minimal(command.deferred)
        if command.tmpdir:  # Else "$TMPDIR" would mean the one that the neighbours share.
            environ["TMPDIR"] = command.tmpdir
        work = partial(running.run, command.stored, environ, timeout, command.is_own_job)
        try:
            with log.timed(f"deferred command {command.stored.id}"):
                value, detail = Helper(work, unsafe=True).result(Deadline(timeout.left + 2 * running.STOP_TIMEOUT))
        except HelperFailed as error:
            command.fate = Outcome.UNKNOWN, f"not known to have run: {error}"
            return
        ending = Ending(value)
        if ending is Ending.SUCCEEDED:
            command.fate = Outcome.ENDED, ""
        elif ending is Ending.DONE_BEFORE:
            command.fate = Outcome.GONE, "another reap has run it"
        else:
            command.fate = Outcome.REMAINS, f"{detail}. To drop it: jobtrack spare --deferred {command.stored.id}"
        if ending is Ending.FAILED:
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

    def _thing(self, command: Command, scene: Scene) -> Thing:
        fate = command.fate
        is_done = fate is not None and fate[0] in DEAD
        if not is_done and command.is_spared(scene):
            fate, is_done = (Outcome.SPARED, owned.SPARED_ON_REQUEST), True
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


def open_kind(request: Request) -> Commands:
    return Commands(request)


def checks(options: Options, deadline: Deadline) -> Mapping[str, Check]:
    return {"deferred commands": partial(_check, deadline)}


def _check(deadline: Deadline) -> Health:
    directories = Directories(settings.output_dir(), locations.state_dir())
    remedy = f"move {settings.STATE_DIR.variable}"

    def obstacle() -> str:
        import tempfile

        if deferred.would_be_public(directories):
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
