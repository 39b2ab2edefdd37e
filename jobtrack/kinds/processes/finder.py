"""Keeps up with the processes of some runs over the course of one reap."""

import os
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial

from jobtrack import ci
from jobtrack.base import helper_process, log
from jobtrack.base.clock import Deadline
from jobtrack.kinds.processes import objections, orphans, ownership
from jobtrack.kinds.processes.objections import PassedOver
from jobtrack.kinds.processes.ownership import Claim, Details, Exemptions, RunIndex, Shared, Trace, Verdict
from jobtrack.kinds.processes.sender import Catch, Sender, chase
from jobtrack.kinds.processes.sharing import Sharing
from jobtrack.kinds.slurm.recorded import spared_allocations
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Spared
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import mark, open_files, procfs, programs, scan, signals
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import Scan, Scanner, SeenProcess
from jobtrack.reap.interface import Request
from jobtrack.resources import shm

# On a busy machine no scan is steady. Then this many empty ones, each with an empty chase, count as proof.
_QUIET_ROUNDS = 3
_QUIET_ROUNDS_AFTER_A_FORK_LOOP = 30
_CHASE_SECONDS = 0.006
_MAY_START_FOR_OTHERS = (Verdict.SHARED, Verdict.IN_USE, Verdict.OPTED_OUT, Verdict.DOUBTFUL)


