"""`jobtrack reap` and `sweep`."""

from contextlib import ExitStack
from functools import partial

import click

from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.log import warn
from jobtrack.base.settings import Options
from jobtrack.cli import options, printing
from jobtrack.cli.targets import Targets, of_holders, of_pid, of_run
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.updates import failure_of
from jobtrack.reap import build_report, choose
from jobtrack.reap.steps import reap
from jobtrack.record.handover import Errand
from jobtrack.results import Report
from jobtrack.rules import selection
from jobtrack.rules.selection import Reach
from jobtrack.rules.verdict import exit_code_of
from jobtrack.supervise import as_user
from jobtrack.supervise.sweep import sweep

_JUNIT_TIMEOUT = 5.0


@click.command("reap")
@options.output
@click.option(
    "--run", "run_id", metavar="ID", help="Only this run, by the ID that reports show, and those nested in it."
)
@click.option("--pid", type=options.PID, metavar="PID", help="This process and its tree, tracked or not. Needs a yes.")
@click.option(
    "--port", type=options.PORT, metavar="N", help="Free this port. Needs a yes unless its holder's run is over."
)
@click.option("--gpu", type=options.GPU, metavar="N", help="As --port, for the GPU that nvidia-smi shows as N.")
@click.option("--all", "everything", is_flag=True, help="Every run of the directory, live ones too.")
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
    pid: int | None,
    port: int | None,
    gpu: int | None,
    everything: bool,
    yes: bool,
    fail_on_leak: bool,
    json: bool,
    junit: str,
    **tuning: object,
) -> int:
    """End what a run owns, confirm that it is gone, and report.

    In a CI job it takes that job's runs. By hand it takes the runs of the output directory, and asks before it ends one
    that a CI job may still need.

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
    if sum(given is not None for given in (run_id, pid, port, gpu, everything or None)) > 1:
        raise click.UsageError("--run, --pid, --port, --gpu and --all exclude each other")
    tuned = settings.options(**tuning)
    directories = Directories.from_settings(output)
    deadline = Deadline(tuned.deadline)
    if run_id is not None:
        targets = of_run(run_id, directories, deadline)
    elif pid is not None:
        targets = of_pid(pid, directories, tuned, yes=yes)
    elif port is not None or gpu is not None:
        targets = of_holders(port, gpu, directories, tuned, yes=yes)
    else:
        targets = _by_rules(directories, tuned, deadline, everything=everything, yes=yes)
    if printing.can_ask():  # The time that a person took to answer is not the reap's.
        deadline = Deadline(tuned.deadline)

    report, junit_failed = _reap_and_show(targets, tuned, deadline, json=json, junit=junit)
    if fail_on_leak and report.leaks:
        warn(f"--fail-on-leak: {len(report.leaks)} left behind")
        return 1
    return 3 if junit_failed and not exit_code_of(report) else exit_code_of(report)


def _by_rules(directories: Directories, tuned: Options, deadline: Deadline, *, everything: bool, yes: bool) -> Targets:
    asks = printing.can_ask() and not tuned.dry_run
    ledger = Ledger.read(directories, deadline)
    choice = choose.by_rules(ledger, everything=everything, can_ask=asks)
    if choice.undecided and not yes and asks and not ledger.view.ci:
        printing.tell([printing.about_run(ledger.lives.summary(run)) for run in choice.undecided])
        yes = click.confirm("Reap these runs?", err=True)
    if choice.undecided and yes and not tuned.dry_run:
        choice = choose.by_rules(ledger, confirmed=choice.undecided)
    return Targets(choice, policy=selection.CHOSEN if everything or yes else selection.REAP)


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
        report = sweep(Directories.from_settings()._replace(output=None), tuned, deadline, reach, show)
    return exit_code_of(report)
