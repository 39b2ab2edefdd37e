import contextlib
import os
from collections.abc import Sequence

import click

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.cli import options, streams
from jobtrack.kinds.slurm_jobs import recorded
from jobtrack.ledger import ssh_records, updates
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.linux import mark, search_path
from jobtrack.record import runs
from jobtrack.results import ItemKind
from jobtrack.slurm import ids
from jobtrack.supervise import command as commands

_LEDGER_TIMEOUT = 20.0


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
    directories = Directories.from_settings(output)
    if words:
        _become_spared(words, directories)
    if pid is not None:
        done, what = runs.spare_process(pid, directories), f"pid {pid} and its subtree"
    elif job is not None:
        job_ids = ids.parse_given(job)
        done, what = _spare_jobs(job_ids, directories), f"job {', '.join(map(str, job_ids))}"
    else:
        from jobtrack.supervise import keeping

        deadline = Deadline(_LEDGER_TIMEOUT)
        done, what = keeping.keep(Ledger.read(directories, deadline), deadline, **owned)
    if done:
        streams.tell(f"spared {what}")
    return 0 if done else 3


def _spare_jobs(job_ids: Sequence[ids.JobId], directories: Directories) -> bool:
    """Also in the journals that record them, so that the sparing lasts as long as the claim."""
    deadline = Deadline(_LEDGER_TIMEOUT)
    ledger = Ledger.read(directories, deadline)
    claims, _ = recorded.jobs_of(ledger.runs.values())
    entries = [(claim.run, runs.sparing(job)) for job in job_ids for claim in claims if claim.id.number == job.number]
    if not entries:
        _refuse_at_the_far_end(ledger)
    for run in ledger.runs.values():
        behind_logins = (ids.from_record(ssh_records.job_of(record)) for record in run.owned(ItemKind.JOB))
        numbers = {job.number for job in behind_logins if job}
        entries += [(run, runs.sparing(job)) for job in job_ids if job.number in numbers]
    updates.add(ledger, entries, deadline)
    return runs.spare_jobs(job_ids, directories)


def _refuse_at_the_far_end(ledger: Ledger) -> None:
    """The reap that cancels a captured job reads the ledger of the host that ssh came from."""
    tag, run_id = mark.read(0)
    run = ledger.named(run_id) if tag == mark.RUN else None
    came_over_ssh = "SSH_CONNECTION" in os.environ and settings.RUN_VARIABLE not in os.environ
    was_marked_by_ssh = tag == mark.RUN and came_over_ssh and not (run and run.root)
    if was_marked_by_ssh:
        raise WrongCall("this run has come over ssh: call `jobtrack spare --job` on the host that it came from")


def _become_spared(words: Sequence[str], directories: Directories) -> None:
    if os.getpid() != 1:
        runs.spare_process(os.getpid(), directories)
    if not commands.on_terminal():
        with contextlib.suppress(PermissionError):  # The run's session would claim the jobs that it submits.
            os.setsid()
    environ = commands.callers_environ()
    environ.pop(settings.RUN_VARIABLE, None)
    if mark.read(0)[0] != mark.SPARED:
        environ[settings.SPARED_VARIABLE] = "1"
    if "PATH" in environ:
        environ["PATH"] = search_path.without_stand_ins()
    commands.become(words, environ)
