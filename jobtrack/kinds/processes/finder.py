"""Keeps up with the processes of some runs over the course of one reap, and reads what `ownership` decides on."""

import os
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from jobtrack import ci
from jobtrack.base import helper_process, log, text
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import by_first
from jobtrack.kinds.containers.processes import monitor_of
from jobtrack.kinds.processes import ownership
from jobtrack.kinds.processes.ownership import Claim, Claims, Details, Exemptions, RunIndex, Trace
from jobtrack.kinds.processes.sender import Catch, Sender, chase
from jobtrack.kinds.processes.sharing import Sharing
from jobtrack.kinds.slurm.ids import number_in
from jobtrack.kinds.slurm.recorded import spared_allocations
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import label, mark, open_files, procfs, programs, scan, signals
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import Scan, Scanner, SeenProcess
from jobtrack.reap.interface import Request, Scene
from jobtrack.resources import shm
from jobtrack.results import Evidence, ItemKind
from jobtrack.rules.permission import Objection, Permit, decide
from jobtrack.table import CONTAINERS, SLURM_JOBS

# On a busy machine no scan is steady. Then this many empty ones, each with an empty chase, count as proof.
_QUIET_ROUNDS = 3
_QUIET_ROUNDS_AFTER_A_FORK_LOOP = 30
_CHASE_SECONDS = 0.006
_MAY_START_FOR_OTHERS = (ownership.SHARED, ownership.IN_USE, ownership.OPTED_OUT, ownership.DOUBTFUL)


