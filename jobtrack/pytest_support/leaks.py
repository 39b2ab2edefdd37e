"""Finds what has outlived a test or a fixture."""

import gc
import os
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, cast

from jobtrack import ci
from jobtrack.base import clock, text
from jobtrack.base.clock import Deadline
from jobtrack.kinds.containers.processes import is_podman_helper
from jobtrack.ledger.records import Job, Owns
from jobtrack.linux import label, mark, open_files, procfs, programs, scan, signals
from jobtrack.linux.procfs import Identity, Process
from jobtrack.pytest_support.recorded import OfTest, RecordedThings
from jobtrack.record.runs import Recorded
from jobtrack.report import logs, words
from jobtrack.resources.gpu_watch import GpuWatch
from jobtrack.results import Item, ItemKind, Named

# A test may send a signal and not wait for it to take effect.
_TIME_TO_DIE = 0.5
_GPU_TIMEOUT = 10.0
# A leak may start another while it is ended. After this many reaps, that is only named.
MOST_REAPS = 3
# After this long the PID counter may have gone all the way round, so its value says nothing about which are new.
_FULL_CIRCLE_SECONDS = 2.0
_WIDEST_RANGE = 5000
_PASSES = 4
# These bound the search of a fixture's value.
_MOST_OBJECTS = 20_000
_LONGEST_TEXT = 4096
_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType)


class WideFixture(NamedTuple):
    """A fixture of more than function scope that is set up now."""

    label: int
    # Gives what it has returned, what it keeps in its module or class, and its finalizers.
    value: Callable[[], object]
    allowed: Sequence[str]
    # Under pytest-forked a child also tears down its copy of what its parent set up, and still has.
    pid: int
    # Other xdist workers may use what it has started, as through a lock file.
    is_shared: bool


class Leak(NamedTuple):
    label: int
    # Only the text for the summary may have a command's arguments.
    for_a_file: str
    for_the_summary: str
    # What `jobtrack_allow_leaks` is matched against. It is never shown.
    to_match: Sequence[str]
    # A deferred command is listed too, but is meant to wait for the reap.
    is_deferred: bool = False
    named: Named | None = None
    process: Identity | None = None
    # What has become of it under --jobtrack-reap.
    fate: str = ""
    is_stuck: bool = False

    def is_allowed_by(self, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(line, f"*{pattern}*") for pattern in patterns for line in self.to_match)


class _Leftovers(NamedTuple):
    """What a scope had when it ended."""

    scope: int
    # The patterns of its markers.
    allowed: Sequence[str]
    # With the label of each.
    processes: dict[Process, int]
    records: Sequence[OfTest]
    # When the processes' time to die is up. It is in ticks, to compare with a process's start.
    ends_at: int
    # Under pytest-forked a child inherits what its parent is watching, and will report.
    watcher: int
    # How many more reaps the scope gets under --jobtrack-reap.
    reaps: int

    def has_time_left(self) -> bool:
        return procfs.now() < self.ends_at and any(procfs.living(process.identity) for process in self.processes)

    def wait(self) -> None:
        deadline = Deadline((self.ends_at - procfs.now()) / procfs.TICKS)
        signals.wait_for_all((process.identity for process in self.processes), deadline)


