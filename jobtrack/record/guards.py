"""Starts a guard: the detached process of `supervise/guard.py`."""

import contextlib
import os
import signal
import sys
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from jobtrack import ci
from jobtrack.base import clock, codec, helper_process, log, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper
from jobtrack.base.settings import Options
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Guarded
from jobtrack.linux import label, mark, open_files, procfs, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.record import opening
from jobtrack.record.handover import Handover, handover_for
from jobtrack.record.runs import Recorded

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
_START_TIMEOUT = 10.0
# Not SIGHUP: where commands run on a terminal, that also comes when a step ends by itself.
_INTERRUPTIONS = (signal.SIGTERM, signal.SIGINT)


def guard_as_asked(recorded: Recorded, asked: bool | None) -> None:
    """If neither the caller nor the variable says yes or no, a CI job gets a backstop.

    A backstop needs a process that spans the job, since nothing else shows when the job is over.
    """
    asked = settings.GUARD.read() if asked is None else asked
    with log.never_raising("start the guard"):
        if asked:
            start_guard(recorded)
        elif asked is None and recorded.opened.shell and _needs_a_backstop(recorded):
            # In a helper, so that the tests get no child that they have not started.
            Helper(partial(_start_backstop, recorded, recorded.opened.shell), unsafe=True).result(
                Deadline(_START_TIMEOUT)
            )


def _needs_a_backstop(recorded: Recorded) -> bool:
    """A nested run goes with the run around it."""
    parent = recorded.opened.parent
    outer = opening.first_opening(parent, recorded.journal.directories) if parent else None
    return recorded.is_new and (not outer or outer.observed)


def _start_backstop(recorded: Recorded, spanning: Identity) -> None:
    """All the runs of a script share one. Where each step has a shell of its own, only those of one command do."""
    opened = recorded.opened
    has_one_script = ci.system_of(opened.ci).after_script is not None
    lineage = procfs.ancestors(os.getpid())
    shell = next(one for one in lineage if (one.pid if has_one_script else one.parent) == spanning.pid)
    command = _foreground_command_of(shell)
    where = opened.place, recorded.journal.directories.state, os.geteuid()
    name = f"{codec.digest(where, shell.identity, None if has_one_script else command):x}"
    start_guard_of_job(
        recorded, settings.options(), shell, _INTERRUPTIONS, watch=(shell.identity,), backstop=name, command=command
    )


def _foreground_command_of(shell: Process) -> Identity | None:
    """The shell's youngest child, unless that ignores SIGINT, as a script's background commands do.

    A shell that dies while this command lives was killed. Under `su` and on GitHub, nothing else shows a cancel.
    """
    children = procfs.children(shell.pid) if programs.is_shell(procfs.argv(shell)) else ()
    youngest = max(children, key=lambda child: (child.start, child.pid), default=None)
    status = procfs.status(youngest.pid) if youngest else None
    return youngest.identity if youngest and status and not status.ignores(signal.SIGINT) else None


def start_guard_of_job(
    recorded: Recorded, options: Options, shell: Process, cancels: Collection[int], **more: Any
) -> None:
    """Only a parent sees how a process has ended. But a cancel of its whole group also ends a sentinel in it.

    This is for a helper process. The sentinel inherits its mark and its working directory, so it gives both up.
    """
    reader, writer = os.pipe()
    mark.write(0, mark.SPARED, mark.NO_RUN)
    os.chdir("/")
    sentinel = start_sentinel(shell.group, cancels, reader) if cancels else None
    pipes = tuple(open_files.log_of(shell))
    start_guard(recorded, options, keeps_open=[writer], group=shell.group, sentinel=sentinel, log=pipes, **more)


def start_guard(
    recorded: Recorded,
    options: Options | None = None,
    *,
    watch_shell: bool = True,
    keeps_open: Sequence[int] = (),
    **more: Any,
) -> Identity | None:
    """It is detached and unmarked, and holds none of the job's pipes. `more` are further fields of its handover."""
    import subprocess  # Slow to load, and outside CI most runs have no guard.

    watch = (recorded.opened.root, recorded.opened.shell if watch_shell else None, more.get("wrapper"))
    more.setdefault("watch", tuple(filter(None, watch)))
    handover = handover_for(recorded, options or settings.options())._replace(**more)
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
    note_guard(guard, handover, recorded.journal)
    return guard


def note_guard(guard: Identity | None, handover: Handover, journal: Journal) -> None:
    """So that a reap can wait for its report. A backstop comes after the job's reap, and nothing waits for it."""
    if guard and not handover.backstop:
        journal.add(Guarded(clock.now(), guard))


def start_sentinel(group: int, cancels: Collection[int], reader: int) -> Identity | None:
    """It reads this pipe, and so never outlives whoever holds the other end."""
    to_null = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    # A group cannot be joined from another session, as after `setsid`.
    with contextlib.suppress(OSError):
        pid = os.posix_spawn(
            "/bin/cat",
            ["cat"],
            {},
            file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0), *to_null],
            setpgroup=group,
            setsigmask=signal.valid_signals() - set(cancels),
        )
        mark.write(pid, mark.SPARED, mark.NO_RUN)  # It is no part of a run around this one.
        return procfs.identity_of(pid)
    return None
