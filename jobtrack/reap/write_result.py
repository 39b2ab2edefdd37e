"""The end of a reap: writes each run's verdict down, and drops the runs that are clean from the state directory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from jobtrack.base import clock
from jobtrack.kinds.interface import Request
from jobtrack.ledger import stored_items, updates
from jobtrack.ledger.records import Reaped, Spared, StoredItem
from jobtrack.ledger.run import Run
from jobtrack.reap.taken_runs import TakenRuns
from jobtrack.results import UNATTENDED, UNSETTLED, Caller, Earlier, Item, ItemKind, Outcome

_MOST_ITEMS_KEPT = 2000


def write_result(request: Request, taken: TakenRuns, items: Sequence[Item], shown: Iterable[Earlier]) -> None:
    """`items` are what the kinds found. A torn line is not among them: no later reap could make more of it."""
    caller, deadline = request.caller, request.deadline
    ledger, runs = taken.ledger, taken.runs
    items_of: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        items_of[item.run].append(item)
    verdicts = {run: _verdict(run, items_of[run.id], request) for run in runs}

    # A record by `reap` also says that the earlier reports have been shown.
    with_earlier = {earlier.run for earlier in shown if caller is Caller.REAP}
    with_news = [run for run in runs if not run.finished or verdicts[run].items or run.id in with_earlier]
    news = [(run, verdicts[run]) for run in with_news]
    in_output = updates.add_to_output(ledger, news, deadline)
    done = {run.id for run, reaped in verdicts.items() if _may_be_dropped(reaped, is_in_output=run.id in in_output)}
    updates.add_to_state(ledger, [(run, reaped) for run, reaped in news if run.id not in done], deadline)
    updates.retire(ledger, done, deadline, outlived=_outlived(runs, items))


def _verdict(run: Run, items: Sequence[Item], request: Request) -> Reaped:
    caller, root_lives = request.caller, request.view.root_lives(run)
    unsettled = {item.kind for item in items if item.outcome in UNSETTLED}
    processes_gone = unsettled <= {ItemKind.JOB} and not root_lives and not run.has_newer_lines
    jobs_unchecked = caller.this_host_only and run.submissions > 0
    report_may_be_lost = caller in UNATTENDED or caller is Caller.VISIT
    return Reaped(
        time=clock.now(),
        by=caller,
        processes_gone=processes_gone,
        clean=processes_gone and not unsettled and not jobs_unchecked,
        covers=run.things_recorded,
        items=_notable(items) if report_may_be_lost else (),
        unfreed=tuple(sorted({pid for item in items for pid in item.pids})),
    )


def _notable(items: Sequence[Item]) -> tuple[StoredItem, ...]:
    unsettled = [item for item in items if item.outcome in UNSETTLED]
    others = [item for item in items if item.outcome in (Outcome.ENDED, Outcome.UNTRACKED)]
    return tuple(map(stored_items.store, (unsettled + others)[:_MOST_ITEMS_KEPT]))


def _may_be_dropped(reaped: Reaped, *, is_in_output: bool) -> bool:
    """A guard's report is kept in the state directory if it is nowhere else, until someone has seen it."""
    is_only_report = reaped.by == Caller.GUARD and bool(reaped.items) and not is_in_output
    return reaped.clean and not is_only_report


def _outlived(runs: Sequence[Run], items: Sequence[Item]) -> Collection[str]:
    """The runs in whose family something stays alive."""
    staying = {item.run for item in items if item.outcome in (Outcome.SPARED, Outcome.UNTRACKED)}
    families = {run.family for run in runs if run.id in staying or run.all(Spared)}
    return {run.id for run in runs if run.family in families}