class Leaks:
    """A scope is the label of a test, which covers its function-scoped fixtures, or of a wider fixture."""

    def __init__(
        self,
        recorded: Recorded,
        fixtures: Collection[WideFixture],
        end: Callable[[Sequence[Leak], Sequence[Identity]], list[Leak]] | None,
    ) -> None:
        """`fixtures` is a view, which changes as they are set up and torn down."""
        self._opened = recorded.opened
        self._fixtures = fixtures
        self._births = _Births()
        self._things = RecordedThings(recorded)
        # Fork servers, and the workers that joblib keeps for its next call.
        self._servers: set[Identity] = set()
        # The wider fixture that has turned out to refer to a process, or to what a record names.
        self.handed_to: dict[Identity | OfTest, int] = {}
        self._listed: set[tuple[str, ...]] = set()
        # Their processes get their time to die during later tests.
        self.watched: list[_Leftovers] = []
        self.unreported: list[Leak] = []
        # Under --jobtrack-reap. It gets the leaks and the processes that are to stay, and adds the fate of each leak.
        self.end = end

    def relabel_servers(self, value: int) -> None:
        """What they fork belongs to whoever asks for it, not to the test that first needed them."""
        for server in self._servers:
            if procfs.living(server):
                label.write(server.pid, value)

    def close(self, scope: int, allowed: Sequence[str], reaps: int) -> None:
        """Notes what a scope that has just ended leaves. This never waits."""
        records = self._things.take(lambda record: self._is_due(record, record.label, scope))
        processes = self._hand_over(self._due_processes(scope))
        if processes or records:
            ends_at = procfs.now() + round(_TIME_TO_DIE * procfs.TICKS)
            self.watched.append(_Leftovers(scope, allowed, processes, records, ends_at, os.getpid(), reaps))

    def examine(self, *, wait: bool) -> None:
        """Adds the leaks to `unreported` in the order of the tests: all of them, or as far as their time is up."""
        self.watched = [left for left in self.watched if left.watcher == os.getpid()]
        # A forked test is about to exit. A job may end with its client.
        wait = wait or bool(self.end) or os.getpid() != self._births.pid or any(left.records for left in self.watched)
        while self.watched and (wait or not self.watched[0].has_time_left()):
            left = self.watched.pop(0)
            left.wait()
            alive = self._not_exempt((process.identity, value) for process, value in left.processes.items())
            found = [*_leaks_of_processes(alive | self._born_meanwhile(left)), *self._leaked_things(left.records)]
            leaks = [leak for leak in found if not leak.is_allowed_by(left.allowed)]
            if self.end and left.reaps and any(leak.named for leak in leaks):
                leaks = self.end(leaks, self._staying(found, left))
                self._listed.clear()  # A later test may leak a path of the same name.
                self.close(left.scope, left.allowed, left.reaps - 1)
            self.unreported += leaks

    def _staying(self, found: Sequence[Leak], left: _Leftovers) -> list[Identity]:
        """What a marker allows or a wider fixture has. It may be in a leak's tree, or a leak in its tree."""
        allowed = [leak.process for leak in found if leak.process and leak.is_allowed_by(left.allowed)]
        of_fixtures = (thing for thing, scope in self.handed_to.items() if scope != left.scope)
        return [*allowed, *(thing for thing in of_fixtures if isinstance(thing, Identity))]

    def _born_meanwhile(self, left: _Leftovers) -> dict[Process, int]:
        """Such as the child of one that was turning into a daemon."""
        if any(fixture.label == left.scope for fixture in self._fixtures):  # The fixture has been set up again.
            return {}
        due = self._due_processes(left.scope)
        return self._hand_over({process: value for process, value in due.items() if process.start <= left.ends_at})

    def _is_due(self, thing: Identity | OfTest, value: int, scope: int) -> bool:
        if thing in self.handed_to:
            return self.handed_to[thing] == scope
        scope_is_a_test = scope == label.test_part(scope)
        return scope == value or (scope_is_a_test and scope == label.test_part(value))

    def _due_processes(self, scope: int) -> dict[Process, int]:
        self._births.catch_up()
        labelled = self._births.labelled
        due = [identity for identity, value in labelled.items() if self._is_due(identity, value, scope)]
        return self._not_exempt((identity, labelled.pop(identity)) for identity in due)

    def _not_exempt(self, labelled: Iterable[tuple[Identity, int]]) -> dict[Process, int]:
        """Those that still live, as they are now."""
        alive = {process: value for identity, value in labelled if (process := procfs.living(identity))}
        return {process: value for process, value in alive.items() if not self._is_exempt(process)}

    def _hand_over(self, found: dict[Process, int]) -> dict[Process, int]:
        """Takes out those that a wider fixture refers to, itself or by way of an ancestor or a session."""
        if not found:
            return found
        everyones = {*procfs.own_lineage(), os.getsid(0)}
        for fixture in self._fixtures:
            names = _names_in(fixture.value())
            for process in list(found):
                relatives = {process.pid, process.session, *(parent.pid for parent in procfs.ancestors(process.pid))}
                if any(str(pid) in names for pid in relatives - everyones):
                    self._births.labelled[process.identity] = found.pop(process)
                    self.handed_to[process.identity] = fixture.label
        return found

    def _is_exempt(self, process: Process) -> bool:
        argv = procfs.argv(process)
        if _serves_later_tests(process, argv):
            self._servers.add(process.identity)
            return True
        if programs.is_janitor(process.name, argv) or is_podman_helper(process.name, argv):
            return True
        if scan.look_at(process).tag in mark.LEFT_ALONE or self._has_opted_out(process):
            return True
        ancestors = [ancestor for ancestor in procfs.ancestors(process.pid) if ancestor.pid != os.getpid()]
        started_by_tests = [process, *(ancestor for ancestor in ancestors if label.read(ancestor.pid))]
        return any(self._things.is_spared(one) or _is_shared(one) for one in started_by_tests)

    def _has_opted_out(self, process: Process) -> bool:
        job = self._opened.ci
        return job is not None and ci.has_opted_out(job, self._opened.cookies, procfs.environ(process))

    def _leaked_things(self, due: Sequence[OfTest]) -> Iterator[Leak]:
        """What a wider fixture refers to is looked for again when that fixture ends."""
        items = list(self._things.still_there(due))
        known = [(fixture.label, _names_in(fixture.value())) for fixture in self._fixtures if items]
        for item in items:
            if scope := next((scope for scope, names in known if names & _names_of(item)), None):
                records = _records_of(item, due)
                self._things.pending += records
                self.handed_to |= dict.fromkeys(records, scope)
            elif item.key not in self._listed:
                self._listed.add(item.key)
                yield _leak_of(item)


