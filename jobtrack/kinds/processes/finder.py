"""Keeps up with the processes of some runs over the course of one reap."""

import os
import signal
from collections.abc import Callable, Collection, Sequence

from jobtrack.base import helper_process
from jobtrack.base.deadline import Deadline
from jobtrack.kinds.interface import Request
from jobtrack.kinds.processes import bystanders, fork_loops, ownership
from jobtrack.kinds.processes.ownership import Claim, Exemptions, RunIndex, Trace, Verdict
from jobtrack.kinds.processes.sender import Sender
from jobtrack.ledger import spared_jobs
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Spared
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import mark, procfs, scan, signals
from jobtrack.linux.place import Sight
from jobtrack.linux.procfs import Identity
from jobtrack.linux.scan import Details, Scan, Scanner, SeenProcess

# On a busy machine no scan is steady. Then this many empty ones, each with an empty chase, count as proof.
_QUIET_ROUNDS = 3
_QUIET_ROUNDS_AFTER_A_FORK_LOOP = 30
_CHASE_SECONDS = 0.006


class Finder:
    def __init__(self, request: Request, sender: Sender, on_found: Callable[[Sequence[Claim]], None]) -> None:
        """`on_found` gets each process once, before any signal goes to it."""
        self.index = RunIndex(())
        self.exemptions = Exemptions(shared_daemons=request.options.shared_daemons)
        # Every process that was ever found, as it was last seen, and those that were there at the last scan.
        self.claims: dict[Identity, Claim] = {}
        self.present: dict[int, Claim] = {}
        self.last_scan = Scan({}, calm=True, steady=True, listed=())
        # Something of a run was seen to fork and exit faster than a scan can list it.
        self.sees_fork_loop = False
        self._request = request
        self._sender = sender
        self._on_found = on_found
        self._quiet_rounds = _QUIET_ROUNDS
        self._scanner: Scanner | None = None
        self._bystanders = procfs.own_lineage()
        self._owned_before: dict[Identity, Trace] = {}

    def follow(self, runs: Sequence[Run], ledger: Ledger, released_jobs: Collection[str]) -> None:
        """Says whose processes the next scans look for."""
        sights = {run: self._request.view.sight(run) for run in runs}
        here = [run for run, sight in sights.items() if sight is Sight.HERE]
        in_other_namespaces = [run for run, sight in sights.items() if sight.searchable and sight is not Sight.HERE]
        self.index = RunIndex(here, in_other_namespaces)
        all_runs = [*ledger.runs.values(), *runs]
        self.exemptions = self.exemptions._replace(
            spared={(run.uid, spared.process) for run in all_runs for spared in run.all(Spared) if spared.process},
            spared_jobs=spared_jobs.allocations(all_runs),
            released_jobs=released_jobs,
        )
        oldest = min((run.root.start for run in self.index.runs if run.root), default=None)
        if oldest is not None and (self._scanner is None or oldest < self._scanner.oldest):
            by_job = any(run.origin is Origin.SLURM_JOB for run in self.index.runs)
            self._scanner = Scanner(oldest, with_environment=by_job)

    def scan(self) -> list[Claim]:
        """Returns the targets: the processes that may be signalled, and have not had their SIGKILL."""
        if not self._scanner:
            return []
        self.last_scan = self._scanner.scan(refresh=self.present)
        seen = self.last_scan.processes
        traces = ownership.trace(self.index, seen, self._owned_before, os.getpid(), helper_process.pids())
        details = {pid: found for pid in traces if (found := self._details(seen[pid]))}
        new = [seen[pid].process for pid in details if seen[pid].process.identity not in self.claims]
        self._bystanders |= bystanders.pipeline(new)
        exemptions = self.exemptions._replace(bystanders=self._bystanders, trusted=self._owned_before)
        self.present = ownership.judge(traces, seen, details, exemptions)
        for pid, claim in self.present.items():
            self._remember(claim, seen[pid].tag)
        if new:
            self._on_found([self.present[process.pid] for process in new])
        owned = [claim for claim in self.present.values() if claim.verdict is Verdict.OWNED]
        return [claim for claim in owned if self._sender.has_more_for(claim.process.identity)]

    def _details(self, seen: SeenProcess) -> Details | None:
        """Memory is read again only after an exec, and never after a signal: in a dying process that can block."""
        identity = seen.process.identity
        before = self.claims.get(identity)
        if before and (before.process.name == seen.process.name or identity in self._sender.last_signal):
            return before.details
        return scan.details_of(seen)

    def _remember(self, claim: Claim, tag: int) -> None:
        self.claims[claim.process.identity] = claim
        if claim.is_to_be_ended:
            self._owned_before[claim.process.identity] = claim.trace
        elif claim.verdict is Verdict.SHARED and tag in (mark.NONE, mark.RUN) and not self._request.options.dry_run:
            _mark_as_shared(claim)

    def targets(self, deadline: Deadline, *, stop_fork_loops: bool = True) -> list[Claim]:
        """Empty only once that is proved, or when time ran out with a fork loop at large."""
        quiet_rounds, catch = 0, fork_loops.Catch()
        found = self.scan()
        if not found and self.last_scan.calm and not self.last_scan.steady:
            found = self.scan()  # On an idle machine the second is steady, and much quicker than a chase.
        while True:
            if catch.stopped and all(claim.process.identity != catch.stopped for claim in found):
                signals.send(catch.stopped, signal.SIGCONT)
            if found or self.last_scan.steady or quiet_rounds >= self._quiet_rounds:
                self.sees_fork_loop = False
                return found
            if catch.seen and deadline.over:
                self.sees_fork_loop = True
                return []
            catch = fork_loops.chase(self._is_newborn_target, self.last_scan.listed, _CHASE_SECONDS, stop_fork_loops)
            quiet_rounds = 0 if catch.seen else quiet_rounds + 1
            if catch.seen:
                self._quiet_rounds = _QUIET_ROUNDS_AFTER_A_FORK_LOOP
            found = self.scan()

    def _is_newborn_target(self, pid: int) -> bool:
        """A quick and cautious form of the ownership decision, for the chase."""
        run = self._run_of_newborn(pid)
        if run is None or self._may_come_from_one_that_stays(pid):
            return False
        try:
            return os.stat(f"/proc/{pid}").st_uid == run.uid
        except OSError:
            return run.uid == os.getuid()

    def _run_of_newborn(self, pid: int) -> Run | None:
        tag, run_id = mark.read(pid)
        if tag:
            return self.index.named(run_id) if tag == mark.RUN else None
        if all(run.opened.marked for run in self.index.runs) or not (process := procfs.process(pid)):
            return None
        trace = self.index.evidence(scan.look_at(process))
        return trace.run if trace and not trace.job and pid not in helper_process.pids() else None

    def _may_come_from_one_that_stays(self, pid: int) -> bool:
        """During a chase, no process that is still present is to be signalled. Neither is what it starts."""
        staying = {other: claim for other, claim in self.present.items() if not self._is_dying(claim)}
        if not staying:
            return False
        process = procfs.process(pid)
        has_daemon = any(claim.verdict is Verdict.SHARED for claim in staying.values())
        return has_daemon or not process or process.parent in staying

    def _is_dying(self, claim: Claim) -> bool:
        return claim.process.identity in self._sender.killed_at


def _mark_as_shared(daemon: Claim) -> None:
    """From now on, what the daemon starts for others does not carry the run's mark."""
    run = daemon.trace.run
    if run.origin is Origin.JOURNAL and daemon.details.uid == run.uid and procfs.living(daemon.process.identity):
        mark.write(daemon.process.pid, mark.SHARED, run.id)
