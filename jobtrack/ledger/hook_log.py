"""The file in which the runner's hook says what went wrong, since the job's log must stay as it is."""

import contextlib
import io
import os
import time

from jobtrack.base.text import inert, last_words
from jobtrack.ledger import files

_LARGEST_LOG = 1 << 20


def path_in(state: str) -> str:
    return os.path.join(state, "hook.log")


def last_recent_line(state: str) -> str:
    """Empty unless it is from the last day."""
    try:
        _, changed, data = files.read(path_in(state), 2 * _LARGEST_LOG)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return last_words(data) if changed > time.time() - 86400 else ""


class Writer(io.TextIOBase):
    """Stands in for standard error. A full log becomes hook.log.1."""

    def __init__(self, state: str, job: str) -> None:
        self._state = state
        self._job = job

    def write(self, text: str) -> int:
        start = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {os.uname().nodename} {self._job}"
        lines = [inert(f"{start}: {line.removeprefix('jobtrack: ')}") for line in text.splitlines() if line]
        if lines:
            with contextlib.suppress(OSError):
                self._append("".join(f"{line}\n" for line in lines))
        return len(text)

    def _append(self, lines: str) -> None:
        os.makedirs(self._state, 0o700, exist_ok=True)
        path = path_in(self._state)
        if os.path.exists(path) and os.path.getsize(path) > _LARGEST_LOG:
            os.replace(path, f"{path}.1")
        files.append(path, lines)
