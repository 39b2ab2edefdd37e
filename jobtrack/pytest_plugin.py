"""The pytest11 entry point. It loads in every pytest run, so outside a run it only declares its options."""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import os
import resource
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from jobtrack.tracker import Jobtrack

_LIMIT_WITH_THE_MARK = 10  # As in linux/mark.py, which a pytest outside any run is not to load.
_TURNING_OFF = (("jobtrack_leaks", "off"), ("jobtrack_no_guard", True))
_SWITCH = {"action": "store_true"}
# Each is an ini setting and a flag: the setting's type, what the flag takes, and the help.
_SETTINGS: dict[str, tuple[Any, dict[str, Any], str]] = {
    "jobtrack": ("bool", _SWITCH, "Record this run, and capture its Slurm jobs."),
    "jobtrack_dir": ("string", {"metavar": "DIR"}, "The output directory. Turns tracking on."),
    "jobtrack_guard": ("bool", _SWITCH, "Reap the run as soon as pytest dies. Turns tracking on."),
    "jobtrack_no_guard": ("bool", _SWITCH, "Start no guard, not even as a CI job's backstop."),
    "jobtrack_containers": (
        "bool",
        _SWITCH,
        "Have the reap remove what docker, podman and Compose create. Turns tracking on.",
    ),
    "jobtrack_ssh": (
        "string",
        {"action": "append", "metavar": "PATTERN"},
        "Follow ssh commands to the hosts that match these patterns. Turns tracking on.",
    ),
    "jobtrack_reap": ("bool", _SWITCH, "End each leak when its test or fixture ends. Turns tracking on."),
    "jobtrack_leaks": (
        "string",
        {"choices": ("off", "warn", "fail")},
        "What outlives its test: warn (the default) lists it, and fail makes it an error.",
    ),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    for name, (ini_type, takes, text) in _SETTINGS.items():
        parser.getgroup("jobtrack").addoption(f"--{name.replace('_', '-')}", help=text, **takes)
        parser.addini(name, text, ini_type)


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
    wanted = any(value for name, value in asked.items() if (name, value) not in _TURNING_OFF)
    if wanted and not config.pluginmanager.has_plugin("jobtrack-tracking"):
        from jobtrack.pytest_support.tracking import start

        start(config, options, asked)


def _may_be_in_a_run() -> bool:
    may_be_marked = resource.getrlimit(_LIMIT_WITH_THE_MARK)[0] != resource.RLIM_INFINITY
    return may_be_marked or bool(os.environ.get("JOBTRACK_RUN"))


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if _may_be_in_a_run():
        from jobtrack.pytest_support import progress

        progress.prepare_for_a_hang(session.config)


def pytest_collection_finish(session: pytest.Session) -> None:
    """By now any conftest has recorded its run. A pytest that a test has started leaves the naming to that test."""
    pytest_sessionstart(session)  # Again, for a run that was recorded during the collection.
    is_tracked = session.config.pluginmanager.has_plugin("jobtrack-tracking")
    if _may_be_in_a_run() and not is_tracked and "PYTEST_CURRENT_TEST" not in os.environ:
        from jobtrack.pytest_support import progress

        progress.start(session.config)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, None]:
    """pytest can still fail after its summary, as on a warning in its last clean-up."""
    outcome = yield
    if giver := config.pluginmanager.get_plugin("jobtrack-result"):
        giver.give(None if outcome.excinfo else outcome.get_result())


@pytest.fixture
def jobtrack() -> Jobtrack:
    """Records or spares what a test starts, and defers commands."""
    from jobtrack.tracker import Jobtrack

    return Jobtrack()
