from collections.abc import Sequence

import click

from jobtrack.base import settings
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.ledger.journal import Directories
from jobtrack.record import given_jobs
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId


@click.command("record-job")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
@options.output
@click.option("--via", metavar="HOST", help="Slurm is reached by ssh to this host. Default: JOBTRACK_SLURM_HOST.")
@options.verbose
def command(job_ids: Sequence[str], output: str | None, via: str | None) -> None:
    """Have the reap cancel Slurm jobs.

    With "-" for ID it reads the output of sbatch, srun or salloc, and passes it on. The last two need `2>&1`.

    \b
    Examples:
      sbatch job.sh | jobtrack record-job -
      ssh login sbatch job.sh | jobtrack record-job --via login -
    """
    reads_srun = "-" in job_ids and given_jobs.is_fed_by_srun()  # Asked first, since srun may end soon.
    directories, login = Directories.for_recording(output), settings.slurm_host(via)
    if login:
        _check_destination(login)
    found: list[JobId] = []
    refusals = []
    words = [word.strip() for word in job_ids if word != "-"]
    lines = [line for word in words for line in word.splitlines() or [""]]
    for line in lines:
        try:
            found += ids.parse_given(line)
        except WrongCall as error:
            refusals.append(str(error))
    given_jobs.record(found, directories, login)  # The good ones, whatever stands beside them.
    if "-" in job_ids and not given_jobs.record_from_input(ids.Output(has_tasks_output=reads_srun), directories, login):
        if reads_srun:
            warn("no job was recorded: srun names its job only when it has to wait. `jobtrack run` captures every srun")
        else:
            refusals.append("standard input held no job ID: did sbatch fail?")
    if refusals:
        raise WrongCall("; ".join(refusals))


def _check_destination(via: str) -> None:
    from jobtrack.ssh import destinations

    destinations.route_to(via)
