"""Decides what a run owns. Pure functions of the records and a snapshot, shared by reap, status and who."""

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jobtrack.ledger import spared_jobs
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import mark, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import Details, SeenProcess
from jobtrack.results import Evidence


class Trace(NamedTuple):
    """Why a process is a run's."""

    run: Run
    evidence: Evidence
    # The Slurm job it runs in, when that is not the root's.
    job: str = ""


class Verdict(enum.Enum):
    OWNED = "owned"
    SPARED = "spared on request"
    SHARED = "a daemon that later jobs may share"
    BYSTANDER = "this reap runs under it or writes to it"
    DOUBTFUL = "an orphan that someone else may have started through a shared daemon"
    FOLLOWS_JOB = "inside a Slurm job"
    OTHER_USER = "runs as another user"


# What holds for a process holds for its subtree.
_INHERITED = (Verdict.SPARED, Verdict.SHARED, Verdict.DOUBTFUL)


class Claim(NamedTuple):
    """A process of a run, and what may be done to it."""

    process: Process
    details: Details
    trace: Trace
    verdict: Verdict

    @property
    def is_to_be_ended(self) -> bool:
        """Now, or once its Slurm job is gone."""
        return self.verdict in (Verdict.OWNED, Verdict.FOLLOWS_JOB)


class Exemptions(NamedTuple):
    bystanders: Collection[int] = ()
    shared_daemons: tuple[str, ...] = ()
    # With the user whose record says so.
    spared: Collection[tuple[int, Identity]] = ()
    spared_jobs: Collection[tuple[int, str]] = ()
    # Slurm jobs that are cancelled or gone.
    released_jobs: Collection[str] = ()
    # Found owned before, so no later doubt falls on them.
    trusted: Collection[Identity] = ()


class RunIndex:
    """The runs whose processes are looked for. Only in those `here` does a recorded PID mean anything."""

    def __init__(self, here: Sequence[Run], elsewhere_on_host: Sequence[Run] = ()) -> None:
        # Root's own runs come last and so win: a user's file cannot hide them by using the same ID.
        self.runs = sorted((run for run in (*here, *elsewhere_on_host) if run.root), key=lambda run: -run.uid)
        self._by_id = {run.id: run for run in self.runs if run.origin is Origin.JOURNAL}
        self._by_job = {run.opened.slurm_job: run for run in here if run.origin is Origin.SLURM_JOB}
        local = sorted(here, key=lambda run: -run.uid)
        self._recorded = {member: Trace(run, Evidence.DESCENDANT) for run in local for member in run.members}
        self._recorded |= {run.root: Trace(run, run.evidence) for run in local if run.root}

    def named(self, run_id: str) -> Run | None:
        """An outermost run knows its nested runs' processes without their ledger."""
        return self._by_id.get(run_id) or self._by_id.get(mark.outermost(run_id))

    def evidence(self, seen: SeenProcess) -> Trace | None:
        """All but descent from a process that is in the same snapshot."""
        recorded = self._recorded.get(seen.process.identity)
        if recorded and recorded.evidence is not Evidence.DESCENDANT:
            return recorded
        job = _number_of(seen.slurm_job)
        run = self.named(seen.run) if seen.run else None
        if run and run.root and seen.process.start >= run.root.start:
            if seen.tag:
                return Trace(run, Evidence.MARKED)
            return Trace(run, Evidence.ENVIRONMENT, "" if job == run.opened.slurm_job else seen.slurm_job)
        if job and (run := self._by_job.get(job)):
            return Trace(run, run.evidence)
        return recorded


def _number_of(slurm_job: str) -> str:
    return slurm_job.partition(";")[0]


def trace(
    index: RunIndex,
    processes: Mapping[int, SeenProcess],
    known: Mapping[Identity, Trace],
    reaper: int,
    helpers: Collection[int] = (),
) -> dict[int, Trace]:
    """Every process with evidence, parents before their children. `known` is what earlier snapshots showed."""
    children: dict[int, list[int]] = defaultdict(list)
    found: dict[int, Trace] = {}
    for pid, seen in processes.items():
        is_helper = seen.process.parent == reaper and pid in helpers
        if pid == 1 or is_helper or seen.marked == mark.NO_RUN:
            continue
        parent = processes.get(seen.process.parent)
        if parent and seen.process.start >= parent.process.start:  # Else the parent's PID has been reused.
            children[parent.process.pid].append(pid)
        if evidence := index.evidence(seen) or known.get(seen.process.identity):
            found[pid] = evidence
    _add_descendants(found, children)
    return {pid: found[pid] for pid in _parents_first(found, children) if pid != reaper}


