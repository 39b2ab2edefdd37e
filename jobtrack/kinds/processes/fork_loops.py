"""Catches a process that keeps forking and exiting, and so is gone by the time a scan looks at its PID.

It watches the kernel's PID counter, and stops a new process of the run within microseconds of its birth.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from jobtrack.linux import procfs, signals
from jobtrack.linux.procfs import Identity

_LOOK_BACK = 128


class Catch(NamedTuple):
    seen: bool = False
    stopped: Identity | None = None


def chase(is_owned: Callable[[int], bool], passed: Container[int], seconds: float, stop: bool) -> Catch:
    """The seconds are CPU time: on a loaded machine as many on the clock can pass without a single look."""
    seen, floor, end = False, 0, time.thread_time() + seconds
    while time.thread_time() < end:
        newest = procfs.last_pid()
        if not newest - _LOOK_BACK < floor <= newest:
            floor = newest - _LOOK_BACK
        for pid in range(newest, max(floor, 1), -1):
            if pid not in passed and is_owned(pid):
                seen = True
                if stop and (stopped := _stop(pid, is_owned)):
                    return Catch(True, stopped)
                break
        floor = newest - 2  # The counter moves a moment before the process shows.
    return Catch(seen)


def _stop(pid: int, is_owned: Callable[[int], bool]) -> Identity | None:
    with signals.pidfd(pid) as fd, contextlib.suppress(ProcessLookupError, PermissionError):
        # Without a pidfd the number may be a thread's, and kill() would stop the process that has the thread.
        if is_owned(pid) and (fd is not None or ((status := procfs.status(pid)) and not status.is_thread)):
            signals.deliver(pid, fd, signal.SIGSTOP)
            if (process := procfs.process(pid)) and not process.dead:
                return process.identity
    return None
