"""Ends processes: asks first, then forces."""

import signal
from collections.abc import Sequence

from jobtrack.base.clock import Deadline
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.own_clean_up import OwnCleanUp, log_filters_among, without_janitors
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.kinds.processes.sender import Sender
from jobtrack.linux import programs, signals
from jobtrack.linux.procfs import Identity

# After this long under SIGKILL a process no longer holds up the other kinds. Later looks still wait for it.
_KILL_TIMEOUT = 1.0
# From the death of a janitor's last client. torch_shm_manager waits 2 s for a new one before it starts its work.
JANITOR_TIMEOUT = 5.0
# mpirun needs a second or two to clean up after its ranks.
_MPIRUN_TIMEOUT = 5.0
# During the grace, a scan this often finds what was born too late for the one before.
_RESCAN_INTERVAL = 1.0


class Ending:
    def __init__(self, finder: Finder, sender: Sender, own_clean_up: OwnCleanUp) -> None:
        self._own_clean_up = own_clean_up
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
        filters = log_filters_among(clients, self._own_clean_up.includes)
        if not ranks_first.over:
            workers = [one for one in workers if not programs.is_mpirun(one.process.name)]
        unasked = (one for one in workers if self._sender.last_signal.get(one.process.identity) != signal.SIGTERM)
        return [one for one in unasked if one.process.pid not in filters]

    def _start_teardown(self, targets: Sequence[Claim]) -> list[Claim]:
        """Returns those that get a head start, in which they can stop the other processes in their own way."""
        at_work = self._own_clean_up.find_already_at_work(self._finder.present)
        pytests = self._pytests_among(self._without_own_clean_up(targets))
        # On SIGINT pytest runs its teardown and writes its JUnit file. On SIGTERM it does neither.
        self._ask(pytests, signal.SIGINT)
        return [*pytests, *(claim for claim in at_work if claim in targets)]

    def _without_own_clean_up(self, targets: Sequence[Claim]) -> list[Claim]:
        # The search for fork loops may have stopped a command as it was born.
        self._sender.resume(self._own_clean_up.find_new_commands(self._finder.present))
        return [claim for claim in targets if not self._own_clean_up.includes(claim)]

    def _ask(self, claims: Sequence[Claim], signum: signal.Signals) -> None:
        self._own_clean_up.note_asking(claims)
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