def _add_descendants(found: dict[int, Trace], children: Mapping[int, Sequence[int]]) -> None:
    parents = list(found)
    for parent in parents:
        for child in children.get(parent, ()):
            if child not in found:
                found[child] = found[parent]._replace(evidence=Evidence.DESCENDANT)
                parents.append(child)


def _parents_first(pids: Collection[int], children: Mapping[int, Sequence[int]]) -> list[int]:
    with_parent = {child for pid in pids for child in children.get(pid, ())}
    order = [pid for pid in pids if pid not in with_parent]
    for parent in order:
        order.extend(children.get(parent, ()))
    return order


def judge(
    traces: Mapping[int, Trace],
    processes: Mapping[int, SeenProcess],
    details: Mapping[int, Details],
    exemptions: Exemptions,
) -> dict[int, Claim]:
    """Twice where there are shared daemons, since they cast doubt on orphans that were judged before them."""

    def judge_all(daemons: Mapping[str, Sequence[Process]]) -> dict[int, Claim]:
        claims: dict[int, Claim] = {}
        for pid, traced in traces.items():
            if pid not in details:
                continue
            process = processes[pid].process
            parent = claims.get(process.parent)
            verdict = _verdict(processes[pid], details[pid], traced, parent, exemptions)
            if verdict is Verdict.OWNED and not parent and process.identity not in exemptions.trusted:
                suspects = daemons.get(traced.run.family, ())
                if any(_may_come_from(daemon, process, traced, processes) for daemon in suspects):
                    verdict = Verdict.DOUBTFUL
            claims[pid] = Claim(process, details[pid], traced, verdict)
        return claims

    claims = judge_all({})
    daemons = _shared_daemons(claims)
    return judge_all(daemons) if daemons else claims


def _shared_daemons(claims: Mapping[int, Claim]) -> dict[str, list[Process]]:
    """By the family of their run, and without their subtrees."""
    shared = {pid: claim for pid, claim in claims.items() if claim.verdict is Verdict.SHARED}
    daemons = defaultdict(list)
    for claim in shared.values():
        if claim.process.parent not in shared:
            daemons[claim.trace.run.family].append(claim.process)
    return daemons


def _verdict(
    seen: SeenProcess, details: Details, traced: Trace, parent: Claim | None, exemptions: Exemptions
) -> Verdict:
    process, run = seen.process, traced.run
    if process.pid in exemptions.bystanders:
        return Verdict.BYSTANDER
    if run.origin is not Origin.NAMED_PID:  # The user's own word overrules all sparing.
        if parent and parent.verdict in _INHERITED and parent.trace.run.family == run.family:
            return parent.verdict
        if seen.tag == mark.SPARED or _is_spared_in_ledger(process, traced, exemptions):
            return Verdict.SPARED
        is_daemon = programs.is_shared_daemon(process.name, details.argv, exemptions.shared_daemons)
        if seen.tag == mark.SHARED or (is_daemon and process.identity != run.root):
            return Verdict.SHARED
    if details.uid != run.uid:
        return Verdict.OTHER_USER
    if traced.job and traced.job not in exemptions.released_jobs:
        return Verdict.FOLLOWS_JOB
    return Verdict.OWNED


def _is_spared_in_ledger(process: Process, traced: Trace, exemptions: Exemptions) -> bool:
    run = traced.run
    if (run.uid, process.identity) in exemptions.spared:
        return True
    if traced.job:
        return (run.uid, _number_of(traced.job)) in exemptions.spared_jobs
    return spared_jobs.shelter(exemptions.spared_jobs, run)


def _may_come_from(daemon: Process, orphan: Process, traced: Trace, processes: Mapping[int, SeenProcess]) -> bool:
    """Whether the daemon may have started the orphan for someone else."""
    run = traced.run
    assert run.root
    root = processes.get(run.root.pid)
    root_lives = root is not None and root.process.identity == run.root
    if root_lives or traced.evidence not in (Evidence.MARKED, Evidence.ENVIRONMENT):
        return False
    # Nothing under a daemon with a session of its own can get back into the root's.
    if orphan.session == run.opened.session and daemon.session != run.opened.session:
        return False
    is_older_than_daemon = (orphan.start, orphan.pid) < (daemon.start, daemon.pid)
    if is_older_than_daemon or orphan.start < run.root_last_seen:
        return False
    if run.root_ended is not None:
        return orphan.start >= run.root_ended
    return programs.may_start_commands(daemon.name)
