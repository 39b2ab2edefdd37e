"""Sends every signal of a reap, and remembers them."""

import contextlib
import signal
import time
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from jobtrack.base import clock, helper_process, log, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.groups import grouped
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.ledger.run import Origin
from jobtrack.linux import mark, procfs, signals
from jobtrack.linux.procfs import Identity
from jobtrack.reap.interface import Request
from jobtrack.rules.permission import Permit

_SUDO_TIMEOUT = 10.0
# How many of the newest PIDs a chase looks at.
_LOOK_BACK = 128


class Sender:
    def __init__(self, request: Request) -> None:
        self.last_signal: dict[Identity, signal.Signals] = {}
        self.killed_at: dict[Identity, float] = {}
        # With the reason.
        self.refused: dict[Identity, str] = {}
        # The PIDs of those that have a living child, as of the latest scan.
        self.parents: set[int] = set()
        self._request = request
        self._waiting_sudos: set[Identity] = set()

    def waits_for_its_child(self, claim: Claim) -> bool:
        """A sudo whose time is up. SIGKILL would orphan its child, which nothing else may tie to the run."""
        return claim.process.identity in self._waiting_sudos and claim.process.pid in self.parents

    def has_more_for(self, claim: Claim) -> bool:
        """Whether another signal could make a difference."""
        identity = claim.process.identity
        return identity not in self.killed_at and identity not in self.refused and not self.waits_for_its_child(claim)

    def ask(self, claims: Sequence[Claim], signum: signal.Signals) -> None:
        """A stopped process acts on a signal that it can catch only once it continues."""
        self._send(claims, signum, signal.SIGCONT)

    def resume(self, claims: Sequence[Claim]) -> None:
        """For those that are to finish by themselves. It counts as no signal."""
        for claim in claims:
            if claim.is_due:
                with contextlib.suppress(PermissionError):
                    signals.send(claim.process.identity, signal.SIGCONT)

    def stop(self, claims: Sequence[Claim]) -> None:
        """When sudo's child stops, sudo stops its own process group, which may be the job's."""
        sudos = {claim.process.pid for claim in claims if _is_sudo(claim)}
        own = (claim for claim in claims if claim.details.uid == claim.trace.run.uid)
        self._send([claim for claim in own if not sudos & {claim.process.pid, claim.process.parent}], signal.SIGSTOP)

    def kill(self, claims: Sequence[Claim]) -> None:
        """A sudo is killed only once a later scan has found it without a child. It passes SIGTERM on."""
        sudos = [claim for claim in claims if _is_sudo(claim) and claim.process.identity not in self._waiting_sudos]
        self.ask([claim for claim in sudos if claim.process.identity not in self.last_signal], signal.SIGTERM)
        self._waiting_sudos.update(claim.process.identity for claim in sudos)
        self._send([claim for claim in claims if claim not in sudos], signal.SIGKILL)

    def _send(self, claims: Sequence[Claim], signum: signal.Signals, *then: signal.Signals) -> None:
        denied = []
        for claim in claims:
            assert isinstance(claim.decision, Permit)
            tag, _ = mark.read(claim.process.pid)  # It may have been spared since the scan.
            if tag == mark.SPARED and claim.trace.run.origin is not Origin.NAMED_PID:
                continue
            try:
                if signals.send(claim.process.identity, signum, *then):
                    self._note(claim, signum)
            except PermissionError:
                denied.append(claim)
        if denied and self._request.options.sudo:
            self._send_through_sudo(denied, signum)
        else:
            self.refused |= {claim.process.identity: "it may not be signalled by this user" for claim in denied}

    def _send_through_sudo(self, claims: Sequence[Claim], signum: signal.Signals) -> None:
        """So that sudoers decides. It asks for the rights of the processes' own user before those of root."""
        for uid, its_claims in grouped(claims, lambda claim: claim.details.uid).items():
            identities = [claim.process.identity for claim in its_claims]
            failure = _send_as(uid, identities, signum, self._request.deadline)
            if failure and uid != 0:
                failure = _send_as(0, identities, signum, self._request.deadline)
            if failure:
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


def _send_as(uid: int, processes: Sequence[Identity], signum: signal.Signals, deadline: Deadline) -> str:
    """Returns why it failed, or nothing. kill also fails if one has ended meanwhile, and is then tried on the rest."""
    living = list(filter(procfs.living, processes))
    while living:
        failure = _call_kill(uid, living, signum, deadline.within(_SUDO_TIMEOUT, at_least=1))
        before, living = living, list(filter(procfs.living, living))
        if not failure or living == before:
            return failure
    return ""


def _call_kill(uid: int, processes: Sequence[Identity], signum: signal.Signals, timeout: Deadline) -> str:
    user = ["-u", f"#{uid}"] if uid else []
    argv = ["sudo", "-n", *user, "kill", f"-{signum.name.removeprefix('SIG')}", *(str(one.pid) for one in processes)]
    try:
        sudo = helper_process.run_command(argv, timeout, cwd="/")
    except OSError as error:
        return f"cannot run sudo: {cause(error)}"
    return text.shortened(text.masked(sudo.complaint("sudo")), 200) if sudo.code else ""


class Catch(NamedTuple):
    seen: bool = False
    stopped: Identity | None = None


def chase(permit_for: Callable[[int], Permit | None], passed: Container[int], seconds: float, stop: bool) -> Catch:
    """Catches a process that keeps forking and exiting, and so is gone by the time a scan looks at its PID.

    It watches the kernel's PID counter, and stops a new process of the run within microseconds of its birth.
    The seconds are CPU time: on a loaded machine as many on the clock can pass without a single look.
    """
    seen, floor, end = False, 0, time.thread_time() + seconds
    while time.thread_time() < end:
        newest = procfs.last_pid()
        if not newest - _LOOK_BACK < floor <= newest:
            floor = newest - _LOOK_BACK
        for pid in range(newest, max(floor, 1), -1):
            if pid not in passed and permit_for(pid):
                seen = True
                if stop and (stopped := _stop(pid, permit_for)):
                    return Catch(True, stopped)
                break
        floor = newest - 2  # The counter moves a moment before the process shows.
    return Catch(seen)


def _stop(pid: int, permit_for: Callable[[int], Permit | None]) -> Identity | None:
    with signals.pidfd(pid) as fd, contextlib.suppress(ProcessLookupError, PermissionError):
        # Without a pidfd the number may be a thread's, and kill() would stop the process that has the thread.
        if permit_for(pid) and (fd is not None or ((status := procfs.status(pid)) and not status.is_thread)):
            signals.deliver(pid, fd, signal.SIGSTOP)
            if (process := procfs.process(pid)) and not process.dead:
                return process.identity
    return None
