"""The command's standard streams. A log that nobody reads holds up neither a job nor a reap."""

import contextlib
import errno
import io
import math
import os
import select
import sys
from collections.abc import Iterator

from jobtrack.base.clock import Deadline

# A log that is full gets this long to take a warning, or a report whose deadline is over.
SHORTEST_WAIT = 1.0


class _Log(io.FileIO):
    """Writes no more at a time than a pipe is sure to take, so that it can give up."""

    def __init__(self, fd: int, *, is_for_warnings: bool) -> None:
        super().__init__(fd, "w", closefd=False)
        self.deadline: Deadline | None = None
        self._is_for_warnings = is_for_warnings
        self._timeout = SHORTEST_WAIT if is_for_warnings else math.inf

    def write(self, data: bytes) -> int:  # type: ignore[override]
        try:
            self._write_all(memoryview(data), self.deadline or Deadline(self._timeout))
        except OSError:
            if not self._is_for_warnings:
                raise
            self._timeout = 0  # Later warnings do not wait again.
        return len(data)

    def _write_all(self, rest: memoryview, deadline: Deadline) -> None:
        while rest:
            if not deadline.writable(self.fileno()):
                raise OSError(errno.ETIMEDOUT, "the log was not read in time")
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(self.fileno(), rest[: select.PIPE_BUF]) :]


_logs: list[_Log] = []


def prepare() -> None:
    """A closed one becomes /dev/null, or the next file to be opened would take its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        stream = getattr(sys, name)
        if mode == "w" and stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _with_time_limit(stream, is_for_warnings=name == "stderr"))
        elif mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _with_time_limit(stream: io.TextIOWrapper, *, is_for_warnings: bool) -> io.TextIOWrapper:
    stream.flush()
    _logs.append(log := _Log(stream.fileno(), is_for_warnings=is_for_warnings))
    return io.TextIOWrapper(log, stream.encoding, "backslashreplace", line_buffering=stream.line_buffering)


@contextlib.contextmanager
def waiting_until(deadline: Deadline) -> Iterator[None]:
    """Outside this, standard output waits for as long as its reader takes, and a warning for a second."""
    for log in _logs:
        log.deadline = deadline
    try:
        yield
    finally:
        for log in _logs:
            log.deadline = None


def tell(line: str) -> None:
    """A line that the job can do without."""
    with waiting_until(Deadline(SHORTEST_WAIT)), contextlib.suppress(OSError):
        print(line, flush=True)
