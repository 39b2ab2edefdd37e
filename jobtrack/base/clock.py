"""The real time, and deadlines. Both hold inside a test run that has patched or frozen `time.time`."""

import contextlib
import os
import select
import time
from collections.abc import Iterator
from time import CLOCK_MONOTONIC, clock_gettime

# time-machine replaces CLOCK_REALTIME even here, but not its coarse twin, which is at most a tick behind.
_CLOCK_REALTIME_COARSE = 5

# In seconds. A file's times lag behind the clock by up to this.
FILE_TIME_LAG = 0.01
_LONGEST_WAIT = 86400.0  # poll() takes its milliseconds as a C int.


def now() -> float:
    try:
        return clock_gettime(_CLOCK_REALTIME_COARSE)
    except OSError:
        return clock_gettime(0)


def monotonic() -> float:
    return clock_gettime(CLOCK_MONOTONIC)


class Deadline:
    """A moment by which something must be over."""

    def __init__(self, seconds: float) -> None:
        self._end = monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._end - monotonic())

    @property
    def timeout(self) -> float:
        """What is left, but no more than one system call can wait."""
        return min(self.left, _LONGEST_WAIT)

    @property
    def over(self) -> bool:
        return monotonic() >= self._end

    def within(self, seconds: float, at_least: float = 0.0) -> "Deadline":
        """An earlier deadline. `at_least` is for the steps that are still worth doing when time has run out."""
        return Deadline(max(at_least, min(seconds, self.left)))

    def readable(self, *fds: int) -> list[int]:
        """Waits until some of the descriptors are readable or closed. Empty when time ran out."""
        return self._ready(fds, select.POLLIN)

    def write(self, fd: int, data: bytes, at_once: int | None = None) -> bool:
        """All of it, also where the descriptor does not block. False when time ran out."""
        rest = memoryview(data)
        while rest and self._ready((fd,), select.POLLOUT):
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(fd, rest[:at_once]) :]
        return not rest

    def _ready(self, fds: tuple[int, ...], event: int) -> list[int]:
        poller = select.poll()
        for fd in fds:
            poller.register(fd, event)
        while not (events := poller.poll(self.timeout * 1000)) and not self.over:
            pass
        return [fd for fd, _ in events]

    def polls(self, first: float, longest: float) -> Iterator[None]:
        """Yields at once and then ever more slowly, for the things that offer no event to wait on."""
        yield
        pause = first
        while not self.over:
            time.sleep(min(pause, self.left))
            yield
            pause = min(pause * 1.5, longest)
