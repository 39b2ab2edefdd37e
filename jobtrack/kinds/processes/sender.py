"""Sends the signals of one reap, and remembers them."""

import contextlib
import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jobtrack.base import clock, log
from jobtrack.kinds.interface import Request
from jobtrack.kinds.processes.ownership import Claim, Verdict
from jobtrack.ledger.run import Origin
from jobtrack.linux import mark, signals
from jobtrack.linux.procfs import Identity


class Sender:
    def __init__(self, request: Request) -> None:
        self.last_signal: dict[Identity, signal.Signals] = {}
        self.killed_at: dict[Identity, float] = {}
        # With the reason.
        self.refused: dict[Identity, str] = {}
        self._request = request
        self._parents: set[int] = set()
        self._held_back: set[Identity] = set()

    def note_parents(self, pids: Iterable[int]) -> None:
        """Those that have a living child, as of the latest scan."""
        self._parents = set(pids)

    def waits_for_its_child(self, claim: Claim) -> bool:
        """A sudo whose time is up. SIGKILL would orphan its child, which nothing else may tie to the run."""
        return claim.process.identity in self._held_back and claim.process.pid in self._parents

    def has_more_for(self, claim: Claim) -> bool:
        """Whether another signal could make a difference."""
        identity = claim.process.identity
        return identity not in self.killed_at and identity not in self.refused and not self.waits_for_its_child(claim)

    def ask(self, claims: Sequence[Claim], signum: signal.Signals) -> None:
        """A stopped process acts on a signal that it can catch only once it continues."""
        self._send(claims, signum, and_continue=True)

    def resume(self, claims: Sequence[Claim]) -> None:
        """For those that are to finish by themselves. It counts as no signal."""
        for claim in claims:
            if claim.verdict is Verdict.OWNED:
                with contextlib.suppress(PermissionError):
                    signals.send(claim.process.identity, signal.SIGCONT)

    def stop(self, claims: Sequence[Claim]) -> None:
        """When sudo's child stops, sudo stops its own process group, which may be the job's."""
        sudos = {claim.process.pid for claim in claims if _is_sudo(claim)}
        own = (claim for claim in claims if claim.details.uid == claim.trace.run.uid)
        self._send([claim for claim in own if not sudos & {claim.process.pid, claim.process.parent}], signal.SIGSTOP)

    def kill(self, claims: Sequence[Claim]) -> None:
        """A sudo is killed only once a later scan has found it without a child. It passes SIGTERM on."""
        sudos = [claim for claim in claims if _is_sudo(claim) and claim.process.identity not in self._held_back]
        self.ask([claim for claim in sudos if claim.process.identity not in self.last_signal], signal.SIGTERM)
        self._held_back.update(claim.process.identity for claim in sudos)
        self._send([claim for claim in claims if claim not in sudos], signal.SIGKILL)

    def _send(self, claims: Sequence[Claim], signum: signal.Signals, *, and_continue: bool = False) -> None:
        denied = []
        for claim in claims:
            tag, _ = mark.read(claim.process.pid)  # It may have been spared since the scan.
            if tag == mark.SPARED and claim.trace.run.origin is not Origin.NAMED_PID:
                continue
            try:
                if signals.send(claim.process.identity, *((signum, signal.SIGCONT) if and_continue else (signum,))):
                    self._note(claim, signum)
            except PermissionError:
                denied.append(claim)
        if denied and self._request.options.sudo:
            self._send_through_sudo(denied, signum)
        else:
            self.refused |= {claim.process.identity: "it may not be signalled by this user" for claim in denied}

    def _send_through_sudo(self, claims: Sequence[Claim], signum: signal.Signals) -> None:
        from jobtrack.kinds.processes import sudo

        by_user = defaultdict(list)
        for claim in claims:
            by_user[claim.details.uid].append(claim)
        for uid, its_claims in by_user.items():
            identities = [claim.process.identity for claim in its_claims]
            if failure := sudo.send(identities, uid, signum, self._request.deadline):
                self.refused |= dict.fromkeys(identities, f"runs as another user, and sudo did not end it: {failure}")
            else:
                for claim in its_claims:
                    self._note(claim, signum)

    def _note(self, claim: Claim, signum: signal.Signals) -> None:
        log.trace(f"sent {signum.name} to pid {claim.process.pid}")
        self.last_signal[claim.process.identity] = signum
        if signum == signal.SIGKILL:
            self.killed_at[claim.process.identity] = clock.monotonic()


def _is_sudo(claim: Claim) -> bool:
    return claim.process.name == "sudo"
