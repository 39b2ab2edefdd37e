"""`jobtrack sweep`: reaps this user's abandoned runs from the state directory, and keeps that directory small."""

from collections.abc import Callable, Collection, Sequence

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger import updates
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import RunState, Viewpoint
from jobtrack.reap import choose
from jobtrack.reap.choose import Choice
from jobtrack.reap.steps import reap
from jobtrack.results import UNSETTLED, Caller, LeftBecause, Report


def sweep(
    directories: Directories,
    options: Options,
    deadline: Deadline,
    older_than: float,
    *,
    by_hand_too: bool,
    include_recent: bool,
    deliver: Callable[[Report], object],
) -> Report:
    view = Viewpoint(older_than=older_than)
    ledger = Ledger.read(directories, deadline)
    own = [run for run in ledger.runs.values() if run.uid == view.uid]
    cutoff = clock.now() - older_than
    at_any_age = _runs_of_ended_jobs(view, own) if include_recent else set()
    choice = _choose_abandoned(ledger, view, own, cutoff, at_any_age, by_hand_too=by_hand_too)
    report = reap(choice, options, deadline, Caller.SWEEP, deliver)
    if not options.dry_run:
        elsewhere = [run for run in own if run.place.host != view.here.host]
        finished = [run.id for run in elsewhere if run.finished and run.last_record <= cutoff]
        updates.retire(ledger, [*_empty_runs_by_hand(choice, options, deadline), *finished], deadline)
        updates.remove_strays(ledger, cutoff, deadline)
    return report


def _runs_of_ended_jobs(view: Viewpoint, own: Sequence[Run]) -> set[Run]:
    """The abandoned runs whose CI job had one process from start to end, which is gone.

    Without such a process, as on Jenkins, a job that is between two steps looks the same as one that has ended.
    """
    ended = [run for run in own if run.opened.shell and view.state(run) is RunState.ABANDONED]
    return {run for run in ended if run.ci and not view.is_in_after_script(run)}


def _choose_abandoned(
    ledger: Ledger,
    view: Viewpoint,
    own: Sequence[Run],
    cutoff: float,
    at_any_age: Collection[Run],
    *,
    by_hand_too: bool,
) -> Choice:
    states = {run.key: view.state(run) for run in own}
    # The job of a finished run may still be going, and is yet to be shown what was ended.
    jobs_going = {run.ci.key for run in own if run.ci and view.state_of_owner(run) is RunState.RUNNING}
    if view.ci:
        jobs_going.add(view.ci.key)

    def reason_to_leave(run: Run) -> LeftBecause | None:
        may_be_alive = any(states[outer.key].may_be_alive for outer in ledger.lineage(run))
        if may_be_alive or (run.ci and run.ci.key in jobs_going):
            return LeftBecause.UNSEEN if states[run.key] is RunState.UNSEEN else LeftBecause.STILL_GOING
        if run not in at_any_age and any(inner.last_record > cutoff for inner in ledger.with_nested([run])):
            return LeftBecause.TOO_RECENT
        if not (run.ci or by_hand_too or run.finished or run.is_postponed):
            return LeftBecause.RECORDED_BY_HAND
        return None

    reasons = {run: reason_to_leave(run) for run in own if run.place.host == view.here.host}
    choice = choose.exactly(ledger, view, [run for run, reason in reasons.items() if not reason])
    taken = {run.key for run in choice.taken}
    left = [(run, reason) for run, reason in reasons.items() if reason and run.key not in taken and not run.finished]
    return choice._replace(left=left).with_problems(ledger.problems_of_unidentified(view.uid))


def _empty_runs_by_hand(swept: Choice, options: Options, deadline: Deadline) -> list[str]:
    """A sweep may not end what was recorded outside CI, but it drops those runs that hold nothing."""
    by_hand = [run for run, reason in swept.left if reason is LeftBecause.RECORDED_BY_HAND]
    if not by_hand:
        return []
    choice = choose.exactly(swept.ledger, swept.view, by_hand)
    report = reap(choice, options._replace(dry_run=True), deadline, Caller.SWEEP)
    holding = {item.run for item in report.items if item.outcome in UNSETTLED}
    families = {run.family for run in choice.taken if run.id in holding}
    return [run.id for run in choice.taken if run.family not in families]
