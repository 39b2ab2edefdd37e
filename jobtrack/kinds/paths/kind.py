"""Paths as a kind. They go last, since anything else that the run owns may still be using them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import partial

from jobtrack.base import log
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds.commands.record import CommandFiles
from jobtrack.kinds.paths import in_use, on_disk
from jobtrack.kinds.paths.on_disk import Found, Wanted
from jobtrack.kinds.paths.record import PathData
from jobtrack.ledger.run import Run
from jobtrack.linux import file_identity
from jobtrack.linux.mark import short
from jobtrack.linux.mounts import are_nested, is_within
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.reap.neighbours import Neighbours
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import Evidence, Health, Item, ItemKind, Outcome, Status
from jobtrack.table import KINDS, PATHS

_AFTER = tuple(row.name for row in KINDS if row.name != PATHS)
_EXAMINE_TIMEOUT = 15.0
# For how long a cancelled job, or anything else that is on its way out, holds the removal up.
_LEAVING_TIMEOUT = 40.0
_SHORTEST_TIMEOUT = 0.5


class RecordedPath:
    """One path of one run, and what this reap has found out about it."""

    def __init__(self, records: Sequence[RecordedThing]) -> None:
        self.records = records
        self.run, self.path = records[0].run, records[0].record.id
        # None until it has been examined, and again after an attempt to remove it.
        self.found: Found | None = None
        self.detail = ""
        self.is_spared = False
        # Who needs it, so that it has to wait for a later reap.
        self.needed_by = ""
        self.was_attempted = False
        self.obstacle = ""

    @property
    def is_due(self) -> bool:
        return self.found is Found.SAME and not (self.is_spared or self.needed_by or self.was_attempted)

    @property
    def is_postponed(self) -> bool:
        return not self.is_spared and (
            self.found is Found.PROTECTED or bool(self.found is Found.SAME and self.needed_by)
        )

    def fate(self, *, dry_run: bool) -> tuple[Outcome, str]:
        if self.found is Found.ABSENT or (self.found is Found.REPLACED and self.was_attempted):
            return Outcome.ENDED if self.was_attempted else Outcome.GONE, ""
        if self.found is Found.REPLACED:
            return Outcome.NOT_OURS, self.detail
        if self.is_spared:
            return Outcome.SPARED, recorded_things.SPARED_ON_REQUEST
        if self.found in (Found.UNSEEN, None):
            return Outcome.UNKNOWN, f"not checked: {self.detail}"
        if self.is_postponed:
            return Outcome.SPARED, f"kept for a later sweep: {self.needed_by or self.detail}"
        if self.found is Found.UNPROVED:
            return Outcome.SPARED, f"kept: {self.detail}"
        if dry_run:
            return Outcome.PLANNED, ""
        return Outcome.REMAINS, f"cannot be removed: {self.obstacle}" if self.obstacle else "time ran out"


class Paths:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._paths: dict[tuple[tuple[int, str], str], RecordedPath] = {}
        self._out_of_reach: list[Item] = []
        self._others_leaving: Deadline | None = None

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        self._scene = scene
        self._neighbours = Neighbours(scene, self._request)
        self._follow_ledger()
        self._examine([one for one in self._paths.values() if one.found is None], deadline)
        due = [one for one in self._paths.values() if one.is_due]
        has_its_turn = self._request.options.dry_run or not any(kind in scene.in_turn for kind in _AFTER)
        waits = bool(due) and has_its_turn and self._waits_for_others(deadline)
        if due and has_its_turn and not waits:
            self._note_needs(due)
        things = [Thing(item, State.SETTLED) for item in self._out_of_reach]
        for one in self._paths.values():
            state = (State.LEAVING if waits else State.LIVE) if one.is_due else State.SETTLED
            things.append(Thing(self._item(one), state, _AFTER, handle=one))
        return Look(things, again=waits)

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        paths: list[RecordedPath] = [thing.handle for thing in things]
        self._examine(paths, deadline)  # The other kinds may have taken minutes.
        self._note_users([one for one in paths if one.is_due], deadline)
        # The inner ones first, so that each is seen to go.
        due = sorted((one for one in paths if one.is_due), key=lambda one: one.path, reverse=True)
        if not due:
            return
        wanted = [self._wanted(one) for one in due]
        timeout = deadline.within(deadline.left - _SHORTEST_TIMEOUT, at_least=_SHORTEST_TIMEOUT)
        with log.timed(f"remove {', '.join(one.path for one in due)}"):
            removal = Helper(lambda: list(map(on_disk.remove, wanted)))
            obstacles = removal.result_or(timeout, lambda failure: [failure] * len(due))
        for one, obstacle in zip(due, obstacles, strict=True):
            one.found, one.was_attempted, one.obstacle = None, True, obstacle

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        self._scene = scene
        paths = list(self._paths.values())
        if self._request.options.dry_run:
            self._note_users([one for one in paths if one.is_due], deadline)
        settled = (one for one in paths if one.found in (Found.ABSENT, Found.REPLACED, Found.UNPROVED))
        recorded_things.release(scene, [record for one in settled for record in one.records])
        postponed = {one.run.id for one in paths if one.is_postponed}
        return Findings([*map(self._item, paths), *self._out_of_reach], postponed=postponed)

    def _follow_ledger(self) -> None:
        in_reach, self._out_of_reach = recorded_things.sort_out(self._scene, self._request, ItemKind.PATH, PathData)
        unreleased = (one for one in in_reach if not one.is_released)
        for key, records in grouped(unreleased, lambda one: (one.run.key, one.record.id)).items():
            if key not in self._paths or len(records) > len(self._paths[key].records):
                self._paths[key] = RecordedPath(records)
        spared = {
            run: recorded_things.spared_ids(self._scene, run, ItemKind.PATH)
            for run in {one.run for one in self._paths.values()}
        }
        for one in self._paths.values():
            one.is_spared = any(are_nested(path, one.path) for path in spared[one.run])

    def _wanted(self, one: RecordedPath) -> Wanted:
        directories = self._scene.ledger.directories
        ledgers = {directories, directories._replace(output=one.run.opened.output or None)}
        latest = one.records[-1]
        is_over = self._request.view.visibility_of(latest.record.place, one.run).over
        later = None if latest.data.is_tmpdir else self._neighbours.first_start_since(latest)
        return Wanted(one.path, tuple(record.data for record in one.records), tuple(ledgers), not is_over, later)

    def _examine(self, paths: Sequence[RecordedPath], deadline: Deadline) -> None:
        if not paths:
            return
        wanted = list(map(self._wanted, paths))
        examination = Helper(lambda: list(map(on_disk.examine, wanted)))
        results = examination.result_or(_short(deadline), lambda failure: [(Found.UNSEEN, failure)] * len(paths))
        for one, (found, detail) in zip(paths, results, strict=True):
            one.found, one.detail = found, detail

    def _waits_for_others(self, deadline: Deadline) -> bool:
        """A kind's turn is over once it has asked its things to end. They may take a while yet."""
        scene = self._scene
        if self._request.options.dry_run:
            return False
        self._others_leaving = self._others_leaving or deadline.within(min(_LEAVING_TIMEOUT, deadline.left / 2))
        others = (thing for kind in _AFTER for thing in scene.look_of(kind).things)
        return not self._others_leaving.over and any(one.state is State.LEAVING or scene.is_due(one) for one in others)

    def _note_needs(self, paths: Sequence[RecordedPath]) -> None:
        """What the ledger and the other kinds have against removing them. `_note_users` asks the processes."""
        scene = self._scene
        needed = [*_needed_by_other_runs(scene, self._request), *_needed_by_things(scene)]
        spared_jobs = _spared_jobs(scene)
        for one in paths:
            latest = one.records[-1]
            if job := spared_jobs.get(one.run.family):  # What it does on its nodes cannot be seen from here.
                one.needed_by = f"the spared job {job} may use it"
            elif not latest.data.is_tmpdir and (title := self._neighbours.working_at(one.path, latest)):
                one.needed_by = f"{title}, which is still going, works there"
            else:
                one.needed_by = next((reason for path, reason in needed if is_within(path, one.path)), "")

    def _note_users(self, paths: Sequence[RecordedPath], deadline: Deadline) -> None:
        """In a dry run, those that the reap would have ended by then do not count."""
        if not paths:
            return
        items = (thing.item for thing in _things_in(self._scene) if self._request.options.dry_run)
        doomed = [item for item in items if item.outcome is Outcome.PLANNED]
        ignored = {int(item.id) for item in doomed if item.kind == ItemKind.PROCESS and item.id.isdecimal()}
        with_mounts = all(item.kind != ItemKind.CONTAINER for item in doomed)
        find = partial(in_use.uses_of, [one.path for one in paths], ignored, with_mounts=with_mounts)
        users = Helper(find).result_or(_short(deadline), lambda failure: f"it is not known who uses it: {failure}")
        for one in paths:
            if isinstance(users, str):
                one.found, one.detail = Found.UNSEEN, users
            else:
                one.needed_by = users.get(one.path, "")

    def _item(self, one: RecordedPath) -> Item:
        latest = one.records[-1]
        item = latest.item(self._scene, *one.fate(dry_run=self._request.options.dry_run))
        item = item._replace(worth_retrying=one.found is None or one.is_due)  # Time ran out.
        return item._replace(evidence=Evidence.OWN_TMPDIR, is_janitor=True) if latest.data.is_tmpdir else item


