"""Ends processes: asks first, lets the run's own clean-up finish, and then forces."""

import signal
from collections.abc import Callable, Collection, Iterable, Sequence

from jobtrack.base.clock import Deadline
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.ownership import Claim, Claims, subtrees
from jobtrack.kinds.processes.sender import Sender
from jobtrack.linux import open_files, procfs, programs, signals
from jobtrack.linux.procfs import Identity, Moment
from jobtrack.linux.signals import EarlierSignal
from jobtrack.reap.interface import Request

# After this long under SIGKILL a process no longer holds up the other kinds. Later looks still wait for it.
_KILL_TIMEOUT = 1.0
# From the death of a janitor's last client. torch_shm_manager waits 2 s for a new one before it starts its work.
JANITOR_TIMEOUT = 5.0
# mpirun needs a second or two to clean up after its ranks.
_MPIRUN_TIMEOUT = 5.0
# During the grace, a scan this often finds what was born too late for the one before.
_RESCAN_INTERVAL = 1.0
_INPUT, _OUTPUT, _ERRORS = 0, 1, 2


class Ending:
    def __init__(self, finder: Finder, sender: Sender, request: Request) -> None:
        self.own_clean_up = _OwnCleanUp(request.earlier_signal)
        # Between two tests, the pytest that the leaks are below is the reaper. Its forks look like a pytest too.
        self._is_below_pytest = bool(request.policy.only)
        self._finder = finder
        self._sender = sender

    def ask_to_stop(self, targets: list[Claim], grace: Deadline) -> list[Claim]:
        """Returns what is left to be forced, or nothing as soon as all that it has waited for are gone."""
        if not grace.over and (tearing_down := self._start_teardown(targets)):
            self._wait_for(tearing_down, grace.within(grace.left / 2))
            targets = self._finder.targets(grace)
        # mpirun may have had the cancel itself, and on a second SIGTERM it exits without cleaning up.
        # It also cleans up and exits when its ranks die, so they are asked first.
        ranks_first = grace.within(min(_MPIRUN_TIMEOUT, grace.left / 2))
        while not grace.over and (clients := without_janitors(targets)):
            self._ask(self._due_for_sigterm(clients, ranks_first), signal.SIGTERM)
            next_scan = (grace if ranks_first.over else ranks_first).within(_RESCAN_INTERVAL)
            if self._wait_for(clients, next_scan):
                return []
            targets = self._finder.targets(grace)
        return targets

    def _due_for_sigterm(self, clients: Sequence[Claim], ranks_first: Deadline) -> list[Claim]:
        workers = self._without_own_clean_up(_in_signalling_order(clients))
        filters = _log_filters_among(clients, self.own_clean_up.includes)
        if not ranks_first.over:
            workers = [one for one in workers if not programs.is_mpirun(one.process.name)]
        unasked = (one for one in workers if self._sender.last_signal.get(one.process.identity) != signal.SIGTERM)
        return [one for one in unasked if one.process.pid not in filters]

    def _start_teardown(self, targets: Sequence[Claim]) -> list[Claim]:
        """Returns those that get a head start, in which they can stop the other processes in their own way."""
        at_work = self.own_clean_up.find_already_at_work(self._finder.present)
        pytests = [] if self._is_below_pytest else self._pytests_among(self._without_own_clean_up(targets))
        # On SIGINT pytest runs its teardown and writes its JUnit file. On SIGTERM it does neither.
        self._ask(pytests, signal.SIGINT)
        return [*pytests, *(claim for claim in at_work if claim in targets)]

    def _without_own_clean_up(self, targets: Sequence[Claim]) -> list[Claim]:
        # The search for fork loops may have stopped a command as it was born.
        self._sender.resume(self.own_clean_up.find_new_commands(self._finder.present))
        return [claim for claim in targets if not self.own_clean_up.includes(claim)]

    def _ask(self, claims: Sequence[Claim], signum: signal.Signals) -> None:
        self.own_clean_up.note_asking(claims)
        self._sender.ask(claims, signum)

    def _pytests_among(self, targets: Sequence[Claim]) -> list[Claim]:
        """With their xdist workers. A pytest that a test started is left to its test, unless it is a run of its own."""
        chosen: dict[int, Claim] = {}
        under_pytest: set[int] = set()
        for claim in targets:  # Parents come first.
            process, argv, run = claim.process, claim.details.argv, claim.trace.run
            if process.parent in chosen or process.parent in under_pytest:
                under_pytest.add(process.pid)
                is_pytest = process.parent in chosen and programs.is_xdist_worker(argv)
            else:
                is_pytest = programs.is_pytest(argv)
            is_recorded_pytest = process.identity == run.root and run.opened.pytest
            can_be_interrupted = (
                not claim.details.ignores_interrupt and process.identity not in self._sender.last_signal
            )
            if (is_pytest or is_recorded_pytest) and can_be_interrupted:
                chosen[process.pid] = claim
        return list(chosen.values())

    def force(self, targets: list[Claim], deadline: Deadline) -> None:
        """Stop, kill, scan again, until all that is found has had its SIGKILL. Janitors go last, if they have to."""
        while targets:
            clients = without_janitors(targets)
            janitors_come_next = 0 < len(clients) < len(targets)
            if clients:
                targets = self._freeze(targets, deadline)
            else:
                self._sender.resume(targets)
                self._wait_for(targets, deadline.within(JANITOR_TIMEOUT))
            self._sender.kill(targets)
            self._wait_for(targets, deadline.within(_KILL_TIMEOUT, at_least=0.2))
            if deadline.over and not janitors_come_next:
                return
            targets = self._finder.targets(deadline)

    def _freeze(self, targets: Sequence[Claim], deadline: Deadline) -> list[Claim]:
        """Stops all but the janitors, so that none starts another when its neighbour dies."""
        frozen: dict[Identity, Claim] = {}
        while True:
            new = [claim for claim in without_janitors(targets) if claim.process.identity not in frozen]
            self._sender.stop(new)
            frozen |= {claim.process.identity: claim for claim in new}
            # A child born since the scan has its mark for evidence. Without one it needs its parent alive.
            if deadline.over or all(claim.trace.run.opened.marked for claim in new):
                return list(frozen.values())
            targets = self._finder.scan()

    def _wait_for(self, claims: Sequence[Claim], deadline: Deadline) -> bool:
        """False when time ran out."""
        identities = [claim.process.identity for claim in claims]
        return signals.wait_for_all([one for one in identities if one not in self._sender.refused], deadline)


