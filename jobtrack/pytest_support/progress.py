"""Notes which test is running, in a pytest that something else has recorded: conftest, or `jobtrack run`.

Nobody has asked for the plugin here, so the tests must not notice it. A failure is not mentioned.
"""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import contextlib
import os
from collections.abc import Generator
from typing import Any

import pytest

from jobtrack.base import clock
from jobtrack.ledger import journal
from jobtrack.ledger.records import Scope
from jobtrack.linux import label
from jobtrack.record import opening, runs
from jobtrack.tracker import current_directories

# Far below the size at which a reap refuses a journal.
_LARGEST_JOURNAL = 16 << 20


def start(config: pytest.Config) -> None:
    with contextlib.suppress(Exception):
        own = runs.current_journal(current_directories())
        if own.run_id == opening.carried(0, os.environ):  # It is not for a spared pytest, or under the hook alone.
            config.pluginmanager.register(Progress(own), "jobtrack-progress")


class Progress:
    def __init__(self, own: journal.Journal) -> None:
        self._run_id, self._folders = own.run_id, own.directories.journals
        self._pid = os.getpid()
        self._tests = 0
        self._is_between_tests = False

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
        """Each copy gets the same record. With a later time of its own, one could outdate the next test's."""
        sizes = []
        with contextlib.suppress(Exception):
            scope = Scope(clock.now(), label.make(self._pid, number), label.public_name(name))
            for folder in self._folders:
                with contextlib.suppress(OSError):
                    sizes.append(journal.append(folder, self._run_id, [scope], header=None))
        if name and max(sizes, default=0) > _LARGEST_JOURNAL:
            self._note(0, "")  # Else the report would name this test, whichever is running by then.
            self._folders = []
