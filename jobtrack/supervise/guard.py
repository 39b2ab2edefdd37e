"""The guard: sleeps until its run's root or the CI job's shell dies, and then reaps the run.

All that a reap needs is imported before the wait, since by then the virtual environment may have been deleted.
"""

import contextlib
import importlib
import math
import os
import signal
import sys
from types import ModuleType

from jobtrack.base import clock, helper_process, log, settings
from jobtrack.base.deadline import Deadline
from jobtrack.ledger import hook_log, journal, records
from jobtrack.ledger.handover import Handover
from jobtrack.ledger.records import Guarded, Seen
from jobtrack.linux import gpu_files, mark, procfs, signals
from jobtrack.linux.lock import lock
from jobtrack.linux.signals import EarlierSignal
from jobtrack.reap import choose
from jobtrack.reap.steps import reap
from jobtrack.record.start_guard import HANDOVER_VARIABLE
from jobtrack.results import Caller

_PACKAGES_OF_A_REAP = ("reap", "kinds", "ledger", "gpu", "slurm", "engine", "ssh", "linux", "base")
_WRAPPER_OVERTIME = 10.0


def main() -> None:
    handover = Handover.from_json(os.environ.pop(HANDOVER_VARIABLE))
    if settings.VERBOSE.read():
        _log_to_a_file(handover)
    for signum in signals.CANCELS:  # What cancels the run must not cancel its guard.
        signal.signal(signum, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: _make_way(handover))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with lock(f"guard/{handover.runs[0].id}", Deadline(0)) as first:
        if handover.runs[0].opened.hooked:
            from jobtrack.supervise import hook_guard

            cancel, seen = _wait(handover)
            hook_guard.finish(handover, cancel, seen)
        elif first or handover.wrapper:
            cancel, seen = _wait(handover)
            _finish(handover, cancel, seen)


def _make_way(handover: Handover) -> None:
    """Goes on under a new PID. GitLab's Docker executor signals one process at a time, and waits for each to exit."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        pid = helper_process.fork()
    except OSError:
        return
    if pid and (successor := procfs.process(pid)):
        run, line = handover.runs[0], records.to_line(Guarded(clock.now(), successor.identity))
        for folder in handover.directories.journals:
            with contextlib.suppress(OSError):
                journal.append(folder, run.id, lambda: run.opened, line, create_folder=False)
        os._exit(0)


def _log_to_a_file(handover: Handover) -> None:
    title = f"guard of run {mark.short(handover.runs[0].id)}"
    sys.stderr = hook_log.Writer(handover.directories.state, title, hook_log.VERBOSE)
    log.use_own_sink()
    log.be_verbose()
    pids = dict.fromkeys(str(process.pid) for process in handover.watch)
    log.trace(f"waiting for the end of pid {' or '.join(pids)}")


def _load_ahead() -> None:
    """Whole packages, since any of their modules may import another only when it is needed."""
    for package in _PACKAGES_OF_A_REAP:
        _load_package(importlib.import_module(f"jobtrack.{package}"))
    if gpu_files.nvidia_present():
        with contextlib.suppress(ImportError):
            importlib.import_module("pynvml")


def _load_package(package: ModuleType) -> None:
    for name in os.listdir(package.__path__[0]):
        module = name.removesuffix(".py")
        if module.isidentifier() and not module.startswith("__"):
            loaded = importlib.import_module(f"{package.__name__}.{module}")
            if hasattr(loaded, "__path__"):
                _load_package(loaded)


def _wait(handover: Handover) -> tuple[EarlierSignal, Seen]:
    """Until a watched process dies. Returns when a cancel may have been sent, and what became of the root."""
    _load_ahead()
    signals.wait_for_any(handover.watch, Deadline(math.inf))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    cancel = EarlierSignal.noticed_now()
    return cancel, Seen(clock.now(), procfs.now(), ended=not procfs.living(handover.runs[0].opened.root))


def _finish(handover: Handover, cancel: EarlierSignal, seen: Seen) -> None:
    if handover.wrapper:  # It reaps, and then ends this guard. If it dies or hangs first, the work falls to the guard.
        signals.wait_for_any([handover.wrapper], Deadline(handover.options.deadline + _WRAPPER_OVERTIME))
    deadline = Deadline(handover.options.deadline)
    choice = choose.handed_over(handover, deadline, [seen])
    reap(choice, handover.options, deadline, Caller.GUARD, earlier_signal=lambda: cancel)
