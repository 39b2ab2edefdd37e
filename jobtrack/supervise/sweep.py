"""`jobtrack sweep`: reaps this user's abandoned runs from the state directory, and keeps that directory small."""

from collections.abc import Callable, Sequence

from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.history import writing
from jobtrack.ledger import updates
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import signals
from jobtrack.reap import choose, steps
from jobtrack.reap.choose import Choice
from jobtrack.reap.interface import Request
from jobtrack.results import Caller, LeftBecause, Report
from jobtrack.supervise import rest_of_job
from jobtrack.supervise.sweep_rules import Reach, SweepRules

# How often a job that waits for an earlier job's guard looks whether that job's after_script has begun.
_AFTER_SCRIPT_INTERVAL = 0.25
_JOB_WAITS_BEYOND_GRACE = 20.0


def sweep(
    directories: Directories,
    options: Options,
    deadline: Deadline,
    reach: Reach,
    deliver: Callable[[Report], object] = lambda report: None,
) -> Report:
    return _sweep(SweepRules(Ledger.read(directories, deadline), options, reach), options, deadline, deliver)


def before_a_job(directories: Directories, options: Options, *, observe: bool) -> None:
    """The sweep of the runner's hook. The job is to find the GPUs free, so it also waits for earlier jobs' guards."""
    deadline = Deadline(min(options.deadline, options.grace + _JOB_WAITS_BEYOND_GRACE))
    reach = Reach(settings.OLDER_THAN.read(), include_recent=True, backs_off=True)
    ledger = Ledger.read(directories, deadline)
    rules = SweepRules(ledger, options, reach)
    if observe:
        steps.observe(rules.ledger, rules.view, rules.to_observe(), options, deadline, Caller.SWEEP)
        writing.note_sweep(rules.ledger, deadline)
        return
    if guarded := rules.guarded_with_processes():
        _wait_for_guards(guarded, deadline.within(deadline.left / 2))
        rules = SweepRules(ledger.again(deadline), options, reach)
    _sweep(rules, options, deadline, lambda report: None)


def _wait_for_guards(runs: Sequence[Run], deadline: Deadline) -> None:
    for run in runs:
        while not deadline.over and not _goes_on(run):
            if signals.wait_for_all(run.guards, deadline.within(_AFTER_SCRIPT_INTERVAL)):
                break


def _goes_on(run: Run) -> bool:
    with rest_of_job.background_lock(run) as is_free:  # Its guard has this while it waits for a background command.
        return not is_free or Viewpoint().is_in_after_script(run)


def _sweep(rules: SweepRules, options: Options, deadline: Deadline, deliver: Callable[[Report], object]) -> Report:
    ledger, choice = rules.ledger, rules.choice()
    report = steps.reap(choice, options, deadline, Caller.SWEEP, deliver)
    if not options.dry_run:
        steps.observe(rules.ledger, rules.view, rules.to_observe(), options, deadline, Caller.SWEEP)
        droppable = [*_empty_runs_by_hand(choice, options, deadline), *rules.finished_elsewhere()]
        updates.retire(ledger, [run.id for run in droppable], deadline)
        updates.remove_strays(ledger, rules.cutoff, deadline)
        writing.note_sweep(ledger, deadline)
    return report


def _empty_runs_by_hand(swept: Choice, options: Options, deadline: Deadline) -> list[Run]:
    """A sweep may not end what was recorded outside CI, but it drops those runs that hold nothing."""
    by_hand = [run for run, reason in swept.left if reason is LeftBecause.RECORDED_BY_HAND]
    if not by_hand:
        return []
    choice = choose.exactly(swept.ledger, swept.view, by_hand)
    report = steps.reap(choice, options._replace(dry_run=True), deadline, Caller.SWEEP)
    holding = report.holding
    families = {run.family for run in choice.taken if run.id in holding}
    empty = [run for run in choice.taken if run.family not in families]
    writing.add(empty, report, Request(Caller.SWEEP, options, swept.view, deadline), swept.ledger)
    return empty