class Finder:
    def __init__(
        self,
        request: Request,
        sender: Sender,
        on_found: Callable[[Sequence[Claim]], None],
        note: Callable[[Sequence[Entry]], None],
    ) -> None:
        """`on_found` gets each process before any signal goes to it. `note` gets what the ledger is to keep."""
        self.index = RunIndex(())
        self.exemptions = Exemptions()
        # Every process that was ever found, as it was last seen, and those that were there at the last scan.
        self.claims: dict[Identity, Claim] = {}
        self.present: dict[int, Claim] = {}
        self.anchors: dict[int, Claim] = {}
        # What each had open when it was examined. One that is not in here is examined by the next scan.
        self.files: dict[Identity, OpenFiles] = {}
        self.last_scan = Scan({}, calm=True, steady=True, listed=())
        # Something of a run was seen to fork and exit faster than a scan can list it.
        self.sees_fork_loop = False
        self._request = request
        self._sender = sender
        self._on_found = on_found
        self._quiet_rounds = _QUIET_ROUNDS
        self._scanner: Scanner | None = None
        self._around_the_reap = procfs.own_lineage()
        self._owned_before: dict[Identity, Trace] = {}
        self.sharing = Sharing(request, self.files, note)
        self._known_daemons: set[Identity] = set()
        self._logged: set[Identity] = set()
        named = [one for one in request.policy.only if not one.via]
        self._leaks = [
            *filter(None, (procfs.identity_of(int(one.id)) for one in named if one.kind == ItemKind.PROCESS))
        ]
        self._leaked_jobs = {number_in(one.id) for one in named if one.kind == ItemKind.JOB}

    def follow(self, scene: Scene) -> None:
        """Says whose processes the next scans look for."""
        self._scene = scene
        view, options = self._request.view, self._request.options
        here = [run for run in scene.runs if view.visibility(run) is Visibility.HERE]
        others = (run for run in scene.runs if view.visibility(run) is not Visibility.HERE)
        # Without a root the place is only that of someone who joined the run, so its mark is looked for in any case.
        self.index = RunIndex(here, [run for run in others if view.visibility(run).searchable or not run.root])
        all_runs = [*scene.ledger.runs.values(), *scene.runs]
        users = {run.uid for run in scene.runs}
        self._guards = {guard for run in all_runs if run.uid in users for guard in run.guards}
        self.exemptions = Exemptions(
            shared_daemons=options.shared_daemons,
            spared={(run.uid, spared) for run in all_runs for spared in run.spared_processes},
            spared_starters=_spared_that_may_have_children(here),
            spared_jobs=spared_allocations(all_runs),
            released_jobs=scene.hosts_gone(SLURM_JOBS),
            stopped_containers=scene.hosts_gone(CONTAINERS),
            sudo_for=view.uid if options.sudo else None,
        )
        # A daemon that another reap has left since it was examined may be due now, or still in use.
        named = {daemon.process for run in self.index.runs for daemon in run.daemons}
        for late in named - self._known_daemons - self.sharing.daemons.keys():
            self.files.pop(late, None)
        self._known_daemons = named
        # The scanner so far may pass over the processes of a run that has just been added.
        if self.index.oldest is not None and (not self._scanner or self.index.oldest < self._scanner.oldest):
            by_job = any(run.origin is Origin.SLURM_JOB for run in self.index.runs)
            self._scanner = Scanner(self.index.oldest, with_environment=by_job)

    def scan(self) -> list[Claim]:
        """Returns the targets: the processes that may be signalled, and have not had their SIGKILL."""
        if not self._scanner:
            return []
        self.last_scan = self._scanner.scan(refresh={*self.present, *self.anchors})
        seen = {pid: one for pid, one in self.last_scan.processes.items() if one.process.identity not in self._guards}
        traces = ownership.trace(self.index, seen, self._owned_before, os.getpid(), helper_process.pids())
        if self._request.policy.only:
            # What a spared process has started is to inherit that.
            tops = {*self._leaks, *self.claims, *(spared for _, spared in self.exemptions.spared)}
            traces = ownership.of_leaks(traces, seen, tops, self._leaked_jobs)
        elif log.is_verbose():
            self._log_passed_over(seen, traces)
        details = {pid: found for pid in traces if (found := self._details(seen[pid]))}
        if len(details) < len(traces):  # One has exited since the scan, and may have forked first.
            self.last_scan = self.last_scan._replace(steady=False)
        new = [pid for pid in details if seen[pid].process.identity not in self.files]
        claims = self._examine(new, traces, partial(self._judge, traces, seen, details))
        self.anchors = {pid: claim for pid, claim in claims.items() if claim.is_anchor}
        self.present = {pid: claim for pid, claim in claims.items() if pid not in self.anchors}
        for claim in self.present.values():
            self.claims[claim.process.identity] = claim
            if claim.is_to_be_ended:
                self._owned_before[claim.process.identity] = claim.trace
        if new:
            self._on_found([self.present[pid] for pid in new if pid in self.present])
        self._sender.parents = {one.process.parent for one in seen.values()}
        return [claim for claim in self.present.values() if claim.is_due and self._sender.has_more_for(claim)]

    def _log_passed_over(self, seen: Mapping[int, SeenProcess], traces: Collection[int]) -> None:
        """Each process only once."""
        known = {os.getpid(), *helper_process.pids(), *traces}
        for pid, one in seen.items():
            if pid not in known and one.process.identity not in self._logged:
                self._logged.add(one.process.identity)
                name = text.title(one.process.name)
                log.trace(f"processes: pid {pid} ({name}) is not the run's: {_why_not_the_runs(one)}")

    def _examine(self, new: Sequence[int], traces: Mapping[int, Trace], judge: Callable[[], Claims]) -> Claims:
        """Looks for others who have a claim on these processes, or depend on them. Then it judges all."""
        seen = self.last_scan.processes
        processes = [seen[pid].process for pid in new]
        with_segments = bool(new) and any(shm.all_files())
        self.files |= {process.identity: open_files.of(process, with_segments=with_segments) for process in processes}
        self._around_the_reap |= _own_pipeline(processes)
        foreign = [(seen[pid], traces[pid]) for pid in new if seen[pid].run and not self.index.named(seen[pid].run)]
        self.sharing.claimed |= _claims_on(foreign, seen, self._scene.ledger)
        return self.sharing.examine(new, judge, self._scene.ledger, self.index.runs)

    def _judge(
        self, traces: Mapping[int, Trace], seen: Mapping[int, SeenProcess], details: Mapping[int, Details]
    ) -> dict[int, Claim]:
        daemons = [(run, daemon) for run in self.index.runs for daemon in run.daemons]
        daemons += self.sharing.daemons.values()
        exemptions = self.exemptions._replace(
            around_the_reap=self._around_the_reap,
            trusted=self._owned_before,
            claimed=self.sharing.claimed,
            unshared=self.sharing.unreachable | {daemon.process for _, daemon in daemons if daemon.in_use},
            daemons=by_first((run.family, daemon) for run, daemon in daemons),
            born_before_the_runs=self.last_scan.too_old,
        )
        return ownership.judge(traces, seen, details, exemptions, self._request.policy)

    def _details(self, seen: SeenProcess) -> Details | None:
        """Memory is read again only after an exec, and never after a signal: in a dying process that can block."""
        process, before = seen.process, self.claims.get(seen.process.identity)
        if before and (process.identity in self._sender.last_signal or not self._may_have_changed(before, process)):
            return before.details
        return _read_details(seen)

    def _may_have_changed(self, before: Claim, now: Process) -> bool:
        """In the middle of an exec it has shown no environment. Once it is owned, only an opt-out there can count."""
        is_undecided = now.identity not in self._owned_before or bool(ci.system_of(before.trace.run.ci).opt_outs)
        return now.name != before.process.name or (is_undecided and not before.details.environ)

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
            catch = chase(self._permit_for_newborn, self.last_scan.listed, _CHASE_SECONDS, stop_fork_loops)
            quiet_rounds = 0 if catch.seen else quiet_rounds + 1
            if catch.seen:
                self._quiet_rounds = _QUIET_ROUNDS_AFTER_A_FORK_LOOP
            found = self.scan()

    def _permit_for_newborn(self, pid: int) -> Permit | None:
        """For the chase. It is quick, and so it objects to more than a scan would."""
        if not (run := self._run_of_newborn(pid)):
            return None
        try:
            uid = os.stat(f"/proc/{pid}").st_uid
        except OSError:
            uid = os.getuid()
        if uid != run.uid or self._may_have_exempt_parent(pid):
            return None
        decision = decide(ownership.finding_for(pid, Trace(run, Evidence.MARKED)), self._request.policy)
        return decision if isinstance(decision, Permit) else None

    def _run_of_newborn(self, pid: int) -> Run | None:
        tag, run_id = mark.read(pid)
        if tag:
            return self.index.named(run_id) if tag == mark.RUN else None
        if all(run.opened.marked for run in self.index.runs) or not (process := procfs.process(pid)):
            return None
        trace = self.index.evidence(scan.look_at(process))
        return trace.run if trace and not trace.job and pid not in helper_process.pids() else None

    def _may_have_exempt_parent(self, pid: int) -> bool:
        """During a chase, no process that is still present is to be signalled. Neither is what it starts."""
        killed = self._sender.killed_at
        staying = {other: claim for other, claim in self.present.items() if claim.process.identity not in killed}
        if not staying:
            return False
        process = procfs.process(pid)
        has_daemon = any(claim.objection in _MAY_START_FOR_OTHERS for claim in staying.values())
        return has_daemon or not process or process.parent in staying


