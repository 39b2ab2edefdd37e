"""Notes which test is running, in a pytest that something else has recorded: conftest, or `jobtrack run`."""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import contextlib
import os
from collections.abc import Generator
from typing import Any

import pytest

from jobtrack.base import clock
from jobtrack.base.log import never_raising
from jobtrack.ledger import files
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Scope
from jobtrack.linux import label
from jobtrack.record import opening, runs
from jobtrack.tracker import current_directories

# Far below the size at which a reap refuses a journal.
_LARGEST_JOURNAL = 16 << 20


def start(config: pytest.Config) -> None:
    with never_raising("note the running test"):
        journal = runs.current_journal(current_directories())
        if journal.run_id == opening.carried(0, os.environ):  # It is not for a spared pytest, or under the hook alone.
            config.pluginmanager.register(Progress(journal), "jobtrack-progress")


class Progress:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._file_name = files.journal_name(journal.run_id)
        self._pid = os.getpid()
        self._tests = 0
        self._is_between_tests = False
        self._is_full = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._tests += 1
        self._note(self._tests, item.nodeid)
        outcome = yield
        self._is_between_tests = not outcome.excinfo

    def pytest_sessionfinish(self) -> None:
        if self._is_between_tests:
            self._note(0, "")

    def _note(self, number: int, name: str) -> None:
        if self._is_full:
            return
        with never_raising("note the running test"):
            sizes = self._journal_sizes()
            self._is_full = max(sizes.values(), default=0) > _LARGEST_JOURNAL
            if self._is_full:  # Else the report would name the last test that was noted.
                number, name = 0, ""
            scope = Scope(clock.now(), label.make(self._pid, number), label.public_name(name))
            self._journal.add(scope, folders=list(sizes))

    def _journal_sizes(self) -> dict[str, int]:
        """By folder. A journal that is missing has been dropped or lies elsewhere, and is not begun here."""
        sizes = {}
        for folder in self._journal.directories.journals:
            with contextlib.suppress(OSError):
                sizes[folder] = os.stat(os.path.join(folder, self._file_name)).st_size
        return sizes
