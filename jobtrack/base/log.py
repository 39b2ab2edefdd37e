"""Diagnostics through loguru, which is imported only when there is something to say."""

import contextlib
import sys
from collections.abc import Iterator

from jobtrack.base.errors import cause

_own_sink_wanted = False


def use_own_sink() -> None:
    """For jobtrack's own processes. Inside a host program its sinks are left as they are."""
    global _own_sink_wanted
    _own_sink_wanted = True


def warn(message: str) -> None:
    global _own_sink_wanted
    from jobtrack.base.text import inert

    line = f"jobtrack: {inert(message)}"
    try:
        from loguru import logger
    except (ImportError, OSError):  # The virtual environment was deleted, or no descriptor is left.
        print(line, file=sys.stderr)
        return
    if _own_sink_wanted:
        _own_sink_wanted = False
        logger.remove()
        logger.add(lambda text: print(text, end="", file=sys.stderr), format="{message}", diagnose=False)
    logger.opt(depth=1).warning("{}", line)


@contextlib.contextmanager
def never_raising(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Exception):  # The host program's log sink may fail too.
            warn(f"cannot {action}: {cause(error)}")
