"""Processes as a kind."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from jobtrack.base import clock
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import by_first, grouped
from jobtrack.base.helper_process import Helper
from jobtrack.kinds.processes import stacks
from jobtrack.kinds.processes.ending import JANITOR_TIMEOUT, Ending, without_janitors
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.holdings import Holdings
from jobtrack.kinds.processes.items import Describer, lost_anchor, weak_evidence
from jobtrack.kinds.processes.ownership import OTHER_USER, Claim
from jobtrack.kinds.processes.sender import Sender
from jobtrack.kinds.slurm.recorded import is_spared_with_its_job
from jobtrack.ledger.records import RUN_SESSION, Members, Seen, Session
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import mark, place, procfs, signals
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity
from jobtrack.reap.interface import Kind, Look, Request, Scene, Summary, Thing
from jobtrack.resources import shm, system_v
from jobtrack.results import Evidence, Health, Item, ItemKey, Outcome, Status
from jobtrack.rules.permission import Finding, Ground, Objection, Permit, State
from jobtrack.table import CONTAINERS, NODES, SLURM_JOBS, STOOD_IN_FOR

_MOST_LOCKS = 64
# The grace is cut short to leave this much of the deadline for SIGKILL.
_TIME_TO_FORCE = 2.0
_ANCHOR_EXIT_TIMEOUT = 2.0
_TRIES_TO_UNMARK = 3
_NEEDED_BY_THE_RUN = Objection(Ground.KEPT, "kept: a process of the run is still there")


class Processes(Kind):
    def __init__(self, request: Request, *, note_holdings: bool = True) -> None:
        super().__init__(request)
        self._sender = Sender(request)
        self._finder = Finder(request, self._sender, self._before_any_signal, lambda entries: self._note(entries))
        self._ending = Ending(self._finder, self._sender, request)
        self._describer = Describer(request, self._sender)
        self._holdings = Holdings(request)
        self._notes_holdings = note_holdings and not request.locating.seconds
        self._locks: ExitStack | None = None
        self._grace: Deadline | None = None
        self._has_noted_sessions = False
        # During a look it keeps the entries for the driver. During an end it writes them at once.
        self._note: Callable[[Sequence[Entry]], None] = lambda entries: None

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        seen: list[Entry] = []
        self._note = seen.extend
        self._follow(scene)
        if self._locks is None:
            self._locks = self._wait_for_other_reaps(deadline)
        targets = self._finder.targets(Deadline(0), stop_fork_loops=False)
        # Ending an srun or a salloc here gives its nodes back, and with them the only way to visit them.
        after = (NODES,) if any(claim.process.name in ("srun", "salloc") for claim in targets) else ()
        processes = [self._finding(claim, scene) for claim in self._finder.claims.values()]
        if self._request.locating.seconds:
            stacks.locate(processes, self._request.locating)
        if self._finder.sees_fork_loop:  # It is not known which run's it is, so each gets an item.
            processes += (Finding(self._describer.fork_loop(run)) for run in self._finder.index.runs)
        segments = self._holdings.segments(self._finder.present, scene)
        if (targets or self._finder.sees_fork_loop) and not self._request.options.dry_run:
            segments = [segment.but(_NEEDED_BY_THE_RUN) for segment in segments]
        else:
            self._locks.close()
            self._grace = None
            self._note_live_sessions(scene)
        findings = [
            *(finding._replace(after=after) for finding in processes),
            *(_to_unmark(claim) for claim in self._finder.sharing.marked.values()),
            *segments,
        ]
        return Look(findings, again=any(finding.state is State.LEAVING for finding in findings), seen=seen)

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> Mapping[ItemKey, str]:
        """What the processes start meanwhile gets the rest of their grace, and is killed with them."""
        self._note = scene.record
        by_work = grouped(permits, lambda permit: type(permit.finding.handle))
        for permit in by_work.pop(Identity, ()):
            self._finder.sharing.take_mark_off(permit)
        obstacles = {permit.finding.item.key: shm.remove(permit) for permit in by_work.pop(shm.Segment, ())}
        obstacles |= {permit.finding.item.key: system_v.remove(permit) for permit in by_work.pop(system_v.Segment, ())}
        if by_work:
            # With no claim, all that the look saw was a fork loop.
            targets = [permit.finding.handle for permit in by_work.get(Claim, ())] or self._finder.targets(deadline)
            with_janitors = len(without_janitors(targets)) < len(targets)
            self._grace = self._grace or self._new_grace(deadline, with_janitors=with_janitors)
            self._ending.force(self._ending.ask_to_stop(targets, self._grace), deadline)
        return obstacles

    def confirm(self, things: Sequence[Thing], scene: Scene, deadline: Deadline) -> Summary:
        """The last look has proved that no other process is left. This checks on what they held."""
        runs, view = self._finder.index.runs, self._request.view
        processes = {one.handle.process.identity: item for one, item, *_ in things if isinstance(one.handle, Claim)}
        others = [item for one, item, *_ in things if not isinstance(one.handle, Claim | Identity)]
        if self._request.policy.only:  # The rest is about whole runs.
            return Summary([*self._holdings.confirm(processes, others, ()), *self._lost_trails(scene)])
        in_reach = [
            run for run in runs if view.visibility(run) not in (Visibility.HIDDEN, Visibility.PROBABLY_REPLACED)
        ]
        items = [*self._absent_roots(scene), *self._holdings.confirm(processes, others, in_reach)]
        items += [self._describer.untracked(*holder) for holder in self._holdings.untracked_holders(self._finder)]
        items += [] if self._finder.sees_fork_loop else self._hidden_below_anchors(deadline)
        items += self._lost_trails(scene)
        weaknesses = [note for note in map(weak_evidence, runs) if note]
        # The scene also has the result of a reap that has ended since the last look.
        weaknesses += [lost_anchor(run) for run in scene.runs if self._has_lost_its_anchor(run)]
        return Summary(items, weaknesses, bool(weaknesses))

    def _finding(self, claim: Claim, scene: Scene) -> Finding:
        identity = claim.process.identity
        is_present = self._finder.present.get(identity.pid) is claim
        now = claim.process if is_present else procfs.living(identity)
        finding = self._describer.finding(claim, now, self._holdings.gpus.uses_of(identity), scene)
        return finding if is_present else finding._replace(tries=0)

    def _lost_trails(self, scene: Scene) -> list[Item]:
        """For the clients of other kinds. As items, since `run` and a guard hand only those on to the job's reap."""
        found = []
        for claim in self._finder.claims.values():
            row, run = STOOD_IN_FOR.get(claim.process.name), claim.trace.run
            if row and row.stand_ins.are_clients and self._was_cut_short(claim):
                sudo = "" if claim.details.uid == run.uid else "sudo "
                found.append(row.load().lost_trail(claim.details.argv, run, scene, sudo=sudo))
        return list({item.key: item for item in found if item}.values())

    def _was_cut_short(self, claim: Claim) -> bool:
        """By this reap, or by a process that it has signalled, such as sudo. Not a trap's command that has finished."""
        identity = claim.process.identity
        was_meant_to_end = claim.is_to_be_ended or claim.objection is OTHER_USER
        has_gone_meanwhile = (
            was_meant_to_end and not self._ending.own_clean_up.includes(claim) and not procfs.living(identity)
        )
        return identity in self._sender.last_signal or (has_gone_meanwhile and bool(self._sender.last_signal))

    def _has_lost_its_anchor(self, run: Run) -> bool:
        """When an anchor exits by itself, `run` or its guard reaps. If neither has, all three were killed."""
        anchor, policy = run.opened.anchor, self._request.policy
        is_later_reap = not policy.unattended and not policy.is_sent
        if not anchor or not is_later_reap or self._request.view.visibility(run) is not Visibility.HERE:
            return False
        return anchor not in self._finder.files and not run.latest_reaps and not any(map(procfs.living, run.guards))

    def _hidden_below_anchors(self, deadline: Deadline) -> list[Item]:
        """An anchor exits with its last child. If it lives on with none in sight, hidepid is hiding one."""
        parents = {seen.process.parent for seen in self._finder.last_scan.processes.values()}
        childless = [anchor for pid, anchor in self._finder.anchors.items() if pid not in parents]
        signals.wait_for_all(
            [anchor.process.identity for anchor in childless], deadline.within(_ANCHOR_EXIT_TIMEOUT, at_least=0.2)
        )
        return [self._describer.hidden_below(anchor) for anchor in childless if procfs.living(anchor.process.identity)]

    def _follow(self, scene: Scene) -> None:
        jobs, containers = scene.hosts_gone(SLURM_JOBS), scene.hosts_gone(CONTAINERS)
        known = self._finder.exemptions
        if not jobs.issubset(known.released_jobs) or not containers.issubset(known.stopped_containers):
            self._grace = None  # The processes inside those have not had theirs.
        self._finder.follow(scene)

    def _new_grace(self, deadline: Deadline, *, with_janitors: bool = False) -> Deadline:
        time_to_force = min(JANITOR_TIMEOUT if with_janitors else _TIME_TO_FORCE, deadline.left / 2)
        return Deadline(min(self._request.options.grace, deadline.left - time_to_force))

    def _wait_for_other_reaps(self, deadline: Deadline) -> ExitStack:
        """One reap at a time acts on a run, so that pytest is not interrupted again in its teardown."""
        locks = ExitStack()
        if not self._request.options.dry_run and not self._request.policy.only:
            timeout = self._new_grace(deadline)
            for name in sorted(set(map(_lock_name, self._finder.index.runs)))[:_MOST_LOCKS]:
                locks.enter_context(signals.lock(name, timeout))
        return locks

    def _before_any_signal(self, claims: Sequence[Claim]) -> None:
        if self._notes_holdings:
            self._holdings.note(claims, self._finder.files)
        # Only its parent ties a descendant to the run. The next reap needs more, if this one is killed half way.
        owned = (one for one in claims if (one.is_due or one.objection is OTHER_USER) and not one.trace.job)
        descendants = by_first(
            (one.trace.run, one.process.identity) for one in owned if one.trace.evidence is Evidence.DESCENDANT
        )
        self._note([(run, Members(clock.now(), tuple(members))) for run, members in descendants.items()])

    def _note_live_sessions(self, scene: Scene) -> None:
        """While a process of a session lived, its ID cannot have been anyone else's. That dates the session's jobs."""
        if self._has_noted_sessions:
            return
        self._has_noted_sessions = True
        alive = {(claim.trace.run.family, claim.process.session) for claim in self._finder.claims.values()}
        runs = [run for run in scene.runs if any((run.family, sid) in alive for sid in _own_sessions(run))]
        seen = Seen(clock.now(), procfs.now(), session_only=True)
        self._note([(run, seen) for run in runs])

    def _absent_roots(self, scene: Scene) -> list[Item]:
        """For the roots that no scan has seen, apart from those that a visit answers for."""
        view, claims = self._request.view, self._finder.claims
        visited = {thing.item.run for thing in scene.things.get(NODES, ())}
        with_processes = {claim.trace.run.key for claim in claims.values()}
        items = []
        for run in scene.runs:
            if run.has_processes and not run.root and run.key not in with_processes and (problem := view.unplaced(run)):
                items.append(problem)
            was_seen = run.root in claims and view.visibility(run) is Visibility.HERE
            if not run.root or was_seen or run.id in visited or run.origin is Origin.SLURM_JOB:
                continue
            item = view.absent_root(run, found_inside=run.key in with_processes)
            if item.outcome is Outcome.UNKNOWN and is_spared_with_its_job(self._finder.exemptions.spared_jobs, run):
                item = item._replace(outcome=Outcome.SPARED, detail="its Slurm job is spared")
            items.append(item)
        return items


