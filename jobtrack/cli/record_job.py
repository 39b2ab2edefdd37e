import contextlib
import os
import sys
from collections.abc import Sequence

import click

from jobtrack.base import settings
from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.ledger.journal import Directories
from jobtrack.linux import procfs
from jobtrack.record import runs
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId


@click.command("record-job")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
@options.output
@click.option("--via", metavar="HOST", help="Slurm is reached by ssh to this host. Default: JOBTRACK_SLURM_HOST.")
@options.verbose
def command(job_ids: Sequence[str], output: str | None, via: str | None) -> None:
    """Have the reap cancel Slurm jobs.

    With "-" for ID it reads the output of sbatch, srun or salloc, and passes it on.

    \b
    Examples:
      sbatch job.sh | jobtrack record-job -
      srun hostname 2>&1 | jobtrack record-job -
      ssh login sbatch job.sh | jobtrack record-job --via login -
    """
    reads_srun = "-" in job_ids and _is_fed_by_srun()  # Asked first, since srun may end soon.
    directories, login = Directories.from_settings(output), settings.slurm_host(via)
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
    _record(found, directories, login)  # The good ones, whatever stands beside them.
    if "-" in job_ids and not _record_from_input(ids.Output(has_tasks_output=reads_srun), directories, login):
        if reads_srun:
            warn("no job was recorded: srun names its job only when it has to wait. `jobtrack run` captures every srun")
        else:
            refusals.append("standard input held no job ID: did sbatch fail?")
    if refusals:
        raise WrongCall("; ".join(refusals))


def _record(found: Sequence[JobId], directories: Directories, via: str) -> None:
    try:
        if found:
            runs.record_jobs(found, directories, via)
    except OSError as error:
        warn(f"cannot record job {found[0]}: {cause(error)}")


def _take_back(numbers: Sequence[JobId], directories: Directories, via: str) -> None:
    from jobtrack.record import login_jobs

    login_jobs.take_back(numbers, via, runs.current_journal(directories))


def _check_destination(via: str) -> None:
    from jobtrack.ssh import destinations

    destinations.route_to(via)


def _is_fed_by_srun() -> bool:
    """Whether the command before this one in the pipeline is srun. Only the shell's children are looked at."""
    from jobtrack.linux import open_files

    own = procfs.process(os.getpid())
    if not own or not (pipe := open_files.pipe_at(own, 0)):
        return False
    pids = procfs.read(f"/proc/{own.parent}/task/{own.parent}/children").split()
    siblings = (procfs.process(int(pid)) for pid in pids)
    return any(one and one.name == "srun" and open_files.pipe_at(one, 1) == pipe for one in siblings)


def _record_from_input(output: ids.Output, directories: Directories, via: str) -> bool:
    """Line by line, since `sbatch --wait` prints the ID long before it ends."""
    any_found, starts_a_line = False, True
    while piece := sys.stdin.buffer.readline(ids.LONGEST_LINE):
        if starts_a_line:
            with contextlib.suppress(WrongCall):  # A site's banner, or a warning.
                had_spoken = output.numbers_before_sbatch is not None
                found = output.new_jobs_in(piece.decode(errors="replace"))
                _record(found, directories, via)
                if via and output.numbers_before_sbatch and not had_spoken:
                    _take_back(output.numbers_before_sbatch, directories, via)
                any_found |= bool(found)
        starts_a_line = piece.endswith(b"\n")
        with contextlib.suppress(OSError):  # The log is full or closed. The job is recorded all the same.
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
    return any_found
