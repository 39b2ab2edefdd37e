"""The guard: sleeps until its run's root or the CI job's shell dies, and then reaps the run.

One that is a backstop reaps only after a job that was interrupted, in place of a reap that the job never got to.

All that a reap needs is imported before the wait, since by then the virtual environment may have been deleted.
"""

import contextlib
import importlib
import math
import os
import signal
import sys

from jobtrack.base import clock, codec, helper_process, log, settings
from jobtrack.base.clock import Deadline
from jobtrack.ledger import log_files, updates
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Ended, Seen
from jobtrack.ledger.run import Run
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import mark, open_files, procfs, signals
from jobtrack.linux.signals import EarlierSignal, lock
from jobtrack.reap import choose
from jobtrack.reap.steps import observe, reap
from jobtrack.record.guards import HANDOVER_VARIABLE, note_guard
from jobtrack.record.handover import Handover
from jobtrack.results import Life, RunEnd
from jobtrack.rules import selection
from jobtrack.supervise import rest_of_job
from jobtrack.table import KINDS

_WRAPPER_OVERTIME = 10.0


def main() -> None:
    handover = codec.from_json(Handover, os.environ.pop(HANDOVER_VARIABLE))
    if settings.VERBOSE.read():
        _log_to_a_file(handover)
    for signum in signals.CANCELS:  # What cancels the run must not cancel its guard.
        signal.signal(signum, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: _make_way(handover))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    handed = handover.runs[0]
    with lock(f"guard/{handover.backstop or handed.id}", Deadline(0)) as is_first:
        if is_first or handover.wrapper or handed.opened.hooked:
            _load_ahead()
            signals.wait_for_any(handover.watch, Deadline(math.inf))
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if handover.backstop:
                _finish_if_interrupted(handover)
            else:
                _finish(handover, EarlierSignal.noticed_now())


def _load_ahead() -> None:
    for row in KINDS:
        row.load()
    if open_files.has_nvidia():
        with contextlib.suppress(ImportError, Warning):
            importlib.import_module("pynvml")


def _finish(handover: Handover, cancel: EarlierSignal) -> None:
    """Waits for whatever has the first right to the run's things, and then reaps."""
    options, opened = handover.options, handover.runs[0].opened
    seen = Seen(clock.now(), procfs.now(), ended=not procfs.living(opened.root))
    if handover.wrapper:  # It reaps, and then ends this guard. If it dies or hangs first, the work falls to the guard.
        signals.wait_for_any([handover.wrapper], Deadline(options.deadline + _WRAPPER_OVERTIME))
    deadline, ending = Deadline(options.deadline), RunEnd.UNKNOWN
    choice = choose.handed_over(handover, deadline, [seen])
    if opened.hooked:
        ending, cancel = rest_of_job.wait_for(choice.taken[0], handover, cancel, outlived_shell=not seen.ended)
        deadline = Deadline(options.deadline)
        choice = choose.handed_over(handover, deadline, [] if ending is RunEnd.UNKNOWN else [Ended(seen.time, ending)])
    if opened.observed:
        observe(choice.ledger, choice.taken[:1], options, deadline, selection.GUARD)
    else:
        choice = _with_rest_of_job(choice) if opened.hooked else choice
        reap(
            choice,
            options,
            deadline,
            selection.GUARD,
            earlier_signal=lambda: None if ending is RunEnd.EXITED else cancel,
        )


def _finish_if_interrupted(handover: Handover) -> None:
    """It takes the runs that the job's own reap would, if they are still there. The hook's run has its own guard."""
    options, (run_id, opened) = handover.options, handover.runs[0]
    own = Run(run_id, os.geteuid(), [opened])
    if (ending := rest_of_job.wait_if_interrupted(own, handover)) is RunEnd.EXITED:
        return
    deadline = Deadline(options.deadline)
    ledger = Ledger.read(handover.directories, deadline, Viewpoint(own_runs=[run_id], job=opened.ci))
    runs = [run for run in ledger.runs.values() if ledger.view.in_this_job(run) and not run.opened.hooked]
    if own.key not in ledger.runs and ledger.living.carriers_of(run_id):  # Its journal could not be written.
        runs.append(own)
    ended = Ended(clock.now(), ending)
    if runs := [run.plus([ended]) for run in runs if not run.finished]:
        updates.add(ledger, [(run, ended) for run in runs], deadline)
        reap(choose.exactly(ledger, runs), options, deadline, selection.GUARD)


def _with_rest_of_job(choice: choose.Choice) -> choose.Choice:
    """As the job's own reap would, a hook's guard also takes what the project has recorded outside any run."""
    of_the_job = filter(choice.view.in_this_job, choice.ledger.runs.values())
    over = [other for other in of_the_job if other.has_no_root and choice.ledger.lives.of(other) is not Life.RUNNING]
    return choose.exactly(choice.ledger, [*choice.taken, *over])


def _make_way(handover: Handover) -> None:
    """Goes on under a new PID. A runner may signal one process at a time, and wait for each to exit."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        pid = helper_process.fork()
    except OSError:
        return
    if pid and (successor := procfs.identity_of(pid)):
        note_guard(successor, handover, Journal(handover.directories, *handover.runs[0], is_quiet=True))
        os._exit(0)


def _log_to_a_file(handover: Handover) -> None:
    title = f"guard of run {mark.short(handover.runs[0].id)}"
    sys.stderr = log_files.Writer(handover.directories.state, title, log_files.VERBOSE)
    log.use_own_sink()
    log.be_verbose()
    pids = dict.fromkeys(str(process.pid) for process in handover.watch)
    log.trace(f"waiting for the end of pid {' or '.join(pids)}")
