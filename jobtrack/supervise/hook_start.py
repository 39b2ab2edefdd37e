"""Makes a whole CI job a run: records the process that its commands come from, and gives it a guard and capture."""

import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jobtrack.base import ci, hung, settings
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import never_raising
from jobtrack.base.settings import Options
from jobtrack.ledger import run_ids
from jobtrack.ledger.journal import Directories, Journal
from jobtrack.ledger.records import RUN_SESSION
from jobtrack.linux import callers, mark, place, procfs, programs
from jobtrack.linux.procfs import Process
from jobtrack.linux.signals import CANCELS
from jobtrack.record import capture, opening, runs, start_guard
from jobtrack.record.runs import Recorded
from jobtrack.supervise import background, job_shell


class Exports(NamedTuple):
    """What the job's commands have to inherit."""

    variables: dict[str, str]
    first_on_path: str | None


def root_of(job: ci.CiJob, hook: int) -> Process:
    """`hook` is the PID of the hook's command. Raises WrongCall where no process spans the job."""
    if job.provider == ci.JENKINS:
        raise WrongCall("no process spans a Jenkins build: use `jobtrack run` in its steps")
    if job.provider != ci.GITLAB:
        if not (worker := callers.job_shell(job, hook)):
            raise WrongCall(f"the process that runs this {job.provider} job is not among the hook's ancestors")
        return runs.own_process(worker.pid)
    shell = _reader_of_output(hook)
    if not shell or not programs.is_shell(procfs.argv(shell)) or callers.is_interactive_shell(shell):
        raise WrongCall('the job\'s shell has to call it, as in: eval "$(jobtrack hook)"')
    return runs.own_process(shell.pid)


def _reader_of_output(hook: int) -> Process | None:
    """The shell that will evaluate it. A subshell or a wrapper in between has the same output as the hook."""
    output = procfs.link(f"/proc/{hook}/fd/1")
    return next((one for one in procfs.ancestors(hook) if procfs.link(f"/proc/{one.pid}/fd/1") != output), None)


def start(root: Process, directories: Directories, options: Options, *, observe: bool) -> Exports:
    recorded = _record(root, directories, observe=observe)
    variables = dict.fromkeys((settings.RUN_VARIABLE, settings.HOOK_VARIABLE), recorded.run_id) | hung.variables()
    first_on_path = None
    with never_raising("capture what the job starts"):
        first_on_path = hung.give_up_in_time("capture what the job starts", partial(_capture, recorded, root))
    if settings.TMP.read() and not observe:
        with never_raising("give the job a TMPDIR of its own"):
            from jobtrack.record import paths

            if path := paths.own_tmpdir(recorded.journal):
                variables["TMPDIR"] = path
    with never_raising("start the guard"):
        _start_guard(recorded, root, options)
    return Exports(variables, first_on_path)


def _record(root: Process, directories: Directories, *, observe: bool) -> Recorded:
    """What the root has started before, such as an agent of the runner's own set-up, gets no mark."""
    enclosing = opening.enclosing_run(root)
    run_id = run_ids.of_hook(place.here(), root.identity, enclosing)
    mark.write(root.pid, mark.RUN, run_id)
    opened = opening.of_root(root, run_id, enclosing, directories)
    opened = opened._replace(exported=True, hooked=True, observed=observe)
    journal = Journal(directories, run_id, lambda: opened)
    return Recorded(journal, opened, journal.add(opened))


def _start_guard(recorded: Recorded, root: Process, options: Options) -> None:
    """Only a parent sees how a process has ended. But GitLab cancels a whole group, and so ends a sentinel in it."""
    reader, writer = os.pipe()
    is_gitlab = recorded.opened.ci and recorded.opened.ci.provider == ci.GITLAB
    # The sentinel inherits both. It is no part of the run, and no user of its directory.
    mark.write(0, mark.SPARED, mark.NO_RUN)
    os.chdir("/")
    sentinel = job_shell.start_sentinel(root.group, CANCELS, reader) if is_gitlab else None
    watch = tuple(filter(None, (recorded.opened.root, recorded.opened.shell)))
    log = tuple(background.log_of(root.pid))
    handover = start_guard.handover_for(recorded, options)
    handover = handover._replace(watch=watch, group=root.group, sentinel=sentinel, log=log)
    start_guard.start_with(handover, recorded, keeps_open=[writer])


def _capture(recorded: Recorded, root: Process) -> str | None:
    slurm, shell = not settings.NO_CAPTURE.read(), recorded.opened.shell
    ssh: Sequence[str] = ()
    with never_raising("follow ssh"):
        ssh = capture.ssh_patterns(())
    folder = capture.install(
        recorded.journal, recorded.opened, slurm=slurm, containers=settings.CONTAINERS.read(), ssh=ssh
    )
    # As under `su`. Any other session is the runner's, and shared with its other jobs.
    if slurm and shell and root.session == shell.pid and capture.can_submit():
        capture.record_session(recorded.journal, root.session, RUN_SESSION)
    return folder
