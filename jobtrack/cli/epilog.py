import click

from jobtrack.base import settings
from jobtrack.cli import options, printing
from jobtrack.supervise.epilog import epilog


@click.command("epilog")
@click.argument("job", type=click.IntRange(1, (1 << 32) - 1))
@options.grace
@options.deadline
@options.dry_run
@options.as_json
def command(job: int, as_json: bool, **tuning: object) -> int:
    """End what Slurm job JOB has left on this node.

    For Slurm's Epilog, as the job's user. It does not ask whether the job is over. It exits as reap does.
    """
    report = epilog(
        str(job), settings.state_dir(), options.tuning(**tuning), lambda one: printing.show(one, json=as_json)
    )
    return report.exit_code
