"""Runs that were recorded on other hosts, reached through a step in the allocation that they ran in.

The far end is jobtrack itself, which proves ownership there.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.base.thread import Task
from jobtrack.kinds.health import Check
from jobtrack.kinds.interface import Findings, Look, Request, Scene, State, Thing
from jobtrack.ledger import spared_jobs, stored_items, visit_answer
from jobtrack.ledger.handover import HandedRun, Handover
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped
from jobtrack.ledger.run import Run
from jobtrack.results import Caller, Item, Outcome
from jobtrack.slurm import node_step
from jobtrack.slurm.client import SlurmError

_FAR_END = "jobtrack.supervise.remote_reap"
# The time that srun may take to get there, and again to get back.
_TRAVEL_TIMEOUT = 15.0
_LEDGER_ANSWER_TIMEOUT = 5.0


class Node(NamedTuple):
    job: str
    name: str


class Unreachable(Exception):
    """A visit brought no answer."""


class NoWayThere(Unreachable):
    """No later visit can bring one either."""


class Remote:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._answers: dict[str, list[Item]] = {}

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        self._ledger = scene.ledger
        things = [Thing(item, State.SETTLED) for items in self._answers.values() for item in items]
        for run in self._unvisited(scene):
            things.append(Thing(self._unknown(run, "time ran out"), State.LIVE, handle=run))
        return Look(things)

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        self._visit_all([thing.handle for thing in things], deadline)

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        if self._request.options.dry_run:
            self._visit_all(self._unvisited(scene), deadline)
        return Findings([thing.item for thing in self.look(scene, deadline).things])

    def _unvisited(self, scene: Scene) -> list[Run]:
        view = self._request.view
        elsewhere = [run for run in scene.runs if view.needs_a_visit(run)]
        own = [run for run in elsewhere if run.uid == view.uid and not run.processes_gone]
        spared = spared_jobs.allocations([*scene.ledger.runs.values(), *scene.runs])
        return [run for run in own if run.id not in self._answers and not spared_jobs.shelter(spared, run)]

    def _visit_all(self, runs: Sequence[Run], deadline: Deadline) -> None:
        """All nodes at once. A third of the time is kept back for the jobs, which are cancelled only afterwards."""
        options = self._request.options
        limit = deadline.within(min(options.grace + 2 * _TRAVEL_TIMEOUT, deadline.left * 2 / 3))
        options_there = options._replace(deadline=limit.left - min(_TRAVEL_TIMEOUT, limit.left / 4))
        runs_on = defaultdict(list)
        for run in runs:
            runs_on[Node(run.opened.slurm_job, run.opened.node or run.place.host)].append(run)
        visits = {
            node: Task(partial(_visit, node, runs_on[node], self._ledger, options_there, limit)) for node in runs_on
        }
        overtime = Deadline(limit.left + 1)
        for node, visit in visits.items():
            try:
                if (items := visit.result(overtime)) is None:
                    raise Unreachable("no answer in time")
                self._keep_answer(runs_on[node], items)
            except (Unreachable, SlurmError) as error:
                may_pass = not isinstance(error, NoWayThere)
                self._answers |= {run.id: [self._unknown(run, str(error), may_pass=may_pass)] for run in runs_on[node]}

    def _keep_answer(self, runs: Sequence[Run], items: Sequence[Item]) -> None:
        """The node may also answer for runs that are nested in these, which only it knows."""
        answers: dict[str, list[Item]] = {run.id: [] for run in runs}
        for item in items:
            answers.setdefault(item.run, []).append(item)
        for run in runs:
            confirmed = self._request.view.absent_root(run)
            confirmed = confirmed._replace(outcome=Outcome.GONE, detail=f"confirmed on {run.place.host}")
            self._answers[run.id] = answers.pop(run.id) or [confirmed]
        for run_id, of_run in answers.items():
            self._answers.setdefault(run_id, of_run)

    def _unknown(self, run: Run, reason: str, *, may_pass: bool = True) -> Item:
        detail = f"{run.place.host} cannot be reached: {reason}"
        root = self._request.view.absent_root(run)
        return root._replace(outcome=Outcome.UNKNOWN, detail=detail, worth_retrying=may_pass)


def _visit(node: Node, runs: Sequence[Run], ledger: Ledger, options: Options, limit: Deadline) -> list[Item]:
    if not (node.job.isdecimal() and re.fullmatch(r"\w[\w.-]*", node.name)):
        raise NoWayThere("its record names no usable job and node")
    handover = Handover(tuple(HandedRun(run.id, run.opened) for run in runs), ledger.directories, options)
    try:
        reply = node_step.run(node.job, node.name, [sys.executable, "-m", _FAR_END], limit, handover.to_json().encode())
    except node_step.JobIsOver:
        raise NoWayThere(f"its job {node.job} is over there. Reap on that node") from None
    if (items := visit_answer.items_in(reply.output)) is not None:
        return items
    if visit_answer.STARTED in reply.output and not options.dry_run:
        items = _answer_in_ledger(runs, ledger, limit.within(options.grace + _LEDGER_ANSWER_TIMEOUT))
    if items is None:
        raise Unreachable(reply.reason)
    return items


def _answer_in_ledger(runs: Sequence[Run], ledger: Ledger, limit: Deadline) -> list[Item] | None:
    """Ending a job's last process ends the job, and with it the step. The visitor then reports in the ledger."""
    for _ in limit.polls(0.05, 0.5):
        ledger = ledger.again(limit)
        visits = [visit for run in runs if (visit := _new_visit(run, ledger))]
        if len(visits) == len(runs):
            return [stored_items.restore(item) for visit in visits for item in visit.items]
    return None


def _new_visit(run: Run, ledger: Ledger) -> Reaped | None:
    for reaped in ledger.runs.get(run.key, run).all(Reaped):
        if reaped.by == Caller.VISIT and reaped not in run.all(Reaped):
            return reaped
    return None


def open_kind(request: Request) -> Remote:
    return Remote(request)


def checks(options: Options, deadline: Deadline) -> Mapping[str, Check]:
    """A visit can be tried only inside an allocation."""
    return {}
