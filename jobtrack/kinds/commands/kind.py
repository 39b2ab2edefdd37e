"""Deferred commands as a kind. To end one is to run it."""

import contextlib
import fcntl
import os
import pwd
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from jobtrack.base import log, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds.commands import running
from jobtrack.kinds.commands.record import CommandFiles, Deferred, named_in, would_be_public
from jobtrack.kinds.paths.record import PathData
from jobtrack.ledger.directories import Directories, state_dir
from jobtrack.ledger.run import Run
from jobtrack.linux import file_identity, label, mounts, search_path
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Kind, Look, Request, Scene
from jobtrack.reap.neighbours import Neighbours, start_of
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import ALARMING, Evidence, Health, Item, ItemKey, ItemKind, Outcome, Status
from jobtrack.rules.permission import Finding, Ground, Objection, Permit, State
from jobtrack.table import CONTAINERS, NODES, PROCESSES, SSH_HOSTS

_AFTER = (NODES, PROCESSES, SSH_HOSTS, CONTAINERS)
# A command that hangs leaves this much of the deadline to each that comes after it, and to the paths.
_TIME_KEPT_FOR_EACH = 10.0
_EXAMINE_TIMEOUT = 15.0
_LINES_SHOWN, _LONGEST_LINE, _BYTES_READ = 10, 200, 1 << 14
_MINIMAL_ENVIRON = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
_OTHER_STATE_DIRECTORY = "not run: it is not in this state directory. Reap with the one that the run had"


class _Command(NamedTuple):
    recorded: RecordedThing
    stored: CommandFiles
    deferred: Deferred
    # That of `run --tmp`, if any.
    tmpdir: str


