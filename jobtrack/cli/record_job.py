import contextlib
import os
import sys
from collections.abc import Sequence

import click

from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.ledger.journal import Directories
from jobtrack.record import runs
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId

_LONGEST_LINE = 1 << 20


@click.command("record-job")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
@options.output
def command(job_ids: Sequence[str], output: str | None) -> None:
    """Record Slurm jobs as the run's.

    With "-" for ID it reads sbatch's output and passes it on: sbatch job.sh | jobtrack record-job -
    """
    directories = Directories.from_settings(output)
    found: list[JobId] = []
    refusals = []
    words = [word.strip() for word in job_ids if word != "-"]
    lines = [line for word in words for line in word.splitlines() or [""]]
    for line in lines:
        try:
            found += ids.parse_given(line)
        except WrongCall as error:
            refusals.append(str(error))
    _record(found, directories)  # The good ones, whatever stands beside them.
    if "-" in job_ids and not _record_from_input(directories):
        refusals.append("standard input held no job ID: did sbatch fail?")
    if refusals:
        raise WrongCall("; ".join(refusals))


def _record(found: Sequence[JobId], directories: Directories) -> None:
    try:
        if found:
            runs.record_jobs(found, directories)
    except OSError as error:
        warn(f"cannot record job {found[0]}: {cause(error)}")


def _record_from_input(directories: Directories) -> bool:
    """Line by line, since `sbatch --wait` prints the ID long before it ends."""
    any_found = False
    while line := sys.stdin.buffer.readline(_LONGEST_LINE):
        with contextlib.suppress(WrongCall):  # A site's banner, or a warning.
            found = ids.parse_line(line.decode(errors="replace"))
            _record(found, directories)
            any_found |= bool(found)
        with contextlib.suppress(BrokenPipeError):
            while line:
                line = line[os.write(1, line) :]
    return any_found