def _short(deadline: Deadline) -> Deadline:
    return deadline.within(min(_EXAMINE_TIMEOUT, deadline.left / 2), at_least=_SHORTEST_TIMEOUT)


def _things_in(scene: Scene) -> list[Thing]:
    return [thing for look in scene.looks.values() for thing in look.things]


def _spared_jobs(scene: Scene) -> dict[str, str]:
    """The ID of one for each family of runs that has any."""
    jobs = (thing.item for thing in _things_in(scene) if thing.item.kind == ItemKind.JOB)
    by_run = {job.run: job.id for job in jobs if job.outcome is Outcome.SPARED}
    return {run.family: by_run[run.id] for run in scene.runs if run.id in by_run}


def _needed_by_things(scene: Scene) -> list[tuple[str, str]]:
    staying = (thing for thing in _things_in(scene) if thing.item.outcome is not Outcome.PLANNED)
    return [(path, f"{thing.item.kind} {thing.item.id} still needs it") for thing in staying for path in thing.needs]


def _needed_by_other_runs(scene: Scene, request: Request) -> Iterator[tuple[str, str]]:
    yield from recorded_things.paths_of_other_runs(scene, request)
    for run in scene.other_runs():
        if run.opened.output and not run.finished:
            yield run.opened.output, f"it holds the output directory of run {short(run.id)}"
        if run.uid == request.view.uid and not run.finished:
            yield from _needed_by_commands(run, scene)


