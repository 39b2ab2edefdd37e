"""Keeps up with the processes of some runs over the course of one reap."""

import os
import signal
from collections.abc import Callable, Sequence

from jobtrack.base import helper_process
from jobtrack.base.deadline import Deadline
from jobtrack.kinds.processes import bystanders, fork_loops, ownership
from jobtrack.kinds.processes.ownership import Claim, Exemptions, RunIndex, Trace, Verdict
from jobtrack.ledger.run import Origin
from jobtrack.linux import mark, procfs, scan, signals
from jobtrack.linux.procfs import Identity
from jobtrack.linux.scan import Details, Scan, Scanner

# On a busy machine no scan is steady. Then this many empty ones, each with an empty chase, count as proof.
_QUIET_ROUNDS = 3
_QUIET_ROUNDS_AFTER_A_SIGHTING = 30
_CHASE_SECONDS = 0.006


class Finder:
    def __init__(self, rules: Exemptions, on_found: Callable[[Sequence[Claim]], None], *, dry_run: bool) -> None:
        """`on_found` gets each process once, before any signal goes to it."""
        self.rules = rules
        self.sought = RunIndex(())
        # Every process that was ever found, as it was last seen, and those that were there at the last look.
        self.claims: dict[Identity, Claim] = {}
        self.present: dict[int, Claim] = {}
        self.signalled: dict[Identity, int] = {}
        self.refused: set[Identity] = set()
        # False while something of a run is known to fork faster than it can be caught.
        self.certain = True
        self.last_scan = Scan({}, True, ())
        self._quiet_rounds = _QUIET_ROUNDS
        self._on_found = on_found
        self._dry_run = dry_run
        self._scanner: Scanner | None = None
        self._bystanders = bystanders.ancestors()
        self._known: dict[Identity, Trace] = {}
        self._trusted: set[Identity] = set()

    def seek(self, sought: RunIndex) -> None:
        self.sought = sought
        oldest = min((run.root.start for run in sought.runs if run.root), default=None)
        if oldest is not None and not (self._scanner and self._scanner.oldest <= oldest):
            by_job = any(run.origin is Origin.SLURM_JOB for run in sought.runs)
            self._scanner = Scanner(oldest, with_environment=by_job)
        tag, own = mark.read(0)
        if tag == mark.RUN and sought.named(own):
            mark.write(0, mark.SPARED, mark.NO_RUN)  # For the sake of its helpers, and against a second reaper.

    def look(self) -> list[Claim]:
        """One scan. Returns what may be signalled."""
        if not self._scanner:
            return []
        self.last_scan = self._scanner.scan(refresh=self.present)
        sightings = self.last_scan.sightings
        traces = ownership.trace(self.sought, sightings, self._known, os.getpid(), helper_process.pids())
        details = {pid: found for pid in traces if (found := self._details(sightings[pid]))}
        new = [sightings[pid].process for pid in details if sightings[pid].process.identity not in self.claims]
        self._bystanders |= bystanders.pipeline(new)
        rules = self.rules._replace(bystanders=self._bystanders, trusted=self._trusted)
        self.present = ownership.judge(traces, sightings, details, rules)
        for claim in self.present.values():
            self._remember(claim, sightings[claim.process.pid].tag)
        if new:
            self._on_found([self.present[process.pid] for process in new])
        owned = (claim for claim in self.present.values() if claim.verdict is Verdict.OWNED)
        return [claim for claim in owned if claim.process.identity not in self.refused]

    def _details(self, sighting: scan.SeenProcess) -> Details | None:
        before = self.claims.get(sighting.process.identity)
        # Memory is not read again: once a process is dying, that can block.
        if before and (before.process.name == sighting.process.name or before.process.identity in self.signalled):
            return before.details
        return scan.details_of(sighting)

    def _remember(self, claim: Claim, tag: int) -> None:
        identity = claim.process.identity
        self.claims[identity] = claim
        if claim.verdict in (Verdict.OWNED, Verdict.FOLLOWS_JOB):
            self._known[identity] = claim.trace
            self._trusted.add(identity)
        elif claim.verdict is Verdict.SHARED and tag in (0, mark.RUN) and not self._dry_run:
            run = claim.trace.run
            if run.origin is Origin.JOURNAL and claim.details.uid == run.uid and procfs.living(identity):
                mark.write(identity.pid, mark.SHARED, run.id)

    def targets(self, deadline: Deadline) -> list[Claim]:
        """What may be signalled. Empty only once that is proved, or when time ran out."""
        quiet, catch = 0, fork_loops.Catch()
        while True:
            found = self.look()
            if catch.stopped and all(claim.process.identity != catch.stopped for claim in found):
                signals.send(catch.stopped, signal.SIGCONT)
            if found or quiet >= self._quiet_rounds or self.last_scan.steady:
                self.certain = True
                return found
            if catch.seen and deadline.over:
                self.certain = False
                return []
            catch = fork_loops.chase(
                self._is_newborn_target, self.last_scan.listed, _CHASE_SECONDS, stop=not self._dry_run
            )
            quiet = 0 if catch.seen else quiet + 1
            if catch.seen:
                self._quiet_rounds = _QUIET_ROUNDS_AFTER_A_SIGHTING

    def _is_newborn_target(self, pid: int) -> bool:
        """A quick and cautious form of the ownership decision, for the chase."""
        tag, run_id = mark.read(pid)
        if not tag and any(not run.opened.marked for run in self.sought.runs) and (process := procfs.process(pid)):
            traced = self.sought.evidence(scan.sighting_of(process))
            run = traced.run if traced and not traced.job and pid not in helper_process.pids() else None
        else:
            run = self.sought.named(run_id) if tag == mark.RUN else None
        if run and self.present:  # All that is left is not to be signalled, and neither is what it starts.
            process = procfs.process(pid)
            exempt = any(claim.verdict is Verdict.SHARED for claim in self.present.values())
            if exempt or not process or process.parent in self.present:
                return False
        try:
            return run is not None and os.stat(f"/proc/{pid}").st_uid == run.uid
        except OSError:
            return run is not None and run.uid == os.getuid()

    def send(self, claim: Claim, *signums: int) -> None:
        identity = claim.process.identity
        try:
            # It may have been spared since the scan.
            spared = claim.trace.run.origin is not Origin.NAMED_PID and mark.read(identity.pid)[0] == mark.SPARED
            if not spared and signals.send(identity, *signums):
                self.signalled[identity] = signums[0]
        except PermissionError:
            self.refused.add(identity)
