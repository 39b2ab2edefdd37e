"""Reads an errand on standard input, carries it out, and prints the answer."""

import io
import os
import signal
import sys
from functools import partial

from jobtrack.base import codec, helper_process, log
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper
from jobtrack.ledger.directories import Directories, state_dir
from jobtrack.ledger.reader import Ledger
from jobtrack.reap import choose, hangs
from jobtrack.reap.steps import reap, status
from jobtrack.record.handover import STARTED, Errand, Handover
from jobtrack.results import Report
from jobtrack.supervise.sweep import sweep

_OVERTIME = 5.0


def main() -> None:
    """Standard error is for warnings."""
    errand, traces = codec.from_json(Errand, sys.stdin.read()), io.StringIO()
    log.use_own_sink()
    if errand.verbose:
        log.be_verbose(traces)
    if errand.handed:  # Ending a Slurm job's last process ends the job, and with it this step.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, STARTED.encode())
    if errand.handed:
        report = Helper(partial(_as_an_orphan, errand), unsafe=True).result(
            Deadline(errand.options.deadline + _OVERTIME)
        )
    else:
        report = _carry_out(errand)
    print(codec.to_json(report), traces.getvalue(), sep="\n", flush=True)
    os._exit(0)  # Python's own exit would wait for a thread that the kernel blocks.


def _as_an_orphan(errand: Errand) -> Report:
    """In a session of its own, it outlives the step wherever the run's workers can."""
    os.setsid()
    if helper_process.fork():
        os._exit(0)
    return _carry_out(errand)


def _carry_out(errand: Errand) -> Report:
    directories, options = errand.directories or Directories(None, state_dir()), errand.options
    deadline = Deadline(options.deadline)
    if errand.sweep:
        return sweep(directories, options, deadline, errand.sweep)
    if errand.handed:
        choice = choose.handed_over(Handover(errand.handed, directories, options), deadline)
        if errand.time_to_locate:
            return Report(whereabouts=hangs.latest(hangs.locate(choice, options, errand.policy, errand.time_to_locate)))
    elif errand.run_ids:
        ledger = Ledger.read(directories, deadline)
        own = (run for run in ledger.runs.values() if run.uid == ledger.view.uid)
        choice = choose.exactly(ledger, [run for run in own if run.id in errand.run_ids])
    else:
        return status(directories, options, deadline, errand.time_to_locate)
    return reap(choice, options, deadline, errand.policy)


if __name__ == "__main__":
    main()
