"""The end of a reap: writes each run's verdict down, and drops the runs that are clean from the state directory."""

import signal
from collections import defaultdict
from collections.abc import Collection, Sequence

from jobtrack.base import clock
from jobtrack.kinds.interface import Request
from jobtrack.ledger import stored_items, updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped, Spared, StoredItem
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import procfs, signals
from jobtrack.linux.place import Sight
from jobtrack.reap import remembered, unrecorded_runs
from jobtrack.reap.taken_runs import TakenRuns
from jobtrack.results import UNATTENDED, UNSETTLED, Caller, Evidence, Item, ItemKind, Outcome, Report, Result

_MOST_ITEMS_KEPT = 2000


def write_result(request: Request, taken: TakenRuns, report: Report, postponed: Collection[str]) -> None:
    caller, deadline = request.caller, request.deadline
    ledger, runs = taken.ledger, taken.runs
    items_of: dict[str, list[Item]] = defaultdict(list)
    for item in report.items:
        items_of[item.run].append(item)
    parts = {run: Report(items=tuple(items_of[run.id]), broke_off=report.broke_off) for run in runs}
    verdicts = {run: _verdict(run, parts[run], request, ledger, is_postponed=run.id in postponed) for run in runs}

    # A record by `reap` also says that the earlier reports have been shown.
    with_earlier = {earlier.run for earlier in report.earlier if caller is Caller.REAP}
    news = [(run, reaped) for run, reaped in verdicts.items() if _is_news(reaped, run) or run.id in with_earlier]
    in_output = updates.add_to_output(ledger, news, deadline)
    unshown = {earlier.run for earlier in report.earlier} - with_earlier
    done = {
        run.id
        for run, reaped in verdicts.items()
        if reaped.clean
        and not _awaits_a_reader(run, reaped, has_earlier=run.id in unshown, is_in_output=run.id in in_output)
    }
    updates.add_to_state(ledger, [(run, reaped) for run, reaped in news if run.id not in done], deadline)
    updates.retire(ledger, done, deadline, outlived=_outlived(runs, report.items))
    for run, reaped in verdicts.items():
        if run.origin is Origin.PID_FILE and reaped.remaining and run.uid == request.view.uid:
            updates.begin_in_state(ledger, unrecorded_runs.with_journal(run, reaped, ledger.directories), deadline)
        if reaped.processes_gone and request.view.sight(run) is Sight.HERE:
            _dismiss_anchor(run)


def _verdict(run: Run, part: Report, request: Request, ledger: Ledger, *, is_postponed: bool) -> Reaped:
    """`part` is the run's part of the report. A run is clean only if that is, and if nothing keeps it open."""
    caller, view = request.caller, request.view
    unsettled = [item for item in part.items if item.outcome in UNSETTLED]
    open_jobs = [item for item in unsettled if item.kind == ItemKind.JOB]
    on_host = [item for item in unsettled if item.kind != ItemKind.JOB]
    # A newer container of the same job is enough for exit 0, but only a sweep that sees the run can prove it gone.
    is_presumed_gone = view.sight(run) is Sight.SUCCEEDED and run.has_processes and not run.processes_gone
    may_go_on = view.root_lives(run) or run.has_newer_lines or is_postponed or is_presumed_gone
    processes_gone = not on_host and not may_go_on
    jobs_checked = not (caller.this_host_only and run.may_have_jobs)
    every_job_named = len(open_jobs) <= _MOST_ITEMS_KEPT and all(item.evidence != Evidence.LEDGER for item in open_jobs)
    was_looked_at = remembered.was_looked_at(run, part.items, view, broke_off=part.broke_off)
    return Reaped(
        time=clock.now(),
        by=caller,
        processes_gone=processes_gone,
        clean=part.result is Result.CLEAN and processes_gone and jobs_checked and not ledger.may_hide_more_of(run),
        covers=run.things_recorded,
        items=_notable(part.items) if caller in UNATTENDED or caller is Caller.VISIT else (),
        unfreed=tuple(
            sorted({*(pid for item in part.items for pid in item.pids), *(() if was_looked_at else run.unfreed)})
        ),
        number=1 + max((reaped.number for reaped in run.latest_reaps), default=0),
        remaining=_stored([item for item in on_host if item.outcome is Outcome.REMAINS]),
        jobs_seen=run.may_have_jobs and jobs_checked and every_job_named,
        open_jobs=tuple(item.id for item in open_jobs[:_MOST_ITEMS_KEPT]),
        postponed=is_postponed or (run.is_postponed and not was_looked_at),
        torn=run.condition.torn_lines,
    )


def _is_news(reaped: Reaped, run: Run) -> bool:
    return not run.finished or bool(reaped.items or reaped.remaining or reaped.postponed)


def _notable(items: Sequence[Item]) -> tuple[StoredItem, ...]:
    unsettled = [item for item in items if item.outcome in UNSETTLED]
    return _stored(unsettled + [item for item in items if item.outcome in (Outcome.ENDED, Outcome.UNTRACKED)])


def _stored(items: Sequence[Item]) -> tuple[StoredItem, ...]:
    return tuple(map(stored_items.store, items[:_MOST_ITEMS_KEPT]))


def _awaits_a_reader(run: Run, reaped: Reaped, *, has_earlier: bool, is_in_output: bool) -> bool:
    """What `run` or a guard has ended stays in the state directory until the job's own reap has shown it, or a sweep.

    Outside CI only the output directory leads a later reap to the run, so there that copy is enough.
    """
    if reaped.by not in UNATTENDED or not (reaped.items or has_earlier):
        return False
    return run.ci is not None or not is_in_output


def _dismiss_anchor(run: Run) -> None:
    """If it still lives, all that is below it has been spared."""
    anchor = run.opened.anchor
    found = procfs.with_user(anchor.pid) if anchor else None
    if anchor and found and found[1] == run.uid:
        signals.send(anchor, signal.SIGKILL)


def _outlived(runs: Sequence[Run], items: Sequence[Item]) -> Collection[str]:
    """The runs in whose family something stays alive."""
    staying = {item.run for item in items if item.outcome in (Outcome.SPARED, Outcome.UNTRACKED)}
    families = {run.family for run in runs if run.id in staying or run.all(Spared)}
    return {run.id for run in runs if run.family in families}
