"""Notices that the CI job is over, or has been cancelled, when no signal reaches `run`."""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Collection
from threading import Thread

from jobtrack.base.deadline import Deadline
from jobtrack.linux import mark, procfs, signals
from jobtrack.linux.procfs import Identity


class ShellWatch:
    """Calls `on_end` when the job's shell dies, or when its process group gets one of the `cancels`.

    From GitLab Runner 19.1 the shell traps SIGTERM, and waits for its command. If that is `timeout`, which makes a
    process group of its own, nothing of the run is signalled. So a sentinel stays in the shell's group, to die there.
    """

    def __init__(self, shell: Identity, cancels: Collection[int], on_end: Callable[[], object]) -> None:
        self._sentinel = start_sentinel(shell.pid, cancels, os.pipe()[0]) if _has_left_group_of(shell) else None
        self._on_end = on_end
        self._watched = [shell, self._sentinel] if self._sentinel else [shell]
        Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        signals.wait_for_any(self._watched, Deadline(math.inf))
        self._on_end()

    def close(self) -> None:
        """So that a reap right after `run` does not meet the sentinel."""
        if self._sentinel:
            signals.send(self._sentinel, signal.SIGKILL)


def _has_left_group_of(shell: Identity) -> bool:
    """Only a group that the shell leads is the job's. Any other is the runner's."""
    process = procfs.living(shell)
    return process is not None and process.group == shell.pid and process.group != os.getpgrp()


def start_sentinel(group: int, cancels: Collection[int], reader: int) -> Identity | None:
    """It reads this pipe, and so never outlives whoever holds the other end."""
    # A group cannot be joined from another session, as after `setsid`.
    with contextlib.suppress(OSError):
        pid = os.posix_spawn(
            "/bin/cat",
            ["cat"],
            {},
            file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0), *(_to_null(fd) for fd in (1, 2))],
            setpgroup=group,
            setsigmask=signal.valid_signals() - set(cancels),
        )
        mark.write(pid, mark.SPARED, mark.NO_RUN)  # It is no part of a run around this one.
        process = procfs.process(pid)
        return process.identity if process else None
    return None


def _to_null(fd: int) -> tuple[int, int, str, int, int]:
    return os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0
