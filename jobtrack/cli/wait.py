"""`jobtrack wait`: returns when the cards and the ports that a job needs are free."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from json import loads

import click

from jobtrack.base import log, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.cli import options, printing
from jobtrack.cli.look import show_holders
from jobtrack.explain import free
from jobtrack.explain.free import Need
from jobtrack.explain.holders import LOOK_TIMEOUT, HoldersFound, next_steps
from jobtrack.ledger.directories import Directories
from jobtrack.report import logs
from jobtrack.results import Report, Result
from jobtrack.supervise import sweep

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
# The driver and a reap get this long also when the deadline is nearer. A driver may have to wake up.
_SHORTEST_STEP = 5.0
_EXIT_CODES = {Result.CLEAN: 0, Result.REMAINS: 1, Result.UNKNOWN: 3}


@click.command("wait")
@click.option(
    "--gpu",
    "gpus",
    multiple=True,
    metavar="N|all",
    help="This GPU, numbered as for `who`. `all` is the job's, by CUDA_VISIBLE_DEVICES or AMD's variables.",
)
@click.option("--port", "ports", type=options.PORT, multiple=True, metavar="N", help="This port.")
@options.of(settings.MAX_USED, metavar="SIZE")
@options.of(settings.DEADLINE)
@options.of(settings.GRACE)
@options.of(settings.JSON)
@options.verbose
def wait_command(gpus: Sequence[str], ports: Sequence[int], max_used: str, json: bool, **tuning: object) -> int:
    """Wait until the GPUs and the ports that a job needs are free.

    Both flags can be repeated. Without either it is `--gpu all`. It reaps a holder that `sweep --include-recent` would
    take, and never ends a live run or an untracked process.

    \b
    Exit 0: all is free.
    Exit 1: something is still taken at the deadline.
    Exit 3: it cannot see whether something is free.

    \b
    Example:
      jobtrack wait --port 8000 --deadline 5m
    """
    if wrong := [gpu for gpu in gpus if not re.fullmatch(rf"[0-9]{{1,4}}|{free.ALL}", gpu)]:
        raise click.UsageError(f"--gpu takes one card's number or `all`, and can be repeated. It got {wrong[0]!r}")
    most = settings.size(max_used) if max_used.strip() else None
    look = partial(free.look_at, gpus if gpus or ports else [free.ALL], ports, most)
    with printing.progress("waiting"):
        found, reaped = _wait(look, Directories.from_settings(), settings.options(**tuning))
    if reaped.runs and not json:
        logs.show(reaped, sys.stdout)
    return _EXIT_CODES[_show(found, reaped, json=json)]


def _wait(
    look: Callable[[Directories, Deadline], list[Need]], directories: Directories, tuned: Options
) -> tuple[list[Need], Report]:
    """Returns the last look, and what was reaped on the way."""
    deadline, reaped = Deadline(tuned.deadline), Report()
    for number, _ in enumerate(deadline.polls(_FIRST_PAUSE, _LONGEST_PAUSE)):
        found = look(directories, deadline.within(LOOK_TIMEOUT, at_least=_SHORTEST_STEP))
        abandoned = {holder.item.run for need in found for holder in need.holders if holder.is_abandoned}
        if untried := abandoned - {run.id for run in reaped.runs}:
            timeout = deadline.within(deadline.left, at_least=_SHORTEST_STEP)
            reaped = reaped.joined_with(sweep.of_holders(untried, directories, tuned, timeout))
            found = look(directories, deadline.within(LOOK_TIMEOUT, at_least=_SHORTEST_STEP))
        taken = [need for need in found if need.is_taken]
        if not taken or any(need.problem for need in found):
            break
        if number == 0 and not deadline.over:
            log.warn(f"waiting up to {tuned.deadline:g} s for {_names(taken)}")
    return found, reaped


def _show(found: Sequence[Need], reaped: Report, *, json: bool) -> Result:
    taken, problems = [need for need in found if need.is_taken], [need.problem for need in found if need.problem]
    result = Result.UNKNOWN if problems else Result.REMAINS if taken else Result.CLEAN
    holders = list(dict.fromkeys(holder for need in taken for holder in need.holders))
    notes = [*problems, *(need.unseen for need in taken if need.unseen)]
    verdict = f"Still taken: {_names(taken)}." if taken else f"Free: {_names(found) or 'this job was given no GPU'}."
    if not json and (taken or not problems):
        print(verdict, flush=True)
    show_holders(
        HoldersFound(holders, notes),
        next_steps(holders, ""),
        "",
        json=json,
        result=result,
        reaped=loads(logs.report_as_json(reaped)),
    )
    return result


def _names(needs: Sequence[Need]) -> str:
    return ", ".join(need.name for need in needs)
