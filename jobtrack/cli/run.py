"""`jobtrack run` and `hook`."""

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial

import click

from jobtrack import ci
from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import warn
from jobtrack.cli import options, streams
from jobtrack.linux.mark import short
from jobtrack.record import capture
from jobtrack.record.capture import Following
from jobtrack.results import ALARMING, Evidence, Item, Outcome, Report
from jobtrack.supervise.hook import after_job, before_job
from jobtrack.supervise.run import RunOptions, run


@click.command("run", context_settings=options.TAKES_COMMAND)
@options.output
@options.of(settings.TIMEOUT, metavar="DURATION|job")
@options.of(settings.IDLE_TIMEOUT)
@options.of(settings.GRACE)
@options.of(settings.DEADLINE)
@options.of(settings.SUPERSEDE, metavar="KEY")
@options.of(settings.CONTAINERS)
@click.option(settings.SSH.flag, multiple=True, metavar="PATTERN", help=f"{settings.SSH.help} Default: JOBTRACK_SSH.")
@options.of(settings.TMP)
@options.of(settings.NO_CAPTURE)
@options.of(settings.NO_WATCH_SHELL)
@options.of(settings.SLURM_BACKEND)
@options.of(settings.SUDO)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@options.verbose
def run_command(
    output: str | None,
    timeout: str,
    idle_timeout: float,
    supersede: str,
    containers: bool,
    ssh: Sequence[str],
    tmp: bool,
    no_capture: bool,
    no_watch_shell: bool,
    words: Sequence[str],
    **tuning: object,
) -> None:
    """Run a command, and end what it leaves when it exits or is cancelled.

    It exits as the command did, or with 124 at a time limit. If anything was left, a report goes to standard error.

    \b
    Examples:
      jobtrack run -- pytest
      jobtrack run --tmp --grace 30s -- pytest -x
      jobtrack run --timeout job --idle-timeout 15m -- pytest
    """
    following = Following(not no_capture, containers, capture.ssh_patterns(ssh), tmp)
    tuned = settings.options(**tuning)
    run_options = RunOptions(following, supersede, not no_watch_shell, _seconds_in(timeout, tuned.grace), idle_timeout)
    run(words, output, tuned, run_options, partial(_show, grace=tuned.grace))


def _seconds_in(timeout: str, grace: float) -> float:
    """0 is no limit."""
    if timeout.strip().lower() == "job":
        return ci.time_for_a_run(grace)
    try:
        return settings.duration(timeout.strip() or "0")
    except WrongCall as error:
        raise WrongCall(f"--timeout: {error}, or the word job") from None


def _show(report: Report, *, grace: float) -> None:
    if report.superseded_by:
        warn(f"superseded by run {short(report.superseded_by)}")
    if report.whereabouts or any(run.limit for run in report.runs) or any(map(_is_worth_telling, report.items)):
        from jobtrack.report import logs

        logs.add_step_summary(report)
        with streams.waiting_until(Deadline(max(grace, streams.SHORTEST_WAIT))):
            print(file=sys.stderr)  # The command may have been cut short in the middle of a line.
            logs.show(report, sys.stderr)


def _is_worth_telling(item: Item) -> bool:
    is_routine = item.evidence == Evidence.OWN_TMPDIR and item.outcome is Outcome.ENDED
    is_own = item.is_helper and item.outcome not in ALARMING
    return item.outcome is not Outcome.GONE and not is_routine and not is_own


@click.command("hook")
@click.option("--observe", is_flag=True, help=f"{settings.OBSERVE.help} Default: {settings.OBSERVE.variable}.")
@click.option("--end", is_flag=True, help="For GitHub's job-completed hook and Buildkite's pre-exit hook.")
@options.verbose
def hook_command(observe: bool, end: bool) -> None:
    """Protect every job of a runner, with one line in the runner's configuration.

    It ends what earlier jobs have left. It also starts a background process, which cleans up after this job.
    It prints only lines for the job's shell, and exits 0. What goes wrong is written to hook.log in the state
    directory.

    \b
    Example:
      eval "$(jobtrack hook)"
    """
    if os.isatty(1) and not end:
        warn('nothing was done. A runner calls this before each job, as: eval "$(jobtrack hook)"')
        return
    observe = observe or settings.OBSERVE.read() or settings.DRY_RUN.read()
    with contextlib.suppress(Exception):  # Even its log has failed, and the job's must stay as it is.
        if end:
            after_job()
        else:
            os.write(1, os.fsencode(before_job(observe=observe)))
