"""The pytest11 entry point. It loads in every pytest run, so outside a run it only declares its options."""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import os
import resource
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jobtrack.tracker import Jobtrack

_LIMIT_WITH_THE_MARK = 10  # As in linux/mark.py, which a pytest outside any run is not to load.
_SETTINGS = {
    "jobtrack": "Record this run, and capture its Slurm jobs.",
    "jobtrack_dir": "The output directory. Turns tracking on.",
    "jobtrack_guard": "Reap the run as soon as pytest dies. Turns tracking on.",
    "jobtrack_containers": "Label what docker, podman and Compose create, for the reap. Turns tracking on.",
    "jobtrack_ssh": "Follow ssh commands to the hosts that match these patterns. Turns tracking on.",
    "jobtrack_leaks": "What outlives its test: warn (the default) lists it, and fail makes it an error.",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jobtrack")
    group.addoption("--jobtrack", action="store_true", help=_SETTINGS["jobtrack"])
    group.addoption("--jobtrack-dir", metavar="DIR", help=_SETTINGS["jobtrack_dir"])
    group.addoption("--jobtrack-guard", action="store_true", help=_SETTINGS["jobtrack_guard"])
    group.addoption("--jobtrack-containers", action="store_true", help=_SETTINGS["jobtrack_containers"])
    group.addoption("--jobtrack-ssh", action="append", metavar="PATTERN", help=_SETTINGS["jobtrack_ssh"])
    group.addoption("--jobtrack-leaks", choices=("off", "warn", "fail"), help=_SETTINGS["jobtrack_leaks"])
    for name, text in _SETTINGS.items():
        if name in ("jobtrack", "jobtrack_guard", "jobtrack_containers"):
            parser.addini(name, text, "bool")
        else:
            parser.addini(name, text)


# Before any conftest is loaded, and outside the wrapper that starts capturing output.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    _start_if_asked(early_config, early_config.known_args_namespace)
    yield


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    marker = "jobtrack_allow_leaks(*patterns): what this test leaves is no leak; with patterns, only what matches one."
    config.addinivalue_line("markers", marker)
    _start_if_asked(config, config.option)  # When a conftest has loaded this plugin, or set the option.


def _start_if_asked(config: pytest.Config, options: object) -> None:
    asked = {name: getattr(options, name, None) or config.getini(name) for name in _SETTINGS}
    wanted = any(value for name, value in asked.items() if (name, value) != ("jobtrack_leaks", "off"))
    if wanted and not config.pluginmanager.has_plugin("jobtrack-tracking"):
        from jobtrack.pytest_support.start import start

        start(config, options)


def pytest_collection_finish(session: pytest.Session) -> None:
    """By now any conftest has recorded its run. A pytest that a test has started leaves the naming to that test."""
    if session.config.pluginmanager.has_plugin("jobtrack-tracking") or "PYTEST_CURRENT_TEST" in os.environ:
        return
    may_be_marked = resource.getrlimit(_LIMIT_WITH_THE_MARK)[0] != resource.RLIM_INFINITY
    if may_be_marked or os.environ.get("JOBTRACK_RUN"):
        from jobtrack.pytest_support import progress

        progress.start(session.config)


@pytest.fixture
def jobtrack() -> Jobtrack:
    """Records or spares what a test starts, and defers commands."""
    from jobtrack.tracker import Jobtrack

    return Jobtrack()
