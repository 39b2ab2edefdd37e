"""Finds what a run owns, and what speaks against ending it. Pure functions of the records and a snapshot."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base.groups import grouped
from jobtrack.base.settings import RUN_VARIABLE
from jobtrack.kinds.containers.processes import is_podman_helper
from jobtrack.kinds.slurm.ids import number_in
from jobtrack.kinds.slurm.recorded import is_in, is_spared_with_its_job, jobs_of
from jobtrack.ledger.records import Daemon
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import mark, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import SeenProcess
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.rules.permission import SPARED_ON_REQUEST, Finding, Ground, Left, Objection, Permit, Proof, decide
from jobtrack.rules.selection import Policy
from jobtrack.table import CONTAINERS, SLURM_JOBS


class Details(NamedTuple):
    uid: int
    argv: tuple[str, ...] = ()
    ignores_interrupt: bool = False
    label: int = 0
    environ: Mapping[str, str] = {}
    # For podman's conmon, if it is this user's: the ID of its container.
    monitors: str = ""
    # Without a label: the test that pytest's own variable names.
    test: str = ""
    # It is exiting already, or it is a fork server, which exits after its last client.
    exits_by_itself: bool = False


class Trace(NamedTuple):
    """Why a process is a run's."""

    run: Run
    evidence: Evidence
    # The Slurm job it runs in, when that is not the root's.
    job: str = ""


AROUND_THE_REAP = Objection(Ground.AROUND_THE_REAP, "this reap runs under it or writes to it")
FOREIGN_ROOT = Objection(Ground.ANOTHER_THING, "it is not a process of the ledger's owner")
OPTED_OUT = Objection(Ground.SPARED, "it has opted out of the CI system's clean-up")
OF_ANOTHER_RUN = Objection(Ground.CLAIMED, "it belongs to another run, which is still going")
MARKED_ELSEWHERE = Objection(Ground.MAY_BE_CLAIMED, "it has the mark of another run, whose ledger is not in reach")
ANCHOR = Objection(Ground.KEPT, "jobtrack's own subreaper")
PODMANS_HELPER = Objection(Ground.KEPT, "it serves podman's containers, and podman ends it")
IN_USE = Objection(Ground.IN_USE, "another run or CI job is using it. A later sweep ends it")
SHARED = Objection(Ground.SHARED, "a daemon that later jobs may share, or its work")
DOUBTFUL = Objection(
    Ground.DOUBT, "an orphan that someone else may have started through a shared daemon or a spared command"
)
OTHER_USER = Objection(Ground.OTHER_USER, "runs as another user: --sudo ends it where sudoers allows")
# Any other holds for the process's subtree too.
_NOT_INHERITED = (AROUND_THE_REAP, FOREIGN_ROOT, ANCHOR, OTHER_USER)


class Claim(NamedTuple):
    """A process of a run, and what may be done to it."""

    process: Process
    details: Details
    trace: Trace
    finding: Finding
    decision: Permit | Left
    # The ID of podman's container that it is the conmon of, or runs in.
    container: str = ""

    @property
    def objection(self) -> Objection | None:
        """The one for which it is left."""
        return None if isinstance(self.decision, Permit) else self.decision.objection

    @property
    def is_to_be_ended(self) -> bool:
        """Now, or once its Slurm job or its container is gone."""
        return isinstance(self.decision, Permit)

    @property
    def is_due(self) -> bool:
        return self.is_to_be_ended and not self.finding.inside

    @property
    def is_anchor(self) -> bool:
        return ANCHOR in self.finding.objections and not self.is_to_be_ended


# By PID, parents before their children.
Claims = Mapping[int, Claim]


def subtrees(claims: Iterable[Claim], is_top: Callable[[Claim], bool]) -> list[Claim]:
    found: dict[int, Claim] = {}
    for claim in claims:  # Parents come first.
        if claim.process.parent in found or is_top(claim):
            found[claim.process.pid] = claim
    return list(found.values())


