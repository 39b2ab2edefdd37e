"""Says what became of each process of a reap, and when there was less evidence than usual to go on."""

from functools import cache

from jobtrack.base import clock, text
from jobtrack.kinds.processes.ownership import Claim, Verdict, is_foreign_root
from jobtrack.kinds.processes.sender import Sender
from jobtrack.kinds.ssh.remote_command import as_typed
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import label, procfs, programs
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Process
from jobtrack.reap.interface import Request, Scene
from jobtrack.results import DEAD, Evidence, GpuUse, Item, ItemKind, Outcome
from jobtrack.table import CONTAINERS, SLURM_JOBS

# An outcome, and the detail that explains it.
Fate = tuple[Outcome, str]
# With these verdicts, a process inside a Slurm job or a container has no fate of its own.
_GUESTS = (Verdict.FOLLOWS_JOB, Verdict.FOLLOWS_CONTAINER, Verdict.SPARED)


class Describer:
    def __init__(self, request: Request, sender: Sender) -> None:
        self._sender = sender
        self._host = request.view.here.host
        self._dry_run = request.options.dry_run
        # Masking is slow, and workers are often alike.
        self._name_and_commands = cache(_name_and_commands)

    def item(self, claim: Claim, now: Process | None, gpus: tuple[GpuUse, ...], scene: Scene) -> Item:
        """`now` is the process as it is, or None when it is dead."""
        outcome, detail = self._fate(claim, now, bool(gpus), scene)
        name, command, full_command = self._name_and_commands(claim.process.name, claim.details.argv)
        # In pytest itself the label tells only which test is running now.
        its_label = 0 if label.maker(claim.details.label) == claim.process.pid else claim.details.label
        job = claim.trace.job.partition(";")[0]
        goes_with_its_host = claim.verdict in _GUESTS or outcome in (*DEAD, Outcome.PLANNED)
        has_run_out_of_time = claim.verdict is Verdict.OWNED and self._sender.has_more_for(claim)
        return Item(
            kind=ItemKind.PROCESS,
            id=str(claim.process.pid),
            outcome=outcome,
            evidence=claim.trace.evidence,
            run=claim.trace.run.id,
            host=self._host,
            name=name,
            command=command,
            full_command=full_command,
            detail=detail,
            test=scene.ledger.test_name(claim.trace.run, its_label) or claim.details.test,
            label=its_label,
            gpus=gpus,
            # Like a janitor, a fork server exits after its last client.
            is_janitor=programs.is_janitor(claim.process.name, claim.details.argv) or claim.details.is_fork_server,
            in_job=scene.look_of(SLURM_JOBS).item_ids.get(job, job) if goes_with_its_host else "",
            in_container=claim.container if goes_with_its_host else "",
            is_helper=_is_jobtrack(claim.details.argv) and claim.trace.run.origin is not Origin.NAMED_PID,
            worth_retrying=outcome is Outcome.REMAINS and has_run_out_of_time,
        )

    def untracked(self, process: Process, run: Run, gpus: tuple[GpuUse, ...]) -> Item:
        name, command, full_command = self._name_and_commands(process.name, procfs.argv(process))
        return Item(
            kind=ItemKind.PROCESS,
            id=str(process.pid),
            outcome=Outcome.UNTRACKED,
            evidence=Evidence.NONE,
            run=run.id,
            name=name,
            command=command,
            full_command=full_command,
            detail="born during the run, but nothing ties it to the run",
            gpus=gpus,
        )

    def fork_loop(self, run: Run) -> Item:
        return Item(
            kind=ItemKind.PROCESS,
            id="?",
            outcome=Outcome.PLANNED if self._dry_run else Outcome.REMAINS,
            evidence=Evidence.MARKED,
            run=run.id,
            detail="a process keeps forking and exiting",
            worth_retrying=True,
        )

    def hidden_below(self, anchor: Claim) -> Item:
        return Item(
            kind=ItemKind.PROCESS,
            id="?",
            outcome=Outcome.UNKNOWN,
            evidence=Evidence.DESCENDANT,
            run=anchor.trace.run.id,
            detail=f"the run's anchor, pid {anchor.process.pid}, still has a child that this user cannot see",
        )

    def _fate(self, claim: Claim, now: Process | None, holds_gpu: bool, scene: Scene) -> Fate:
        if self._dry_run and claim.verdict is Verdict.OWNED:
            return Outcome.PLANNED, ""
        if not now:
            return self._fate_of_dead(claim)
        if claim.verdict is Verdict.OWNED:
            return Outcome.REMAINS, self._why_still_alive(claim, now)
        if claim.verdict is Verdict.FOLLOWS_JOB:
            job = claim.trace.job
            return self._fate_inside(f"Slurm job {job}", scene.outcome_of_host(SLURM_JOBS, job))
        if claim.verdict is Verdict.FOLLOWS_CONTAINER:
            container = claim.container
            return self._fate_inside(f"container {container[:12]}", scene.outcome_of_host(CONTAINERS, container))
        return _fate_of_exempt(claim, holds_gpu)

    def _fate_of_dead(self, claim: Claim) -> Fate:
        if last_signal := self._sender.last_signal.get(claim.process.identity):
            return Outcome.ENDED, last_signal.name
        if claim.container:
            return Outcome.GONE, "ended with its container"
        return Outcome.GONE, "ended with its job" if claim.trace.job else "ended meanwhile"

    def _why_still_alive(self, claim: Claim, process: Process) -> str:
        if refusal := self._sender.refused.get(process.identity):
            return refusal
        if self._sender.waits_for_its_child(claim):
            return "left, since ending it would orphan its child"
        if process.identity not in self._sender.killed_at:
            return "time ran out"
        waited = clock.monotonic() - self._sender.killed_at[process.identity]
        return f"in state {process.state} for {waited:.0f} s after SIGKILL: drain {self._host}"

    def _fate_inside(self, host: str, of_host: Outcome) -> Fate:
        if self._dry_run and of_host in (Outcome.GONE, Outcome.PLANNED):
            return Outcome.PLANNED, f"goes with {host}"
        is_passed_on = of_host in (Outcome.SPARED, Outcome.NOT_OURS, Outcome.REQUESTED, Outcome.UNKNOWN)
        return of_host if is_passed_on else Outcome.REMAINS, f"inside {host}, which has not ended"


