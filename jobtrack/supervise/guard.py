"""The guard: sleeps until its run's root or the CI job's shell dies, and then reaps the run.

All that a reap needs is imported before the wait, since by then the virtual environment may have been deleted.
"""

import contextlib
import importlib
import os
import signal

import jobtrack
from jobtrack import choice, clock
from jobtrack.deadline import Deadline
from jobtrack.errand import Errand
from jobtrack.gpu import devices
from jobtrack.ledger.records import Seen
from jobtrack.processes import procfs, signals
from jobtrack.processes.turns import turn
from jobtrack.reap import reap
from jobtrack.supervise.launch import ERRAND_VARIABLE

_NOT_NEEDED = ("jobtrack.cli", "jobtrack.pytest_", "jobtrack.who", "jobtrack.doctor", "jobtrack.report.terminal")
_FOR_EVER = float("inf")
_WRAPPER_OVERTIME = 10.0


def main() -> None:
    errand = Errand.from_json(os.environ.pop(ERRAND_VARIABLE))
    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # What cancels the run must not cancel its guard.
        signal.signal(signum, signal.SIG_IGN)
    with turn(f"guard/{errand.subjects[0].run}", Deadline(0)) as first:
        if first or errand.wrapper:
            _load_ahead()
            _guard(errand)


def _load_ahead() -> None:
    """Whole packages, since any of their modules may import another only when it is needed."""
    for folder, _, names in os.walk(jobtrack.__path__[0]):
        package = os.path.relpath(folder, os.path.dirname(jobtrack.__path__[0])).replace(os.sep, ".")
        modules = [f"{package}.{name.removesuffix('.py')}" for name in names if name.endswith(".py")]
        for module in modules:
            if "__" not in module and not module.startswith(_NOT_NEEDED):
                importlib.import_module(module)
    if devices.nvidia_present():
        with contextlib.suppress(ImportError):
            importlib.import_module("pynvml")


def _guard(errand: Errand) -> None:
    signals.wait_for_any(errand.watch, Deadline(_FOR_EVER))
    seen = Seen(clock.now(), procfs.now(), ended=not procfs.living(errand.subjects[0].opened.root))
    if errand.wrapper:  # It reaps, and then ends this guard. If it dies or hangs first, the work falls to the guard.
        signals.wait_for_any([errand.wrapper], Deadline(errand.options.deadline + _WRAPPER_OVERTIME))
    deadline = Deadline(errand.options.deadline)
    reap(choice.handed_over(errand, deadline, [seen]), errand.options, deadline, by="guard")