class Exemptions(NamedTuple):
    # The PIDs of the reap's ancestors and of its pipeline.
    around_the_reap: Collection[int] = ()
    shared_daemons: tuple[str, ...] = ()
    # With the user whose record says so.
    spared: Collection[tuple[int, Identity]] = ()
    spared_jobs: Collection[tuple[int, str]] = ()
    # Slurm jobs that are cancelled or gone.
    released_jobs: Collection[str] = ()
    stopped_containers: Collection[str] = ()
    # Found owned before, so no later doubt falls on them.
    trusted: Collection[Identity] = ()
    # What other runs' marks and connections have shown of single processes.
    claimed: Mapping[Identity, Objection] = {}
    # Listed daemons that nobody can reach, and processes that were left only while another run used them.
    unshared: Collection[Identity] = ()
    # Those who may have started an orphan for someone else, by the family of their run. Also those that have exited.
    daemons: Mapping[str, Sequence[Daemon]] = {}
    spared_starters: Mapping[str, Sequence[Identity]] = {}
    # The PIDs of living processes.
    born_before_the_runs: Collection[int] = ()
    # The user whose runs' processes are ended whoever they run as.
    sudo_for: int | None = None


class RunIndex:
    """The runs whose processes are looked for. Only in those `here` does a recorded PID mean anything."""

    def __init__(self, here: Sequence[Run], elsewhere_on_host: Sequence[Run] = ()) -> None:
        # Root's own runs come last and so win: a user's file cannot hide them by using the same ID.
        self.runs = sorted((run for run in (*here, *elsewhere_on_host) if run.has_processes), key=lambda run: -run.uid)
        self._by_id = {run.id: run for run in self.runs if run.is_recorded}
        self._by_job = {run.opened.slurm_job: run for run in here if run.origin is Origin.SLURM_JOB}
        open_jobs = (job for job in jobs_of(run for run in here if run.root)[0] if not job.seen_gone)
        self._jobs = grouped(open_jobs, lambda job: job.id.number)
        local = sorted(here, key=lambda run: -run.uid)
        self._recorded = {member: Trace(run, Evidence.DESCENDANT) for run in local for member in run.members}
        anchors = {run.opened.anchor: run for run in local if run.opened.anchor}
        self._recorded |= {anchor: Trace(run, Evidence.DESCENDANT) for anchor, run in anchors.items()}
        self._recorded |= {run.root: Trace(run, run.evidence) for run in local if run.root}
        # In ticks. No older process has to be looked at.
        self.oldest = min([*(run.began for run in self.runs), *(anchor.start for anchor in anchors)], default=None)

    def named(self, run_id: str) -> Run | None:
        """An outermost run knows its nested runs' processes without their ledger."""
        return self._by_id.get(run_id) or self._by_id.get(mark.outermost(run_id))

    def evidence(self, seen: SeenProcess) -> Trace | None:
        """All but descent from a process that is in the same snapshot."""
        recorded = self._recorded.get(seen.process.identity)
        if recorded and recorded.evidence is not Evidence.DESCENDANT:
            return recorded
        run = self.named(seen.run) if seen.run else None
        if run and (seen.process.start >= run.began or seen.tag == mark.ANCHOR):
            if seen.tag:
                return Trace(run, Evidence.MARKED)
            is_in_roots_job = _number_of(seen.slurm_job) == run.opened.slurm_job
            return Trace(run, Evidence.ENVIRONMENT, "" if is_in_roots_job else seen.slurm_job)
        for number in seen.slurm_names:
            if run := self._by_job.get(number):
                return Trace(run, run.evidence)
        return recorded or (self._in_recorded_job(seen) if seen.is_from_slurmd else None)

    def _in_recorded_job(self, seen: SeenProcess) -> Trace | None:
        """Neither the mark nor, after the `record-pid` command, the run's variable gets into a Slurm job."""
        number, _, cluster = seen.slurm_job.partition(";")
        for job in (job for name in seen.slurm_names for job in self._jobs.get(number_in(name), ())):
            is_on_its_cluster = job.id.cluster.lower() in ("", cluster)
            is_of_the_run = seen.process.start >= job.run.began and number != job.run.opened.slurm_job
            if is_on_its_cluster and is_of_the_run and is_in(job.id, seen.slurm_names):
                return Trace(job.run, Evidence.IN_SLURM_JOB, seen.slurm_job)
        return None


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
    parents: dict[int, int] = {}
    for pid, seen in processes.items():
        is_helper = seen.process.parent == reaper and pid in helpers
        if pid != 1 and not is_helper and seen.marked != mark.NO_RUN:
            parent = processes.get(seen.process.parent)
            # One that is younger than its child has only reused the parent's PID.
            parents[pid] = parent.process.pid if parent and parent.process.start <= seen.process.start else 0
    found: dict[int, Trace] = {}
    for pid in _parents_first(parents):
        if evidence := index.evidence(processes[pid]) or known.get(processes[pid].process.identity):
            found[pid] = evidence
        elif of_parent := found.get(parents[pid]):
            found[pid] = of_parent._replace(evidence=Evidence.DESCENDANT)
    return {pid: traced for pid, traced in found.items() if pid != reaper}


