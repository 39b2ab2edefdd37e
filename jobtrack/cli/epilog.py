import click

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.cli import options, printing
from jobtrack.ledger import locations
from jobtrack.supervise.epilog import epilog


@click.command("epilog")
@click.argument("job", type=click.IntRange(1, (1 << 32) - 1))
@options.of(settings.GRACE)
@options.of(settings.DEADLINE)
@options.of(settings.DRY_RUN)
@options.of(settings.JSON)
@options.verbose
def command(job: int, json: bool, **tuning: object) -> int:
    """End what Slurm job JOB has left on this node.

    For Slurm's Epilog, as the job's user. It does not ask whether the job is over. It exits as reap does.

    \b
    Example:
      jobtrack epilog "$SLURM_JOB_ID"
    """
    tuned = settings.options(**tuning)
    deadline = Deadline(tuned.deadline)
    report = epilog(
        str(job),
        locations.state_dir(),
        tuned,
        deadline,
        deliver=lambda report: printing.show(report, deadline, json=json),
    )
    return report.exit_code
