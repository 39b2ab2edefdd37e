"""Adds a reap's entries to the history."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from jobtrack.base import clock, text
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import by_first
from jobtrack.base.log import warn
from jobtrack.history import expiry, store
from jobtrack.history.store import HistoryEntry, Things
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped
from jobtrack.ledger.run import Run
from jobtrack.linux import users
from jobtrack.results import UNSETTLED, Caller, Item, ItemKind, Outcome, Report, RunEnd
from jobtrack.rules.selection import Policy
from jobtrack.rules.verdict import result_of

# These bound the size of an entry.
_MOST_GROUPS, _MOST_IDS, _MOST_HELD, _LONGEST_TEXT = 50, 5, 16, 300
# Kind, name, outcome, test, and whether that had finished.
_Likeness = tuple[str, str, str, str, bool]


def add(runs: Sequence[Run], report: Report, policy: Policy, ledger: Ledger, deadline: Deadline) -> None:
    if policy.is_sent or ledger.directories.visited:  # The reap that has sent it has the same items.
        return
    found = by_first((item.run, item) for item in report.items if item.is_leak or item.outcome is Outcome.UNKNOWN)
    endings = {run.id: run.ending for run in report.runs}
    with_news = (run for run in runs if run.id in found or _is_news_although_clean(run, policy, ledger))
    if added := [
        _entry(run, found.get(run.id, ()), endings.get(run.id, RunEnd.UNKNOWN), policy, report) for run in with_news
    ]:
        _attempt(partial(_append, ledger.directories.state, added), ledger, deadline)


def note_sweep(ledger: Ledger, deadline: Deadline) -> None:
    _attempt(partial(_note_sweep, ledger.directories.state), ledger, deadline)


def _append(state: str, added: Sequence[HistoryEntry]) -> None:
    is_first_of_the_day = store.append(state, added)
    if is_first_of_the_day:
        expiry.expire(state)


def _note_sweep(state: str) -> None:
    store.note_sweep(state)
    expiry.expire(state)


def _attempt(write: Callable[[], None], ledger: Ledger, deadline: Deadline) -> None:
    if not ledger.snapshot.state.hung and (failure := updates.failure_of(write, deadline)):
        warn(f"cannot write the history in {ledger.directories.state}: {failure}")


def _is_news_although_clean(run: Run, policy: Policy, ledger: Ledger) -> bool:
    """Not if another reap has confirmed that already. That one may have dropped the run before its guard woke up."""
    was_dropped = policy.caller is Caller.GUARD and run.key not in ledger.runs
    is_later_step = run.opened.hooked and bool(run.opened.parent)
    is_known = run.finished or run.is_postponed or was_dropped or is_later_step
    return run.is_recorded and not is_known and not _was_cleared_by_its_last_hook(run)


def _was_cleared_by_its_last_hook(run: Run) -> bool:
    """As on GitHub. Its root still lived then, so that reap could not call the run clean."""
    reaps = [reaped for reaped in run.latest_reaps if reaped.by == Caller.GUARD]
    is_settled = all(item.outcome not in UNSETTLED for reaped in reaps for item in reaped.items)
    return run.opened.hooked and bool(reaps) and is_settled


def _entry(run: Run, items: Sequence[Item], ending: RunEnd, policy: Policy, report: Report) -> HistoryEntry:
    job = run.ci
    earlier_reaps = sum(reaped.by != Caller.VISIT for reaped in run.all(Reaped))
    return HistoryEntry(
        time=round(clock.now(), 3),
        run=run.id if run.is_recorded else "",
        number=0 if policy.caller is Caller.PYTEST else earlier_reaps + 1,
        by=policy.caller,
        observed=report.dry_run,
        counted_before=run.was_observed,
        host=_short(run.place.host),
        user=users.name_of(run.uid),
        project=_short(job.project if job else ""),
        job=_short(job.job if job else ""),
        job_name=_short(run.opened.job_name),
        branch=_short(run.opened.branch),
        url=_short(job.url if job else ""),
        ending=ending,
        result=result_of(Report(items=tuple(items))),
        things=tuple(_things(likeness, alike) for likeness, alike in _grouped(items).items()),
    )


def _grouped(items: Sequence[Item]) -> dict[_Likeness, list[Item]]:
    """Past the limit, things lose their name and their test, and are still counted."""
    # A card goes with a process that has held it, and rather with one that is a test's leak.
    with_tests = sorted((item for item in items if item.test), key=lambda item: item.outlived_test)
    holder_of = {use.gpu: item for item in with_tests for use in item.gpus}
    groups: dict[_Likeness, list[Item]] = defaultdict(list)
    for item in sorted(items, key=lambda item: item.kind != ItemKind.GPU):
        of_test = holder_of.get(item.id, item) if item.kind == ItemKind.GPU else item
        likeness = item.kind, item.name, item.outcome.value, of_test.test, of_test.outlived_test
        if likeness not in groups and len(groups) >= _MOST_GROUPS:
            likeness = item.kind, "", item.outcome.value, "", of_test.outlived_test
        groups[likeness].append(item)
    return groups


def _things(likeness: _Likeness, items: Sequence[Item]) -> Things:
    kind, name, outcome, test, outlived_test = likeness
    are_gpus = kind == ItemKind.GPU
    gpus = {item.id for item in items} if are_gpus else {use.gpu for item in items for use in item.gpus}
    return Things(
        kind=_short(kind),
        name=_short(name),
        outcome=_short(outcome),
        test=_short(test),
        number=len(items),
        ids=tuple(_short(item.id) for item in items[:_MOST_IDS]),
        gpus=tuple(sorted(gpus)[:_MOST_HELD]),
        memory=sum(item.memory or 0 for item in items) if are_gpus else 0,
        ports=tuple(sorted({port for item in items for port in item.ports})[:_MOST_HELD]),
        outlived_test=outlived_test,
    )


def _short(value: str) -> str:
    return text.shortened(str(value), _LONGEST_TEXT)
