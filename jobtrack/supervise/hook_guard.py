"""The end of a job that the runner's hook has recorded: waits until it has no more use for its things, and reaps."""

from jobtrack.base import ci, clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger import run_end, updates
from jobtrack.ledger.handover import Handover
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Ended, Seen
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import callers, procfs, signals
from jobtrack.linux.signals import EarlierSignal
from jobtrack.reap import choose
from jobtrack.reap.observe import observe
from jobtrack.reap.steps import reap
from jobtrack.results import Caller, RunEnd, RunState
from jobtrack.supervise import after_script, background

# A signal to a group reaches its members one after the other.
_SIGNAL_LAG = 0.1


def finish(handover: Handover, cancel: EarlierSignal, seen: Seen) -> None:
    """For the guard, once the run's root or the job's shell has died."""
    options = handover.options
    (run, *_) = choose.handed_over(handover, Deadline(options.deadline), [seen]).taken
    is_gitlab = run.ci is not None and run.ci.provider == ci.GITLAB
    if handover.sentinel:
        signals.wait_for_any([handover.sentinel], Deadline(_SIGNAL_LAG))
    if is_gitlab and not procfs.living(run.root) and not _is_cancelled(handover):
        with background.lock_of(run):
            background.wait_for(run, set(handover.log), options.grace, handover.sentinel)
        cancel = EarlierSignal.noticed_now() if _is_cancelled(handover) else cancel
    ending = _wait_for_rest_of_job(run, handover, cancel) if is_gitlab else RunEnd.UNKNOWN

    deadline = Deadline(options.deadline)
    choice = choose.handed_over(handover, deadline, [] if ending is RunEnd.UNKNOWN else [Ended(seen.time, ending)])
    if run.opened.observed:
        observe(choice.ledger, choice.view, choice.taken[:1], options, deadline, Caller.GUARD)
        return
    # As the job's own reap would, it also takes what the project has recorded outside any run.
    of_the_job = filter(choice.view.in_this_job, choice.ledger.runs.values())
    over = [other for other in of_the_job if other.is_rootless and choice.view.state(other) is not RunState.RUNNING]
    choice = choose.exactly(choice.ledger, choice.view, [*choice.taken, *over])
    earlier_signal = None if ending is RunEnd.EXITED else cancel
    reap(choice, options, deadline, Caller.GUARD, earlier_signal=lambda: earlier_signal)


def _is_cancelled(handover: Handover) -> bool:
    return handover.sentinel is not None and not procfs.living(handover.sentinel)


def _wait_for_rest_of_job(run: Run, handover: Handover, cancel: EarlierSignal) -> RunEnd:
    log, grace = set(handover.log), Deadline(handover.options.grace)
    if _is_cancelled(handover):
        ending = RunEnd.CANCELLED
        # What the cancel has reached may be cleaning up. Nothing else has a reason to stop.
        after_script.wait_for_last_output(run, log, handover.group, grace)
        after_script.wait_for_traps(run, log, handover.group, cancel.sent)
    elif procfs.living(run.root):  # Under `su` a cancel ends only the job's shell, and the script goes on.
        ending = RunEnd.CANCELLED
    else:
        ending = RunEnd.EXITED if handover.sentinel else RunEnd.UNKNOWN
    status = run_end.of_job(after_script.wait_for(run))
    return ending if status is RunEnd.UNKNOWN else status


def finish_from_inside(directories: Directories, options: Options) -> None:
    """For the last hook of a GitHub or Buildkite job, while the process that spans the job still lives."""
    deadline, view = Deadline(options.deadline), Viewpoint()
    ledger = Ledger.read(directories, deadline)
    runs = [run for run in ledger.runs.values() if run.opened.hooked and view.in_this_job(run) and view.root_lives(run)]
    if not runs or not view.ci:
        return
    if (ending := run_end.of_job(callers.ci_environ())) is not RunEnd.UNKNOWN:
        updates.add(ledger, [(run, Ended(clock.now(), ending)) for run in runs], deadline)
    # GitHub kills the job's orphans next, so its guard would find none. On Buildkite the project's own hooks come next.
    if view.ci.provider != ci.GITHUB:
        return
    if runs[0].opened.observed:
        observe(ledger, view, runs, options, deadline, Caller.GUARD)
    else:
        reap(choose.exactly(ledger, view, runs), options, deadline, Caller.GUARD)
