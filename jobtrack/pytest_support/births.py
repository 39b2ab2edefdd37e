"""Finds the processes that one pytest process has labelled, at a cost that does not grow with the machine's load."""

import os
from collections.abc import Iterable

from jobtrack.base import clock
from jobtrack.linux import label, procfs, scan
from jobtrack.linux.procfs import Identity

# After this long the PID counter may have gone all the way round, so its value says nothing about which are new.
_FULL_CIRCLE_SECONDS = 2.0
_WIDEST_RANGE = 5000
_PASSES = 4


class Births:
    def __init__(self) -> None:
        self.labelled: dict[Identity, int] = {}
        self._seen: set[Identity] = set()
        self._pid = os.getpid()
        self._started = procfs.now()
        self._newest, self._looked = procfs.last_pid(), clock.monotonic()
        # Where the limit is refused, only the variable carries the label.
        self._by_limit = label.write(0, label.own())

    def catch_up(self) -> bool:
        """Whether there are new ones. A second pass finds the child of one that was turning into a daemon."""
        before = len(self.labelled)
        for _ in range(_PASSES):
            newest, now = procfs.last_pid(), clock.monotonic()
            if newest and newest == self._newest:
                self._looked = now
                break
            in_order = 0 < newest - self._newest < _WIDEST_RANGE and now - self._looked < _FULL_CIRCLE_SECONDS
            # The counter moves a moment before the process shows, so the last one is looked at again.
            self._look_at(range(self._newest, newest + 1) if in_order else procfs.pids())
            self._newest, self._looked = newest, now
            if not newest:
                break
        return len(self.labelled) > before

    def _look_at(self, pids: Iterable[int]) -> None:
        for pid in pids:
            value = label.read(pid) if self._by_limit else self._from_variable(pid)
            if label.maker(value) == self._pid and pid not in (0, self._pid, os.getpid()):
                process, _ = procfs.with_user(pid) or (None, None)
                if process and process.identity not in self._seen:
                    self._seen.add(process.identity)
                    self.labelled[process.identity] = value

    def _from_variable(self, pid: int) -> int:
        process = procfs.process(pid)
        if not process or process.start < self._started:
            return 0
        return label.read(pid, scan.look_at(process, with_environment=True).label)
