"""`jobtrack sweep`: reaps this user's abandoned runs from the state directory, and keeps that directory small."""

from collections.abc import Callable, Collection, Mapping, Sequence

from jobtrack import ci
from jobtrack.base import clock, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.history import writing
from jobtrack.ledger import updates
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.living import BETWEEN_TWO_STEPS, LivingProcesses
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job
from jobtrack.ledger.run import Run
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import signals
from jobtrack.reap import choose, steps, write_result
from jobtrack.results import Caller, ItemKind, LeftBecause, Report
from jobtrack.rules import selection
from jobtrack.rules.selection import SWEEP, Reach, Selection, Swept
from jobtrack.supervise import rest_of_job
from jobtrack.table import LOGIN

# How often a job that waits for an earlier job's guard looks whether that job's after_script has begun.
_AFTER_SCRIPT_INTERVAL = 0.25
_JOB_WAITS_BEYOND_GRACE = 20.0
_GLANCE_TIMEOUT = 5.0
Reasons = Mapping[Run, Selection]


def sweep(
    directories: Directories,
    options: Options,
    deadline: Deadline,
    reach: Reach,
    deliver: Callable[[Report], object] = lambda report: None,
) -> Report:
    return _sweep(_read(directories, reach, deadline), reach, options, deadline, deliver)


def _read(directories: Directories, reach: Reach, deadline: Deadline) -> Ledger:
    """Nobody confirms what a sweep takes. So it gives a runner as long to start a job's next shell as a guard does."""
    ledger = Ledger.read(directories, deadline, Viewpoint(older_than=reach.older_than))
    ledger.living.moment = max(BETWEEN_TWO_STEPS, min(settings.AFTER_SCRIPT_WAIT.read(), deadline.left / 4))
    return ledger


def of_holders(run_ids: Collection[str], directories: Directories, options: Options, deadline: Deadline) -> Report:
    """For `wait`: as much of a sweep with --include-recent as takes these runs."""
    reach = Reach(settings.OLDER_THAN.read(), include_recent=True)
    ledger = _read(directories._replace(output=None), reach, deadline)
    taken = _with(selection.TAKE, _reasons(ledger, reach))
    holding = [run for run in taken if any(inner.id in run_ids for inner in ledger.with_nested([run]))]
    return steps.reap(choose.exactly(ledger, holding), options, deadline, SWEEP) if holding else Report()


def before_a_job(directories: Directories, options: Options, *, observe: bool) -> str:
    """The sweep of the runner's hook. The job is to find the GPUs free, so it also waits for earlier jobs' guards.

    Returns the ID of the run that the hook has made for an earlier step of this job, if any.
    """
    deadline = Deadline(min(options.deadline, options.grace + _JOB_WAITS_BEYOND_GRACE))
    reach = Reach(settings.OLDER_THAN.read(), include_recent=True, backs_off=True)
    ledger = _read(directories, reach, deadline)
    reasons = _reasons(ledger, reach)
    guarded = [run for run in _with(LeftBecause.GUARDED, reasons) if run.opened.hooked]
    if observe:
        _observe(ledger, reasons, reach, options, deadline)
        writing.note_sweep(ledger, deadline)
    else:
        awaited = [run for run in guarded if not run.opened.observed and _has_processes(run, ledger)]
        _wait_for_guards(awaited, deadline.within(deadline.left / 2))
        now = _read(directories, reach, deadline) if awaited else ledger
        _sweep(now, reach, options, deadline, lambda report: None)
    return next((run.id for run in guarded if ledger.view.in_this_job(run)), "")


def notes_on_earlier_jobs(ledger: Ledger, options: Options) -> tuple[str, ...]:
    """For a CI job's own reap, which takes no other job's run. It looks only at this host."""
    view, reach = ledger.view, Reach(ledger.view.older_than, include_recent=True)
    own_users = (run for run in ledger.runs.values() if run.uid == view.uid and run.place.host == view.here.host)
    of_others = (run for run in own_users if ci.different_jobs(run.ci, view.ci) and not run.finished)
    abandoned = [run for run in of_others if selection.for_sweep(_facts(run, ledger, reach)) is selection.TAKE]
    deadline = Deadline(min(options.deadline, _GLANCE_TIMEOUT))
    report = steps.look_at(abandoned, ledger, options, deadline, SWEEP._replace(this_host_only=True))
    holding = {item.run for item in report.items if item.is_leak}
    if not (jobs := list(dict.fromkeys(run.ci.title for run in report.runs if run.ci and run.id in holding))):
        return ()
    who = f"{jobs[0]} has" if len(jobs) == 1 else f"{len(jobs)} earlier jobs have"
    return (f"{who} left something on this host. To end it: jobtrack sweep --include-recent",)


