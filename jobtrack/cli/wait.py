"""`jobtrack wait`: returns when the cards and the ports that a job needs are free."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from json import loads
from typing import NamedTuple

import click

from jobtrack.base import log, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.cli import options, printing
from jobtrack.cli.look import show_holders
from jobtrack.explain import who
from jobtrack.explain.holders import LOOK_TIMEOUT, Holder, HoldersFound, next_steps
from jobtrack.ledger.directories import Directories
from jobtrack.report import logs
from jobtrack.resources import gpu_watch
from jobtrack.resources.cards import Card, cards_of_job
from jobtrack.results import Report, Result
from jobtrack.supervise import sweep

_ALL = "all"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
# The driver and a reap get this long also when the deadline is nearer. A driver may have to wake up.
_SHORTEST_STEP = 5.0
_EXIT_CODES = {Result.CLEAN: 0, Result.REMAINS: 1, Result.UNKNOWN: 3}


class Need(NamedTuple):
    """One card or port, as one look has found it."""

    name: str
    is_taken: bool = False
    holders: Sequence[Holder] = ()
    # That it has a holder which is out of sight.
    unseen: str = ""
    # Why it is not known whether it is free.
    problem: str = ""


@click.command("wait")
@click.option(
    "--gpu",
    "gpus",
    multiple=True,
    metavar="N|all",
    help="This GPU, numbered as for `who`. `all` is the job's, by CUDA_VISIBLE_DEVICES or AMD's variables.",
)
@options.ports(help="This port.")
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
    if wrong := [gpu for gpu in gpus if not re.fullmatch(rf"[0-9]{{1,4}}|{_ALL}", gpu)]:
        raise click.UsageError(f"--gpu takes one card's number or `all`, and can be repeated. It got {wrong[0]!r}")
    most = settings.size(max_used) if max_used.strip() else None
    look = partial(_look_at, gpus if gpus or ports else [_ALL], ports, most)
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


def _look_at(
    gpus: Sequence[str], ports: Sequence[int], max_used: int | None, directories: Directories, deadline: Deadline
) -> list[Need]:
    """`gpus` are numbers, or _ALL."""
    found = _cards(gpus, max_used, directories, deadline) if gpus else []
    for port in dict.fromkeys(ports):
        holders, unseen = who.about_port(port, directories)
        found.append(Need(f"port {port}", bool(holders or unseen), holders, "".join(unseen)))
    return found


def _cards(gpus: Sequence[str], max_used: int | None, directories: Directories, deadline: Deadline) -> list[Need]:
    reading = gpu_watch.read_cards(deadline.left)
    if reading.error or not reading.cards:
        return [Need("the GPUs", problem=reading.error or "no GPU is in sight")]
    numbered = [card for gpu in gpus if gpu != _ALL for card in who.cards_numbered(int(gpu), reading)]
    of_job = cards_of_job(reading.cards, os.environ) if _ALL in gpus else ()
    holders = who.about_cards(reading, directories)
    return [_card(card, holders, max_used) for card in reading.cards if card in (*numbered, *of_job)]


def _card(card: Card, holders: Sequence[Holder], max_used: int | None) -> Need:
    its_holders = [holder for holder in holders if any(use.gpu == card.name for use in holder.item.gpus)]
    is_taken = card.is_taken(max_used)
    in_use = f" ({text.size(card.used)} in use)" if is_taken and card.used else ""
    return Need(f"GPU {card.name}{in_use}", is_taken, its_holders, card.unseen, who.blind_spot(card))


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
