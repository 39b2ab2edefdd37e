"""Lets the filters behind a command that has ended by itself finish: the `gzip` or `tee` of `> >(...)`, and the like.

A filter is any process that reads a pipe which the run has made. One that only waits for more input gets no time.
"""

import contextlib
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from jobtrack.base.deadline import Deadline
from jobtrack.base.thread import Task
from jobtrack.linux import mark, procfs, signals
from jobtrack.linux.procfs import Identity
from jobtrack.supervise.relay import Relay

# With no sign of work for this long, nothing is waited for.
_PAUSE = 1.0


class _Filters(NamedTuple):
    # Of each filter, and of each process that it has started.
    work_done: dict[Identity, object]
    # One has unread input, or its input has ended. It may then be quiet, as while a server takes its upload.
    are_behind: bool


def wait_for(relay: Relay, grace: Deadline, is_cancelled: Callable[[], bool]) -> None:
    """Also for whatever still writes to the log."""
    before = _look(grace)
    while not grace.over and not is_cancelled():
        pause = grace.within(_PAUSE)
        has_written = relay.wait_for_writers(pause)
        if not has_written and not before.work_done:
            return
        signals.wait_for_all(before.work_done, pause)
        now = _look(grace)
        gets_on = now.are_behind or (now.work_done and now.work_done != before.work_done)
        if not has_written and not gets_on:
            return
        before = now


def _look(deadline: Deadline) -> _Filters:
    """In a thread, since a process's input may be a file on a server that hangs."""
    return Task(_find).result(deadline) or _Filters({}, False)


def _find() -> _Filters:
    found: dict[int, Identity] = {}
    are_behind = False
    for process in procfs.descendants(os.getpid()):
        if process.dead or mark.read(process.pid)[0] in mark.LEFT_ALONE:
            continue
        is_behind = _is_behind(process.pid)
        if is_behind is not None or process.parent in found:
            found[process.pid] = process.identity
            are_behind |= bool(is_behind)
    return _Filters({identity: procfs.work_done(pid) for pid, identity in found.items()}, are_behind)


def _is_behind(pid: int) -> bool | None:
    """None if it is no filter: its input is no pipe, or is the input of `run` itself."""
    path = f"/proc/{pid}/fd/0"
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.stat(path).st_mode) and procfs.link(path) != procfs.link("/proc/self/fd/0"):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
                return bool(Deadline(0).readable(pipe.fileno()))
    return None
