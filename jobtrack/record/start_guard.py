"""Starts a guard: detached, unmarked, and holding none of the job's pipes."""

import os
import subprocess
import sys
from collections.abc import Sequence

from jobtrack.base import clock, helper_process, log, settings
from jobtrack.base.settings import Options
from jobtrack.ledger.handover import HandedRun, Handover
from jobtrack.ledger.records import Guarded
from jobtrack.linux import label, mark, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.record.runs import Recorded

_LIBRARY = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
HANDOVER_VARIABLE = "JOBTRACK_GUARD_HANDOVER"
# GitHub and Jenkins kill whatever carries their cookie when the job ends, which is when the guard is needed.
_NOT_PASSED_ON = (
    *(settings.RUN_VARIABLE, label.VARIABLE, "RUNNER_TRACKING_ID"),
    *("JENKINS_NODE_COOKIE", "JENKINS_SERVER_COOKIE", "HUDSON_COOKIE", "HUDSON_SERVER_COOKIE", "BUILD_ID"),
)
# The caller waits for the PID, so the job cannot go on while its guard still shows as a Python.
_PROGRAM = """
import os, sys
sys.path += sys.argv[1].split(":")
from jobtrack.linux import title
title.show_as("guard")
os.write(1, b"%d" % os.getpid())
os.dup2(2, 1)
from jobtrack.supervise.guard import main
main()
"""
# The shell waits until it has lost the mark, starts the guard, and leaves it to init.
_DETACH = 'read _; "$@" </dev/null &'


def handover_for(recorded: Recorded, options: Options) -> Handover:
    return Handover((HandedRun(recorded.run_id, recorded.opened),), recorded.journal.directories, options)


def start_guard(
    recorded: Recorded, options: Options | None = None, *, watch_shell: bool = True, wrapper: Identity | None = None
) -> Identity | None:
    opened = recorded.opened
    watch = tuple(filter(None, (opened.root, opened.shell if watch_shell else None, wrapper)))
    handover = handover_for(recorded, options or settings.options())
    return start_with(handover._replace(watch=watch, wrapper=wrapper), recorded)


def start_with(handover: Handover, recorded: Recorded, keeps_open: Sequence[int] = ()) -> Identity | None:
    environ = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    if log.is_verbose():
        environ[settings.VERBOSE.variable] = "1"
    libraries = [_LIBRARY, *(path for path in sys.path if path.endswith("-packages"))]
    flags = "-IS" if sys.flags.isolated else "-S"
    # The interpreter behind a virtual environment, which outlives the checkout.
    guard = [os.path.realpath(sys.executable), flags, "-c", _PROGRAM, ":".join(libraries)]
    with helper_process.start_command(
        ["/bin/sh", "-c", _DETACH, "sh", *guard],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        pass_fds=keeps_open,
        env=environ | {HANDOVER_VARIABLE: handover.to_json()},
    ) as shell:
        mark.write(shell.pid, mark.SPARED, mark.NO_RUN)
        process = procfs.process(int(shell.communicate(b"\n")[0] or 0))
    if process:
        recorded.journal.add(Guarded(clock.now(), process.identity))
    return process and process.identity
