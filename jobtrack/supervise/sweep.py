"""`jobtrack sweep`: reaps this user's abandoned runs from the state directory, and keeps that directory small."""

from collections.abc import Callable

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger import updates
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import State, Viewpoint
from jobtrack.reap import choose
from jobtrack.reap.steps import reap
from jobtrack.results import UNSETTLED, Report


def sweep(
    state: str, options: Options, older_than: float, *, by_hand_too: bool, deliver: Callable[[Report], object]
) -> Report:
    deadline, view = Deadline(options.deadline), Viewpoint()
    ledger = Ledger.read(Directories(None, state), deadline)
    own = [run for run in ledger.runs.values() if run.uid == view.uid]
    states = {run.key: view.state(run) for run in own}
    going = {run.ci.key for run in own if run.ci and states[run.key] is State.RUNNING} | (
        {view.ci.key} if view.ci else set()
    )
    cutoff = clock.now() - older_than

    def objection(run: Run) -> str:
        if any(states[outer.key].may_be_alive for outer in ledger.lineage(run)) or (run.ci and run.ci.key in going):
            return "cannot be seen" if states[run.key] is State.UNSEEN else "still going"
        if any(inner.last_record > cutoff for inner in ledger.with_nested([run])):
            return "too recent"
        return "" if run.ci or by_hand_too or run.finished else "recorded by hand"

    objections = {run: objection(run) for run in own if run.place.host == view.here.host}
    chosen = choose.exactly(ledger, view, [run for run, reason in objections.items() if not reason])
    taken = {run.key for run in chosen.taken}
    left = {run: reason for run, reason in objections.items() if run.key not in taken and not run.finished}
    unidentified = [item for item in ledger.problems_of_unidentified(view.uid) if item not in chosen.items]
    chosen = chosen._replace(left=list(left.items()), items=[*chosen.items, *unidentified])
    report = reap(chosen, options, deadline, by="sweep", deliver=deliver)
    if not options.dry_run:
        by_hand = [run for run, reason in left.items() if reason == "recorded by hand"]
        elsewhere = [run.id for run in own if run not in objections and run.finished and run.last_record <= cutoff]
        updates.retire(
            ledger, [*_empty(choose.exactly(ledger, view, by_hand), options, deadline), *elsewhere], deadline
        )
        updates.remove_strays(ledger, cutoff, deadline)
    return report


def _empty(runs: choose.Choice, options: Options, deadline: Deadline) -> list[str]:
    """Of the runs that a sweep may not end, those that hold nothing."""
    if not runs.taken:
        return []
    looked = reap(runs, options._replace(dry_run=True), deadline, by="sweep")
    holding = {item.run for item in looked.items if item.outcome in UNSETTLED}
    families = {run.family for run in runs.taken if run.id in holding}
    return [run.id for run in runs.taken if run.family not in families]
