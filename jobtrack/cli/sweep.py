from functools import partial

import click

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.cli import options, printing
from jobtrack.ledger.journal import Directories
from jobtrack.supervise.sweep import sweep
from jobtrack.supervise.sweep_rules import Reach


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
def command(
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
        from jobtrack.supervise import as_user

        report = as_user.for_all_users(as_user.Task(tuned, sweep=reach), deadline)
        show(report)
    else:
        report = sweep(Directories.from_settings()._replace(output=None), tuned, deadline, reach, show)
    return report.exit_code
