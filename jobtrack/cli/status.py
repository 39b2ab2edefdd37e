import click

from jobtrack.base.deadline import Deadline
from jobtrack.cli import options, printing
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.reap import choose
from jobtrack.reap.steps import reap


@click.command("status")
@options.output
@options.deadline
@options.as_json
@options.slurm_backend
def command(output: str | None, as_json: bool, **tuning: object) -> int:
    """Show the runs, their state and what they hold.

    It changes nothing. Exit 3: something could not be checked.
    """
    settings = options.tuning(**tuning, dry_run=True)
    deadline = Deadline(settings.deadline)
    chosen = choose.choose(Ledger.read(Directories.from_settings(output), deadline), Viewpoint(), everything=True)
    with printing.progress("looking"):
        report = reap(chosen, settings, deadline)
    printing.show(report, json=as_json, status=True)
    return report.exit_code
