"""Decides what a run owns. Pure functions of the records and a snapshot, shared by reap, status and who."""

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import mark, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import Details, SeenProcess

MARKED, ENVIRONMENT, DESCENDANT = "marked", "environment", "descendant"


class Trace(NamedTuple):
    """Why a process is a run's."""

    run: Run
    evidence: str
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
    process: Process
    details: Details
    trace: Trace
    verdict: Verdict


class Exemptions(NamedTuple):
    bystanders: Collection[int] = ()
    shared_daemons: Sequence[str] = ()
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
        self._recorded = {member: Trace(run, DESCENDANT) for run in local for member in run.members}
        self._recorded |= {run.root: Trace(run, run.evidence) for run in local if run.root}

    def named(self, run_id: str) -> Run | None:
        """An outermost run knows its nested runs' processes without their ledger."""
        return self._by_id.get(run_id) or self._by_id.get(mark.outermost(run_id))

    def evidence(self, sighting: SeenProcess) -> Trace | None:
        process = sighting.process
        recorded = self._recorded.get(process.identity)
        if recorded and recorded.evidence != DESCENDANT:
            return recorded
        carried = sighting.marked or sighting.variable
        job = sighting.slurm_job.partition(";")[0]
        if carried and (run := self.named(carried)) and run.root and process.start >= run.root.start:
            if sighting.tag:
                return Trace(run, MARKED)
            return Trace(run, ENVIRONMENT, "" if job == run.opened.slurm_job else sighting.slurm_job)
        if job and (run := self._by_job.get(job)):
            return Trace(run, run.evidence)
        return recorded


def trace(
    sought: RunIndex,
    sightings: Mapping[int, SeenProcess],
    known: Mapping[Identity, Trace],
    reaper: int,
    helpers: Collection[int] = (),
) -> dict[int, Trace]:
    """Every process with evidence, parents before their children. `known` is what earlier snapshots showed."""
    children = defaultdict(list)
    found: dict[int, Trace] = {}
    for pid, sighting in sightings.items():
        process = sighting.process
        if pid == 1 or sighting.marked == mark.NO_RUN or (process.parent == reaper and pid in helpers):
            continue
        evidence = sought.evidence(sighting) or known.get(process.identity)
        children[process.parent].append(process)
        if evidence:
            found[pid] = evidence

    def is_child(process: Process, parent: int) -> bool:
        return process.start >= sightings[parent].process.start  # Else the parent's PID has been reused.

    owners = list(found)
    for parent in owners:
        for child in children.get(parent, ()):
            if child.pid not in found and is_child(child, parent):
                found[child.pid] = found[parent]._replace(evidence=DESCENDANT)
                owners.append(child.pid)

    def has_parent(process: Process) -> bool:
        return process.parent in found and is_child(process, process.parent)

    order = [pid for pid in found if not has_parent(sightings[pid].process)]
    for parent in order:
        order.extend(child.pid for child in children.get(parent, ()) if child.pid in found and is_child(child, parent))
    return {pid: found[pid] for pid in order if pid != reaper}


def judge(
    traces: Mapping[int, Trace], sightings: Mapping[int, SeenProcess], details: Mapping[int, Details], rules: Exemptions
) -> dict[int, Claim]:
    claims = _judge_all(traces, sightings, details, rules, {})
    daemons = defaultdict(list)
    for claim in claims.values():
        parent = claims.get(claim.process.parent)
        if claim.verdict is Verdict.SHARED and not (parent and parent.verdict is Verdict.SHARED):
            daemons[claim.trace.run.family].append(claim.process)
    return _judge_all(traces, sightings, details, rules, daemons) if daemons else claims


def _judge_all(
    traces: Mapping[int, Trace],
    sightings: Mapping[int, SeenProcess],
    details: Mapping[int, Details],
    rules: Exemptions,
    daemons: Mapping[str, Sequence[Process]],
) -> dict[int, Claim]:
    claims: dict[int, Claim] = {}
    for pid, traced in traces.items():
        if pid in details:
            sighting, parent = sightings[pid], claims.get(sightings[pid].process.parent)
            verdict = _verdict(sighting, details[pid], traced, parent, rules)
            if verdict is Verdict.OWNED and not parent and sighting.process.identity not in rules.trusted:
                suspects = daemons.get(traced.run.family, ())
                if any(_may_come_from(daemon, sighting.process, traced, sightings) for daemon in suspects):
                    verdict = Verdict.DOUBTFUL
            claims[pid] = Claim(sighting.process, details[pid], traced, verdict)
    return claims


def _verdict(
    sighting: SeenProcess, details: Details, traced: Trace, parent: Claim | None, rules: Exemptions
) -> Verdict:
    process, run = sighting.process, traced.run
    if process.pid in rules.bystanders:
        return Verdict.BYSTANDER
    if run.origin is not Origin.NAMED_PID:  # The user's own word overrules all sparing.
        if parent and parent.verdict in _INHERITED and parent.trace.run.family == run.family:
            return parent.verdict
        job = traced.job.partition(";")[0] or (run.opened.slurm_job if run.opened.parent else "")
        asked = (run.uid, process.identity) in rules.spared or (run.uid, job) in rules.spared_jobs
        if asked or sighting.tag == mark.SPARED:
            return Verdict.SPARED
        daemon = programs.is_shared_daemon(process.name, details.argv, rules.shared_daemons)
        if sighting.tag == mark.SHARED or (daemon and process.identity != run.root):
            return Verdict.SHARED
    if details.uid != run.uid:
        return Verdict.OTHER_USER
    return Verdict.FOLLOWS_JOB if traced.job and traced.job not in rules.released_jobs else Verdict.OWNED


def _may_come_from(daemon: Process, orphan: Process, traced: Trace, sightings: Mapping[int, SeenProcess]) -> bool:
    run = traced.run
    assert run.root
    root = sightings.get(run.root.pid)
    if traced.evidence not in (MARKED, ENVIRONMENT) or (root and root.process.identity == run.root):
        return False
    # Nothing under a daemon with a session of its own can get back into the root's.
    in_root_session = orphan.session == run.opened.session != daemon.session
    if in_root_session or (orphan.start, orphan.pid) < (daemon.start, daemon.pid) or orphan.start < run.root_last_seen:
        return False
    if run.root_ended is not None:
        return orphan.start >= run.root_ended
    return programs.may_start_commands(daemon.name)
