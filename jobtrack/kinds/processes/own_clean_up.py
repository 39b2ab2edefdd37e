"""Tells a run's own clean-up from the rest of its processes, so that it can finish."""

import signal
from collections.abc import Callable, Collection, Iterable, Sequence

from jobtrack.kinds.processes.ownership import Claim, Claims, subtrees
from jobtrack.linux import open_files, procfs, programs
from jobtrack.linux.procfs import Identity, Moment
from jobtrack.linux.signals import EarlierSignal

_INPUT, _OUTPUT, _ERRORS = 0, 1, 2


class OwnCleanUp:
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


def log_filters_among(claims: Sequence[Claim], is_cleaning_up: Callable[[Claim], bool]) -> Collection[int]:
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
    outputs: set[str] = set()
    while filters:
        found |= filters
        outputs |= {open_files.pipe_at(claim.process, _OUTPUT) for claim in claims if claim.process.pid in filters}
        children = {claim.process.pid for claim in claims if claim.process.parent in filters}
        next_in_line = {pid for pid, pipe in inputs.items() if pipe in outputs}
        filters = (children | next_in_line) - found
    return found
