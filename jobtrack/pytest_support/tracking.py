"""Tracks a pytest run: records it, labels what each test and fixture starts, and reports what outlives it."""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import os
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import pytest

from jobtrack.base import clock, hung, settings, text
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import never_raising, warn
from jobtrack.ledger.records import Ended, Scope
from jobtrack.linux import label
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Identity
from jobtrack.pytest_support.leaks import MOST_REAPS, Leak, Leaks, WideFixture
from jobtrack.pytest_support.progress import has_a_wider_fixture
from jobtrack.record import capture, runs
from jobtrack.record.capture import Following, usable_directories
from jobtrack.record.guards import guard_as_asked
from jobtrack.record.runs import Recorded
from jobtrack.results import RunEnd

_Wrapper = Generator[None, Any, None]
_ATTRIBUTE = "jobtrack_leaks"
# Shared by all sessions of this process, such as pytester's, so that no label has two names.
_test_numbers, _fixture_numbers = count(1), count(1)


def start(config: pytest.Config, options: object, asked: Mapping[str, Any]) -> None:
    """`asked` has each setting by its flag, else by the ini file. `options` has only the flags."""
    mode = (asked["jobtrack_leaks"] or settings.LEAKS.text or settings.LEAKS.default).strip().lower()
    if mode not in settings.LEAKS.choices:
        raise pytest.UsageError(f"jobtrack_leaks is {mode!r}, not one of off, warn and fail")
    guard = False if asked["jobtrack_no_guard"] else asked["jobtrack_guard"] or None
    containers = bool(asked["jobtrack_containers"] or settings.CONTAINERS.read())
    ssh = _ssh_patterns(asked["jobtrack_ssh"])
    output = _output_dir(config, options)
    with never_raising("track this run"):
        directories = usable_directories(output)
        recorded = runs.record_process(os.getpid(), directories, exported=True, pytest=True)
        environ = pytest.MonkeyPatch()
        config.add_cleanup(environ.undo)
        environ.setenv(settings.RUN_VARIABLE, recorded.run_id)
        environ.setenv(label.VARIABLE, str(label.own()))
        if directories.output:
            environ.setenv(settings.OUTPUT_DIR.variable, directories.output)
        config.pluginmanager.register(
            Tracking(config, recorded, mode, reaps=asked["jobtrack_reap"]), "jobtrack-tracking"
        )
        set_up = partial(capture.set_up, recorded, Following(not settings.NO_CAPTURE.read(), containers, ssh))
        if exports := hung.give_up_in_time("capture what the tests start", set_up):
            for name, value in exports.as_variables().items():
                environ.setenv(name, value)
        if recorded.opened.root and recorded.opened.root.pid == os.getpid():
            guard_as_asked(recorded, guard)


def _ssh_patterns(given: str | list[str]) -> Sequence[str]:
    try:
        return capture.ssh_patterns(given.splitlines() if isinstance(given, str) else given)
    except WrongCall as error:
        raise pytest.UsageError(f"jobtrack_ssh: {error}") from None


def _output_dir(config: pytest.Config, options: object) -> str | None:
    """A flag is relative to where pytest was called, and an ini setting to its file."""
    if given := getattr(options, "jobtrack_dir", None):
        output = os.path.join(config.invocation_params.dir, os.path.expanduser(str(given)))
        if "--jobtrack-dir" in config.invocation_params.args and os.path.exists(output) and not config.inipath:
            warn("write --jobtrack-dir=DIR: pytest takes a separate DIR for a test path, and may miss its ini file")
        return output
    if given := config.getini("jobtrack_dir"):
        folder = config.inipath.parent if config.inipath else config.rootpath
        return os.path.join(folder, os.path.expanduser(str(given)))
    return None


def _attributes_in_scope(request: pytest.FixtureRequest) -> Mapping[str, object]:
    """A view. setup_module and setUpClass return nothing, and keep what they make in the module or the class."""
    node = request.node if request.scope in ("module", "class") else None
    return getattr(getattr(node, "obj", None), "__dict__", {})


