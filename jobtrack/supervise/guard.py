"""The guard: sleeps until its run's root or the CI job's shell dies, and then reaps the run.

All that a reap needs is imported before the wait, since by then the virtual environment may have been deleted.
"""

import contextlib
import importlib
import os
import signal

from jobtrack import clock
from jobtrack.deadline import Deadline
from jobtrack.errand import Errand
from jobtrack.gpu import devices
from jobtrack.ledger.records import Seen
from jobtrack.processes import procfs, signals
from jobtrack.processes.turns import turn
from jobtrack.reap import reap
from jobtrack.supervise.launch import ERRAND_VARIABLE

_LOADED_ON_DEMAND = ("jobtrack.nodes", "jobtrack.slurm.jobs", "jobtrack.slurm.commands", "jobtrack.slurm.library")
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
    for name in (*_LOADED_ON_DEMAND, *(["pynvml"] if devices.nvidia_present() else [])):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def _guard(errand: Errand) -> None:
    signals.wait_for_any(errand.watch, Deadline(_FOR_EVER))
    seen = Seen(clock.now(), procfs.now(), ended=not procfs.living(errand.subjects[0].opened.root))
    if errand.wrapper:  # It reaps, and then ends this guard. If it dies or hangs first, the work falls to the guard.
        signals.wait_for_any([errand.wrapper], Deadline(errand.options.deadline + _WRAPPER_OVERTIME))
    deadline = Deadline(errand.options.deadline)
    reap(errand.choose(deadline, [seen]), errand.options, deadline, by="guard")