def _leaks_of_processes(labelled: dict[Process, int]) -> Iterator[Leak]:
    watch = GpuWatch(Deadline(_GPU_TIMEOUT))
    watch.note({process.identity: open_files.of(process).devices for process in labelled})
    for process, value in labelled.items():
        gpus = words.gpus(watch.uses_of(process.identity))
        argv = procfs.argv(process)
        public = programs.public_command(argv, process.name)
        commands = (public, text.command_line(argv, text.secret_values()) or public, " ".join(argv))
        stored, masked, whole = (text.columns(f"pid {process.pid}", command, gpus) for command in commands)
        leak = Leak(value, stored, logs.shown_command(stored, masked), [stored, masked, whole])
        yield leak._replace(named=Named(ItemKind.PROCESS, str(process.pid)), process=process.identity)


def _leak_of(item: Item) -> Leak:
    where = f"on {item.host}" if item.via else ""
    commands = (item.command or item.name, item.full_command or item.name)
    stored, masked = (text.columns(words.subject(item), command, where, item.detail) for command in commands)
    if item.kind == ItemKind.COMMAND:
        return Leak(item.label, stored, masked, [stored, masked], is_deferred=True)
    named = Named(item.kind, item.id, item.label, item.via)
    return Leak(item.label, stored, logs.shown_command(stored, masked), [stored, masked], named=named)


def _records_of(item: Item, due: Sequence[OfTest]) -> list[OfTest]:
    """Those by which it is found again. A job gets one of its own, since its session may have other jobs."""
    if item.kind == ItemKind.JOB and not item.via:
        return [Job(clock.now(), item.id, label=item.label)]
    return [record for record in due if isinstance(record, Owns) and record.label == item.label]


