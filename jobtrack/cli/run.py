import contextlib
import sys
from collections.abc import Sequence

import click

from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.ledger.journal import Directories
from jobtrack.results import Outcome, Report, short
from jobtrack.supervise.run import Wishes, run


@click.command("run", context_settings=options.TAKES_COMMAND)
@options.output
@options.grace
@options.deadline
@options.setting("--supersede", metavar="KEY", help="First reap this user's earlier run with this key and CI project.")
@options.setting("--no-capture", is_flag=True, help="Leave sbatch, srun and salloc unwatched.")
@options.setting("--no-watch-shell", is_flag=True, help="Go on when the CI job's shell dies.")
@options.slurm_backend
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(
    output: str | None,
    supersede: str | None,
    no_capture: bool,
    no_watch_shell: bool,
    words: Sequence[str],
    **tuning: object,
) -> None:
    """Run a command, and reap it when it ends or is cancelled.

    It exits as the command did. What there was to clean is reported on standard error.
    """
    wishes = Wishes(supersede or "", not no_capture, not no_watch_shell)
    run(words, Directories.from_settings(output), options.tuning(**tuning), wishes, _show)


def _show(report: Report) -> None:
    if report.superseded_by:
        warn(f"superseded by run {short(report.superseded_by)}")
    if any(item.outcome is not Outcome.GONE for item in report.items):
        from jobtrack.report import logs

        with contextlib.suppress(OSError):  # After a cancel there may be no log.
            logs.show(report, sys.stderr)
        logs.add_step_summary(report)
