import os
import sys
from contextlib import ExitStack

import click

from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.base.log import warn
from jobtrack.base.settings import Options
from jobtrack.cli import options, printing
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.reap import choose
from jobtrack.reap.choose import Choice
from jobtrack.report import logs, plain
from jobtrack.results import Report


@click.command("reap")
@options.output
@click.option(
    "--run", "run_id", metavar="ID", help="Only this run, by the ID that reports show, and those nested in it."
)
@click.option("--pid", type=options.PID, metavar="PID", help="This process and its tree, tracked or not. Needs a yes.")
@click.option("--all", "everything", is_flag=True, help="Every run of the directory, live ones too.")
@click.option("-y", "--yes", is_flag=True, help="Answer yes.")
@options.grace
@options.deadline
@options.dry_run
@options.setting("--no-wait", is_flag=True, help="Do not wait for cancelled jobs to leave the queue.")
@options.setting("--fail-on-leak", is_flag=True, help="Exit 1 when there was anything to clean.")
@options.as_json
@options.setting("--junit", metavar="FILE", help="Write what was left behind as a JUnit report.")
@options.slurm_backend
def command(
    output: str | None,
    run_id: str | None,
    pid: int | None,
    everything: bool,
    yes: bool,
    fail_on_leak: bool,
    as_json: bool,
    junit: str | None,
    **tuning: object,
) -> int:
    """End what a run owns, confirm it, and report.

    \b
    Exit 0: all is confirmed gone, or nothing was recorded.  1: something remains.
    2: a wrong call, or a choice that needs a yes.  3: something could not be checked.
    """
    if sum((run_id is not None, pid is not None, everything)) > 1:
        raise click.UsageError("--run, --pid and --all exclude each other")
    settings, directories, view = options.tuning(**tuning), Directories.from_settings(output), Viewpoint()
    deadline = Deadline(settings.deadline)
    if pid is not None:
        from jobtrack.reap import unrecorded_runs

        chosen = Choice(Ledger(directories, Snapshot()), view, [unrecorded_runs.from_named_pid(pid, view)])
        if not (yes or settings.dry_run):
            _confirm_plan(chosen, settings)
    elif run_id is not None:
        chosen = choose.by_id(Ledger.read(directories, deadline), view, run_id)
    else:
        chosen = choose.choose(Ledger.read(directories, deadline), view, everything=everything)
        if chosen.undecided and not settings.dry_run and (yes or _confirm_runs(chosen)):
            chosen = choose.choose(chosen.ledger, view, confirmed=chosen.undecided)
    if _can_ask():  # The time that a person took to answer is not the reap's.
        deadline = Deadline(settings.deadline)

    unwritten = False
    with ExitStack() as spinner:

        def deliver(report: Report) -> None:
            nonlocal unwritten
            spinner.close()
            printing.show(report, json=as_json)
            unwritten = bool(junit) and not _write_junit(report, str(junit))

        if chosen.taken:
            from jobtrack.reap.steps import reap

            spinner.enter_context(printing.progress("reaping"))
            report = reap(chosen, settings, deadline, deliver=deliver)
        else:
            deliver(report := chosen.report(dry_run=settings.dry_run))
    if fail_on_leak and report.leaks:
        warn(f"--fail-on-leak: {len(report.leaks)} left behind")
        return 1
    return report.exit_code or 3 * unwritten


def _can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


def _confirm_runs(chosen: Choice) -> bool:
    if not _can_ask():
        return False
    listed = Report(tuple(chosen.view.summary(run, "needs a choice") for run in chosen.undecided))
    print(*plain.details(listed), sep="\n", file=sys.stderr)
    return click.confirm("Reap these runs?", err=True)


def _confirm_plan(chosen: Choice, settings: Options) -> None:
    from jobtrack.reap.steps import reap

    logs.show(reap(chosen, settings._replace(dry_run=True), Deadline(settings.deadline)), sys.stderr)
    if not _can_ask():
        raise WrongCall("nothing was ended: --pid needs a yes on a terminal, or --yes")
    if not click.confirm("End these processes?", err=True):
        raise WrongCall("nothing was ended")


def _write_junit(report: Report, path: str) -> bool:
    from jobtrack.report import junit

    try:
        Helper(lambda: junit.write(report, os.path.abspath(os.path.expanduser(path)))).result(Deadline(5))
    except HelperFailed as error:
        warn(f"cannot write {path}: {error}")
        return False
    return True
