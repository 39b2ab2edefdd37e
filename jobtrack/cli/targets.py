"""What one call of `reap` is to end: a run, a process, or whatever holds a port or a GPU."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import click

from jobtrack import ci
from jobtrack.base import text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.settings import Options
from jobtrack.cli import printing
from jobtrack.explain import who
from jobtrack.explain.holders import Holder, HoldersFound, HolderState, is_in_reach, state_of
from jobtrack.explain.who import Resource
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import place, procfs
from jobtrack.linux.mark import short
from jobtrack.reap import choose
from jobtrack.reap.choose import Choice
from jobtrack.reap.steps import reap
from jobtrack.report import logs, words
from jobtrack.results import UNSETTLED, Item, ItemKind, LeftBecause, Outcome, Problem, Report, RunState, RunSummary
from jobtrack.supervise import as_user


class Targets(NamedTuple):
    # What this process reaps itself.
    choice: Choice
    # For root: the IDs of the runs that are reaped as their users.
    of_users: "Mapping[StateDir, Sequence[str]] | None" = None
    # Adds what can be said only afterwards.
    complete: Callable[[Report], Report] = lambda report: report

    def reap_as_users(self, options: Options, deadline: Deadline) -> Report:
        if not self.of_users:
            return Report()
        tasks = {place: as_user.UserTask(options, runs=tuple(runs)) for place, runs in self.of_users.items()}
        return as_user.carry_out(tasks, deadline)


# Turns `reap --run` and `reap --pid` into what is to be ended, and asks where that needs a yes.


def of_run(prefix: str, directories: Directories, deadline: Deadline) -> Targets:
    """Root also looks in every user's ledger, unless the run is its own or in the output directory."""
    ledger, view = Ledger.read(directories, deadline), Viewpoint()
    at_hand = choose.with_prefix(ledger.runs.values(), prefix)
    if view.uid != 0 or any(run.uid == 0 or run.in_output for run in at_hand):
        return Targets(choose.by_id(ledger, view, prefix))
    search = state_dirs.find(deadline)
    ledgers = {place: place.read(deadline) for place in search.state_dirs}
    places = {run: place for place, its_ledger in ledgers.items() for run in its_ledger.runs.values()}
    if found := choose.with_prefix(places, prefix):
        return Targets(Choice(ledger, view), {places[run]: [run.id] for run in found})
    unread = [problem for one in ledgers.values() for problem in one.problems if not problem.run]
    try:
        return Targets(choose.by_id(ledger, view, prefix))
    except WrongCall:
        if not (problems := [*search.problems, *unread]):
            raise
        return Targets(Choice(ledger, view, problems=problems))


def of_pid(pid: int, directories: Directories, options: Options, *, yes: bool) -> Targets:
    """Without a yes it shows the plan, and asks."""
    view = Viewpoint()
    choice = Choice(Ledger(directories, Snapshot()), view, [choose.from_named_pid(pid, view)])
    if yes or options.dry_run:
        return Targets(choice)

    logs.show(reap(choice, options._replace(dry_run=True), Deadline(options.deadline)), sys.stderr)
    printing.tell(described(who.about_process(pid, directories).holders))
    if not printing.can_ask():
        raise WrongCall("nothing was ended: --pid needs a yes on a terminal, or --yes")
    if not click.confirm("End these processes?", err=True):
        raise WrongCall("nothing was ended")
    return Targets(choice)


# `reap --port` and `reap --gpu`. Holding either proves nothing, so only an abandoned run is taken without a yes.


def of_holders(port: int | None, gpu: int | None, directories: Directories, options: Options, *, yes: bool) -> Targets:
    resource = Resource(port, gpu)
    view, answer = Viewpoint(), resource.holders(directories)
    in_reach = [holder for holder in answer.holders if is_in_reach(holder)]
    taken = [holder for holder in in_reach if state_of(holder) is HolderState.ABANDONED_RUN]
    undecided = [holder for holder in in_reach if state_of(holder) in (HolderState.LIVE_RUN, HolderState.LONE)]
    if undecided:
        printing.tell(described(undecided))
        may_ask = printing.can_ask() and not view.ci and not options.dry_run
        if yes or (may_ask and click.confirm("End these, each with its whole run or its tree?", err=True)):
            taken, undecided = [*taken, *undecided], []
    targets = _targets(taken, Ledger.read(directories, Deadline(options.deadline)), view)
    return targets._replace(complete=partial(complete, resource, directories, answer, taken, undecided))