class Tracking:
    def __init__(self, config: pytest.Config, recorded: Recorded, mode: str, *, reaps: bool) -> None:
        self._config = config
        self._recorded = recorded
        self._mode = mode
        self._pid = os.getpid()
        self._idle = self._label = label.make(self._pid)
        self._outer_label = label.own()
        self._test_number = 0
        self._item: pytest.Item | None = None
        self._unchecked = False
        self._fixtures: dict[tuple[str, int], int] = {}
        self._names: dict[int, str] = {}
        self._wide: dict[pytest.FixtureDef[object], WideFixture] = {}
        self._after_teardown: dict[pytest.FixtureDef[object], int] = {}
        self._leaks = Leaks(recorded, self._wide.values(), self._end if reaps else None)
        self._reported: list[str] = []
        self._secrets = text.secret_values()
        # Between tests nothing is named, not even the outer run's test that started this pytest.
        self._set_label(self._idle)

    def _set_label(self, value: int) -> None:
        self._label = value
        label.write(0, value)
        if label.VARIABLE in os.environ:  # Else a test has emptied the environment, and wants it so.
            os.environ[label.VARIABLE] = str(value)
        self._leaks.relabel_servers(value)

    def _name(self, value: int, name: str, *, shares: bool = False) -> None:
        self._names[value] = label.public_name(text.without(self._secrets, name))
        self._recorded.journal.add(Scope(clock.now(), value, self._names[value], shares))

    def pytest_report_header(self) -> str:
        where = self._recorded.journal.directories
        state = f"in {where.output or where.state}" if self._recorded.written else "could not be recorded"
        return text.inert(f"jobtrack: run {short(self._recorded.run_id)} {state}")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> _Wrapper:
        if self._wide and (nextitem is None or nextitem.parent is not item.parent):
            # After this test a wider fixture may be torn down, and end what the tests before it have leaked.
            with never_raising("look for leaks"):
                self._leaks.examine(wait=True)
        self._test_number = next(_test_numbers)
        self._item, self._unchecked = item, True
        with never_raising("label a test"):
            if (value := label.make(self._pid, self._test_number)) != self._idle:
                self._name(value, item.nodeid)
            for name in getattr(item, "fixturenames", ()):  # Now, before any of them can mock the file system.
                self._fixture_number(name)
            self._set_label(value)
        yield
        with never_raising("label a test"):
            self._set_label(self._idle)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> _Wrapper:
        before = value = self._label
        # They are its teardown. The rest of a generator is one of them.
        finalizers = getattr(fixturedef, "_finalizers", [])
        finalizers_before, attributes_before = len(finalizers), {}
        if self._leaks.end:  # A wider fixture may just have been torn down, to be set up with its next parameter.
            with never_raising("look for leaks"):
                self._leaks.examine(wait=True)
        with never_raising("label a fixture"):
            value = self._fixture_label(fixturedef)
            self._set_label(value)
            attributes_before = dict(_attributes_in_scope(request))
        outcome = yield
        with never_raising("label a fixture"):
            self._set_label(before)
            # pytest does not try such a fixture again, and nothing is going to end what it has started.
            is_over = outcome.excinfo and len(finalizers) == finalizers_before
            # Finalizers run last to first, so this one comes before the fixture's own teardown.
            fixturedef.addfinalizer(partial(self._enter_teardown, fixturedef, value))
            if fixturedef.scope != "function" and is_over and self._leaks.end:
                self._close(value, self._allowed())
            elif fixturedef.scope != "function":
                kept = [None if outcome.excinfo else outcome.get_result(), finalizers]
                self._wide[fixturedef] = self._as_wide(value, request, kept, attributes_before)

    def _as_wide(
        self, value: int, request: pytest.FixtureRequest, kept: object, before: Mapping[str, object]
    ) -> WideFixture:
        """A test may replace what the fixture has stored, as when it restarts a server, or add to its class."""
        now = _attributes_in_scope(request)
        stored = now.keys() if request.scope == "class" else [name for name in now if before.get(name) is not now[name]]
        is_shared = (
            request.scope == "session" and hasattr(self._config, "workerinput") and not hasattr(request, "param")
        )
        return WideFixture(value, lambda: [kept, *map(now.get, stored)], self._allowed(), os.getpid(), is_shared)

    def _fixture_label(self, fixturedef: pytest.FixtureDef[object]) -> int:
        test = self._test_number if fixturedef.scope == "function" else 0
        overridden = sum(other.argname == fixturedef.argname for other in self._wide)
        return label.make(self._pid, test, self._fixture_number(fixturedef.argname, 0 if test else overridden))

    def _fixture_number(self, name: str, namesakes: int = 0) -> int:
        if (name, namesakes) not in self._fixtures:
            number = self._fixtures[name, namesakes] = next(_fixture_numbers)
            if (value := label.make(self._pid, 0, number)) != self._idle:
                self._name(value, f"fixture {name}")
        return self._fixtures[name, namesakes]

    def _enter_teardown(self, fixturedef: pytest.FixtureDef[object], value: int) -> None:
        with never_raising("label a fixture"):
            self._after_teardown[fixturedef] = self._label
            self._set_label(value)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[object]) -> None:
        with never_raising("look for leaks"):
            if fixturedef in self._after_teardown:
                self._set_label(self._after_teardown.pop(fixturedef))
            if (wide := self._wide.pop(fixturedef, None)) and wide.pid == os.getpid():
                self._close(wide.label, wide.allowed, 0 if wide.is_shared else MOST_REAPS)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> _Wrapper:
        outcome = yield
        if call.when != "teardown" or outcome.excinfo:
            return
        with never_raising("look for leaks"):
            test, handed_before = label.make(self._pid, self._test_number), len(self._leaks.handed_to)
            self._close(test, self._allowed())
            if self._leaks.watched:
                # The test is over, and the waiting that follows is not its own.
                if cancel_timer := getattr(item.config.hook, "pytest_timeout_cancel_timer", None):
                    cancel_timer(item=item)
                self._leaks.examine(wait=self._mode == "fail")  # An error must be its own test's.
            is_unchecked = self._mode == "off" and has_a_wider_fixture(item)
            if is_unchecked or self._allowed() or len(self._leaks.handed_to) > handed_before:
                self._name(test, item.nodeid, shares=True)
        if leaks := self._take_unreported():
            # On the report they travel from an xdist worker, or a forked test, to the process that prints the summary.
            report = outcome.get_result()
            setattr(report, _ATTRIBUTE, [self._line(leak, leak.for_the_summary) for leak in leaks])
            lines = "\n".join(self._line(leak, leak.for_a_file) for leak in leaks)
            is_error = any(leak.is_stuck or (self._mode == "fail" and not leak.is_deferred) for leak in leaks)
            if is_error and report.failed:
                report.sections.append(("jobtrack", lines))
            elif is_error:
                report.outcome, report.longrepr = "failed", lines

    def _end(self, leaks: Sequence[Leak], staying: Sequence[Identity]) -> list[Leak]:
        from jobtrack.pytest_support import reaping  # Tests that leak nothing do not wait for the reaper to load.

        return reaping.end(self._recorded, leaks, staying)

    def _take_unreported(self) -> list[Leak]:
        leaks, self._leaks.unreported = self._leaks.unreported, []
        return [leak for leak in leaks if self._mode != "off" or leak.is_stuck]

    def _allowed(self) -> list[str]:
        """The patterns of the running test's markers."""
        patterns: list[object] = []
        for marker in self._item.iter_markers("jobtrack_allow_leaks") if self._item else ():
            for argument in [*marker.args, *marker.kwargs.values()] or ["*"]:
                patterns += argument if isinstance(argument, list | tuple) else [argument]
        return list(map(str, patterns))

    def _close(self, scope: int, allowed: Sequence[str], reaps: int = MOST_REAPS) -> None:
        if (self._mode != "off" or self._leaks.end) and scope != self._idle:
            self._leaks.close(scope, allowed, reaps)

    def _line(self, leak: Leak, description: str) -> str:
        parts = (self._names.get(part(leak.label)) for part in (label.fixture_part, label.test_part))
        verb = "deferred" if leak.is_deferred else "leaked"
        return text.inert(f"{verb} {text.columns(description, leak.fate)}  from {' of '.join(filter(None, parts))}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(self._config, "workerinput"):
            # The lines are taken off, since some plugins write whole reports to a file.
            self._reported += vars(report).pop(_ATTRIBUTE, ())
        if report.when == "teardown":
            self._unchecked = False

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """An interrupted run tears its test and its fixtures down only now."""
        if session.exitstatus == pytest.ExitCode.INTERRUPTED and not (session.shouldstop or session.shouldfail):
            self._leaks.end = None  # A reap of the whole run may have sent the signal, and is waiting.
        if self._item and not self._unchecked:
            with never_raising("note that no test is running"):
                self._name(self._idle, "")
        with never_raising("look for leaks"):
            if self._unchecked:
                self._close(label.make(self._pid, self._test_number), self._allowed())
            self._leaks.examine(wait=True)
        lines = [self._line(leak, leak.for_the_summary) for leak in self._take_unreported()]
        self._reported += lines
        getattr(session.config, "workeroutput", {})[_ATTRIBUTE] = lines
        if session.exitstatus != pytest.ExitCode.INTERRUPTED and self._is_the_whole_run():
            with never_raising("record the end of the run"):
                self._recorded.journal.add(Ended(clock.now(), RunEnd.EXITED))

    def _is_the_whole_run(self) -> bool:
        """An xdist worker is not, and nor is a session that a test has run in this process."""
        root = self._recorded.opened.root
        return root is not None and root.pid == os.getpid() and label.maker(self._outer_label) != self._pid

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._reported += getattr(node, "workeroutput", {}).pop(_ATTRIBUTE, ())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._reported:
            terminalreporter.section("jobtrack: left behind", yellow=True)
            for line in self._reported:
                terminalreporter.line(line)

    def pytest_unconfigure(self) -> None:
        label.write(0, self._outer_label)
