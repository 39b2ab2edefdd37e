"""Records the jobs that `record-job` is given, as arguments or on its standard input."""

import contextlib
import os
import sys
from collections.abc import Sequence

from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.log import warn
from jobtrack.ledger.journal import Directories
from jobtrack.linux import open_files, procfs, title
from jobtrack.record import runs
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId


def record(found: Sequence[JobId], directories: Directories, via: str) -> None:
    try:
        if found:
            runs.record_jobs(found, directories, via)
    except OSError as error:
        warn(f"cannot record job {found[0]}: {cause(error)}")


def _take_back(numbers: Sequence[JobId], directories: Directories, via: str) -> None:
    from jobtrack.record import login_jobs

    login_jobs.take_back(numbers, via, runs.current_journal(directories))


def is_fed_by_srun() -> bool:
    """Whether the command before this one in the pipeline is srun. Only the shell's children are looked at."""
    own = procfs.process(os.getpid())
    if not own or not (pipe := open_files.pipe_at(own, 0)):
        return False
    pids = procfs.read(f"/proc/{own.parent}/task/{own.parent}/children").split()
    siblings = (procfs.process(int(pid)) for pid in pids)
    return any(one and one.name == "srun" and open_files.pipe_at(one, 1) == pipe for one in siblings)


def record_from_input(output: ids.Output, directories: Directories, via: str) -> bool:
    """Line by line, since `sbatch --wait` prints the ID long before it ends."""
    title.show_as("record-job")
    any_found, starts_a_line = False, True
    while piece := sys.stdin.buffer.readline(ids.LONGEST_LINE):
        if starts_a_line:
            with contextlib.suppress(WrongCall):  # A site's banner, or a warning.
                had_spoken = output.numbers_before_sbatch is not None
                found = output.new_jobs_in(piece.decode(errors="replace"))
                record(found, directories, via)
                if via and output.numbers_before_sbatch and not had_spoken:
                    _take_back(output.numbers_before_sbatch, directories, via)
                any_found |= bool(found)
        starts_a_line = piece.endswith(b"\n")
        with contextlib.suppress(OSError):  # The log is full or closed. The job is recorded all the same.
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
    return any_found
