"""Reaps runs that were recorded on other hosts, through a step in the allocation that they ran in."""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.base.thread import Task
from jobtrack.ledger import stored_items, visit_answer
from jobtrack.ledger.handover import HandedRun, Handover
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.results import Item, Outcome
from jobtrack.slurm import cli_backend
from jobtrack.slurm.client import SlurmError

_TRAVEL_SECONDS = 15.0
_WRITING_SECONDS = 5.0


def visit(
    runs: Sequence[Run], ledger: Ledger, view: Viewpoint, options: Options, deadline: Deadline
) -> dict[str, list[Item]]:
    """All hosts at once. A third of the time is kept back for the jobs, which are cancelled only afterwards."""
    limit = deadline.within(min(options.grace + 2 * _TRAVEL_SECONDS, deadline.left * 2 / 3))
    there = options._replace(deadline=limit.left - min(_TRAVEL_SECONDS, limit.left / 4))
    stops = defaultdict(list)
    for run in runs:
        stops[run.opened.slurm_job, run.opened.node or run.place.host].append(run)
    tasks = [(some, Task(partial(_step, *stop, some, ledger, there, limit))) for stop, some in stops.items()]
    found: dict[str, list[Item]] = {}
    for some, task in tasks:
        answer = task.result(Deadline(limit.left + 1))
        for run in some:
            if isinstance(answer, list):
                found[run.id] = [item for item in answer if item.run == run.id]
            else:
                detail = f"{run.place.host} cannot be reached: {answer or 'no answer in time'}"
                found[run.id] = [view.absent_root(run)._replace(outcome=Outcome.UNKNOWN, detail=detail)]
        if isinstance(answer, list):  # Of runs nested in these, which only the node knows.
            found[some[0].id] += [item for item in answer if item.run not in {run.id for run in runs}]
    return found


def _step(
    job: str, node: str, runs: Sequence[Run], ledger: Ledger, options: Options, limit: Deadline
) -> list[Item] | str:
    """The items, or why there are none."""
    if not (job.isdecimal() and re.fullmatch(r"\w[\w.-]*", node)):
        return "its record names no usable job and node"
    handover = Handover(tuple(HandedRun(run.id, run.opened) for run in runs), ledger.directories, options)
    step = [f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--chdir=/", "--mpi=none"]
    try:
        done = cli_backend.run(
            ["srun", *step, sys.executable, "-m", "jobtrack.supervise.remote_reap"], limit, handover.to_json().encode()
        )
    except SlurmError as error:
        return str(error)
    started = visit_answer.STARTED in done.stdout
    if (items := visit_answer.items_in(done.stdout)) is not None:
        return items
    else:
        if not started and b"xpired" in done.stderr:
            return f"its job {job} is over. Reap on that node"
        return (
            _written_down(runs, ledger, limit.within(options.grace + _WRITING_SECONDS))
            if started and not options.dry_run
            else None
        ) or cli_backend.complaint(done)


def _written_down(runs: Sequence[Run], ledger: Ledger, limit: Deadline) -> list[Item] | None:
    """Ending a job's last process ends the job, and with it the step. The visitor then reports in the ledger."""
    for _ in limit.polls(0.05, 0.5):
        ledger = ledger.again(limit)
        latest = [_new_visit(run, ledger) for run in runs]
        if all(latest):
            return [stored_items.restore(item) for reaped in latest if reaped for item in reaped.items]
    return None


def _new_visit(run: Run, ledger: Ledger) -> Reaped | None:
    records = ledger.runs.get(run.key, run).all(Reaped)
    return next((one for one in records if one.by == "visit" and one not in run.all(Reaped)), None)