def described(holders: Sequence[Holder]) -> Iterator[str]:
    for holder in holders:
        held = (words.gpus(holder.gpus), *(f"port {port}" for port in holder.ports))
        command = logs.shown_command(holder.command, holder.full_command)
        yield text.columns(f"pid {holder.id}", command, *held, holder.test and f"from {holder.test}")
        if holder.owner:
            remark = "" if holder.goes_with_run else f"its reap leaves this process: {holder.detail}"
            yield "  " + text.columns(printing.about_run(holder.owner.summary), remark)
        else:
            title = f"run {short(holder.run)}, whose ledger is not in reach" if holder.run else "not tracked"
            yield "  " + text.columns(title, printing.whose(holder.user, holder.ci, state_without_ledger(holder)))


def _targets(holders: Sequence[Holder], ledger: Ledger, view: Viewpoint) -> Targets:
    own: list[Run] = []
    of_users = defaultdict(list)
    for holder in holders:
        owner = holder.owner if holder.goes_with_run else None
        if owner and owner.state_dir and view.uid == 0:
            of_users[owner.state_dir].append(holder.run)
        elif owner:
            own += filter(None, [ledger.runs.get((owner.uid, holder.run))])
        elif procfs.living(holder.process):  # Its PID may have been reused while the question stood.
            own.append(choose.from_named_pid(int(holder.id), view))
    return Targets(choose.exactly(ledger, view, own), of_users)


# Adds to the report of `reap --port` or `reap --gpu` what still holds that port or GPU.


def complete(
    resource: Resource,
    directories: Directories,
    before: HoldersFound,
    taken: Sequence[Holder],
    undecided: Sequence[Holder],
    report: Report,
) -> Report:
    """A supervisor may have started a new holder at once, so the result rests on another look."""
    now = resource.holders(directories) if taken and not report.dry_run else before
    processes = (item for item in report.items if item.kind == ItemKind.PROCESS)
    told = {item.id for item in processes if item.outcome in UNSETTLED} | {holder.id for holder in undecided}
    left_runs = {holder.run for holder in undecided if holder.goes_with_run}
    staying = [holder for holder in now.holders if holder.id not in told and holder.run not in left_runs]
    if report.dry_run:
        staying = [holder for holder in staying if holder not in taken]
    items = [_still_holding(holder, resource) for holder in staying]
    items += [Problem(resource.name, problem).as_item() for problem in now.problems]
    runs = tuple(dict.fromkeys(map(_not_taken, undecided)))
    report = report.joined_with(Report(runs=runs, items=tuple(items)))
    if undecided:
        return report._replace(conclusion=f"Something still holds {resource.name}. To end that too, add --yes")
    return report if report.items or report.runs else report._replace(conclusion=resource.if_free)


def _still_holding(holder: Holder, resource: Resource) -> Item:
    standing = state_of(holder)
    if standing is HolderState.IDLE:
        outcome, detail = Outcome.UNTRACKED, "left: it has the card open, and holds no memory there"
    elif standing is HolderState.NO_PROCESS:
        outcome, detail = Outcome.UNKNOWN, f"pid {holder.id}: {holder.detail}"
    elif not is_in_reach(holder):
        outcome, detail = Outcome.UNKNOWN, f"it is user {holder.user}'s: sudo jobtrack reap {resource.flag}"
    else:
        outcome, detail = Outcome.REMAINS, f"it holds {resource.name} now: jobtrack who {resource.flag}"
    return Item(
        kind=holder.kind,
        id=holder.gpus[0].gpu if standing is HolderState.NO_PROCESS else holder.id,
        outcome=outcome,
        evidence=holder.evidence,
        command=holder.command,
        full_command=holder.full_command,
        detail=detail,
        gpus=holder.gpus,
        ports=holder.ports,
    )


def _not_taken(holder: Holder) -> RunSummary:
    if holder.owner and holder.goes_with_run:
        return holder.owner.summary._replace(left=LeftBecause.NEEDS_CHOICE)
    state, host = state_without_ledger(holder), place.hostname()
    return RunSummary(f"pid {holder.id}", state, host, holder.ci, int(holder.id), LeftBecause.NEEDS_CHOICE, holder.user)


def state_without_ledger(holder: Holder) -> RunState:
    """An orphan no longer shows whether its job goes on."""
    has_lost_its_job = holder.ci and not ci.job_shell(holder.ci, int(holder.id))
    return RunState.UNSEEN if has_lost_its_job else RunState.RUNNING
