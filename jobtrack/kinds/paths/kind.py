"""Paths as a kind. They go last, since anything else that the run owns may still be using them."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from jobtrack.base import log
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds.commands.record import CommandFiles
from jobtrack.kinds.paths import on_disk
from jobtrack.kinds.paths.on_disk import Wanted
from jobtrack.kinds.paths.record import PathData
from jobtrack.ledger.run import Run
from jobtrack.linux import file_identity
from jobtrack.linux.mark import short
from jobtrack.linux.mounts import are_nested, is_within
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Kind, Look, Request, Scene
from jobtrack.reap.neighbours import Neighbours
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import ALARMING, Evidence, Health, ItemKey, ItemKind, Outcome, Status
from jobtrack.rules.permission import (
    NOT_THE_LEAK,
    OLDER,
    SPARED_ON_REQUEST,
    Finding,
    Ground,
    Left,
    Objection,
    Permit,
    State,
    decide,
)
from jobtrack.table import KINDS, PATHS

_AFTER = tuple(row.name for row in KINDS if row.name != PATHS)
_EXAMINE_TIMEOUT = 15.0
# For how long a cancelled job, or anything else that is on its way out, holds the removal up.
_LEAVING_TIMEOUT = 40.0
_SHORTEST_TIMEOUT = 0.5


class Paths(Kind):
    _others_leaving: Deadline | None = None

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        """Anything that the run still has may use or replace a path. So none is examined before the others are gone."""
        in_reach, out_of_reach = recorded_things.sort_out(scene, self._request, ItemKind.PATH, PathData)
        by_path = grouped((one for one in in_reach if not one.is_settled), lambda one: (one.run.key, one.record.id))
        neighbours = Neighbours(scene, self._request)
        findings = [self._finding(records, scene, neighbours) for records in by_path.values()]
        has_its_turn = scene.is_turn_after(_AFTER)
        if findings and (not has_its_turn or self._waits_for_others(scene, deadline)):
            waiting = (finding._replace(state=State.LEAVING) for finding in findings)
            return Look([*waiting, *out_of_reach], again=has_its_turn)
        findings = _examined(findings, deadline)
        findings = list(self._with_needs(findings, scene, neighbours))
        return Look([*self._with_users(findings, scene, deadline), *out_of_reach])

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> Mapping[ItemKey, str]:
        # The inner ones first, so that each is seen to go.
        due = sorted((permit.finding for permit in permits), key=lambda finding: finding.item.id, reverse=True)
        timeout = deadline.within(deadline.left - _SHORTEST_TIMEOUT, at_least=_SHORTEST_TIMEOUT)
        with log.timed(f"remove {', '.join(finding.item.id for finding in due)}"):
            removal = Helper(lambda: [on_disk.remove(finding.handle) for finding in due])
            obstacles = removal.result_or(timeout, lambda failure: [failure] * len(due))
        return {one.item.key: f"cannot be removed: {obstacle}" for one, obstacle in zip(due, obstacles, strict=True)}

    def _finding(self, records: Sequence[RecordedThing], scene: Scene, neighbours: Neighbours) -> Finding:
        latest = records[-1]
        run, path, item = latest.run, latest.record.id, latest.item(scene)
        if latest.data.is_tmpdir:
            item = item._replace(evidence=Evidence.OWN_TMPDIR, is_janitor=True)
        objections = [OLDER] if latest.data.is_older else []
        if any(are_nested(spared, path) for spared in recorded_things.spared_ids(scene, run, ItemKind.PATH)):
            objections.append(SPARED_ON_REQUEST)
        of_others = (one for one in records if one.record.label != latest.record.label)
        if self._request.policy.only and any(one.data.identity == latest.data.identity for one in of_others):
            objections.append(NOT_THE_LEAK)
        if run.ci and latest.data.may_be_in_checkout and not latest.data.is_tmpdir:
            # The runner unpacks the next job's caches and artifacts there before that job has a process.
            remedy = f"jobtrack reap --run {short(run.id)}"
            objections.append(Objection(Ground.IN_CHECKOUT, f"kept: it is in a CI checkout. To remove it: {remedy}"))
        directories = scene.ledger.directories
        wanted = Wanted(
            path,
            latest.data,
            ledgers=tuple({directories, directories._replace(output=run.opened.output or None)}),
            may_be_elsewhere=not self._request.view.visibility_of(latest.record.place, run).over,
            later_job=None if latest.data.is_tmpdir else neighbours.first_start_since(latest),
        )
        is_own_job = recorded_things.is_own_job(run, self._request)
        return Finding(
            item,
            objections,
            of_own_job=is_own_job,
            tries=1,
            may_vanish=True,
            after=_AFTER,
            handle=wanted,
            records=records,
        )

    def _waits_for_others(self, scene: Scene, deadline: Deadline) -> bool:
        """A kind's turn is over once it has asked its things to end. They may take a while yet."""
        self._others_leaving = self._others_leaving or deadline.within(min(_LEAVING_TIMEOUT, deadline.left / 2))
        others = (thing for kind in _AFTER for thing in scene.things.get(kind, ()))
        return not self._others_leaving.over and any(one.is_leaving or scene.is_due(one) for one in others)

    def _is_due(self, finding: Finding) -> bool:
        return finding.state is State.THERE and isinstance(decide(finding, self._request.policy), Permit)

    def _stays(self, finding: Finding) -> bool:
        """Between two tests: it is there, and is the run's, but no leak."""
        decision = decide(finding, self._request.policy)
        return finding.state is State.THERE and isinstance(decision, Left) and decision.objection is NOT_THE_LEAK

    def _with_needs(self, findings: Sequence[Finding], scene: Scene, neighbours: Neighbours) -> Iterator[Finding]:
        """What the ledger, the other kinds and the other jobs have against removing them."""
        needed = [*_needed_by_other_runs(scene, self._request), *_needed_by_things(scene)] if findings else []
        needed += [(one.item.id, f"the run may still need {one.item.id}") for one in findings if self._stays(one)]
        spared_jobs = _spared_jobs(scene)

        def need_for(latest: RecordedThing) -> str:
            if job := spared_jobs.get(latest.run.family):  # What it does on its nodes cannot be seen from here.
                return f"the spared job {job} may use it"
            if not latest.data.is_tmpdir and (title := neighbours.working_at(latest.record.id, latest)):
                return f"{title}, which is still going, works there"
            return next((reason for path, reason in needed if is_within(path, latest.record.id)), "")

        for finding in findings:
            reason = need_for(finding.records[-1]) if self._is_due(finding) else ""
            yield finding.but(on_disk.in_use(reason)) if reason else finding

    def _with_users(self, findings: Sequence[Finding], scene: Scene, deadline: Deadline) -> Sequence[Finding]:
        """Those that a dry run plans to end do not count."""
        if not (due := {finding.item.id for finding in findings if self._is_due(finding)}):
            return findings
        doomed = [thing.item for thing in scene.all_things() if thing.item.outcome is Outcome.PLANNED]
        ignored = {int(item.id) for item in doomed if item.kind == ItemKind.PROCESS and item.id.isdecimal()}
        with_mounts = all(item.kind != ItemKind.CONTAINER for item in doomed)
        search = Helper(partial(on_disk.uses_of, due, ignored, with_mounts=with_mounts))
        users = search.result_or(
            _short(deadline), lambda failure: dict.fromkeys(due, on_disk.unseen(f"its users are not known: {failure}"))
        )
        return [one.but(users[one.item.id]) if one.item.id in users else one for one in findings]