def _name_and_commands(name: str, argv: tuple[str, ...]) -> tuple[str, str, str]:
    """Without secrets. The first command is the one that files and CI logs may have."""
    public = programs.public_command(argv, name) if argv else ""
    return text.title(name), public, text.command_line(as_typed(argv), text.secret_values())


def _is_jobtrack(argv: tuple[str, ...]) -> bool:
    """Its own command, such as a nested `jobtrack run`, or a stand-in. This decides only what the text report shows."""
    program, _ = programs.target_of(argv)
    return program.partition(" ")[0] == "jobtrack"


def _fate_of_exempt(claim: Claim, holds_gpu: bool) -> Fate:
    reason, remedy = claim.verdict.value, f"jobtrack reap --pid {claim.process.pid}"
    if claim.verdict in (Verdict.SHARED, Verdict.IN_USE) and holds_gpu:
        return Outcome.REMAINS, f"others may depend on it, but it holds a GPU: {remedy}"
    if claim.verdict is Verdict.OF_ANOTHER_RUN:
        return Outcome.NOT_OURS, reason
    if claim.verdict in (Verdict.DOUBTFUL, Verdict.MARKED_ELSEWHERE):
        return Outcome.UNKNOWN, f"left: {reason}. To end it: {remedy}"
    if claim.verdict is Verdict.OTHER_USER and is_foreign_root(claim.process, claim.trace.run):
        return Outcome.NOT_OURS, "it is not a process of the ledger's owner"
    if claim.verdict is Verdict.OTHER_USER:
        return Outcome.REMAINS, f"{reason}: --sudo ends it where sudoers allows"
    return Outcome.SPARED, reason


def weak_evidence(run: Run) -> str:
    """A note for a run with less evidence than usual. Empty for any other."""
    if run.origin is Origin.PID_FILE:
        return "pytest.pid has no journal, so there was only the process tree to go on: orphans could not be traced"
    if run.condition.has_lost_records:
        return f"run {short(run.id)}: its journal has lost records, so there was only its mark and the queue to go on"
    if run.is_recorded and run.root and not run.opened.marked and not run.opened.anchor:
        evidence = "its variable and the process tree" if run.opened.exported else "the process tree"
        return f"run {short(run.id)}: the mark was refused, so there was only {evidence} to go on"
    return ""


def lost_anchor(run: Run) -> str:
    return f"run {short(run.id)}: its anchor was killed, so a worker that had lost the mark could not be traced"
