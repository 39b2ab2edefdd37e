"""Tells afterwards which processes exited in time, so that pytest need not wait to see it.

epoll hands its events out in the order in which they happened. So an exit was in time if it comes before a timer's
event, however late that is asked. A thread could watch too, but it would meet the next test's mocks and forks.
"""

import os
import resource
import select
from collections.abc import Collection
from contextlib import ExitStack
from itertools import takewhile

from jobtrack.base.deadline import Deadline
from jobtrack.linux import procfs, signals, timers
from jobtrack.linux.procfs import Identity

_ONCE = select.EPOLLIN | select.EPOLLONESHOT

# The tests need their descriptors, and select() cannot take high numbers.
_MOST_DESCRIPTORS, _SHARE_OF_LIMIT = 128, 8


def has_room_for(sizes: Collection[int]) -> bool:
    """For watches of so many processes each."""
    needed = sum(processes + 2 for processes in sizes)
    return needed <= min(_MOST_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_LIMIT)


class ExitWatch:
    def __init__(self, processes: Collection[Identity], seconds: float, *, wait: bool) -> None:
        """It waits here and now if it is told to, or if the kernel cannot keep watch."""
        # Once it is over: those that were alive when their time was up.
        self.survivors = set(processes)
        self.ends_at = procfs.now() + round(seconds * procfs.TICKS)
        self._descriptors = ExitStack()
        self._by_pidfd: dict[int, Identity] = {}
        self._is_watching = not wait and self._watch(seconds)
        self._deadline = Deadline(seconds)
        if not self._is_watching:
            self._descriptors.close()
            signals.wait_for_all(self.survivors, self._deadline)
            self.survivors = set(filter(procfs.living, self.survivors))

    def _watch(self, seconds: float) -> bool:
        try:
            self._events = self._descriptors.enter_context(select.epoll())
            for identity in list(self.survivors):
                fd = self._descriptors.enter_context(signals.pidfd(identity.pid))
                if not procfs.living(identity):
                    self.survivors.remove(identity)
                elif fd is None:
                    return False
                else:
                    self._events.register(fd, _ONCE)
                    self._by_pidfd[fd] = identity
            self._timer = timers.start(seconds)
            self._descriptors.callback(os.close, self._timer)
            self._events.register(self._timer, _ONCE)
        except (OSError, ImportError, AttributeError):  # gevent takes epoll out of `select`.
            return False
        return True

    def is_over(self) -> bool:
        """Whether the time is up, or all have exited. This never waits."""
        if self._is_watching:
            self._take_events(0)
        return not self._is_watching

    def wait(self) -> None:
        while not self.is_over():
            self._take_events(self._deadline.left)

    def _take_events(self, timeout: float) -> None:
        is_late = self._deadline.over  # In case a test has closed the timer.
        fds = [fd for fd, _ in self._events.poll(timeout, len(self._by_pidfd) + 1)]
        in_time = takewhile(lambda fd: fd != self._timer, fds)
        self.survivors -= {self._by_pidfd[fd] for fd in in_time}
        if self._timer in fds or is_late or not self.survivors:
            self._is_watching = False
            self._descriptors.close()
