"""Finds what has outlived a test or a fixture. It only reports: pytest may still need any of it."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import clock, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.kinds.containers.processes import is_podman_helper, monitor_of
from jobtrack.ledger.records import Job, Owns, Session, Spared, SparedThing
from jobtrack.linux import label, mark, open_files, procfs, programs, scan, signals
from jobtrack.linux.procfs import Identity, Process
from jobtrack.pytest_support import fixture_values
from jobtrack.pytest_support.recorded import RecordedThings, Submissions
from jobtrack.record.runs import Recorded
from jobtrack.report import logs, words
from jobtrack.resources.gpu_watch import GpuWatch
from jobtrack.results import Item, ItemKind

# A test may send a signal and not wait for it to take effect.
_TIME_TO_DIE = 0.5
_GPU_TIMEOUT = 10.0
# The scope and the value of each wider fixture that is still set up.
WideFixtures = Sequence[tuple[int, object]]


class Leak(NamedTuple):
    label: int
    # Only the text for the summary may have a command's arguments.
    for_a_file: str
    for_the_summary: str
    # What `jobtrack_allow_leaks` is matched against. It is never shown.
    to_match: Sequence[str]
    # A deferred command is listed too, but is meant to wait for the reap.
    is_deferred: bool = False


class Leftovers(NamedTuple):
    scope: int
    processes: dict[Process, int]
    records: Sequence[Job | Session | Owns]


class Watched(NamedTuple):
    scope: int
    # The label of each process.
    labels: dict[Identity, int]
    # When their time to die is up. `ends_at` is in ticks, to compare with a process's start.
    deadline: Deadline
    ends_at: int

    def is_over(self) -> bool:
        return self.deadline.over or not any(map(procfs.living, self.labels))

    def wait(self) -> None:
        signals.wait_for_all(self.labels, self.deadline)


class Leaks:
    """A scope is the label of a test, which covers its function-scoped fixtures, or of a wider fixture."""

    def __init__(self, recorded: Recorded) -> None:
        self._owned_things = RecordedThings(recorded)
        self._opened = recorded.opened
        self._births = Births()
        self._submissions = Submissions(recorded)
        # Fork servers, and the workers that joblib keeps for its next call.
        self._servers: set[Identity] = set()
        # The wider fixture that has turned out to hold a process, or what a record names.
        self._handed_to: dict[Identity | Job | Session | Owns, int] = {}
        self._listed: set[tuple[str, ...]] = set()

    def relabel_servers(self, value: int) -> None:
        """What they fork belongs to whoever asks for it, not to the test that first needed them."""
        for server in self._servers:
            if procfs.living(server):
                label.write(server.pid, value)

    def close(self, scope: int) -> Leftovers:
        """What a scope that has just ended leaves. This never waits."""
        self._births.catch_up()
        self._submissions.catch_up()
        pending = self._submissions.pending
        if due := [record for record in pending if self._is_due(record, record.label, scope)]:
            pending[:] = [record for record in pending if not self._is_due(record, record.label, scope)]
        return Leftovers(scope, self._due_processes(scope), due)

    def watch(self, suspects: Leftovers, holders: WideFixtures) -> Watched:
        """Gives the processes their time to die, which may pass during the next tests."""
        found = self._hand_over(dict(suspects.processes), holders)
        labels = {process.identity: value for process, value in found.items()}
        ends_at = procfs.now() + round(_TIME_TO_DIE * procfs.TICKS)
        return Watched(suspects.scope, labels, Deadline(_TIME_TO_DIE), ends_at)

    def leaked_processes(self, watched: Watched, holders: WideFixtures) -> list[Leak]:
        """Once the watch is over."""
        alive = {process: value for one, value in watched.labels.items() if (process := procfs.living(one))}
        alive |= self._born_meanwhile(watched, holders)
        alive = {process: value for process, value in alive.items() if not self._is_exempt(process)}
        gpus = _gpus_of(alive)
        return [_leak(process, value, gpus.get(process.identity, "")) for process, value in alive.items()]

    def _born_meanwhile(self, watched: Watched, holders: WideFixtures) -> dict[Process, int]:
        """Such as the child of one that was turning into a daemon."""
        if any(scope == watched.scope for scope, _ in holders):  # The fixture has been set up again.
            return {}
        self._births.catch_up()
        due = self._due_processes(watched.scope)
        in_time = {process: value for process, value in due.items() if process.start <= watched.ends_at}
        return self._hand_over(in_time, holders)

    def leaked_records(self, suspects: Leftovers, holders: WideFixtures) -> list[Leak]:
        submissions = [record for record in suspects.records if not isinstance(record, Owns)]
        owned = [record for record in suspects.records if isinstance(record, Owns)]
        return [*self._jobs(submissions, holders), *self._owned(owned, holders)]

    def _is_due(self, thing: Identity | Job | Session | Owns, value: int, scope: int) -> bool:
        if thing in self._handed_to:
            return self._handed_to[thing] == scope
        scope_is_a_test = scope == label.test_part(scope)
        return scope == value or (scope_is_a_test and scope == label.test_part(value))

    def _due_processes(self, scope: int) -> dict[Process, int]:
        due = {one: value for one, value in self._births.labelled.items() if self._is_due(one, value, scope)}
        for identity in due:
            del self._births.labelled[identity]
        found = {process: value for identity, value in due.items() if (process := procfs.living(identity))}
        return {process: value for process, value in found.items() if not self._is_exempt(process)}

    def _hand_over(self, found: dict[Process, int], holders: WideFixtures) -> dict[Process, int]:
        """Returns those that no wider fixture holds, itself or by way of an ancestor or a session."""
        if not found:
            return found
        everyones = {*procfs.own_lineage(), os.getsid(0)}
        for scope, value in holders:
            numbers = fixture_values.numbers_in(value)
            for process in list(found):
                ancestors = {ancestor.pid for ancestor in procfs.ancestors(process.pid)}
                relatives = {process.pid, process.session, *ancestors}
                if any(str(pid) in numbers for pid in relatives - everyones):
                    self._births.labelled[process.identity] = found.pop(process)
                    self._handed_to[process.identity] = scope
        return found

    def _is_exempt(self, process: Process) -> bool:
        argv = procfs.argv(process)
        if _serves_later_tests(process, argv):
            self._servers.add(process.identity)
            return True
        if programs.is_janitor(process.name, argv) or scan.look_at(process).tag in mark.LEFT_ALONE:
            return True
        if self._has_opted_out(process) or is_podman_helper(process.name, argv):
            return True
        ancestors = [ancestor for ancestor in procfs.ancestors(process.pid) if ancestor.pid != os.getpid()]
        started_by_tests = [process, *(ancestor for ancestor in ancestors if label.read(ancestor.pid))]
        return any(map(self._is_spared_or_shared, started_by_tests))

    def _has_opted_out(self, process: Process) -> bool:
        job, cookies = self._opened.ci, self._opened.cookies
        return job is not None and ci.has_opted_out(job, cookies, procfs.environ(process))

    def _is_spared_or_shared(self, process: Process) -> bool:
        is_spared = any(spared.process == process.identity for spared in self._submissions.spared)
        if monitor := monitor_of(process):
            is_spared |= any(monitor.container == keeps.id for keeps in self._submissions.keeps)
        return is_spared or programs.is_shared_daemon(process.name, procfs.argv(process), settings.shared_daemons())

    def _jobs(self, due: Sequence[Job | Session], holders: WideFixtures) -> Iterator[Leak]:
        queued = self._submissions.queued(due) if due else []
        numbers = [(holder, fixture_values.numbers_in(value)) for holder, value in holders if queued]
        for job_id, description, value in queued:
            if holder := next((holder for holder, known in numbers if job_id in known), None):
                record = Job(clock.now(), job_id, label=value)
                self._submissions.pending.append(record)
                self._handed_to[record] = holder
            else:
                yield Leak(value, description, description, [description])

    def _owned(self, due: Sequence[Owns], holders: WideFixtures) -> Iterator[Leak]:
        if not due:
            return
        sparing: list[SparedThing | Spared] = [*self._submissions.keeps, *self._submissions.spared]
        things = list(self._owned_things.still_there(due, sparing))
        texts = [
            (holder, fixture_values.texts_in(value) | fixture_values.numbers_in(value))
            for holder, value in holders
            if things
        ]
        for thing in things:
            item, value = thing.item, thing.handle.label
            if holder := next((holder for holder, known in texts if known & _names_of(item)), None):
                records = [record for record in due if record.label == value]
                self._submissions.pending += records
                self._handed_to |= dict.fromkeys(records, holder)
            elif item.key not in self._listed:
                self._listed.add(item.key)
                yield _leak_of(item, value)


def _leak(process: Process, value: int, gpus: str) -> Leak:
    argv = procfs.argv(process)
    public = programs.public_command(argv, process.name)
    commands = (public, text.command_line(argv, text.secret_values()) or public, " ".join(argv))
    stored, masked, whole = (text.columns(f"pid {process.pid}", command, gpus) for command in commands)
    return Leak(value, stored, logs.shown_command(stored, masked), [stored, masked, whole])


def _leak_of(item: Item, value: int) -> Leak:
    where, is_deferred = f"on {item.host}" if item.via else "", item.kind == ItemKind.COMMAND
    commands = (item.command or item.name, item.full_command or item.name)
    stored, masked = (text.columns(words.subject(item), command, where, item.detail) for command in commands)
    return Leak(
        value, stored, masked if is_deferred else logs.shown_command(stored, masked), [stored, masked], is_deferred
    )


def _names_of(item: Item) -> set[str]:
    """Those by which a fixture may know a container, a network, a path, or a job or a process behind ssh."""
    if item.via:
        return {item.id}
    own_name = os.path.basename(item.id) if item.kind == ItemKind.PATH else item.name.partition(" ")[0]
    return {item.id, item.id[:12], own_name} - {""}


def _serves_later_tests(process: Process, argv: Sequence[str]) -> bool:
    """Python ends these when it exits."""
    if programs.is_loky_worker(argv):
        return process.parent == os.getpid()
    return programs.is_fork_server(argv, lambda: procfs.parents_argv(process))


def _gpus_of(processes: Collection[Process]) -> dict[Identity, str]:
    watch = GpuWatch(Deadline(_GPU_TIMEOUT))
    watch.note({process.identity: open_files.of(process).devices for process in processes})
    return {identity: words.gpus(share.use for share in shares) for identity, shares in watch.shares.items()}


# Finds the processes that one pytest process has labelled, at a cost that does not grow with the machine's load.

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
