"""Ends processes: asks first, then forces."""

import signal
from collections.abc import Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.kinds.processes.sender import Sender
from jobtrack.linux import programs, signals
from jobtrack.linux.procfs import Identity

# After this long under SIGKILL a process no longer holds up the other kinds. Later looks still wait for it.
_KILL_TIMEOUT = 1.0
_RESOURCE_TRACKER_TIMEOUT = 1.0
# During the grace, a scan this often finds what a process starts instead of ending.
_RESCAN_INTERVAL = 1.0


class Ending:
    def __init__(self, finder: Finder, sender: Sender) -> None:
        self._finder = finder
        self._sender = sender

    def ask_to_stop(self, targets: list[Claim], grace: Deadline) -> list[Claim]:
        """Returns what is still there when the grace is over, or nothing as soon as all that it asked are gone."""
        pytests = [] if grace.over else self._pytests_among(targets)
        if pytests:
            # On SIGINT pytest runs its teardown and writes its JUnit file. On SIGTERM it does neither.
            self._sender.ask(pytests, signal.SIGINT)
            self._wait_for(pytests, grace.within(grace.left / 2))
            targets = self._finder.targets(grace)
        while targets and not grace.over:
            sent = self._sender.last_signal
            self._sender.ask(
                [one for one in targets if sent.get(one.process.identity) != signal.SIGTERM], signal.SIGTERM
            )
            if self._wait_for(targets, grace.within(_RESCAN_INTERVAL)):
                return []
            targets = self._finder.targets(grace)
        return targets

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
        """Stop, kill, scan again, until all that is found has had its SIGKILL."""
        while targets:
            trackers = [claim for claim in targets if _is_resource_tracker(claim)]
            if len(trackers) == len(targets):
                self._wait_for(trackers, deadline.within(_RESOURCE_TRACKER_TIMEOUT))
            else:
                targets = self._freeze(targets, deadline)
            self._sender.kill(targets)
            self._wait_for(targets, deadline.within(_KILL_TIMEOUT, at_least=0.2))
            if deadline.over and not trackers:
                return
            targets = self._finder.targets(deadline)

    def _freeze(self, targets: Sequence[Claim], deadline: Deadline) -> list[Claim]:
        """Stops all but the resource trackers, so that none starts another when its neighbour dies."""
        frozen: dict[Identity, Claim] = {}
        while True:
            new = [
                claim for claim in targets if claim.process.identity not in frozen and not _is_resource_tracker(claim)
            ]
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


def _is_resource_tracker(claim: Claim) -> bool:
    """Python's resource tracker removes its clients' segments and exits, once they are dead. So it goes last."""
    return programs.is_resource_tracker(claim.details.argv)
