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

    # For both streams, within `waiting_until`.
    deadline: Deadline | None = None

    def __init__(self, fd: int, *, is_for_warnings: bool) -> None:
        super().__init__(fd, "w", closefd=False)
        self._is_for_warnings = is_for_warnings
        self._timeout = SHORTEST_WAIT if is_for_warnings else math.inf

    def write(self, data: bytes) -> int:  # type: ignore[override]
        try:
            if not (self.deadline or Deadline(self._timeout)).write(self.fileno(), data, select.PIPE_BUF):
                raise OSError(errno.ETIMEDOUT, "the log was not read in time")
        except OSError:
            if not self._is_for_warnings:
                raise
            self._timeout = 0  # Later warnings do not wait again.
        return len(data)


def prepare() -> None:
    """A closed one becomes /dev/null, or the next file to be opened would take its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))  # noqa: SIM115
        elif mode == "w" and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            log = _Log(stream.fileno(), is_for_warnings=name == "stderr")
            limited = io.TextIOWrapper(log, stream.encoding, "backslashreplace", line_buffering=stream.line_buffering)
            setattr(sys, name, limited)


@contextlib.contextmanager
def waiting_until(deadline: Deadline) -> Iterator[None]:
    """Outside this, standard output waits for as long as its reader takes, and a warning for a second."""
    _Log.deadline = deadline
    try:
        yield
    finally:
        _Log.deadline = None


def tell(line: str) -> None:
    """A line that the job can do without."""
    with waiting_until(Deadline(SHORTEST_WAIT)), contextlib.suppress(OSError):
        print(line, flush=True)
