"""Puts together what the choice and the kinds have found."""

import shlex
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from jobtrack.base import log
from jobtrack.ledger import stored_items
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux.mark import short
from jobtrack.reap.choose import Choice
from jobtrack.results import ALARMING, UNATTENDED, Caller, Earlier, Item, ItemKind, Report, RunSummary

if TYPE_CHECKING:  # A reap that takes no run loads neither.
    from jobtrack.kinds.interface import Findings, Request
    from jobtrack.reap.taken_runs import TakenRuns


def of_choice(choice: Choice, *, dry_run: bool) -> Report:
    """All that can be said before anything is looked for."""
    taken = [_summary(run, choice.taken, choice.ledger, choice.view) for run in choice.taken]
    left = [choice.view.summary(run, reason) for run, reason in choice.left]
    problems = [problem.as_item() for problem in choice.problems]
    for run in (*taken, *left) if log.is_verbose() else ():
        log.trace(_decision_on(run))
    return Report(
        runs=(*taken, *left),
        items=(*problems, *choice.items),
        notes=tuple(choice.notes),
        earlier=_earlier_reaps(choice.taken, dry_run=dry_run),
        dry_run=dry_run,
        partly_traced=choice.partly_traced,
    )


def _decision_on(run: RunSummary) -> str:
    job = run.ci.title if run.ci else "no CI job"
    decision = f"left alone: {run.left}" if run.left else "chosen"
    return f"run {short(run.id)} ({job}, on {run.host}, {run.state}): {decision}"


def with_findings(before: Report, findings: "Findings", taken: "TakenRuns", request: "Request") -> Report:
    """`before` is the report of the choice. It has the runs' states from before anything was ended."""
    from jobtrack.reap import remembered

    view = request.view
    listed = {summary.id for summary in before.runs if not summary.left}
    latecomers = [_summary(run, taken.runs, taken.ledger, view) for run in taken.runs if run.id not in listed]
    late_problems = [item for item in _lasting_problems(taken) if item not in before.items]
    items = [*findings.items, *remembered.not_seen_gone(taken.runs, findings.items, view, broke_off=before.broke_off)]
    earlier = _earlier_reaps(taken.runs, dry_run=before.dry_run)
    earlier_items = [item for reap in earlier for item in reap.items]
    has_lost_a_trail = any(item.is_lost_trail for item in (*earlier_items, *items))
    return before._replace(
        runs=(*before.runs, *latecomers),
        items=(*items, *before.items, *late_problems),
        notes=(*before.notes, *findings.notes),
        earlier=earlier,
        partly_traced=before.partly_traced or findings.partly_traced or has_lost_a_trail,
        postponed=tuple(findings.postponed),
        retry=_retry_command(taken, [*items, *before.items, *late_problems], request.caller),
    )


def _summary(run: Run, taken: Sequence[Run], ledger: Ledger, view: Viewpoint) -> RunSummary:
    from jobtrack.ledger import run_end

    ending = run_end.of(run, taken, ledger, view)
    return view.summary(run)._replace(ending=ending, tests=run.label_names.running_tests)


def _lasting_problems(taken: "TakenRuns") -> list[Item]:
    """Those that count also when they arise during the reap, since each may hide something of the runs."""
    ledger = taken.ledger
    with_bad_lines = {run.id for run in taken.runs if run.has_newer_lines or run.condition.torn_lines}
    problems = [problem for problem in ledger.problems if problem.run in with_bad_lines]
    if ledger.snapshot.output.hung or ledger.snapshot.state.hung:
        problems += [problem for problem in ledger.problems if not problem.run]
    elif taken.takes_latecomers:
        problems += [problem for problem in ledger.problems if problem.kind == ItemKind.JOB]
    return [problem.as_item() for problem in problems]


def _earlier_reaps(runs: Iterable[Run], *, dry_run: bool) -> tuple[Earlier, ...]:
    """A reap shows each of them once. A dry run shows all."""
    return tuple(earlier for run in runs for earlier in _earlier_reaps_of(run, only_unshown=not dry_run))


def _earlier_reaps_of(run: Run, *, only_unshown: bool) -> list[Earlier]:
    found: list[Earlier] = []
    for reaped in run.all(Reaped):
        if reaped.by in UNATTENDED and reaped.items:
            items = tuple(map(stored_items.restore, reaped.items))
            found.append(Earlier(run.id, Caller(reaped.by), reaped.time, items))
        elif reaped.by == Caller.REAP and only_unshown:
            found.clear()
    return found


def _retry_command(taken: "TakenRuns", items: Iterable[Item], caller: Caller) -> str:
    """Empty when another reap would only say the same."""
    ids = {item.run for item in items if item.outcome in ALARMING and item.worth_retrying}
    unsettled = [run for run in taken.runs if run.id in ids]
    if not unsettled:
        return ""
    only = unsettled[0] if len(unsettled) == 1 else None
    if only and only.root and only.origin is Origin.NAMED_PID:
        return f"jobtrack reap --pid {only.root.pid}"
    words = ["jobtrack", "reap"]
    if output := taken.ledger.directories.output:
        words += ["-o", output]
    if only and only.is_recorded:
        words += ["--run", short(only.id)]
    elif caller is Caller.SWEEP:  # A reap that names no run would not take a sweep's.
        return ""
    return shlex.join(words)
