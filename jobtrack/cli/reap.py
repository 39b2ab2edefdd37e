"""`jobtrack reap` and `sweep`. `reap` is to end some runs, a process, or whatever holds a port or a GPU.

`who` loads psutil and most kinds, which would add a sixth to a plain reap. So it is imported only where it is asked.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import click

from jobtrack import ci
from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import warn
from jobtrack.base.settings import Options
from jobtrack.cli import options, printing
from jobtrack.explain.holders import Holder, HoldersFound, lines_of
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.ledger.updates import failure_of
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import place, procfs
from jobtrack.linux.mark import short
from jobtrack.reap import build_report, choose, unrecorded
from jobtrack.reap.choose import Choice
from jobtrack.reap.steps import finished_by_themselves, reap
from jobtrack.record.handover import Errand
from jobtrack.report import logs
from jobtrack.results import UNSETTLED, Item, ItemKind, LeftBecause, Life, Outcome, Report, RunSummary, unchecked
from jobtrack.rules import selection
from jobtrack.rules.selection import Policy, Reach
from jobtrack.rules.verdict import exit_code_of
from jobtrack.supervise import as_user
from jobtrack.supervise.sweep import notes_on_earlier_jobs, sweep

if TYPE_CHECKING:
    from jobtrack.explain.who import Resource

_JUNIT_TIMEOUT = 5.0


class Targets(NamedTuple):
    # What this process reaps itself.
    choice: Choice
    # For root: the IDs of the runs that are reaped as their users.
    of_users: Mapping[StateDir, Sequence[str]] = {}
    policy: Policy = selection.CHOSEN
    # Adds what can be said only afterwards.
    complete: Callable[[Report], Report] = lambda report: report


@click.command("reap")
@options.output
@options.single(
    "--run", "run_id", metavar="ID", help="Only this run, by the ID that reports show, and those nested in it."
)
@click.option(
    "--pid",
    "pids",
    type=options.PID,
    multiple=True,
    metavar="PID",
    help="This process and its descendants. Needs a yes.",
)
@options.ports(help="Free this port. Needs a yes unless its holder's run is over.")
@options.gpus(help="As --port, for the GPU that nvidia-smi or ROCm numbers N.")
@click.option("--all", "everything", is_flag=True, help="Every run of the directory, live ones too.")
# Else click would suggest --all, which ends live runs.
@click.option("--all-users", is_flag=True, hidden=True)
@click.option("-y", "--yes", is_flag=True, help="Answer yes.")
@options.of(settings.GRACE)
@options.of(settings.DEADLINE)
@options.of(settings.DRY_RUN)
@options.of(settings.NO_WAIT)
@options.of(settings.FAIL_ON_LEAK)
@options.of(settings.JSON)
@options.of(settings.JUNIT, metavar="FILE")
@options.of(settings.SLURM_BACKEND)
@options.of(settings.SUDO)
@options.verbose
def reap_command(
    output: str | None,
    run_id: str | None,
    pids: Sequence[int],
    ports: Sequence[int],
    gpus: Sequence[int],
    everything: bool,
    all_users: bool,
    yes: bool,
    fail_on_leak: bool,
    json: bool,
    junit: str,
    **tuning: object,
) -> int:
    """End what a run owns, confirm that it is gone, and report.

    In a CI job it takes that job's runs. By hand it takes the runs of the output directory, and asks before it ends one
    that a CI job may still need. --pid, --port and --gpu can be repeated.

    \b
    Exit 0: all is confirmed gone, or nothing was recorded.
    Exit 1: something remains.
    Exit 2: a wrong call, or a choice that needs a yes.
    Exit 3: something could not be checked.

    \b
    Examples:
      jobtrack reap --dry-run
      jobtrack reap --run 7f3a91c2
    """
    if all_users:
        raise click.UsageError("reap has no --all-users. Use `jobtrack sweep --all-users`, or name one run with --run")
    if sum(map(bool, (run_id is not None, pids, ports or gpus, everything))) > 1:
        raise click.UsageError("--run, --pid, --all, and --port or --gpu exclude each other")
    tuned = settings.options(**tuning)
    directories = Directories.from_settings(output)
    deadline = Deadline(tuned.deadline)
    if run_id is not None:
        targets = _of_run(run_id, directories, deadline)
    elif pids:
        targets = _of_pids(pids, directories, tuned, yes=yes)
    elif ports or gpus:
        targets = _of_holders(ports, gpus, directories, tuned, yes=yes)
    else:
        targets = _by_rules(directories, tuned, deadline, everything=everything, yes=yes)
    if printing.can_ask():  # The time that a person took to answer is not the reap's.
        deadline = Deadline(tuned.deadline)

    report, junit_failed = _reap_and_show(targets, tuned, deadline, json=json, junit=junit)
    if fail_on_leak and report.leaks:
        warn(f"--fail-on-leak: {len(report.leaks)} left behind")
        return 1
    return 3 if junit_failed and not exit_code_of(report) else exit_code_of(report)


def _reap_and_show(
    targets: Targets, tuned: Options, deadline: Deadline, *, json: bool, junit: str
) -> tuple[Report, bool]:
    """The report, and whether the JUnit file could not be written."""
    junit_failed, shown = False, Report()
    with ExitStack() as spinner:
        if targets.choice.taken or targets.of_users:
            spinner.enter_context(printing.progress("reaping"))
        tasks = {place: Errand(tuned, targets.policy, run_ids=tuple(runs)) for place, runs in targets.of_users.items()}
        of_users = as_user.carry_out(tasks, deadline)

        def deliver(own: Report) -> None:
            nonlocal junit_failed, shown
            shown = targets.complete(own.joined_with(of_users))
            spinner.close()
            if junit:  # First, since the log may be stalled.
                junit_failed = not _write_junit(shown, junit)
            printing.show(shown, deadline, json=json)

        if not targets.choice.taken:
            deliver(build_report.of_choice(targets.choice, dry_run=tuned.dry_run))
            return shown, junit_failed
        own = reap(targets.choice, tuned, deadline, targets.policy, deliver)
    # The last step comes after the report, and may have failed.
    return shown._replace(items=tuple(dict.fromkeys((*shown.items, *own.items)))), junit_failed


def _write_junit(report: Report, path: str) -> bool:
    from jobtrack.report import junit

    if failure := failure_of(lambda: junit.write(report, settings.absolute(path)), Deadline(_JUNIT_TIMEOUT)):
        warn(f"cannot write {path}: {failure}")
    return not failure


@click.command("sweep")
@options.of(settings.OLDER_THAN)
@click.option("--include-recent", is_flag=True, help="Also younger runs, if their CI job is seen to have ended.")
@click.option("--all", "by_hand_too", is_flag=True, help="Also the runs that were recorded outside CI.")
@options.all_users
@options.of(settings.GRACE)
@options.of(settings.DEADLINE)
@options.of(settings.DRY_RUN)
@options.of(settings.JSON)
@options.of(settings.SLURM_BACKEND)
@options.of(settings.SUDO)
@options.verbose
def sweep_command(
    older_than: float, include_recent: bool, by_hand_too: bool, all_users: bool, json: bool, **tuning: object
) -> int:
    """Reap what this user's earlier CI jobs have left on this host.

    For a timer, or the start of the next job. It never takes the run of a CI job that is still going.
    Of a GitLab job on another host that is past its timeout, it cancels the Slurm jobs. It exits as reap does.

    \b
    Example:
      jobtrack sweep --include-recent
    """
    tuned = settings.options(**tuning)
    deadline = Deadline(tuned.deadline)
    reach, show = Reach(older_than, include_recent, by_hand_too), partial(printing.show, deadline=deadline, json=json)
    if all_users:
        report = as_user.for_all_users(Errand(tuned, sweep=reach), deadline)
        show(report)
    else:
        hint = options.hint_for_root("jobtrack sweep --all-users")
        directories = Directories.from_settings()._replace(output=None)
        report = sweep(directories, tuned, deadline, reach, lambda report: show(report.with_notes(*hint)))
    return exit_code_of(report)


# What one call of `reap` is to end.


def _by_rules(directories: Directories, tuned: Options, deadline: Deadline, *, everything: bool, yes: bool) -> Targets:
    asks = printing.can_ask() and not tuned.dry_run
    ledger = Ledger.read(directories, deadline)
    choice = choose.by_rules(ledger, everything=everything, can_ask=asks)
    if finished := finished_by_themselves(choice.undecided, ledger, tuned, deadline):
        choice = choose.by_rules(ledger, confirmed=finished, can_ask=asks)
    if choice.undecided and not yes and asks and not ledger.view.ci:
        printing.tell([printing.about_run(ledger.lives.summary(run)) for run in choice.undecided])
        yes = click.confirm("Reap these runs?", err=True)
    if choice.undecided and yes and not tuned.dry_run:
        choice = choose.by_rules(ledger, confirmed=[*finished, *choice.undecided])
    hint = options.hint_for_root("jobtrack status --all-users, then jobtrack sweep --all-users", directories.output)
    return Targets(
        unrecorded.added_to(choice, tuned, deadline),
        policy=selection.CHOSEN if everything or yes else selection.REAP,
        complete=lambda report: report.with_notes(*notes_on_earlier_jobs(ledger, tuned), *hint),
    )


def _of_run(prefix: str, directories: Directories, deadline: Deadline) -> Targets:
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
    problems = [*search.problems, *(problem for one in ledgers.values() for problem in one.problems if not problem.run)]
    return Targets(Choice(ledger, problems=problems) if problems and not at_hand else choose.by_id(ledger, prefix))


def _of_pids(pids: Sequence[int], directories: Directories, tuned: Options, *, yes: bool) -> Targets:
    """Without a yes it shows the plan, and asks."""
    ledger = Ledger(directories, Snapshot())
    choice = Choice(ledger, [choose.from_named_pid(pid, ledger.view) for pid in dict.fromkeys(pids)])
    if yes or tuned.dry_run:
        return Targets(choice)
    from jobtrack.explain import who

    logs.show(reap(choice, tuned._replace(dry_run=True), Deadline(tuned.deadline)), sys.stderr)
    printing.tell(_described(who.about_processes(pids, directories).holders))
    if not printing.can_ask():
        raise WrongCall("nothing was ended: --pid needs a yes on a terminal, or --yes")
    if not click.confirm("End these processes?", err=True):
        raise WrongCall("nothing was ended")
    return Targets(choice)


def _of_holders(
    ports: Sequence[int], gpus: Sequence[int], directories: Directories, tuned: Options, *, yes: bool
) -> Targets:
    """Holding a port or a GPU proves nothing, so only an abandoned run is taken without a yes."""
    from jobtrack.explain import who

    resource = who.resource(ports, gpus, directories)
    view, found = Viewpoint(), resource.holders()
    to_end = [holder for holder in found.holders if holder.is_in_the_way and holder.is_in_reach]
    taken = [holder for holder in to_end if holder.is_abandoned]
    undecided = [holder for holder in to_end if not holder.is_abandoned]
    if undecided:
        printing.tell(_described(undecided, with_their_runs=True))
        may_ask = printing.can_ask() and not view.ci and not tuned.dry_run
        if yes or (may_ask and click.confirm("End them?", err=True)):
            taken, undecided = [*taken, *undecided], []
    targets = _targets(taken, Ledger.read(directories, Deadline(tuned.deadline)), view)
    return targets._replace(policy=selection.REAP, complete=partial(_complete, resource, found, taken, undecided))


def _described(holders: Sequence[Holder], *, with_their_runs: bool = False) -> Iterator[str]:
    for holder, lines in zip(holders, lines_of(holders), strict=True):
        yield from lines
        yield f"  {printing.whose(holder.owner.summary if holder.owner else _as_a_run(holder))}"
        is_whole_run = with_their_runs and holder.goes_with_run
        more = f"everything else of run {short(holder.item.run)}" if is_whole_run else "any processes below it"
        yield f"  A yes ends this process, and {more}."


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
    if holder.is_idle and not holder.is_abandoned:
        return item._replace(outcome=Outcome.UNTRACKED, detail="left: it has the card open, and holds no memory there")
    if item.kind == ItemKind.GPU:
        return item._replace(id=item.gpus[0].gpu, detail=f"pid {item.id}: {item.detail}")
    if not holder.is_in_reach:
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