def _needed_by_commands(run: Run, scene: Scene) -> Iterator[tuple[str, str]]:
    """As when a job defers a command before its `jobtrack run`, which takes only its own run."""
    ids = {record.id for record in run.owned(ItemKind.COMMAND) if not run.is_released(record)}
    spared = recorded_things.spared_ids(scene, run, ItemKind.COMMAND) if ids else set()
    for command_id in ids - spared:
        with contextlib.suppress(OSError, ValueError):  # Then no reap from here can run it either.
            if command := CommandFiles(scene.ledger.directories, run.id, command_id).read():
                yield from ((path, f"command {command_id} still needs it") for path in command.paths)


def _check(deadline: Deadline) -> Health:
    """The two places where a run is likeliest to record a path."""
    folders = (os.environ.get("TMPDIR") or "/tmp", ".")

    def without_proof() -> list[str]:
        existing = filter(os.path.isdir, folders)
        return [os.path.abspath(one) for one in existing if not file_identity.of_path(one, follow=True).is_unique]

    try:
        lacking = Helper(without_proof).result(deadline)
    except HelperFailed as error:
        return Health(Status.WARN, f"TMPDIR or the working directory cannot be examined: {error}", "check their mounts")
    if lacking:
        detail = (
            f"the file system of {lacking[0]} keeps no birth time and no generation, so paths there are not removed"
        )
        return Health(Status.WARN, detail, "for --tmp and record-path, use another file system")
    return Health(Status.OK, "files in TMPDIR and the working directory can be told from later ones")


CHECKS = {"paths": _check}
