"""Passes a command's output on through pipes of its own, so that no orphan can keep the job's log open."""

import contextlib
import fcntl
import math
import os
import select
import stat
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from jobtrack.base import clock, helper_process
from jobtrack.base.clock import Deadline
from jobtrack.base.thread import Task
from jobtrack.linux import mark, procfs, signals
from jobtrack.linux.procfs import Identity

_CHUNK = 1 << 16
# With no sign of work for this long, nothing is waited for.
_PAUSE = 1.0
# The kernel changes a terminal's time only at the first write in each stretch of so many seconds.
_TERMINAL_GRAIN = 8


class Relay:
    """Pipes and sockets are relayed. Nobody waits for a file to be closed, and a terminal has to stay one.

    When the output `is_watched`, so is one that goes to a device such as /dev/null, where it would leave no trace.
    """

    def __init__(self, *, is_watched: bool) -> None:
        self._unrelayed: list[int] = []
        # For each log: the pipe's two ends and the descriptors that lead there. Two that share a log share a pipe.
        self._routes: dict[tuple[int, int], tuple[int, int, list[int]]] = {}
        for fd in (1, 2):
            try:
                info = os.fstat(fd)
            except OSError:
                continue
            is_device = stat.S_ISCHR(info.st_mode) and not os.isatty(fd)
            if stat.S_ISFIFO(info.st_mode) or stat.S_ISSOCK(info.st_mode) or (is_watched and is_device):
                if (log := (info.st_dev, info.st_ino)) not in self._routes:
                    self._routes[log] = (*os.pipe(), [])
                self._routes[log][2].append(fd)
            else:
                self._unrelayed.append(fd)
        self._stop, self._stopper = os.pipe()
        self._threads: list[threading.Thread] = []
        self.finishing = False
        # For each pipe. It is infinite while a write waits for the log's reader.
        self._last_output_at = dict.fromkeys((reader for reader, _, _ in self._routes.values()), -math.inf)

    def connect_command(self) -> None:
        """In the forked child."""
        for _, writer, fds in self._routes.values():
            for fd in fds:
                os.dup2(writer, fd)

    def start(self) -> None:
        for reader, writer, fds in self._routes.values():
            os.close(writer)
            self._threads.append(threading.Thread(target=self._pass_on, args=(reader, fds[0]), daemon=True))
            self._threads[-1].start()

    def wait_for_writers(self, deadline: Deadline) -> bool:
        """True if one is left, and output has come meanwhile."""
        began = clock.monotonic()
        for thread in self._threads:
            thread.join(deadline.left)
        has_writer = any(thread.is_alive() for thread in self._threads)
        return has_writer and max(self._last_output_at.values()) > began

    def wait_for_silence(self, seconds: float) -> None:
        """It counts its own pauses and not the clock, so the time for which the job was suspended is no silence."""
        pause = min(seconds / 10, _PAUSE)
        before, left = None, seconds
        while left > 0:
            time.sleep(pause)
            left -= pause
            if (traces := self._traces_of_output()) != before:
                has_terminal = any(map(os.isatty, self._unrelayed))
                unseen = _TERMINAL_GRAIN - clock.now() % _TERMINAL_GRAIN if has_terminal else 0
                before, left = traces, seconds + unseen

    def _traces_of_output(self) -> object:
        """They change with each write, and while one waits for the log's reader."""
        relayed = [min(moment, clock.monotonic()) for moment in self._last_output_at.values()]
        return relayed, [(info.st_size, info.st_mtime_ns) for info in map(os.fstat, self._unrelayed)]

    def finish(self) -> None:
        """Passes on all that has been written so far, and waits for no more."""
        self.finishing = True
        os.write(self._stopper, b".")
        for thread in self._threads:
            thread.join()

    def _pass_on(self, source: int, log: int) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._stop, select.POLLIN)
        try:
            while all(fd != self._stop for fd, _ in poller.poll()):
                self._last_output_at[source] = math.inf
                moved = _move(source, log, _CHUNK)
                self._last_output_at[source] = clock.monotonic()
                if not moved:
                    return
            waiting = int.from_bytes(fcntl.ioctl(source, termios.FIONREAD, bytes(4)), sys.byteorder)
            while waiting > 0:
                waiting -= _move(source, log, waiting)
            if not any(fd == source and events & select.POLLHUP for fd, events in poller.poll(0)):
                _leave_a_reader(source)
        except OSError:  # The log's reader is gone. Closing the pipe tells the command so.
            pass
        finally:
            self._last_output_at[source] = -math.inf
            os.close(source)


def _leave_a_reader(source: int) -> None:
    """What was spared would die of SIGPIPE at its next write. The reader ends with the last writer."""
    detach = ["/bin/sh", "-c", "exec 3<&0; cat <&3 >/dev/null & echo $!"]
    shell = helper_process.start_command(detach, stdin=source, stderr=subprocess.DEVNULL, cwd="/")
    if reader := shell.communicate()[0]:  # The reap of a run around this one has to leave it too.
        mark.write(int(reader), mark.SPARED, mark.NO_RUN)


def _move(source: int, log: int, most: int) -> int:
    """Not with splice(2): that gives each line a page of the log's pipe, which is then full after 16 lines."""
    data = os.read(source, most)
    Deadline(math.inf).write(log, data)
    return len(data)


class _Filters(NamedTuple):
    # Of each filter, and of each process that it has started.
    work_done: dict[Identity, object]
    # One has unread input, or its input has ended. It may then be quiet, as while a server takes its upload.
    are_behind: bool


def wait_for_filters(relay: Relay, grace: Deadline, is_cancelled: Callable[[], bool]) -> None:
    """Lets the filters behind a command that has ended by itself finish, and whatever still writes to the log.

    A filter is any process that reads a pipe which the run has made, such as the `gzip` or `tee` of `> >(...)`.
    One that only waits for more input gets no time.
    """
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
        if process.dead or mark.is_left_alone(process.pid):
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
