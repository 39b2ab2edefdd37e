import click

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.cli import options, printing
from jobtrack.ledger.journal import Directories
from jobtrack.supervise.status import status


@click.command("status")
@options.output
@options.all_users
@options.of(settings.DEADLINE)
@options.of(settings.JSON)
@options.of(settings.SLURM_BACKEND)
@options.verbose
def command(output: str | None, all_users: bool, json: bool, **tuning: object) -> int:
    """Show the runs, whether each is over, and what it still holds.

    Exit 3: something could not be checked.

    \b
    Example:
      jobtrack status
    """
    tuned = settings.options(**tuning, dry_run=True)
    deadline = Deadline(tuned.deadline)
    if all_users and output:
        raise click.UsageError("--all-users reads the state directories, so it takes no -o")
    with printing.progress("looking"):
        if all_users:
            from jobtrack.supervise import as_user

            report = as_user.for_all_users(as_user.Task(tuned), deadline)
        else:
            report = status(Directories.from_settings(output), tuned, deadline)
    printing.show(report, deadline, json=json, status=True)
    return report.exit_code