def _read_details(seen: SeenProcess) -> Details | None:
    process = seen.process
    if not (status := procfs.status(process.pid)):
        return None
    its_label = label.read(process.pid, seen.label)
    # In this order: one that was in the middle of an exec then shows no environment, and is read again.
    environ, argv = procfs.environ(process), procfs.argv(process)
    monitor = monitor_of(process) if status.uid == os.geteuid() else None
    # One in the middle of an exec has no arguments either, but it has a program.
    is_exiting = not argv and not procfs.link(f"{procfs.directory(process)}/exe")
    return Details(
        uid=status.uid,
        argv=argv,
        ignores_interrupt=status.ignores(signal.SIGINT),
        label=its_label,
        environ=environ,
        monitors=monitor.container if monitor else "",
        test="" if its_label else label.test_in(environ.get(label.TEST_VARIABLE, "")),
        # Only its parent shows that it is a fork server, so that is asked while it lives.
        exits_by_itself=is_exiting or programs.is_fork_server(argv, lambda: procfs.parents_argv(process)),
    )


def _own_pipeline(candidates: Collection[Process]) -> set[int]:
    """Those that read this process's output, or feed it. An orphan that merely writes to the same log is neither."""
    reaper = procfs.process(os.getpid())
    assert reaper
    feed = open_files.pipe_at(reaper, 0)
    found = {
        one.pid for one in candidates if feed and one.parent == reaper.parent and open_files.pipe_at(one, 1) == feed
    }
    inputs = {process: pipe for process in candidates if (pipe := open_files.pipe_at(process, 0))}
    outputs = {open_files.pipe_at(reaper, 1), open_files.pipe_at(reaper, 2)}
    while readers := [one for one, pipe in inputs.items() if pipe in outputs and one.pid not in found]:
        found.update(reader.pid for reader in readers)
        outputs = {open_files.pipe_at(reader, 1) for reader in readers}
    return found


def _claims_on(
    foreign: Iterable[tuple[SeenProcess, Trace]], everyone: Mapping[int, SeenProcess], ledger: Ledger
) -> dict[Identity, Objection]:
    """`foreign` name a run that is not being reaped."""
    claimed = {}
    for seen, trace in foreign:
        if objection := _claim_on(seen, trace.run, ledger):
            claimed[seen.process.identity] = objection
            if seen.tag == mark.ANCHOR and (wrapper := everyone.get(seen.process.parent)):
                claimed[wrapper.process.identity] = objection  # Ending its `jobtrack run` would cancel that run.
    return claimed


def _claim_on(seen: SeenProcess, own: Run, ledger: Ledger) -> Objection | None:
    if mark.same_family(seen.run, own.id) or mark.same_family(seen.run, mark.read(0)[1]):
        return None
    if other := ledger.named(seen.run):
        return ownership.OF_ANOTHER_RUN if ledger.lives.is_live_neighbour(other, own) else None
    own_job = own.ci if own.is_recorded else ledger.view.ci
    return None if ci.same_job(ci.job_of_process(seen.process), own_job) else ownership.MARKED_ELSEWHERE


def _why_not_the_runs(seen: SeenProcess) -> str:
    """For --verbose."""
    if seen.marked == mark.NO_RUN:
        return "it is jobtrack's own, or was spared outside any run"
    if seen.run:
        return f"it belongs to run {mark.short(seen.run)}"
    return "it has no mark and no JOBTRACK_RUN, and its parent is not the run's"


def _spared_that_may_have_children(runs: Iterable[Run]) -> dict[str, list[Identity]]:
    """By the family of their run. One that lives and has never collected a child has made no orphan."""
    spared = ((run.family, process) for run in runs for process in run.spared_processes)
    return by_first(
        (family, one) for family, one in spared if not procfs.living(one) or procfs.has_collected_a_child(one.pid)
    )
