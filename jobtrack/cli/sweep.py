import click

from jobtrack.base import settings
from jobtrack.cli import options, printing
from jobtrack.supervise.sweep import sweep


@click.command("sweep")
@options.setting(
    "--older-than", type=options.Duration(), default="10m", help="Age of a run's last record. Default: 10m."
)
@click.option("--all", "by_hand_too", is_flag=True, help="Also the runs that were recorded outside CI.")
@options.grace
@options.deadline
@options.dry_run
@options.as_json
@options.slurm_backend
def command(older_than: float, by_hand_too: bool, as_json: bool, **tuning: object) -> int:
    """Reap this user's abandoned runs on this host.

    For a timer, or the start of the next job. It never takes the run of a CI job that is still going.
    It exits as reap does.
    """
    report = sweep(
        settings.state_dir(),
        options.tuning(**tuning),
        older_than,
        by_hand_too=by_hand_too,
        deliver=lambda report: printing.show(report, json=as_json),
    )
    return report.exit_code
