"""Notes which test is running, in a pytest that something else has recorded: conftest, or `jobtrack run`.

Nobody has asked for the plugin here, so the tests must not notice it. A mock of `os`, `json` or the file system may
last from one test to the next. So the notes are written through `posix` itself, and a failure is not mentioned.
"""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import contextlib
import os
import posix
from collections.abc import Generator
from typing import Any

import pytest

from jobtrack.base import clock
from jobtrack.ledger import files
from jobtrack.linux import label
from jobtrack.record import opening, runs, stand_in_ledger
from jobtrack.tracker import current_directories

# Far below the size at which a reap refuses a journal.
_LARGEST_JOURNAL = 16 << 20
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
_FROM_HERE = os.SEEK_CUR


def start(config: pytest.Config) -> None:
    with contextlib.suppress(Exception):
        journal = runs.current_journal(current_directories())
        if journal.run_id == opening.carried(0, os.environ):  # It is not for a spared pytest, or under the hook alone.
            name = files.journal_name(journal.run_id)
            paths = [os.path.join(folder, name) for folder in journal.directories.journals]
            config.pluginmanager.register(Progress(paths), "jobtrack-progress")


class Progress:
    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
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
        sizes = []
        for path in self._paths:
            with contextlib.suppress(Exception):
                fields = {"label": label.make(self._pid, number), "name": label.public_name(name)}
                sizes.append(_append(path, stand_in_ledger.line("scope", clock.now(), fields).encode()))
        if name and max(sizes, default=0) > _LARGEST_JOURNAL:
            self._note(0, "")  # Else the report would name this test, whichever is running by then.
            self._paths = []


def _append(path: str, line: bytes) -> int:
    """Returns the journal's size. One that is missing has been dropped or lies elsewhere, and is not begun here."""
    fd = posix.open(path, _APPEND)
    try:
        journal = posix.fstat(fd)
        if journal.st_uid != posix.geteuid() or journal.st_nlink != 1 or not journal.st_size:
            return 0
        written = posix.write(fd, line)
        end = posix.lseek(fd, 0, _FROM_HERE)
        if written < len(line) and posix.fstat(fd).st_size == end:  # A torn line would make the run unknown.
            posix.ftruncate(fd, end - written)
        return end
    finally:
        posix.close(fd)