def _in_signalling_order(claims: Sequence[Claim]) -> list[Claim]:
    """Parents before their children, and younger siblings before older ones.

    A pipeline's reader is younger than its writer. Signalled first, it cannot take that one's death for the data's end.
    """
    sort_keys: dict[int, tuple[int, ...]] = {}
    for process in (claim.process for claim in claims):  # Parents come first.
        youngest_first = (-process.start, -process.pid)
        sort_keys[process.pid] = sort_keys.get(process.parent, ()) + youngest_first
    return sorted(claims, key=lambda claim: sort_keys[claim.process.pid])


class _OwnCleanUp:
    """It is whatever a process has started since it was asked to stop, such as the commands of a shell's trap."""

    def __init__(self, earlier_signal: Callable[[], EarlierSignal | None]) -> None:
        self._earlier_signal = earlier_signal
        self._asked_at: dict[Identity, Moment] = {}
        # An orphan does not show who started it. It counts from the first request to any process near it.
        self._first_asked_at: dict[tuple[str, str], Moment] = {}
        self._commands: set[Identity] = set()

    def note_asking(self, claims: Iterable[Claim]) -> None:
        """Called before the first of them is signalled, since that one may pass the signal on to the others."""
        now = procfs.moment()
        for claim in claims:
            self._asked_at.setdefault(claim.process.identity, now)
            self._first_asked_at.setdefault(_neighbourhood(claim), now)

    def find_already_at_work(self, present: Claims) -> list[Claim]:
        """Those that have caught a signal from before the reap. Each comes once."""
        if not (earlier := self._earlier_signal()):
            return []
        young = (claim for claim in present.values() if earlier.sent.is_before_birth_of(claim.process))
        starters = [present[pid] for pid in {claim.process.parent for claim in young} if pid in present]
        # Unless the signal went to all, only a new child shows that a process has had it.
        reached = present.values() if earlier.to_all else starters
        unasked = (claim for claim in reached if claim.process.identity not in self._asked_at)
        found = [claim for claim in unasked if _may_have_caught(claim, earlier)]
        self._asked_at |= {claim.process.identity: earlier.sent for claim in found}
        return found

    def find_new_commands(self, present: Claims) -> list[Claim]:
        found = []
        for claim in present.values():  # Parents come first.
            identity = claim.process.identity
            is_undecided = identity not in self._commands and identity not in self._asked_at
            if is_undecided and self._was_started_to_clean_up(claim, present.get(claim.process.parent)):
                self._commands.add(identity)
                found.append(claim)
        return found

    def includes(self, claim: Claim) -> bool:
        return claim.process.identity in self._commands

    def _was_started_to_clean_up(self, claim: Claim, parent: Claim | None) -> bool:
        if parent and self.includes(parent):
            return True
        asked_at = (
            self._asked_at.get(parent.process.identity) if parent else self._first_asked_at.get(_neighbourhood(claim))
        )
        return asked_at is not None and asked_at.is_before_birth_of(claim.process)