def _names_of(item: Item) -> set[str]:
    """Those by which a fixture may know it."""
    if item.via or item.kind == ItemKind.JOB:
        return {item.id}
    own_name = os.path.basename(item.id) if item.kind == ItemKind.PATH else item.name.partition(" ")[0]
    return {item.id, item.id[:12], own_name} - {""}


def _names_in(value: object) -> set[str]:
    """The whole numbers and the texts that can be reached from a fixture's value.

    Among them are the PID of each Popen that it keeps, a container's name or ID, and a path or each of its parts.
    """
    names: set[str] = set()
    for plain in _plain_values_in(value):
        if not isinstance(plain, int):
            names.add(os.fsdecode(plain[:_LONGEST_TEXT]).strip())
            names.update(re.findall(r"\d+", repr(plain[:80])))  # Such as in what sbatch printed.
        elif 0 < plain < 1 << 32:
            names.add(str(plain))
    return names


def _plain_values_in(value: object) -> Iterator[int | str | bytes]:
    """It runs none of the objects' own code. A chance match only puts the check off until the fixture ends."""
    queue, seen = [value], {id(value)}
    for current in queue:
        if type(current) in (int, str, bytes):
            yield cast(int | str | bytes, current)
            continue
        for member in _members_of(current):
            if id(member) not in seen and len(queue) < _MOST_OBJECTS:
                seen.add(id(member))
                queue.append(member)


def _members_of(value: object) -> Sequence[object]:
    kind = type(value)
    if issubclass(kind, _NOT_ENTERED) or str(kind.__module__).startswith(("_pytest", "pluggy", "logging", "jobtrack.")):
        return ()
    if kind is types.FunctionType:  # Its globals would lead to everything.
        return (cast(types.FunctionType, value).__closure__, cast(types.FunctionType, value).__defaults__)
    return gc.get_referents(value)


def _is_shared(process: Process) -> bool:
    return programs.is_listed_daemon(process) or programs.is_compile_worker(procfs.argv(process))


def _serves_later_tests(process: Process, argv: Sequence[str]) -> bool:
    """Python ends these when it exits."""
    if programs.is_loky_worker(argv):
        return process.parent == os.getpid()
    return programs.is_fork_server(argv, lambda: procfs.parents_argv(process))


class _Births:
    """Finds the processes that this pytest has labelled, at a cost that does not grow with the machine's load."""

    def __init__(self) -> None:
        self.labelled: dict[Identity, int] = {}
        self._seen: set[Identity] = set()
        self.pid = os.getpid()
        self._started = procfs.now()
        self._newest, self._looked = procfs.last_pid(), clock.monotonic()
        # Where the limit is refused, only the variable carries the label.
        self._by_limit = label.write(0, label.own())

    def catch_up(self) -> None:
        """A second pass finds the child of one that was turning into a daemon. Without a counter there is none."""
        for _ in range(_PASSES if self._newest else 1):
            newest, now = procfs.last_pid(), clock.monotonic()
            if newest and newest == self._newest:
                self._looked = now
                break
            in_order = 0 < newest - self._newest < _WIDEST_RANGE and now - self._looked < _FULL_CIRCLE_SECONDS
            # The counter moves a moment before the process shows, so the last one is looked at again.
            self._look_at(range(self._newest, newest + 1) if in_order else procfs.pids())
            self._newest, self._looked = newest, now

    def _look_at(self, pids: Iterable[int]) -> None:
        for pid in pids:
            value = label.read(pid) if self._by_limit else self._from_variable(pid)
            if label.maker(value) == self.pid and pid not in (0, self.pid, os.getpid()):
                process, _ = procfs.with_user(pid) or (None, None)
                # `record_pid` may have labelled one that is older than this pytest.
                if process and process.start >= self._started and process.identity not in self._seen:
                    self._seen.add(process.identity)
                    self.labelled[process.identity] = value

    def _from_variable(self, pid: int) -> int:
        process = procfs.process(pid)
        if not process or process.start < self._started:
            return 0
        return label.read(pid, scan.look_at(process, with_environment=True).label)