class Finder:
    def __init__(
        self,
        request: Request,
        sender: Sender,
        on_found: Callable[[Sequence[Claim]], None],
        record: Callable[[Sequence[Entry]], None],
    ) -> None:
        """`on_found` gets each process once, before any signal goes to it. `record` adds to the ledger."""
        self.index = RunIndex(())
        options = request.options
        sudo_for = request.view.uid if options.sudo else None
        self.exemptions = Exemptions(shared_daemons=options.shared_daemons, sudo_for=sudo_for)
        # Every process that was ever found, as it was last seen, and those that were there at the last scan.
        self.claims: dict[Identity, Claim] = {}
        self.present: dict[int, Claim] = {}
        self.anchors: dict[int, Claim] = {}
        # What each had open when it was found.
        self.files: dict[Identity, OpenFiles] = {}
        self.last_scan = Scan({}, calm=True, steady=True, listed=())
        # Something of a run was seen to fork and exit faster than a scan can list it.
        self.sees_fork_loop = False
        self._request = request
        self._strangers = PassedOver()
        self._sender = sender
        self._on_found = on_found
        self._quiet_rounds = _QUIET_ROUNDS
        self._scanner: Scanner | None = None
        self._bystanders = procfs.own_lineage()
        self._owned_before: dict[Identity, Trace] = {}
        self._record = record
        self._shared = Shared()
        self._known_daemons: set[Identity] = set()

    def follow(
        self, runs: Sequence[Run], ledger: Ledger, released_jobs: Collection[str], stopped_containers: Collection[str]
    ) -> None:
        """Says whose processes the next scans look for."""
        visibilities = {run: self._request.view.visibility(run) for run in runs}
        here = [run for run, sight in visibilities.items() if sight is Visibility.HERE]
        # Without a root the place is only that of someone who joined the run, so its mark is looked for in any case.
        elsewhere = [
            run
            for run, sight in visibilities.items()
            if sight is not Visibility.HERE and (sight.searchable or not run.root)
        ]
        self.index = RunIndex(here, elsewhere)
        self._ledger = ledger
        all_runs = [*ledger.runs.values(), *runs]
        users = {run.uid for run in runs}
        self._guards = {guard for run in all_runs if run.uid in users for guard in run.guards}
        self.exemptions = self.exemptions._replace(
            spared={(run.uid, spared.process) for run in all_runs for spared in run.all(Spared) if spared.process},
            spared_jobs=spared_allocations(all_runs),
            released_jobs=released_jobs,
            stopped_containers=stopped_containers,
        )
        self._spared_starters = _spared_that_may_have_children(here)
        self._renew_scanner()

    def _renew_scanner(self) -> None:
        """If it passes over processes that may be those of a run which has just been added."""
        oldest = self.index.oldest
        if oldest is None or (self._scanner and self._scanner.oldest <= oldest):
            return
        by_job = any(run.origin is Origin.SLURM_JOB for run in self.index.runs)
        self._scanner = Scanner(oldest, with_environment=by_job)

    def scan(self) -> list[Claim]:
        """Returns the targets: the processes that may be signalled, and have not had their SIGKILL."""
        if not self._scanner:
            return []
        self.last_scan = self._scanner.scan(refresh={*self.present, *self.anchors}, anchors=self.index.anchors)
        seen = {pid: one for pid, one in self.last_scan.processes.items() if one.process.identity not in self._guards}
        traces = ownership.trace(self.index, seen, self._owned_before, os.getpid(), helper_process.pids())
        if log.is_verbose():
            known = {os.getpid(), *helper_process.pids(), *traces}
            self._strangers.tell(self.last_scan, [one for pid, one in seen.items() if pid not in known])
        details = {pid: found for pid in traces if (found := self._details(seen[pid], traces))}
        if len(details) < len(traces):  # One has exited since the scan, and may have forked first.
            self.last_scan = self.last_scan._replace(steady=False)
        new = [pid for pid in details if seen[pid].process.identity not in self.files]
        judge = partial(self._judge, traces, seen, details)
        unexamined = [*new, *self._left_by_another_reap(details.keys() - new)]
        claims = self._examine(unexamined, traces, judge) if unexamined else judge()
        self.anchors = {pid: claim for pid, claim in claims.items() if claim.verdict is Verdict.ANCHOR}
        self.present = {pid: claim for pid, claim in claims.items() if pid not in self.anchors}
        for claim in self.present.values():
            self._remember(claim)
        if new:
            self._on_found([self.present[pid] for pid in new if pid in self.present])
        self._sender.note_parents(one.process.parent for one in seen.values())
        return [
            claim
            for claim in self.present.values()
            if claim.verdict is Verdict.OWNED and self._sender.has_more_for(claim)
        ]

    def _left_by_another_reap(self, pids: Iterable[int]) -> list[int]:
        """Daemons that the ledger has come to name since they were examined. They may be due now, or still in use."""
        named = {daemon.process for run in self.index.runs for daemon in run.daemons}
        late = named - self._known_daemons - self._shared.daemons.keys()
        self._known_daemons = named
        return [pid for pid in pids if self.last_scan.processes[pid].process.identity in late] if late else []

    def _examine(
        self, new: Sequence[int], traces: Mapping[int, Trace], judge: Callable[[], dict[int, Claim]]
    ) -> dict[int, Claim]:
        """Looks for others who have a claim on these processes, or depend on them. Then it judges all."""
        seen = self.last_scan.processes
        processes = [seen[pid].process for pid in new]
        with_segments = shm.any_exist()
        self.files |= {process.identity: open_files.of(process, with_segments=with_segments) for process in processes}
        self._bystanders |= objections.own_pipeline(processes)
        of_other_runs = (pid for pid in new if seen[pid].run and not self.index.named(seen[pid].run))
        if foreign := [(seen[pid], traces[pid]) for pid in of_other_runs]:
            self._shared.claimed.update(objections.claims_on(foreign, seen, self._ledger, self._request.view))
        claims = judge()
        has_sockets = any(self.files[process.identity].sockets for process in processes)
        if not has_sockets and all(claim.verdict in (Verdict.OWNED, Verdict.ANCHOR) for claim in claims.values()):
            return claims
        self._sharing.examine(new, claims, judge, self._ledger, self.index.runs)
        return judge()

    @cached_property
    def _sharing(self) -> "Sharing":
        return Sharing(self._request, self.files, self._shared, self._record)

    def _judge(
        self, traces: Mapping[int, Trace], seen: Mapping[int, SeenProcess], details: Mapping[int, Details]
    ) -> dict[int, Claim]:
        runs = self.index.runs
        daemons = [(run, daemon) for run in runs for daemon in run.daemons]
        daemons += self._shared.daemons.values()
        exemptions = self.exemptions._replace(
            bystanders=self._bystanders,
            trusted=self._owned_before,
            claimed=self._shared.claimed,
            unshared=self._shared.unreachable | {daemon.process for _, daemon in daemons if daemon.in_use},
            starters=orphans.starters(daemons, self._spared_starters, self.exemptions.shared_daemons, self.last_scan),
        )
        return ownership.judge(traces, seen, details, exemptions)

    def _details(self, seen: SeenProcess, traces: Mapping[int, Trace]) -> Details | None:
        """Memory is read again only after an exec, and never after a signal: in a dying process that can block."""
        process, before = seen.process, self.claims.get(seen.process.identity)
        if before and process.identity in self._sender.last_signal:
            return before.details
        needs_environment = self._needs_environment(process, traces)
        if before and before.process.name == process.name and (before.details.environ or not needs_environment):
            return before.details
        return ownership.details_of(seen, with_environment=needs_environment)

    def _needs_environment(self, process: Process, traces: Mapping[int, Trace]) -> bool:
        """It may have opted out, or be from a window of tmux or screen."""
        run, parent = traces[process.pid].run, self.last_scan.processes.get(process.parent)
        if ci.system_of(run.ci).opt_outs:
            return True
        if process.session == run.opened.session or process.identity in self._owned_before:
            return False
        if not parent or process.parent not in traces:
            return True
        is_anchor = parent.tag == mark.ANCHOR or parent.process.identity == run.opened.anchor
        return is_anchor or parent.process.name.startswith(programs.MULTIPLEXERS)

    def _remember(self, claim: Claim) -> None:
        self.claims[claim.process.identity] = claim
        if claim.is_to_be_ended:
            self._owned_before[claim.process.identity] = claim.trace

    def targets(self, deadline: Deadline, *, stop_fork_loops: bool = True) -> list[Claim]:
        """Empty only once that is proved, or when time ran out with a fork loop at large."""
        quiet_rounds, catch = 0, Catch()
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
            catch = chase(self._is_newborn_target, self.last_scan.listed, _CHASE_SECONDS, stop_fork_loops)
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
        has_daemon = any(claim.verdict in _MAY_START_FOR_OTHERS for claim in staying.values())
        return has_daemon or not process or process.parent in staying

    def _is_dying(self, claim: Claim) -> bool:
        return claim.process.identity in self._sender.killed_at


def _spared_that_may_have_children(runs: Iterable[Run]) -> list[tuple[Run, Identity]]:
    """One that lives and has never collected a child has made no orphan."""
    spared = ((run, record.process) for run in runs for record in run.all(Spared) if record.process)
    return [(run, one) for run, one in spared if not procfs.living(one) or procfs.has_collected_a_child(one.pid)]
