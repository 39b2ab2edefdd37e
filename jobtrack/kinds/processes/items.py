"""Describes each process of a reap, and says when there was less evidence than usual to go on."""

from functools import cache

from jobtrack.base import clock, text
from jobtrack.kinds.processes.ownership import DOUBTFUL, MARKED_ELSEWHERE, Claim
from jobtrack.kinds.processes.sender import Sender
from jobtrack.kinds.ssh.remote_command import as_typed
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import label, procfs, programs
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Process
from jobtrack.reap.interface import Request, Scene, told
from jobtrack.results import Evidence, GpuUse, Item, ItemKind, Outcome
from jobtrack.rules.permission import SPARED_ON_REQUEST, Finding, State
from jobtrack.table import SLURM_JOBS

_IN_DOUBT = (DOUBTFUL, MARKED_ELSEWHERE)


class Describer:
    def __init__(self, request: Request, sender: Sender) -> None:
        self._sender = sender
        self._host = request.view.here.host
        self._dry_run = request.options.dry_run
        # Masking is slow, and workers are often alike.
        self._name_and_commands = cache(_name_and_commands)

    def finding(self, claim: Claim, now: Process | None, gpus: tuple[GpuUse, ...], scene: Scene) -> Finding:
        """`now` is the process as it is, or None when it is dead."""
        item, finding = self._item(claim, gpus, scene), claim.finding
        if not now:
            return told(self._as_dead(item, claim))._replace(handle=claim)
        remedy = f"jobtrack reap --pid {now.pid}"
        objections = [
            one._replace(detail=f"left: {one.detail}. To end it: {remedy}") if one in _IN_DOUBT else one
            for one in finding.objections
        ]
        finding = finding._replace(objections=objections, handle=claim)
        if finding.inside:
            host = (
                f"Slurm job {claim.trace.job}"
                if finding.inside[0] == SLURM_JOBS
                else f"container {claim.container[:12]}"
            )
            detail = f"inside {host}, which has not ended"
            words = dict.fromkeys(Outcome, detail) | {Outcome.PLANNED: f"goes with {host}"}
            finding, item = finding._replace(words=words), item._replace(detail=detail)
        elif claim.is_due and not self._sender.has_more_for(claim):
            is_dying = now.identity in self._sender.killed_at and now.identity not in self._sender.refused
            finding = finding._replace(state=State.LEAVING if is_dying else State.THERE, tries=0)
            item = item._replace(detail=self._why_still_alive(claim, now))
        goes_with_its_host = (finding.inside and claim.is_to_be_ended) or claim.objection is SPARED_ON_REQUEST
        if not goes_with_its_host and not (self._dry_run and claim.is_due):
            item = item._replace(in_job="", in_container="")
        return finding._replace(item=item)

    def _item(self, claim: Claim, gpus: tuple[GpuUse, ...], scene: Scene) -> Item:
        name, command, full_command = self._name_and_commands(claim.process.name, claim.details.argv)
        # In pytest itself the label tells only which test is running now.
        its_label = 0 if label.maker(claim.details.label) == claim.process.pid else claim.details.label
        job = claim.trace.job.partition(";")[0]
        return claim.finding.item._replace(
            host=self._host,
            name=name,
            command=command,
            full_command=full_command,
            test=scene.ledger.test_name(claim.trace.run, its_label) or claim.details.test,
            label=its_label,
            gpus=gpus,
            is_janitor=programs.is_janitor(claim.process.name, claim.details.argv) or claim.details.exits_by_itself,
            is_pooled=programs.is_pooled(claim.details.argv),
            in_job=scene.item_ids.get(job, job),
            in_container=claim.container,
            is_helper=_is_jobtrack(claim.details.argv) and claim.trace.run.origin is not Origin.NAMED_PID,
        )

    def _as_dead(self, item: Item, claim: Claim) -> Item:
        if last_signal := self._sender.last_signal.get(claim.process.identity):
            return item._replace(outcome=Outcome.ENDED, detail=last_signal.name)
        if claim.container:
            return item._replace(outcome=Outcome.GONE, detail="ended with its container")
        return item._replace(
            outcome=Outcome.GONE, detail="ended with its job" if claim.trace.job else "ended meanwhile"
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
            outcome=Outcome.REMAINS,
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

    def _why_still_alive(self, claim: Claim, process: Process) -> str:
        if refusal := self._sender.refused.get(process.identity):
            return refusal
        if self._sender.waits_for_its_child(claim):
            return "left, since ending it would orphan its child"
        waited = clock.monotonic() - self._sender.killed_at[process.identity]
        return f"in state {process.state} for {waited:.0f} s after SIGKILL: drain {self._host}"


def _name_and_commands(name: str, argv: tuple[str, ...]) -> tuple[str, str, str]:
    """Without secrets. The first command is the one that files and CI logs may have."""
    public = programs.public_command(argv, name) if argv else ""
    program = public.partition(" ")[0]
    is_cut_short = len(name) == programs.NAME_LENGTH and program.startswith(name)
    return (
        text.title(program if is_cut_short else name),
        public,
        text.command_line(as_typed(argv), text.secret_values()),
    )


def _is_jobtrack(argv: tuple[str, ...]) -> bool:
    """Its own command, such as a nested `jobtrack run`, or a stand-in. This decides only what the text report shows."""
    program, _ = programs.target_of(argv)
    return program.partition(" ")[0] == "jobtrack"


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
