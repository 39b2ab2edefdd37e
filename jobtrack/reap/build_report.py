"""Puts together what the choice and the kinds have found."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from jobtrack import ci
from jobtrack.base import clock, log
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Ended, Leaked, Reaped, Seen, Superseded
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux.mark import short
from jobtrack.reap.choose import Choice
from jobtrack.reap.driver import TakenRuns
from jobtrack.reap.interface import Request, Summary
from jobtrack.results import (
    ALARMING,
    INTERRUPTIONS,
    OF_PROCESSES,
    Caller,
    Earlier,
    Item,
    ItemKind,
    OpenTest,
    Outcome,
    Report,
    RunEnd,
    RunSummary,
)
from jobtrack.rules.selection import Policy

_NOT_SEEN_GONE = "as an earlier reap found it: "
_UNATTENDED = (Caller.GUARD, Caller.RUN, Caller.EPILOG)


def of_choice(choice: Choice, *, dry_run: bool) -> Report:
    """All that can be said before anything is looked for."""
    taken = [_summary(run, choice.taken, choice.ledger) for run in choice.taken]
    left = [choice.ledger.lives.summary(run, reason) for run, reason in choice.left]
    for run in (*taken, *left) if log.is_verbose() else ():
        log.trace(_decision_on(run))
    return Report(
        runs=(*taken, *left),
        items=(*choice.problems, *choice.items),
        earlier=_earlier_reaps(choice.taken, dry_run=dry_run),
        dry_run=dry_run,
        partly_traced=choice.partly_traced,
    )


def _decision_on(run: RunSummary) -> str:
    job = run.ci.title if run.ci else "no CI job"
    decision = f"left alone: {run.left}" if run.left else "chosen"
    return f"run {short(run.id)} ({job}, on {run.host}, {run.state}): {decision}"


def with_findings(before: Report, findings: Summary, taken: TakenRuns, request: Request) -> Report:
    """`before` is the report of the choice. It has the runs' states from before anything was ended."""

    view = request.view
    listed = {summary.id for summary in before.runs if not summary.left}
    latecomers = [_summary(run, taken.runs, taken.ledger) for run in taken.runs if run.id not in listed]
    late_problems = [item for item in _lasting_problems(taken) if item not in before.items]
    found = _with_outlived_test(findings.items, taken)
    items = [*found, *_not_seen_gone(taken.runs, findings.items, view, broke_off=findings.broke_off)]
    earlier = _earlier_reaps(taken.runs, dry_run=before.dry_run)
    # The first reap takes over the trails that the plugin has lost.
    lost = [leaked.items for run in taken.runs if not run.latest_reaps for leaked in run.all(Leaked)]
    if request.policy.shows_earlier:
        # A job's own reaps repeat every lost trail. Any other reap has those of the earlier reaps that it shows.
        own = (reaped.items for run in filter(view.in_this_job, taken.runs) for reaped in run.all(Reaped))
        lost += [*own, *(reap.items for reap in earlier)]
    items += dict.fromkeys(item for item in chain(*lost) if item.is_lost_trail)
    return before._replace(
        runs=(*before.runs, *latecomers),
        items=(*items, *before.items, *late_problems),
        notes=tuple(findings.notes),
        earlier=earlier,
        partly_traced=before.partly_traced or findings.partly_traced,
        broke_off=findings.broke_off,
        postponed=tuple(findings.postponed),
        retry=_retry_command(taken, [*items, *before.items, *late_problems], request.policy),
    )


def _with_outlived_test(items: Iterable[Item], taken: TakenRuns) -> Iterator[Item]:
    """Sets it on each item whose test had finished, in the item's run or in a run around that."""
    lineages = {run.id: list(taken.ledger.lineage(run)) for run in taken.runs}
    for item in items:
        test = re.sub(r"^fixture \S+ of ", "", item.test)
        has_finished = any(test in run.finished_tests for run in lineages.get(item.run, ()))
        yield item._replace(outlived_test=True) if has_finished and not item.is_pooled else item


def _summary(run: Run, taken: Sequence[Run], ledger: Ledger) -> RunSummary:
    ends = [*(ended.time for ended in run.all(Ended)), *(seen.time for seen in run.all(Seen) if seen.ended)]
    until = min(ends, default=clock.now())
    return ledger.lives.summary(run)._replace(
        ending=ending_of(run, taken, ledger),
        limit=_limit_of(run),
        tests=tuple(OpenTest(test.name, round(max(until - test.time, 0), 1)) for test in run.running_tests),
        is_own=ledger.view.speaks_for(run),
    )


def _limit_of(run: Run) -> str:
    return next((ended.limit for ended in run.all(Ended) if ended.limit), "")


