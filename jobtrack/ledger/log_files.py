"""Logs for those that may not write to the job's log: the runner's hook, and a guard.

They are in the state directory. What cannot be written there goes to the user's local directory, so that it still
reaches `doctor` and the metrics.
"""

import contextlib
import io
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.base.text import inert
from jobtrack.ledger import files
from jobtrack.ledger.directories import LOCAL_STATE, local_dirs_of_all_users, local_state_dir

_LARGEST_LOG = 1 << 20
_TIME_STAMP = r"([1-9]\d{3})-(0[1-9]|1[0-2])-(\d\d)T(\d\d):(\d\d):(\d\d)Z"
# What has gone wrong in the hook, and the lines of --verbose.
WARNINGS, VERBOSE = "hook.log", "verbose.log"
# A line for each job that has called the hook. Each host has its own, since over NFS a shared one may lose lines.
JOBS = f"jobs.{os.uname().nodename}.log"
# What such a line says of its job.
PROTECTED, OBSERVED = "is under the hook", "is under the hook, which only observes"
DISABLED = "has turned the hook off with JOBTRACK_DISABLE"


class Logged(NamedTuple):
    time: float
    # The title of the CI job.
    job: str
    message: str
    path: str


def time_stamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def read(state: str, name: str) -> list[Logged]:
    """This user's lines from this host, the oldest first."""
    local = (os.path.join(path, LOCAL_STATE) for uid, path in local_dirs_of_all_users() if uid == os.geteuid())
    paths = (os.path.join(folder, name + ending) for folder in {state, *local} for ending in (".1", ""))
    return sorted((line for path in paths for line in _lines_in(path)), key=lambda line: line.time)


def _lines_in(path: str) -> Iterator[Logged]:
    import calendar  # The hook only writes.

    pattern = rf"(?m)^{_TIME_STAMP} {re.escape(os.uname().nodename)} (.*?): (.*)"
    # The writer may have met the same refusal, and has then gone to the local directory.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for *moment, job, message in re.findall(pattern, os.fsdecode(files.read(path, 2 * _LARGEST_LOG)[2])):
            yield Logged(calendar.timegm(tuple(map(int, moment))), job, message, path)


def recent_warnings(state: str, seconds: float) -> list[Logged]:
    return [line for line in read(state, WARNINGS) if line.time > clock.now() - seconds]


class Writer(io.TextIOBase):
    """Stands in for standard error. A full log gets ".1" added to its name, and a new one begins."""

    def __init__(self, state: str, job: str, name: str = WARNINGS) -> None:
        self._state, self._job, self._name = state, job, name

    def write(self, text: str) -> int:
        start = f"{time_stamp()} {os.uname().nodename} {self._job}"
        lines = [inert(f"{start}: {line.removeprefix('jobtrack: ')}") for line in text.splitlines() if line]
        if lines and not self._append(self._state, lines):
            self._append(local_state_dir(), lines)
        return len(text)

    def _append(self, folder: str, lines: list[str]) -> bool:
        path = os.path.join(folder, self._name)
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.path.exists(path) and os.path.getsize(path) > _LARGEST_LOG:
                os.replace(path, f"{path}.1")
            files.append(path, "".join(f"{line}\n" for line in lines))
        except OSError:
            return False
        return True