def _examined(findings: Sequence[Finding], deadline: Deadline) -> list[Finding]:
    if not findings:
        return []
    examination = Helper(lambda: [on_disk.examine(finding.handle) for finding in findings])
    results = examination.result_or(_short(deadline), lambda failure: [on_disk.unseen(failure)] * len(findings))
    return [
        finding._replace(state=found) if isinstance(found, State) else finding.but(found)
        for finding, found in zip(findings, results, strict=True)
    ]


def _short(deadline: Deadline) -> Deadline:
    return deadline.within(min(_EXAMINE_TIMEOUT, deadline.left / 2), at_least=_SHORTEST_TIMEOUT)


def _spared_jobs(scene: Scene) -> dict[str, str]:
    """The ID of one for each family of runs that has any."""
    jobs = (thing.item for thing in scene.all_things() if thing.item.kind == ItemKind.JOB)
    by_run = {job.run: job.id for job in jobs if job.outcome is Outcome.SPARED}
    return {run.family: by_run[run.id] for run in scene.runs if run.id in by_run}


def _needed_by_things(scene: Scene) -> Iterator[tuple[str, str]]:
    for finding, item, *_ in scene.all_things():
        if item.outcome in ALARMING or item.is_left_in_place:
            yield from ((path, f"{item.kind} {item.id} still needs it") for path in finding.needs)


def _needed_by_other_runs(scene: Scene, request: Request) -> Iterator[tuple[str, str]]:
    yield from recorded_things.paths_of_other_runs(scene, request)
    for run in scene.other_runs():
        if run.opened.output and not run.finished:
            yield run.opened.output, f"it holds the output directory of run {short(run.id)}"
        if run.uid == request.view.uid and not run.finished:
            yield from _needed_by_commands(run, scene)


def _needed_by_commands(run: Run, scene: Scene) -> Iterator[tuple[str, str]]:
    """As when a job defers a command before its `jobtrack run`, which takes only its own run."""
    ids = {record.id for record in run.unsettled(ItemKind.COMMAND)}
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
