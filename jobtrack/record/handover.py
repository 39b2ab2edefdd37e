"""A reap that another jobtrack is to carry out: a guard, one on another node, or one as another user."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from jobtrack import ci
from jobtrack.base import clock, codec, helper_process, log, settings
from jobtrack.base.settings import Options
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.records import Guarded, Opened
from jobtrack.linux import label, mark, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.record.runs import Recorded
from jobtrack.results import Report
from jobtrack.rules.selection import CHOSEN, Policy, Reach

_LIBRARY = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
HANDOVER_VARIABLE = "JOBTRACK_GUARD_HANDOVER"
# A CI system kills whatever carries its cookie when the job ends, which is when the guard is needed.
_NOT_PASSED_ON = (settings.RUN_VARIABLE, label.VARIABLE, *(name for system in ci.SYSTEMS for name in system.cookies))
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


class HandedRun(NamedTuple):
    """Enough to reap a run's processes when its ledger cannot be read."""

    id: str
    opened: Opened


class Handover(NamedTuple):
    runs: tuple[HandedRun, ...]
    directories: Directories
    options: Options
    # For a guard: the deaths that it waits for, and the `run` that has the first right to reap.
    watch: tuple[Identity, ...] = ()
    wrapper: Identity | None = None
    # For the guard of a hook: the job's process group, a process in it that only a cancel or a timeout ends, and the
    # pipes of the job's log.
    group: int = 0
    sentinel: Identity | None = None
    log: tuple[str, ...] = ()


def handover_for(recorded: Recorded, options: Options) -> Handover:
    return Handover((HandedRun(recorded.run_id, recorded.opened),), recorded.journal.directories, options)


def start_guard(
    recorded: Recorded,
    options: Options | None = None,
    *,
    watch_shell: bool = True,
    keeps_open: Sequence[int] = (),
    **more: Any,
) -> Identity | None:
    """It is detached and unmarked, and holds none of the job's pipes. `more` are further fields of its handover."""
    watch = (recorded.opened.root, recorded.opened.shell if watch_shell else None, more.get("wrapper"))
    handover = handover_for(recorded, options or settings.options())._replace(watch=tuple(filter(None, watch)), **more)
    environ = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    if log.is_verbose():
        environ[settings.VERBOSE.variable] = "1"
    libraries = [_LIBRARY, *(path for path in sys.path if path.endswith("-packages"))]
    flags = "-IS" if sys.flags.isolated else "-S"
    # The interpreter behind a virtual environment, which outlives the checkout.
    argv = [os.path.realpath(sys.executable), flags, "-c", _PROGRAM, ":".join(libraries)]
    with helper_process.start_command(
        ["/bin/sh", "-c", _DETACH, "sh", *argv],
        stderr=subprocess.DEVNULL,
        cwd="/",
        pass_fds=keeps_open,
        env=environ | {HANDOVER_VARIABLE: codec.to_json(handover)},
    ) as shell:
        mark.write(shell.pid, mark.SPARED, mark.NO_RUN)
        guard = procfs.identity_of(int(shell.communicate(b"\n")[0] or 0))
    if guard:
        recorded.journal.add(Guarded(clock.now(), guard))
    return guard


# A reap that another jobtrack of this installation carries out: on another node, or as another user.

FAR_END = ("-m", "jobtrack.supervise.far_end")
# The far end prints this when it starts, and a line with its report when it is done. The lines of --verbose follow.
STARTED = "jobtrack errand started\n"


class Errand(NamedTuple):
    """For `supervise/far_end.py` of this installation. With neither runs nor a sweep, it asks for the status."""

    options: Options
    policy: Policy = CHOSEN
    # The far end's own state directory, unless these are given.
    directories: Directories | None = None
    # A node gets runs that its ledger may lack. A user gets only the IDs.
    handed: tuple[HandedRun, ...] = ()
    run_ids: tuple[str, ...] = ()
    sweep: Reach | None = None
    verbose: bool = False


def answer_in(output: str) -> tuple[Report, list[str]]:
    """The report, and the lines of --verbose. Raises ValueError when the output has no whole answer."""
    report_line, *traces = output.partition(STARTED)[2].split("\n")
    return codec.from_json(Report, report_line), traces