def _to_unmark(claim: Claim) -> Finding:
    """The mark of a daemon that stays is the run's, so a reap may take that off.

    All share one item, and so their tries: where no mark can be changed, a busy daemon has new children at each look.
    """
    item = claim.finding.item._replace(id="marks", detail="they are taken off the processes that stay")
    return Finding(item, handle=claim.process.identity, tries=_TRIES_TO_UNMARK)


def _lock_name(run: Run) -> str:
    """A lock holds for a network namespace. Several of a run's ssh hosts may be containers that share one."""
    return f"reap/{run.id}/{run.place.namespace}" if run.opened.visited else f"reap/{run.id}"


def _own_sessions(run: Run) -> list[int]:
    return [session.sid for session in run.all(Session) if session.kind == RUN_SESSION]


# For `doctor`: whether this kernel lets processes be found and signalled safely.


def _check_proc(deadline: Deadline) -> Health:
    try:
        hides_init = not place.here().init_start
    except OSError as error:
        return Health(Status.FAIL, str(error), "mount /proc in the container, as `unshare --mount-proc` does")
    if hides_init:
        detail = "hidepid hides some processes, non-dumpable workers too"
        return Health(Status.WARN, detail, "exempt the CI user with gid=")
    return Health(Status.OK, "all processes are visible")


def _check_mark(deadline: Deadline) -> Health:
    if Helper(lambda: mark.write(0, mark.SPARED, mark.NO_RUN)).result_or(deadline, lambda failure: False):
        return Health(Status.OK, "RLIMIT_LOCKS can be set")
    detail = "RLIMIT_LOCKS cannot be set, so orphans that lose their environment escape"
    remedy = "make `ulimit -Hx` unlimited; under gVisor use `jobtrack run`, which sets JOBTRACK_RUN"
    return Health(Status.FAIL, detail, remedy)


def _check_pidfds(deadline: Deadline) -> Health:
    with signals.pidfd(os.getpid()) as fd:
        if fd is not None:
            return Health(Status.OK, "available")
    detail = "not available: signals use a checked kill(), and waits poll"
    return Health(Status.WARN, detail, "use Linux 5.3, and allow pidfd_open")


CHECKS = {"proc": _check_proc, "mark": _check_mark, "pidfd": _check_pidfds, "stacks": stacks.check}
