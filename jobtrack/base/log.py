"""Warnings and the lines of --verbose, through loguru, which is imported only when there is something to say."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from io import TextIOBase
from typing import TYPE_CHECKING

from jobtrack.base import clock, text
from jobtrack.base.errors import cause

if TYPE_CHECKING:
    from loguru import Logger

# Of an outside command: what is searched for secrets, and then what is shown of each word and of all.
_LONGEST_COMMAND, _LONGEST_WORD, _LONGEST_CALL = 2000, 40, 200
_own_sink_wanted = False
_is_verbose = False
# Where the lines of --verbose go in jobtrack's own processes, if not to standard error.
_trace_stream: TextIOBase | None = None


def use_own_sink() -> None:
    """For jobtrack's own processes. Inside a host program its sinks are left as they are."""
    global _own_sink_wanted
    _own_sink_wanted = True


def be_verbose(stream: TextIOBase | None = None) -> None:
    global _is_verbose, _trace_stream
    _is_verbose, _trace_stream = True, stream
    _logger()  # Now, since threads that set the sink up at once would lose lines.


def is_verbose() -> bool:
    """For callers whose lines take time to put together."""
    return _is_verbose


def warn(message: str) -> None:
    _log("WARNING", message)


def trace(message: str) -> None:
    """A decision or a step, for --verbose."""
    if _is_verbose:
        seconds, fraction = divmod(clock.now(), 1)
        time_of_day = f"{time.strftime('%H:%M:%S', time.localtime(seconds))}.{int(fraction * 1000):03}"
        with contextlib.suppress(Exception):  # A log that fails must not stop a reap.
            _log("DEBUG", f"{time_of_day} {text.without_secrets(message)}")


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    """For a call to anything outside jobtrack. Its start is logged too, since it may hang."""
    trace(f"begin: {what}")
    began = clock.monotonic()
    try:
        yield
    except Exception as error:
        trace(f"failed after {clock.monotonic() - began:.3f} s: {what}: {cause(error)}")
        raise
    trace(f"done in {clock.monotonic() - began:.3f} s: {what}")


def timed_command(argv: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    if not _is_verbose:
        return contextlib.nullcontext()
    words = text.command_line(argv, text.secret_values(), _LONGEST_COMMAND).split(" ")
    return timed(text.shortened(" ".join(text.shortened(word, _LONGEST_WORD) for word in words), _LONGEST_CALL))


def _log(level: str, message: str) -> None:
    line = f"jobtrack: {text.inert(message)}"
    if logger := _logger():
        logger.opt(depth=2).log(level, "{}", line)
    else:
        _write(f"{line}\n", level)


def _logger() -> "Logger | None":
    global _own_sink_wanted
    try:
        from loguru import logger
    except (ImportError, OSError):  # The virtual environment was deleted, or no descriptor is left.
        return None
    if _own_sink_wanted:
        _own_sink_wanted = False
        logger.remove()
        logger.add(
            lambda line: _write(line, line.record["level"].name), level="DEBUG", format="{message}", diagnose=False
        )
    return logger


def _write(line: str, level: str) -> None:
    stream = _trace_stream if _trace_stream and level == "DEBUG" else sys.stderr
    stream.write(line)


@contextlib.contextmanager
def never_raising(action: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """A failure of this kind becomes a warning."""
    try:
        yield
    except kind as error:
        with contextlib.suppress(Exception):  # The host program's log sink may fail too.
            warn(f"cannot {action}: {cause(error)}")
