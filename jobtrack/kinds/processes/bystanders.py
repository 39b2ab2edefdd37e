"""The processes that a reap must leave for its own sake: those in its pipeline."""

import os
from collections.abc import Collection

from jobtrack.linux import procfs
from jobtrack.linux.procfs import Process


def pipeline(candidates: Collection[Process]) -> set[int]:
    """Those that read this process's output, or feed it. An orphan that merely writes to the same log is neither."""
    found: set[int] = set()
    feed = _pipe(os.getpid(), 0)
    if feed:
        siblings = (process for process in candidates if process.parent == os.getppid())
        found.update(process.pid for process in siblings if _pipe(process.pid, 1) == feed)
    outputs = {_pipe(os.getpid(), 1), _pipe(os.getpid(), 2)} - {""}
    inputs = {process.pid: _pipe(process.pid, 0) for process in candidates} if outputs else {}
    while readers := {pid for pid, pipe in inputs.items() if pipe in outputs} - found:
        found |= readers
        outputs = {_pipe(pid, 1) for pid in readers} - {""}
    return found


def _pipe(pid: int, fd: int) -> str:
    target = procfs.link(f"/proc/{pid}/fd/{fd}")
    return target if target.startswith("pipe:") else ""
