"""Runs that were recorded on other hosts, reached through a step in the allocation that they ran in.

The far end is jobtrack itself, which proves ownership there.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from jobtrack.base import codec, helper_process
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.base.settings import Options
from jobtrack.base.thread import Task
from jobtrack.kinds.slurm.cli_backend import CommandClient
from jobtrack.kinds.slurm.client import SlurmError, SlurmUnreachable
from jobtrack.kinds.slurm.recorded import is_spared_with_its_job, spared_allocations
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped
from jobtrack.ledger.run import Run
from jobtrack.reap import choose
from jobtrack.reap.interface import Kind, Locating, Look, Request, Scene, told
from jobtrack.reap.steps import reap
from jobtrack.record.handover import FAR_END, STARTED, Errand, HandedRun, answer_in
from jobtrack.results import Caller, Item, Outcome, Report
from jobtrack.rules import selection
from jobtrack.rules.permission import Finding, Permit, permits_for

# The time that srun may take to get there, and again to get back.
_TRAVEL_TIMEOUT = 15.0
_LEDGER_ANSWER_TIMEOUT = 5.0


class Node(NamedTuple):
    job: str
    name: str


class Nodes(Kind):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._answers: dict[str, list[Item]] = {}

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        """Only a dry run goes there for this. A reap has each node look and end in one visit."""
        if self._request.options.dry_run:
            self.end(permits_for(self._errands(scene), self._request.policy), scene, deadline)
        return Look([*(told(item) for items in self._answers.values() for item in items), *self._errands(scene)])

    def _errands(self, scene: Scene) -> list[Finding]:
        view = self._request.view
        elsewhere = [run for run in scene.runs if view.needs_a_visit(run)]
        own = [run for run in elsewhere if run.uid == view.uid and not run.processes_gone]
        spared = spared_allocations([*scene.ledger.runs.values(), *scene.runs])
        due = (run for run in own if run.id not in self._answers and not is_spared_with_its_job(spared, run))
        return [Finding(self._unknown(run, "time ran out"), handle=run) for run in due]

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> None:
        """All nodes at once. A third of the time is kept back for the jobs, which are cancelled only afterwards."""
        options, runs = self._request.options, [permit.finding.handle for permit in permits]
        limit = deadline.within(min(options.grace + 2 * _TRAVEL_TIMEOUT, deadline.left * 2 / 3))
        options_there = options._replace(deadline=limit.left - min(_TRAVEL_TIMEOUT, limit.left / 4))
        runs_on = grouped(runs, lambda run: Node(run.opened.slurm_job, run.opened.node or run.place.host))
        visits = {
            node: Task(partial(_visit, node, runs_on[node], scene.ledger, options_there, limit, self._request.locating))
            for node in runs_on
        }
        overtime = Deadline(limit.left + 1)
        for node, visit in visits.items():
            try:
                if (items := visit.result(overtime)) is None:
                    raise SlurmError(helper_process.NO_ANSWER)
                self._note_answer(runs_on[node], items)
            except SlurmError as error:
                may_pass = not isinstance(error, SlurmUnreachable)
                self._answers |= {run.id: [self._unknown(run, str(error), may_pass=may_pass)] for run in runs_on[node]}

    def _note_answer(self, runs: Sequence[Run], items: Sequence[Item]) -> None:
        """The node may also answer for runs that are nested in these, which only it knows."""
        answers = grouped(items, lambda item: item.run)
        for run in runs:
            confirmed = self._request.view.absent_root(run)._replace(
                outcome=Outcome.GONE, detail=f"confirmed on {run.place.host}"
            )
            self._answers[run.id] = answers.get(run.id, [confirmed])
        for run_id, of_run in answers.items():
            self._answers.setdefault(run_id, of_run)

    def _unknown(self, run: Run, reason: str, *, may_pass: bool = True) -> Item:
        detail = f"{run.place.host} cannot be reached: {reason}"
        return self._request.view.absent_root(run)._replace(
            outcome=Outcome.UNKNOWN, detail=detail, worth_retrying=may_pass
        )


def _visit(
    node: Node, runs: Sequence[Run], ledger: Ledger, options: Options, limit: Deadline, locating: Locating
) -> list[Item]:
    if not (node.job.isdecimal() and re.fullmatch(r"\w[\w.-]*", node.name)):
        raise SlurmUnreachable("its record names no usable job and node")
    handed = tuple(HandedRun(run.id, run.opened) for run in runs)
    errand = Errand(options, selection.VISIT, ledger.directories, handed, time_to_locate=locating.seconds)
    far_end = [sys.executable, *FAR_END]
    reply = CommandClient().run_on_node(node.job, node.name, far_end, limit, codec.to_json(errand).encode())
    with contextlib.suppress(ValueError):
        report, _ = answer_in(os.fsdecode(reply.output))
        locating.note(report.whereabouts)
        return list(report.items)
    if STARTED.encode() in reply.output and not options.dry_run:
        items = _answer_in_ledger(runs, ledger, limit.within(options.grace + _LEDGER_ANSWER_TIMEOUT))
        if items is not None:
            return items
    raise SlurmError(reply.complaint("srun"))


def _answer_in_ledger(runs: Sequence[Run], ledger: Ledger, limit: Deadline) -> list[Item] | None:
    """Ending a job's last process ends the job, and with it the step. The visitor then reports in the ledger."""
    for _ in limit.polls(0.05, 0.5):
        ledger = ledger.again(limit)
        visits = [visit for run in runs if (visit := _new_visit(run, ledger))]
        if len(visits) == len(runs):
            return [item for visit in visits for item in visit.items]
    return None


def _new_visit(run: Run, ledger: Ledger) -> Reaped | None:
    reaps = ledger.runs.get(run.key, run).all(Reaped)
    return next((reaped for reaped in reaps if reaped.by == Caller.VISIT and reaped not in run.all(Reaped)), None)


def epilog(job: str, state: str, options: Options, deadline: Deadline, deliver: Callable[[Report], object]) -> Report:
    """Ends what one finished job has left on this node.

    That is this user's processes that have the job's ID in their environment, and the runs recorded inside the job.
    No two components of a heterogeneous job share a node. So here the ID of any of them stands for the whole job.
    """
    ledger = Ledger.read(Directories(None, state), deadline)
    view = ledger.view
    local = [run for run in ledger.runs.values() if run.uid == view.uid and run.place.host == view.here.host]
    inside = [run for run in local if job in (run.opened.slurm_job, *run.opened.slurm_components)]
    choice = choose.exactly(ledger, [])._replace(taken=[*inside, choose.from_slurm_job(job, view)])
    choice = choice.with_problems(ledger.problems_of_unidentified(view.uid))
    return reap(choice, options, deadline, selection.EPILOG, deliver)
