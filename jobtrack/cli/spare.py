from collections.abc import Sequence

import click

from jobtrack.base.deadline import Deadline
from jobtrack.cli import options, streams
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.record import runs
from jobtrack.slurm import ids
from jobtrack.supervise import sparing


@click.command("spare", context_settings=options.TAKES_COMMAND)
@options.output
@click.option("--pid", type=options.PID, metavar="PID", help="This process and its subtree.")
@click.option("--job", metavar="ID", help="This Slurm job.")
@click.option(
    "--container", metavar="ID", help="This container, by its name or ID. An engine's ID gives that engine up."
)
@click.option("--host", metavar="HOST", help="All processes on this ssh host. It is not visited.")
@click.option("--path", metavar="PATH", help="This path, with any recorded directory that holds it.")
@click.option("--deferred", metavar="ID", help="This deferred command, by the ID that reports show. It is never run.")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@options.verbose
def command(output: str | None, pid: int | None, job: str | None, words: Sequence[str], **owned: str | None) -> int:
    """Keep a process, a job, a container, a host or a path from being reaped.

    With a COMMAND, it runs that command, and no reap ends it or what it starts.

    \b
    Examples:
      jobtrack spare --job 8812
      jobtrack spare -- sbatch job.sh
    """
    if sum(given is not None for given in (pid, job, words or None, *owned.values())) != 1:
        raise click.UsageError(
            "give one of --pid PID, --job ID, --container ID, --host HOST, --path PATH, --deferred ID and -- COMMAND"
        )
    directories = Directories.for_recording(output, makes_output_path=False)
    if words:
        sparing.become_spared(words, directories)
    if pid is not None:
        done, what = runs.spare_process(pid, directories), f"pid {pid} and its subtree"
    elif job is not None:
        job_ids = ids.parse_given(job)
        done, what = sparing.spare_jobs(job_ids, directories), f"job {', '.join(map(str, job_ids))}"
    else:
        from jobtrack.supervise import keeping

        deadline = Deadline(sparing.LEDGER_TIMEOUT)
        done, what = keeping.keep(Ledger.read(directories, deadline), deadline, **owned)
    if done:
        streams.tell(f"spared {what}")
    return 0 if done else 3
