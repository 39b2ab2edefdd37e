"""The end of a reap: writes each run's verdict and its history entry, and drops the runs that are clean."""

from collections.abc import Collection, Mapping, Sequence

from jobtrack.base import clock, log
from jobtrack.base.groups import grouped
from jobtrack.history import writing
from jobtrack.ledger import records, updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Owns, Reaped, Spared, StoredItem
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux.mark import short
from jobtrack.linux.place import Visibility
from jobtrack.reap import build_report, choose
from jobtrack.reap.driver import TakenRuns
from jobtrack.reap.interface import Request
from jobtrack.results import (
    OF_PROCESSES,
    UNATTENDED,
    UNSETTLED,
    Caller,
    Evidence,
    Item,
    ItemKind,
    Outcome,
    Report,
    Result,
)
from jobtrack.table import OF_OTHER_HOSTS

_MOST_ITEMS_KEPT = 2000


def write_result(request: Request, taken: TakenRuns, report: Report) -> list[Run]:
    """Returns the runs whose processes are gone for good."""
    items_of = grouped(report.items, lambda item: item.run)
    verdicts = {}
    for run in taken.runs:
        part = Report(items=tuple(items_of.get(run.id, ())), broke_off=report.broke_off)
        verdicts[run] = _verdict(run, part, request, taken.ledger, is_postponed=run.id in report.postponed)

    done = _write_down(verdicts, report, request, taken.ledger)
    for run, reaped in verdicts.items():
        fate = "leaves" if run.id in done else "stays in"
        log.trace(f"run {short(run.id)} is {'clean' if reaped.clean else 'not clean'}, and {fate} the state directory")
    writing.add(taken.runs, report, request, taken.ledger)
    updates.retire(taken.ledger, done, request.deadline, outlived=_outlived(taken.runs, report.items))
    for run, reaped in verdicts.items():
        if run.origin is Origin.PID_FILE and reaped.remaining and run.uid == request.view.uid:
            with_journal = choose.with_journal(run, reaped, taken.ledger.directories)
            updates.begin_in_state(taken.ledger, with_journal, request.deadline)
    return [run for run, reaped in verdicts.items() if reaped.processes_gone]


def _write_down(verdicts: Mapping[Run, Reaped], report: Report, request: Request, ledger: Ledger) -> set[str]:
    """Returns the IDs of the runs that the state directory no longer needs."""
    with_earlier = {earlier.run for earlier in report.earlier}
    # A record by `reap` also says that the earlier reports have been shown.
    shown = with_earlier if request.caller is Caller.REAP else set()
    news = [(run, reaped) for run, reaped in verdicts.items() if _is_news(reaped, run) or run.id in shown]
    in_output = updates.add_to_output(ledger, news, request.deadline)

    with_items = with_earlier | {run.id for run, reaped in news if reaped.items}
    unread = with_items if request.caller in UNATTENDED else set()
    clean = (run for run, reaped in verdicts.items() if reaped.clean)
    done = {run.id for run in clean if run.id not in unread or _is_found_without_state(run, in_output)}
    kept = [(run, reaped) for run, reaped in news if run.id not in done]
    written = in_output | updates.add_to_state(ledger, kept, request.deadline)

    for run, reaped in kept:
        is_own = run.is_recorded and run.uid == request.view.uid
        if is_own and run.id not in written and (reaped.items or reaped.remaining):
            log.warn(f"cannot write down what was found of run {short(run.id)}, so a later reap may not show it")
    return done


def _verdict(run: Run, part: Report, request: Request, ledger: Ledger, *, is_postponed: bool) -> Reaped:
    """`part` is the run's part of the report. A run is clean only if that is, and if nothing keeps it open."""
    caller, view = request.caller, request.view
    # What is open behind ssh keeps its own records unreleased.
    own_items = [item for item in part.items if not item.via]
    unsettled = [item for item in own_items if item.outcome in UNSETTLED]
    open_jobs = [item for item in unsettled if item.kind == ItemKind.JOB]
    on_host = [item for item in unsettled if item.kind in OF_PROCESSES]
    # A newer container of the same job is enough for exit 0, but only a sweep that sees the run can prove it gone.
    is_presumed_gone = (
        view.visibility(run) is Visibility.PROBABLY_REPLACED and run.has_processes and not run.processes_gone
    )
    may_go_on = view.root_lives(run) or run.has_newer_lines or is_postponed or is_presumed_gone
    processes_gone = not on_host and not may_go_on
    jobs_checked = not (caller.this_host_only and run.may_have_jobs)
    unreleased = (owns for owns in run.all(Owns) if not run.is_released(owns))
    owns_elsewhere = any(owns.place.host != view.here.host or owns.kind in OF_OTHER_HOSTS for owns in unreleased)
    all_checked = jobs_checked and not (caller.this_host_only and owns_elsewhere)
    every_job_named = len(open_jobs) <= _MOST_ITEMS_KEPT and all(item.evidence != Evidence.LEDGER for item in open_jobs)
    was_looked_at = build_report.was_looked_at(run, own_items, view, broke_off=part.broke_off)
    unfreed = {pid for item in own_items for pid in item.pids}
    if not was_looked_at:
        unfreed.update(run.unfreed)
    return Reaped(
        time=clock.now(),
        by=caller,
        processes_gone=processes_gone,
        clean=part.result is Result.CLEAN and processes_gone and all_checked and not ledger.may_hide_more_of(run),
        covers=run.submissions,
        covers_owned=run.owned_counts,
        items=_notable(part.items) if caller in UNATTENDED or caller is Caller.VISIT else (),
        unfreed=tuple(sorted(unfreed)),
        number=1 + max((reaped.number for reaped in run.latest_reaps), default=0),
        looked=was_looked_at,
        remaining=_stored([item for item in on_host if item.outcome is Outcome.REMAINS]),
        jobs_seen=run.may_have_jobs and jobs_checked and every_job_named,
        open_jobs=tuple(item.id for item in open_jobs[:_MOST_ITEMS_KEPT]),
        postponed=is_postponed or (run.is_postponed and not was_looked_at),
        torn=run.condition.torn_lines,
    )


def _is_news(reaped: Reaped, run: Run) -> bool:
    return not run.finished or bool(reaped.items or reaped.remaining or reaped.postponed or reaped.torn)


def _notable(items: Sequence[Item]) -> tuple[StoredItem, ...]:
    unsettled = [item for item in items if item.outcome in UNSETTLED]
    settled = [item for item in items if item.outcome in (Outcome.ENDED, Outcome.UNTRACKED) or item.is_left_in_place]
    return _stored(unsettled + settled)


def _stored(items: Sequence[Item]) -> tuple[StoredItem, ...]:
    return tuple(map(records.stored_item, items[:_MOST_ITEMS_KEPT]))


def _is_found_without_state(run: Run, in_output: Collection[str]) -> bool:
    """By the reap that is to show what `run` or a guard has ended. A CI job's may have no output directory."""
    return run.ci is None and run.id in in_output


def _outlived(runs: Sequence[Run], items: Sequence[Item]) -> Collection[str]:
    """The runs in whose family something stays alive."""
    able_to_submit = (item for item in items if item.kind in (ItemKind.PROCESS, ItemKind.JOB))
    staying = {item.run for item in able_to_submit if item.outcome in (Outcome.SPARED, Outcome.UNTRACKED)}
    families = {run.family for run in runs if run.id in staying or run.all(Spared)}
    return {run.id for run in runs if run.family in families}
