"""What one call of `reap` is to end: a run, a process, or whatever holds a port or a GPU.

`who` loads psutil and most kinds, which would add a sixth to a plain reap. So it is imported only where it is asked.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import click

from jobtrack import ci
from jobtrack.base import text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.settings import Options
from jobtrack.cli import printing
from jobtrack.explain.holders import Holder, HoldersFound, HolderState, is_in_reach, state_of
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import place, procfs
from jobtrack.linux.mark import short
from jobtrack.reap import choose
from jobtrack.reap.choose import Choice
from jobtrack.reap.steps import reap
from jobtrack.report import logs, words
from jobtrack.results import UNSETTLED, Item, ItemKind, LeftBecause, Life, Outcome, Report, RunSummary, unchecked
from jobtrack.rules import selection
from jobtrack.rules.selection import Policy

if TYPE_CHECKING:
    from jobtrack.explain.who import Resource


class Targets(NamedTuple):
    # What this process reaps itself.
    choice: Choice
    # For root: the IDs of the runs that are reaped as their users.
    of_users: Mapping[StateDir, Sequence[str]] = {}
    policy: Policy = selection.CHOSEN
    # Adds what can be said only afterwards.
    complete: Callable[[Report], Report] = lambda report: report


def of_run(prefix: str, directories: Directories, deadline: Deadline) -> Targets:
    """Root also looks in every user's ledger, unless the run is its own or in the output directory."""
    ledger = Ledger.read(directories, deadline)
    at_hand = choose.with_prefix(ledger.runs.values(), prefix)
    if ledger.view.uid != 0 or any(run.uid == 0 or run.in_output for run in at_hand):
        return Targets(choose.by_id(ledger, prefix))
    search = state_dirs.find(deadline)
    ledgers = {place: place.read(deadline) for place in search.state_dirs}
    places = {run: place for place, its_ledger in ledgers.items() for run in its_ledger.runs.values()}
    if found := choose.with_prefix(places, prefix):
        return Targets(Choice(ledger), {places[run]: [run.id] for run in found})
    unread = [problem for one in ledgers.values() for problem in one.problems if not problem.run]
    try:
        return Targets(choose.by_id(ledger, prefix))
    except WrongCall:
        if not (problems := [*search.problems, *unread]):
            raise
        return Targets(Choice(ledger, problems=problems))


def of_pid(pid: int, directories: Directories, options: Options, *, yes: bool) -> Targets:
    """Without a yes it shows the plan, and asks."""
    ledger = Ledger(directories, Snapshot())
    choice = Choice(ledger, [choose.from_named_pid(pid, ledger.view)])
    if yes or options.dry_run:
        return Targets(choice)
    from jobtrack.explain import who

    logs.show(reap(choice, options._replace(dry_run=True), Deadline(options.deadline)), sys.stderr)
    printing.tell(_described(who.about_process(pid, directories).holders))
    if not printing.can_ask():
        raise WrongCall("nothing was ended: --pid needs a yes on a terminal, or --yes")
    if not click.confirm("End these processes?", err=True):
        raise WrongCall("nothing was ended")
    return Targets(choice)


def of_holders(port: int | None, gpu: int | None, directories: Directories, options: Options, *, yes: bool) -> Targets:
    """Holding a port or a GPU proves nothing, so only an abandoned run is taken without a yes."""
    from jobtrack.explain import who

    resource = who.resource(port, gpu, directories)
    view, found = Viewpoint(), resource.holders()
    in_reach = [holder for holder in found.holders if is_in_reach(holder)]
    taken = [holder for holder in in_reach if state_of(holder) is HolderState.ABANDONED_RUN]
    undecided = [holder for holder in in_reach if state_of(holder) in (HolderState.LIVE_RUN, HolderState.LONE)]
    if undecided:
        printing.tell(_described(undecided))
        may_ask = printing.can_ask() and not view.ci and not options.dry_run
        if yes or (may_ask and click.confirm("End these, each with its whole run or its tree?", err=True)):
            taken, undecided = [*taken, *undecided], []
    targets = _targets(taken, Ledger.read(directories, Deadline(options.deadline)), view)
    return targets._replace(policy=selection.REAP, complete=partial(_complete, resource, found, taken, undecided))