def _neighbourhood(claim: Claim) -> tuple[str, str]:
    """Each run has its turn, and each of its Slurm jobs on this host a later one."""
    return claim.trace.run.id, claim.trace.job


def _may_have_caught(claim: Claim, earlier: EarlierSignal) -> bool:
    if earlier.target:
        return claim.process.identity == earlier.target
    return not earlier.sent.is_before_birth_of(claim.process) and _catches_sigterm(claim)


def _catches_sigterm(claim: Claim) -> bool:
    status = procfs.status(claim.process.pid)
    return status is not None and status.catches(signal.SIGTERM)


def without_janitors(claims: Sequence[Claim]) -> list[Claim]:
    """Those clean up after their clients. What they have started counts with them."""
    janitors = subtrees(claims, lambda claim: programs.is_janitor(claim.process.name, claim.details.argv))
    pids = {claim.process.pid for claim in janitors}
    return [claim for claim in claims if claim.process.pid not in pids]


def _log_filters_among(claims: Sequence[Claim], is_cleaning_up: Callable[[Claim], bool]) -> Collection[int]:
    """The PIDs of the filters that a process may yet write its log to, with their children and the filters behind them.

    Ended too early, a filter loses what it holds, and its writer dies of SIGPIPE.
    The reader of a pipe that carries data is none of them. It would take the end of its input for success.
    """
    inputs = {claim.process.pid: pipe for claim in claims if (pipe := open_files.pipe_at(claim.process, _INPUT))}
    logs = {open_files.pipe_at(claim.process, _ERRORS) for claim in claims}
    filters = {pid for pid, pipe in inputs.items() if pipe in logs}
    # Standard output may be data even behind a `tee`. So its filter stays only for a writer that needs it.
    piped = set(inputs.values())
    for writer in claims:
        output = open_files.pipe_at(writer.process, _OUTPUT)
        if output in piped and (is_cleaning_up(writer) or _catches_sigterm(writer)):
            readers = (claim for claim in claims if inputs.get(claim.process.pid) == output)
            filters |= {reader.process.pid for reader in readers if _logs_output_of(writer, reader)}
    return _with_those_behind(filters, claims, inputs)


def _logs_output_of(writer: Claim, reader: Claim) -> bool:
    """As in `exec > >(...)` and `| tee`."""
    is_substituted = reader.process.parent == writer.process.pid and programs.is_shell(writer.details.argv)
    return is_substituted or reader.process.name in ("tee", "ts")


def _with_those_behind(filters: set[int], claims: Sequence[Claim], inputs: dict[int, str]) -> set[int]:
    found: set[int] = set()
    while filters:
        found |= filters
        outputs = {open_files.pipe_at(claim.process, _OUTPUT) for claim in claims if claim.process.pid in filters}
        children = {claim.process.pid for claim in claims if claim.process.parent in filters}
        next_in_line = {pid for pid, pipe in inputs.items() if pipe in outputs}
        filters = (children | next_in_line) - found
    return found
