"""Logs in the state directory, for those that may not write to the job's log: the runner's hook, and a guard."""

import contextlib
import io
import os
import time

from jobtrack.base.text import inert, last_words
from jobtrack.ledger import files

_LARGEST_LOG = 1 << 20
# What has gone wrong in the hook, and the lines of --verbose.
WARNINGS, VERBOSE = "hook.log", "verbose.log"


def path_in(state: str) -> str:
    return os.path.join(state, WARNINGS)


def last_recent_line(state: str) -> str:
    """Empty unless it is from the last day."""
    try:
        _, changed, data = files.read(path_in(state), 2 * _LARGEST_LOG)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return last_words(data) if changed > time.time() - 86400 else ""


class Writer(io.TextIOBase):
    """Stands in for standard error. A full log gets ".1" added to its name, and a new one begins."""

    def __init__(self, state: str, job: str, name: str = WARNINGS) -> None:
        self._path = os.path.join(state, name)
        self._job = job

    def write(self, text: str) -> int:
        start = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {os.uname().nodename} {self._job}"
        lines = [inert(f"{start}: {line.removeprefix('jobtrack: ')}") for line in text.splitlines() if line]
        if lines:
            with contextlib.suppress(OSError):
                self._append("".join(f"{line}\n" for line in lines))
        return len(text)

    def _append(self, lines: str) -> None:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        if os.path.exists(self._path) and os.path.getsize(self._path) > _LARGEST_LOG:
            os.replace(self._path, f"{self._path}.1")
        files.append(self._path, lines)