def of_leaks(
    traces: Mapping[int, Trace], processes: Mapping[int, SeenProcess], tops: Collection[Identity], jobs: Collection[int]
) -> dict[int, Trace]:
    """For a reap between two tests: these processes, those in these Slurm jobs, and their trees."""
    found: dict[int, Trace] = {}
    for pid, traced in traces.items():  # Parents come first.
        process, in_jobs = processes[pid].process, map(number_in, processes[pid].slurm_names if traced.job else ())
        if process.identity in tops or process.parent in found or any(job in jobs for job in in_jobs):
            found[pid] = traced
    return found


def _parents_first(parents: Mapping[int, int]) -> list[int]:
    children = grouped(parents, lambda pid: parents[pid])
    order = [pid for pid, parent in parents.items() if parent not in parents]
    for parent in order:
        order.extend(children.get(parent, ()))
    return order


def judge(
    traces: Mapping[int, Trace],
    processes: Mapping[int, SeenProcess],
    details: Mapping[int, Details],
    exemptions: Exemptions,
    policy: Policy,
) -> dict[int, Claim]:
    claims: dict[int, Claim] = {}
    for pid, traced in traces.items():
        if pid in details:
            seen, its = processes[pid], details[pid]
            parent = claims.get(seen.process.parent)
            container = (parent.container if parent else "") or (its.monitors if its.uid == traced.run.uid else "")
            inside = _host_of(traced, container, exemptions)
            objections = list(_objections(seen, its, traced, parent, exemptions, container))
            finding = finding_for(pid, traced)._replace(objections=objections, inside=inside)
            claims[pid] = Claim(seen.process, its, traced, finding, decide(finding, policy), container)
    return claims


def finding_for(pid: int, traced: Trace) -> Finding:
    is_strong = traced.evidence in (Evidence.RECORDED, Evidence.IN_SLURM_JOB) and not traced.job
    proof = Proof.NAMED if traced.run.origin is Origin.NAMED_PID else Proof.STRONG if is_strong else Proof.WEAK
    return Finding(Item(ItemKind.PROCESS, str(pid), Outcome.REMAINS, traced.evidence, traced.run.id), proof=proof)


def _host_of(traced: Trace, container: str, exemptions: Exemptions) -> tuple[str, str] | None:
    """Once its conmon is killed, podman lists a container as running for ever. So podman has to stop it."""
    if traced.job and traced.job not in exemptions.released_jobs:
        return SLURM_JOBS, traced.job
    return (CONTAINERS, container) if container and container not in exemptions.stopped_containers else None


def _objections(
    seen: SeenProcess, details: Details, traced: Trace, parent: Claim | None, exemptions: Exemptions, container: str
) -> Iterator[Objection]:
    process, run = seen.process, traced.run
    is_anchor = process.identity == run.opened.anchor or (
        seen.tag == mark.ANCHOR and traced.evidence is Evidence.MARKED
    )
    if process.pid in exemptions.around_the_reap:
        yield AROUND_THE_REAP
    if inherited := _inherited(process, run, parent, exemptions):
        yield inherited
    elif is_anchor:
        yield ANCHOR
    elif exempt := _exemption(seen, details, traced, exemptions):
        yield exempt
    elif (not parent or parent.is_anchor) and _is_doubtful(seen, details.environ, run, exemptions):
        yield DOUBTFUL
    elif not container and is_podman_helper(process.name, details.argv):
        yield PODMANS_HELPER
    # Rootless podman gives a container's users IDs of their own.
    if details.uid != run.uid and (not container or container in exemptions.stopped_containers):
        anchor = run.opened.anchor
        # Only `run`'s command can have been recorded first, and have changed its user then.
        if process.identity == run.root and not (anchor and anchor.pid == process.parent):
            yield FOREIGN_ROOT
        elif exemptions.sudo_for != run.uid:
            yield OTHER_USER