def _wait_for_guards(runs: Sequence[Run], deadline: Deadline) -> None:
    for run in runs:
        while not deadline.over and not _goes_on(run):
            if signals.wait_for_all(run.guards, deadline.within(_AFTER_SCRIPT_INTERVAL)):
                break


def _goes_on(run: Run) -> bool:
    with rest_of_job.background_lock(run) as is_free:  # Its guard has this while it waits for a background command.
        return not is_free or any(LivingProcesses().at_work_for(run.ci))


def _sweep(
    ledger: Ledger, reach: Reach, options: Options, deadline: Deadline, deliver: Callable[[Report], object]
) -> Report:
    reasons = _reasons(ledger, reach)
    choice = choose.exactly(ledger, _with(selection.TAKE, reasons))
    taken = {run.key for run in choice.taken}
    left = [(run, reason) for run, reason in reasons.items() if reason and run.key not in taken and not run.finished]
    choice = choice._replace(left=left).with_problems(ledger.problems_of_unidentified(ledger.view.uid))
    report = steps.reap(choice, options, deadline, SWEEP, deliver)
    if not options.dry_run:
        _observe(ledger, reasons, reach, options, deadline)
        _drop_empty_runs(ledger, reasons, options, deadline)
        updates.remove_strays(ledger, _cutoff(ledger), deadline)
        writing.note_sweep(ledger, deadline)
    return report


def _observe(ledger: Ledger, reasons: Reasons, reach: Reach, options: Options, deadline: Deadline) -> None:
    """Those whose guard was killed, and those that may have come to hold nothing. A job does not wait for Slurm."""

    def is_worth_a_look(run: Run) -> bool:
        may_hold_more = run.all(Job) or run.owned_counts or _has_processes(run, ledger)
        return not reach.backs_off or not run.was_observed or not may_hold_more

    steps.observe(ledger, list(filter(is_worth_a_look, _with(LeftBecause.OBSERVED, reasons))), options, deadline, SWEEP)


def _drop_empty_runs(ledger: Ledger, reasons: Reasons, options: Options, deadline: Deadline) -> None:
    """A sweep may not end what was recorded outside CI or on another host, but it drops the runs that hold nothing."""
    elsewhere = _with(LeftBecause.OTHER_HOST, reasons)
    runs = [run for run in elsewhere if run.finished and run.last_record <= _cutoff(ledger)]
    runs += _with(LeftBecause.RECORDED_BY_HAND, reasons)
    report = steps.look_at(runs, ledger, options, deadline, SWEEP)
    empty = ledger.with_nested(steps.wholly_clean(runs, report, ledger))
    writing.add(empty, report._replace(dry_run=False), SWEEP, ledger, deadline)
    write_result.drop(empty, report, ledger, deadline)


def _with(reason: Selection, reasons: Reasons) -> list[Run]:
    return [run for run in reasons if reasons[run] is reason]


def _cutoff(ledger: Ledger) -> float:
    return clock.now() - ledger.view.older_than


def _has_processes(run: Run, ledger: Ledger) -> bool:
    return any(ledger.living.carriers_of(inner.id) for inner in ledger.with_nested([run]))


def _reasons(ledger: Ledger, reach: Reach) -> Reasons:
    own = (run for run in ledger.runs.values() if run.uid == ledger.view.uid)
    return {run: selection.for_sweep(_facts(run, ledger, reach)) for run in own}


def _facts(run: Run, ledger: Ledger, reach: Reach) -> Swept:
    view, family, cutoff = ledger.view, ledger.with_nested([run]), _cutoff(ledger)
    sweeps = (reaped for inner in family for reaped in inner.latest_reaps if reaped.by == Caller.SWEEP)
    return Swept(
        life=ledger.lives.of(run),
        reach=reach,
        has_just_failed=any(not one.clean and not one.postponed and one.time > cutoff for one in sweeps),
        has_guard=ledger.lives.has_guard(run),
        is_on_other_host=run.place.host != view.here.host,
        may_have_jobs_left=bool(ci.system_of(run.ci).timeout_of) and _may_have_jobs_left(run),
        has_timed_out=view.has_timed_out(run) if run.opened.times_out else None,
        is_recent=any(inner.last_record > cutoff for inner in family),
        is_finished=run.finished,
        has_shell=run.opened.shell is not None,
        is_observed=run.opened.observed,
        is_by_hand=not (run.ci or run.finished or run.is_postponed),
    )


def _may_have_jobs_left(run: Run) -> bool:
    """Its processes stay unknown, so nothing else would keep every sweep from taking it again."""
    if run.finished:
        return False
    if run.unsettled(ItemKind.JOB, LOGIN):
        return True
    all_seen_gone = (one.jobs_seen and not one.open_jobs and one.covers >= run.submissions for one in run.latest_reaps)
    return run.may_have_jobs and not any(all_seen_gone)
