"""Sends the signals of one reap, and remembers them."""

import signal

from jobtrack.base import clock
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.ledger.run import Origin
from jobtrack.linux import mark, signals
from jobtrack.linux.procfs import Identity


class Sender:
    def __init__(self) -> None:
        self.last_signal: dict[Identity, signal.Signals] = {}
        self.killed_at: dict[Identity, float] = {}
        self.refused: set[Identity] = set()

    def has_more_for(self, identity: Identity) -> bool:
        """Whether another signal could make a difference."""
        return identity not in self.killed_at and identity not in self.refused

    def send(self, claim: Claim, signum: signal.Signals, *, and_continue: bool = False) -> None:
        """A stopped process acts on a signal that it can catch only once it continues."""
        identity = claim.process.identity
        tag, _ = mark.read(identity.pid)  # It may have been spared since the scan.
        if tag == mark.SPARED and claim.trace.run.origin is not Origin.NAMED_PID:
            return
        try:
            if signals.send(identity, *((signum, signal.SIGCONT) if and_continue else (signum,))):
                self.last_signal[identity] = signum
                if signum == signal.SIGKILL:
                    self.killed_at[identity] = clock.monotonic()
        except PermissionError:
            self.refused.add(identity)