def _inherited(process: Process, run: Run, parent: Claim | None, exemptions: Exemptions) -> Objection | None:
    if not parent or parent.trace.run.family != run.family:
        return None
    if parent.objection and parent.objection not in _NOT_INHERITED:
        return parent.objection
    was_in_use = any(daemon.in_use and daemon.process == parent.process.identity for daemon in run.daemons)
    return SHARED if was_in_use and process.identity not in exemptions.unshared else None


def _exemption(seen: SeenProcess, details: Details, traced: Trace, exemptions: Exemptions) -> Objection | None:
    process, run = seen.process, traced.run
    if claimed := exemptions.claimed.get(process.identity):
        return claimed
    if _is_spared(seen, traced, exemptions):
        return SPARED_ON_REQUEST
    is_root = process.identity == run.root
    if run.ci and not is_root and ci.has_opted_out(run.ci, run.opened.cookies, details.environ):
        return OPTED_OUT
    is_daemon = not is_root and programs.is_shared_daemon(process.name, details.argv, exemptions.shared_daemons)
    if (seen.tag == mark.SHARED or is_daemon) and process.identity not in exemptions.unshared:
        return SHARED
    return None


def _is_spared(seen: SeenProcess, traced: Trace, exemptions: Exemptions) -> bool:
    process, run = seen.process, traced.run
    if seen.tag == mark.SPARED or (run.uid, process.identity) in exemptions.spared:
        return True
    if not seen.run and _comes_from_the_spared(process, run, exemptions.spared_starters.get(run.family, ())):
        return True
    if traced.job:
        return (run.uid, _number_of(traced.job)) in exemptions.spared_jobs
    return is_spared_with_its_job(exemptions.spared_jobs, run)


def _comes_from_the_spared(process: Process, run: Run, spared: Sequence[Identity]) -> bool:
    """`spare -- COMMAND` makes a session, which outlasts a sudo that drops the mark."""
    is_all_spared = run.root in spared and run.opened.anchor is not None
    return is_all_spared or any(process.session == one.pid and process.start >= one.start for one in spared)


def _is_doubtful(orphan: SeenProcess, environ: Mapping[str, str], run: Run, exemptions: Exemptions) -> bool:
    """What a daemon of the run starts for a neighbour inherits the run's mark. Of an orphan, no tree shows that."""
    identity = orphan.process.identity
    is_vouched_for = identity == run.root or identity in run.members or identity in exemptions.unshared
    if is_vouched_for or identity in exemptions.trusted or not run.is_recorded:
        return False
    in_roots_session = orphan.process.session == run.opened.session
    if not in_roots_session and _has_window_of_the_run(environ, run, exemptions):
        return True
    if any(_may_come_from(daemon, orphan, environ, run) for daemon in exemptions.daemons.get(run.family, ())):
        return True
    # With neither mark nor variable, only the anchor ties it to the run. That holds for the spared too.
    spared_before = any(one.start <= identity.start for one in exemptions.spared_starters.get(run.family, ()))
    return spared_before and not orphan.run and not in_roots_session


def _has_window_of_the_run(environ: Mapping[str, str], run: Run, exemptions: Exemptions) -> bool:
    named = programs.servers_in(environ)
    servers = (named[name] for name in named if programs.is_shared_daemon(name, (name,), exemptions.shared_daemons))
    return any(pid not in run.opened.servers and pid not in exemptions.born_before_the_runs for pid in servers)


def _may_come_from(daemon: Daemon, orphan: SeenProcess, environ: Mapping[str, str], run: Run) -> bool:
    process = orphan.process
    in_roots_session = process.session == run.opened.session
    # Nothing under a daemon with a session of its own can get back into the root's.
    if in_roots_session and daemon.session != run.opened.session:
        return False
    is_older = (process.start, process.pid) < (daemon.process.start, daemon.process.pid)
    if is_older or process.start < daemon.serves_from:
        return False
    if orphan.tag == mark.RUN and 0 < daemon.unmarked_at < process.start:
        return False
    return in_roots_session or not (daemon.name.startswith(programs.MULTIPLEXERS) and _is_from_no_window(environ, run))


def _is_from_no_window(environ: Mapping[str, str], run: Run) -> bool:
    """Only an environment that has not been wiped can show that."""
    is_whole = RUN_VARIABLE in environ if run.opened.exported else "PATH" in environ and "HOME" in environ
    has_hidden_its_server = "TMUX_PANE" in environ and "TMUX" not in environ
    return is_whole and not has_hidden_its_server
