"""`jobtrack record-job`, `spare --job` and `epilog`."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import never_raising, warn
from jobtrack.cli import options
from jobtrack.cli.record import LEDGER_TIMEOUT
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.record import job_of, record_jobs, spare_jobs, spare_record, take_back
from jobtrack.kinds.ssh.record import route_to
from jobtrack.ledger.directories import Directories, state_dir
from jobtrack.linux import mark, open_files, procfs, title
from jobtrack.record import runs
from jobtrack.results import ItemKind

if TYPE_CHECKING:
    from jobtrack.ledger.reader import Ledger


@click.command("record-job")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
@options.output
@options.single("--via", metavar="HOST", help="Slurm is reached by ssh to this host. Default: JOBTRACK_SLURM_HOST.")
@options.verbose
def record_job_command(job_ids: Sequence[str], output: str | None, via: str | None) -> None:
    """Have the reap cancel Slurm jobs.

    With "-" for ID it reads the output of sbatch, srun or salloc, and passes it on. The last two need `2>&1`.

    \b
    Examples:
      sbatch job.sh | jobtrack record-job -
      ssh login sbatch job.sh | jobtrack record-job --via login -
    """
    reads_srun = "-" in job_ids and _is_fed_by_srun()  # Asked first, since srun may end soon.
    directories, login = Directories.for_recording(output), settings.slurm_host(via)
    if login:
        route_to(login)  # It refuses what is no destination.
    found: list[JobId] = []
    refusals = []
    words = [word.strip() for word in job_ids if word != "-"]
    lines = [line for word in words for line in word.splitlines() or [""]]
    for line in lines:
        try:
            found += ids.parse_given(line)
        except WrongCall as error:
            refusals.append(str(error))
    # The good ones, whatever stands beside them.
    _record(found, directories, login, from_output=any(map(ids.is_output, words)))
    if "-" in job_ids and not _record_from_input(ids.Output(has_tasks_output=reads_srun), directories, login):
        if reads_srun:
            warn("no job was recorded: srun names its job only when it has to wait. `jobtrack run` captures every srun")
        else:
            refusals.append("standard input held no job ID: did sbatch fail?")
    if refusals:
        raise WrongCall("; ".join(refusals))


def _record(found: Sequence[JobId], directories: Directories, via: str, *, from_output: bool) -> None:
    if found:
        with never_raising(f"record job {found[0]}", OSError):
            record_jobs(found, directories, via, from_output=from_output)


def _is_fed_by_srun() -> bool:
    """Whether the command before this one in the pipeline is srun. Only the shell's children are looked at."""
    own = procfs.process(os.getpid())
    if not own or not (pipe := open_files.pipe_at(own, 0)):
        return False
    return any(one.name == "srun" and open_files.pipe_at(one, 1) == pipe for one in procfs.children(own.parent))


def _record_from_input(output: ids.Output, directories: Directories, via: str) -> bool:
    """Line by line, since `sbatch --wait` prints the ID long before it ends."""
    title.show_as("record-job")
    starts_a_line = True
    while piece := sys.stdin.buffer.readline(ids.LONGEST_LINE):
        if starts_a_line:
            with contextlib.suppress(WrongCall):  # A site's banner, or a warning.
                had_spoken = output.numbers_before_sbatch is not None
                _record(output.new_jobs_in(piece.decode(errors="replace")), directories, via, from_output=True)
                if via and output.numbers_before_sbatch and not had_spoken:
                    take_back(output.numbers_before_sbatch, via, runs.current_journal(directories))
        starts_a_line = piece.endswith(b"\n")
        with contextlib.suppress(OSError):  # The log is full or closed. The job is recorded all the same.
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
    return bool(output.found)


def spare(given: str, ledger: "Ledger") -> str:
    """Also in the journals that record the jobs, so that the sparing lasts as long as the claim."""
    from jobtrack.kinds.slurm.recorded import jobs_of
    from jobtrack.ledger import updates

    job_ids = ids.parse_given(given)
    claims, _ = jobs_of(ledger.runs.values())
    entries = [(claim.run, spare_record(job)) for job in job_ids for claim in claims if claim.id.number == job.number]
    if not entries:
        _refuse_at_the_far_end(ledger)
    for run in ledger.runs.values():
        behind_logins = {ids.number_in(job_of(record)) for record in run.owned(ItemKind.JOB)}
        entries += [(run, spare_record(job)) for job in job_ids if job.number in behind_logins]
    updates.add(ledger, entries, Deadline(LEDGER_TIMEOUT))
    return f"job {', '.join(map(str, job_ids))}" if spare_jobs(job_ids, ledger.directories) else ""


def _refuse_at_the_far_end(ledger: "Ledger") -> None:
    """The reap that cancels a captured job reads the ledger of the host that ssh came from."""
    tag, run_id = mark.read(0)
    run = ledger.named(run_id) if tag == mark.RUN else None
    came_over_ssh = "SSH_CONNECTION" in os.environ and settings.RUN_VARIABLE not in os.environ
    was_marked_by_ssh = tag == mark.RUN and came_over_ssh and not (run and run.root)
    if was_marked_by_ssh:
        raise WrongCall("this run has come over ssh: call `jobtrack spare --job` on the host that it came from")


@click.command("epilog")
@click.argument("job", type=click.IntRange(1, (1 << 32) - 1))
@options.of(settings.GRACE)
@options.of(settings.DEADLINE)
@options.of(settings.DRY_RUN)
@options.of(settings.JSON)
@options.verbose
def epilog_command(job: int, json: bool, **tuning: object) -> int:
    """End what Slurm job JOB has left on this node.

    For Slurm's Epilog, as the job's user. It does not ask whether the job is over. It exits as reap does.

    \b
    Example:
      jobtrack epilog "$SLURM_JOB_ID"
    """
    from jobtrack.cli import printing
    from jobtrack.kinds.slurm.nodes import epilog
    from jobtrack.rules.verdict import exit_code_of

    tuned = settings.options(**tuning)
    deadline = Deadline(tuned.deadline)
    report = epilog(
        str(job),
        state_dir(),
        tuned,
        deadline,
        deliver=lambda report: printing.show(report, deadline, json=json),
    )
    return exit_code_of(report)