def _lasting_problems(taken: TakenRuns) -> list[Item]:
    """Those that count also when they arise during the reap, since each may hide something of the runs."""
    ledger = taken.ledger
    with_bad_lines = {run.id for run in taken.runs if run.has_newer_lines or run.condition.torn_lines}
    problems = [problem for problem in ledger.problems if problem.run in with_bad_lines]
    if ledger.snapshot.output.hung or ledger.snapshot.state.hung:
        problems += [problem for problem in ledger.problems if not problem.run]
    elif taken.takes_latecomers:
        problems += [problem for problem in ledger.problems if problem.kind == ItemKind.JOB]
    return problems


def _earlier_reaps(runs: Iterable[Run], *, dry_run: bool) -> tuple[Earlier, ...]:
    """A reap shows each of them once. A dry run shows all."""
    return tuple(earlier for run in runs for earlier in _earlier_reaps_of(run, only_unshown=not dry_run))


def _earlier_reaps_of(run: Run, *, only_unshown: bool) -> list[Earlier]:
    of_plugin = tuple(item for leaked in run.all(Leaked) for item in leaked.items)
    found = [Earlier(run.id, Caller.PYTEST, run.all(Leaked)[-1].time, of_plugin)] if of_plugin else []
    for reaped in run.all(Reaped):
        if reaped.by in _UNATTENDED and (reaped.items or reaped.whereabouts):
            found.append(Earlier(run.id, Caller(reaped.by), reaped.time, reaped.items, reaped.whereabouts))
        elif reaped.by == Caller.REAP and only_unshown:
            found.clear()
    return found


def _retry_command(taken: TakenRuns, items: Iterable[Item], policy: Policy) -> str:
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
    elif policy.own_job is False:  # A reap that names no run would not take a sweep's.
        return ""
    return shlex.join(words)


def _not_seen_gone(runs: Sequence[Run], items: Sequence[Item], view: Viewpoint, *, broke_off: bool) -> list[Item]:
    """What an earlier reap found remaining is reported until a look finds it gone. `items` are this reap's own."""
    answered = {(item.run, item.kind, item.id) for item in items if item.outcome is not Outcome.UNKNOWN}
    unchecked = (run for run in runs if run.remaining and not was_looked_at(run, items, view, broke_off=broke_off))
    earlier = (item for run in unchecked for item in run.remaining)
    return [_as_earlier(item) for item in earlier if (item.run, item.kind, item.id) not in answered]


def was_looked_at(run: Run, items: Sequence[Item], view: Viewpoint, *, broke_off: bool) -> bool:
    """Whether this reap has looked where the run's processes are, itself or through a visit."""
    visibility = view.visibility(run)
    if visibility.over:
        return True
    if view.needs_a_visit(run):
        return not any(
            item.run == run.id and item.kind in OF_PROCESSES and item.outcome is Outcome.UNKNOWN for item in items
        )
    return visibility.in_view and not broke_off


def _as_earlier(item: Item) -> Item:
    return item._replace(detail=_NOT_SEEN_GONE + item.detail.removeprefix(_NOT_SEEN_GONE))


def ending_of(run: Run, taken: Sequence[Run], ledger: Ledger) -> RunEnd:
    """What was seen of the run itself comes first: it may have exited long before its job was cancelled."""
    own = _recorded_ending(run)
    if own is RunEnd.EXITED:
        return own
    if run.all(Superseded):
        return RunEnd.SUPERSEDED
    around = _ending_of_surroundings(run, taken, ledger)
    if own is RunEnd.UNKNOWN:
        return around
    # A signal does not say why it was sent. The job may know.
    return around if around in INTERRUPTIONS and own is not RunEnd.TIMED_OUT else own


def _ending_of_surroundings(run: Run, taken: Sequence[Run], ledger: Ledger) -> RunEnd:
    """By its CI job, else by the nearest run around it that says. The runs that are `taken` may know more."""
    endings = [ci.ending_of_job(ci.own_environ())] if ledger.view.in_this_job(run) else []
    around = [outer for outer in ledger.lineage(run) if outer is not run]
    if run.has_no_root:
        around += [other for other in taken if other.opened.hooked and ci.same_job(other.ci, run.ci)]
    endings += [_recorded_ending(next((one for one in taken if one.key == outer.key), outer)) for outer in around]
    return next((ending for ending in endings if ending is not RunEnd.UNKNOWN), RunEnd.UNKNOWN)


def _recorded_ending(run: Run) -> RunEnd:
    if _limit_of(run):  # Also if pytest has recorded the end of its session, and has then hung.
        return RunEnd.TIMED_OUT
    first = next((ended for ended in run.all(Ended) if ended.how in list(RunEnd)), None)
    if not first:
        return RunEnd.UNKNOWN
    is_past_timeout = any(0 < limit <= first.time for limit in (run.opened.times_out, run.opened.script_times_out))
    return RunEnd.TIMED_OUT if first.how in INTERRUPTIONS and is_past_timeout else RunEnd(first.how)
