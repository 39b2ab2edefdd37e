"""Finds what has outlived a test or a fixture. It only reports: pytest may still need any of it."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jobtrack.base import clock, opt_out, settings, text
from jobtrack.base.deadline import Deadline
from jobtrack.ledger.records import Job, Keeps, Owns, Session, Spared
from jobtrack.linux import container_processes, label, mark, open_files, procfs, programs, scan, signals
from jobtrack.linux.procfs import Identity, Process
from jobtrack.pytest_support import held
from jobtrack.pytest_support.births import Births
from jobtrack.pytest_support.owned_things import OwnedThings
from jobtrack.pytest_support.submissions import Submissions
from jobtrack.record.runs import Recorded
from jobtrack.report import shown, words
from jobtrack.results import Item, ItemKind

# A test may send a signal and not wait for it to take effect.
_TIME_TO_DIE = 0.5
_GPU_TIMEOUT = 10.0
# The scope and the value of each wider fixture that is still set up.
Holders = Sequence[tuple[int, object]]


class Leak(NamedTuple):
    label: int
    # Only the text for the summary may have a command's arguments.
    for_a_file: str
    for_the_summary: str
    # What `jobtrack_allow_leaks` is matched against. It is never shown.
    to_match: Sequence[str]
    # A deferred command is listed too, but is meant to wait for the reap.
    is_deferred: bool = False


class Suspects(NamedTuple):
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
        self._owned_things = OwnedThings(recorded)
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

    def close(self, scope: int) -> Suspects:
        """What a scope that has just ended leaves. This never waits."""
        self._births.catch_up()
        self._submissions.catch_up()
        pending = self._submissions.pending
        if due := [record for record in pending if self._is_due(record, record.label, scope)]:
            pending[:] = [record for record in pending if not self._is_due(record, record.label, scope)]
        return Suspects(scope, self._due_processes(scope), due)

    def watch(self, suspects: Suspects, holders: Holders) -> Watched:
        """Gives the processes their time to die, which may pass during the next tests."""
        found = self._hand_over(dict(suspects.processes), holders)
        labels = {process.identity: value for process, value in found.items()}
        ends_at = procfs.now() + round(_TIME_TO_DIE * procfs.TICKS)
        return Watched(suspects.scope, labels, Deadline(_TIME_TO_DIE), ends_at)

    def leaked_processes(self, watched: Watched, holders: Holders) -> list[Leak]:
        """Once the watch is over."""
        alive = {process: value for one, value in watched.labels.items() if (process := procfs.living(one))}
        alive |= self._born_meanwhile(watched, holders)
        alive = {process: value for process, value in alive.items() if not self._is_exempt(process)}
        gpus = _gpus_of(alive)
        return [_leak(process, value, gpus.get(process.identity, "")) for process, value in alive.items()]

    def _born_meanwhile(self, watched: Watched, holders: Holders) -> dict[Process, int]:
        """Such as the child of one that was turning into a daemon."""
        if any(scope == watched.scope for scope, _ in holders):  # The fixture has been set up again.
            return {}
        self._births.catch_up()
        due = self._due_processes(watched.scope)
        in_time = {process: value for process, value in due.items() if process.start <= watched.ends_at}
        return self._hand_over(in_time, holders)

    def leaked_records(self, suspects: Suspects, holders: Holders) -> list[Leak]:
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

    def _hand_over(self, found: dict[Process, int], holders: Holders) -> dict[Process, int]:
        """Returns those that no wider fixture holds, itself or by way of an ancestor or a session."""
        if not found:
            return found
        everyones = {*procfs.own_lineage(), os.getsid(0)}
        for scope, value in holders:
            numbers = held.numbers_in(value)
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
        if self._has_opted_out(process) or container_processes.is_podman_helper(process.name, argv):
            return True
        ancestors = [ancestor for ancestor in procfs.ancestors(process.pid) if ancestor.pid != os.getpid()]
        started_by_tests = [process, *(ancestor for ancestor in ancestors if label.read(ancestor.pid))]
        return any(map(self._is_spared_or_shared, started_by_tests))

    def _has_opted_out(self, process: Process) -> bool:
        job, cookies = self._opened.ci, self._opened.cookies
        return job is not None and opt_out.has_opted_out(job, cookies, procfs.environ(process))

    def _is_spared_or_shared(self, process: Process) -> bool:
        is_spared = any(spared.process == process.identity for spared in self._submissions.spared)
        if monitor := container_processes.monitor(process):
            is_spared |= any(monitor.container == keeps.id for keeps in self._submissions.keeps)
        return is_spared or programs.is_shared_daemon(process.name, procfs.argv(process), settings.shared_daemons())

    def _jobs(self, due: Sequence[Job | Session], holders: Holders) -> Iterator[Leak]:
        queued = self._submissions.queued(due) if due else []
        numbers = [(holder, held.numbers_in(value)) for holder, value in holders if queued]
        for job_id, description, value in queued:
            if holder := next((holder for holder, known in numbers if job_id in known), None):
                record = Job(clock.now(), job_id, label=value)
                self._submissions.pending.append(record)
                self._handed_to[record] = holder
            else:
                yield Leak(value, description, description, [description])

    def _owned(self, due: Sequence[Owns], holders: Holders) -> Iterator[Leak]:
        if not due:
            return
        sparing: list[Keeps | Spared] = [*self._submissions.keeps, *self._submissions.spared]
        things = list(self._owned_things.still_there(due, sparing))
        texts = [(holder, held.texts_in(value) | held.numbers_in(value)) for holder, value in holders if things]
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
    return Leak(value, stored, shown.command(stored, masked), [stored, masked, whole])


def _leak_of(item: Item, value: int) -> Leak:
    where, is_deferred = f"on {item.host}" if item.via else "", item.kind == ItemKind.COMMAND
    commands = (item.command or item.name, item.full_command or item.name)
    stored, masked = (text.columns(words.subject(item), command, where, item.detail) for command in commands)
    return Leak(value, stored, masked if is_deferred else shown.command(stored, masked), [stored, masked], is_deferred)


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
    from jobtrack.gpu.watch import GpuWatch

    watch = GpuWatch(Deadline(_GPU_TIMEOUT))
    watch.note({process.identity: open_files.of(process).devices for process in processes})
    return {identity: words.gpus(share.use for share in shares) for identity, shares in watch.shares.items()}
