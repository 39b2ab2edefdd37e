"""`jobtrack spare` for Slurm jobs and for a command. keeping.py has the other kinds, which take longer to import."""

import contextlib
import os
from collections.abc import Sequence

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.kinds.slurm_jobs import recorded
from jobtrack.ledger import ssh_records, updates
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.linux import mark, procfs, search_path
from jobtrack.record import runs
from jobtrack.results import ItemKind
from jobtrack.slurm import ids
from jobtrack.supervise import command as commands

LEDGER_TIMEOUT = 20.0


def spare_jobs(job_ids: Sequence[ids.JobId], directories: Directories) -> bool:
    """Also in the journals that record them, so that the sparing lasts as long as the claim."""
    deadline = Deadline(LEDGER_TIMEOUT)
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


def become_spared(words: Sequence[str], directories: Directories) -> None:
    if os.getpid() != 1:
        runs.spare_process(os.getpid(), directories)
    if not commands.on_terminal():
        with contextlib.suppress(PermissionError):  # The run's session would claim the jobs that it submits.
            os.setsid()
    environ = procfs.own_environ()
    environ.pop(settings.RUN_VARIABLE, None)
    if mark.read(0)[0] != mark.SPARED:
        environ[settings.SPARED_VARIABLE] = "1"
    if "PATH" in environ:
        environ["PATH"] = search_path.without_stand_ins()
    commands.become(words, environ)