class Commands(Kind):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._tried: dict[ItemKey, Finding] = {}
        self._secrets = text.secret_values()

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        in_reach, out_of_reach = recorded_things.sort_out(scene, self._request, ItemKind.COMMAND, None)
        neighbours = Neighbours(scene, self._request)
        last_first = sorted(in_reach, key=lambda one: one.record.time, reverse=True)
        unreleased = (one for one in last_first if not one.is_settled or one.item(scene).key in self._tried)
        findings = (*(self._finding(one, scene, neighbours, deadline) for one in unreleased), *out_of_reach)
        return Look(
            [one._replace(item=one.item._replace(evidence=Evidence.DEFERRED, is_janitor=True)) for one in findings]
        )

    def _finding(self, one: RecordedThing, scene: Scene, neighbours: Neighbours, deadline: Deadline) -> Finding:
        item, stored = one.item(scene), CommandFiles(scene.ledger.directories, one.run.id, one.record.id)
        if item.key in self._tried:  # What a command has changed is not to be taken for a neighbour's work.
            return self._tried[item.key]
        try:
            deferred = stored.read()
        except FileNotFoundError:
            return one.unchecked(scene, _OTHER_STATE_DIRECTORY)
        except (OSError, ValueError) as error:
            return one.unchecked(scene, f"not run: {stored.path} cannot be read: {cause(error)}")
        if not deferred:
            return Finding(item, state=State.GONE, words={Outcome.GONE: running.DONE_BEFORE.detail}, records=[one])
        if deferred.host != self._request.view.here.host:
            return one.unchecked(scene, f"not run: it was recorded on {deferred.host}. Reap there")
        command = _Command(one, stored, deferred, _own_tmpdir(scene, one.run))
        is_own_job = recorded_things.is_own_job(one.run, self._request)
        if is_own_job or not self._request.view.ci:  # The log of another CI job is for another project's eyes.
            item = item._replace(full_command=text.command_line(deferred.argv, self._secrets))
        if spares := one.spares(scene):
            return Finding(item, spares)
        if spared := _names_a_spared_path(deferred, scene, one.run, _short(deadline)):
            return Finding(item, [Objection(Ground.SPARED, f"not run: {spared}")])
        reason = _reason_to_wait(deferred, one, neighbours, _short(deadline))
        return Finding(
            item,
            [Objection(Ground.IN_USE, f"kept for a later sweep: {reason}")] if reason else [],
            of_own_job=is_own_job,
            words={Outcome.PLANNED: self._foreseen(deferred, is_own_job, deadline)},
            after=_AFTER,
            handle=command,
            needs=tuple(filter(None, (*deferred.paths, command.tmpdir))),
            records=[one],
        )

    def _foreseen(self, deferred: Deferred, is_own_job: bool, deadline: Deadline) -> str:
        if not self._request.options.dry_run:
            return ""
        obstacle = partial(running.obstacle, deferred, is_own_job)
        found = _ask_disk(obstacle, _short(deadline), if_failed="its files cannot be examined")
        return found and f"as things are, it would remain: {found}"

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> None:
        for index, permit in enumerate(permits):
            still_to_come = len(permits) - index  # With the paths.
            kept_back = min(_TIME_KEPT_FOR_EACH * still_to_come, deadline.left / 2)
            item = self._run(permit, Deadline(deadline.left - kept_back))
            item = item._replace(worth_retrying=item.outcome in ALARMING)
            self._tried[item.key] = permit.finding._replace(item=item, state=State.TOLD)

    def _run(self, permit: Permit, timeout: Deadline) -> Item:
        item, command, is_own_job = permit.finding.item, permit.finding.handle, permit.finding.of_own_job
        if timeout.over:
            return item._replace(detail="time ran out")
        work = partial(running.run, command.stored, _environ_for(command, is_own_job), timeout, is_own_job)
        try:
            with log.timed(f"deferred command {item.id}"):
                fate = Helper(work, unsafe=True).result(Deadline(timeout.left + 2 * running.STOP_TIMEOUT))
        except HelperFailed as error:
            return item._replace(outcome=Outcome.UNKNOWN, detail=f"not known to have run: {error}")
        if fate.has_failed and (output := self._last_lines(command.stored)):
            item = item._replace(
                output=output if item.full_command else (f"its output is in {command.stored.output_path}",)
            )
        remedy = f". To drop it: jobtrack spare --deferred {item.id}" if fate.outcome is Outcome.REMAINS else ""
        return item._replace(outcome=fate.outcome, detail=fate.detail + remedy)

    def _last_lines(self, stored: CommandFiles) -> tuple[str, ...]:
        try:
            with open(stored.output_path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _BYTES_READ))
                printed = os.fsdecode(file.read(_BYTES_READ))
        except OSError:
            return ()
        lines = [line for line in text.without(self._secrets, printed).splitlines() if line.strip()][-_LINES_SHOWN:]
        return tuple(text.shortened(text.masked(line), _LONGEST_LINE) for line in lines)


def _environ_for(command: _Command, is_own_job: bool) -> dict[str, str]:
    """One project's command must never get another's secrets."""
    if is_own_job:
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


def _names_a_spared_path(command: Deferred, scene: Scene, run: Run, timeout: Deadline) -> str:
    if not (spared := recorded_things.spared_ids(scene, run, ItemKind.PATH)):
        return ""
    return _ask_disk(
        lambda: "it names a path that is spared" if mounts.overlap(_paths_named_by(command), spared) else "",
        timeout,
        if_failed="it is not known whether it names a spared path",
    )


def _paths_named_by(command: Deferred) -> set[str]:
    named_files = named_in(command.arguments, command.directory.path)
    return {os.path.realpath(one.path) for one in named_files} - mounts.common_folders()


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
    named = _paths_named_by(command)
    for run in runs:
        start = start_of(run)
        if mounts.overlap(named, [record.id for record in run.owned(ItemKind.PATH)]):
            return f"{start.title}, which is still going, has recorded a path that it names"
        if run.opened.time > recorded_at and any(file_identity.has_changed_since(path, start.time) for path in named):
            return f"a path that it names has changed since {start.title} began, which is still going"
    return ""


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
