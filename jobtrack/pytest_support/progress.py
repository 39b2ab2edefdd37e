"""Lets a reap learn how far pytest has got: which test is running, where in it, and any result.

It is also for a pytest that conftest or `jobtrack run` has recorded. Nobody has asked for the plugin there,
so the tests must not notice it. A failure is not mentioned.
"""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import contextlib
import faulthandler
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from jobtrack.base import clock, settings
from jobtrack.ledger import journal
from jobtrack.ledger.records import Scope
from jobtrack.linux import label, libc, procfs, programs
from jobtrack.record import opening, runs
from jobtrack.tracker import current_directories

# Far below the size at which a reap refuses a journal.
_LARGEST_JOURNAL = 16 << 20
# Fixtures of pytest and of common plugins that last for the session.
_START_NOTHING = ("tmp_path_factory", "tmpdir_factory", "pytestconfig", "worker_id", "testrun_uid", "event_loop_policy")


def prepare_for_a_hang(config: pytest.Config) -> None:
    """`processes/stacks.py` reads both files. They stay open, since pytest may hang after its session."""
    with contextlib.suppress(Exception):
        own = procfs.status(os.getpid())
        if own and not own.catches(programs.ASK_FOR_STACKS) and not settings.NO_STACKS.read():
            faulthandler.register(programs.ASK_FOR_STACKS, libc.file_in_memory(programs.PYTEST_STACKS))
        # Else a script or a test has called pytest, and goes on afterwards.
        is_the_program = programs.is_pytest(sys.orig_argv) and list(config.invocation_params.args) == sys.argv[1:]
        if is_the_program and not config.pluginmanager.has_plugin("jobtrack-result"):
            config.pluginmanager.register(ResultGiver(), "jobtrack-result")


class ResultGiver:
    _file = -1

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, None]:
        """It comes after the summary and the JUnit file."""
        outcome = yield
        self.give(None if outcome.excinfo else session.exitstatus)

    def give(self, code: int | None) -> None:
        """In place of any earlier one. None takes that back."""
        with contextlib.suppress(OSError):
            os.close(self._file)
        with contextlib.suppress(Exception):
            self._file = -1 if code is None else libc.file_in_memory(f"{programs.PYTEST_RESULT}{int(code)}")


def start(config: pytest.Config) -> None:
    """Has each test noted as it begins. With --jobtrack, `tracking.py` does that."""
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
        self._note(self._tests, item.nodeid, item)
        outcome = yield
        self._is_between_tests = not outcome.excinfo

    def pytest_sessionfinish(self) -> None:
        if self._is_between_tests:
            self._note(0, "")

    def _note(self, number: int, name: str, item: pytest.Item | None = None) -> None:
        """Each copy gets the same record. With a later time of its own, one could outdate the next test's."""
        sizes = []
        with contextlib.suppress(Exception):
            scope = Scope(
                clock.now(), label.make(self._pid, number), label.public_name(name), has_a_wider_fixture(item)
            )
            for folder in self._folders:
                with contextlib.suppress(OSError):
                    sizes.append(journal.append(folder, self._run_id, [scope], header=None))
        if name and max(sizes, default=0) > _LARGEST_JOURNAL:
            self._note(0, "")  # Else the report would name this test, whichever is running by then.
            self._folders = []


def has_a_wider_fixture(item: pytest.Item | None) -> bool:
    """Only the check for leaks can tell what such a fixture has started or keeps from what the test has left."""
    by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return any(fixtures[-1].scope != "function" for name, fixtures in by_name.items() if name not in _START_NOTHING)