def _described(holders: Sequence[Holder]) -> Iterator[str]:
    for holder in holders:
        item = holder.item
        holdings = (words.gpus(item.gpus), *(f"port {port}" for port in item.ports))
        command = logs.shown_command(item.command, item.full_command)
        yield text.columns(f"pid {item.id}", command, *holdings, item.test and f"from {item.test}")
        if holder.owner:
            remark = "" if holder.goes_with_run else f"its reap leaves this process: {item.detail}"
            yield "  " + text.columns(printing.about_run(holder.owner.summary), remark)
        else:
            title = f"run {short(item.run)}, whose ledger is not in reach" if item.run else "not tracked"
            yield "  " + text.columns(title, printing.whose(_as_a_run(holder)))


def _targets(holders: Sequence[Holder], ledger: Ledger, view: Viewpoint) -> Targets:
    own: list[Run] = []
    of_users = defaultdict(list)
    for holder in holders:
        owner = holder.owner if holder.goes_with_run else None
        if owner and owner.state_dir and view.uid == 0:
            of_users[owner.state_dir].append(holder.item.run)
        elif owner:
            own += filter(None, [ledger.runs.get((owner.uid, holder.item.run))])
        elif procfs.living(holder.process):  # Its PID may have been reused while the question stood.
            own.append(choose.from_named_pid(int(holder.item.id), view))
    return Targets(choose.exactly(ledger, own), of_users)


def _complete(
    resource: "Resource", before: HoldersFound, taken: Sequence[Holder], undecided: Sequence[Holder], report: Report
) -> Report:
    """Adds what still holds it. A supervisor may have started a new holder at once, so that takes another look."""
    now = resource.holders() if taken and not report.dry_run else before
    processes = (item for item in report.items if item.kind == ItemKind.PROCESS)
    told = {item.id for item in processes if item.outcome in UNSETTLED} | {holder.item.id for holder in undecided}
    left_runs = {holder.item.run for holder in undecided if holder.goes_with_run}
    staying = [holder for holder in now.holders if holder.item.id not in told and holder.item.run not in left_runs]
    if report.dry_run:
        staying = [holder for holder in staying if holder not in taken]
    items = [_still_holding(holder, resource) for holder in staying]
    items += [unchecked(resource.name, problem) for problem in now.problems]
    runs = tuple(dict.fromkeys(_as_a_run(holder)._replace(left=LeftBecause.NEEDS_CHOICE) for holder in undecided))
    report = report.joined_with(Report(runs=runs, items=tuple(items)))
    if undecided:
        return report._replace(conclusion=f"Something still holds {resource.name}. To end that too, add --yes")
    return report if report.items or report.runs else report._replace(conclusion=resource.if_free)


def _still_holding(holder: Holder, resource: "Resource") -> Item:
    item = holder.item._replace(outcome=Outcome.UNKNOWN, run="", test="")
    if state_of(holder) is HolderState.IDLE:
        return item._replace(outcome=Outcome.UNTRACKED, detail="left: it has the card open, and holds no memory there")
    if state_of(holder) is HolderState.NO_PROCESS:
        return item._replace(id=item.gpus[0].gpu, detail=f"pid {item.id}: {item.detail}")
    if not is_in_reach(holder):
        return item._replace(detail=f"it is user {holder.user}'s: sudo jobtrack reap {resource.flag}")
    return item._replace(outcome=Outcome.REMAINS, detail=f"it holds {resource.name} now: jobtrack who {resource.flag}")


def _as_a_run(holder: Holder) -> RunSummary:
    """The run that a yes would end: its own, else one of just its tree."""
    if holder.owner and holder.goes_with_run:
        return holder.owner.summary
    pid = int(holder.item.id)
    # An orphan no longer shows whether its job goes on.
    state = Life.UNKNOWN if holder.ci and not ci.job_shell(holder.ci, pid) else Life.RUNNING
    return RunSummary(f"pid {pid}", state, place.hostname(), holder.ci, pid, user=holder.user)
