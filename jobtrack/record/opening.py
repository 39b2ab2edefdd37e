"""Makes the first record of a run: who it is, where it is, and whose."""

import os
from collections.abc import Mapping

from jobtrack.base import ci, clock, opt_out, settings, text
from jobtrack.ledger import run_ids
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.records import Opened
from jobtrack.linux import callers, mark, multiplexers, place, procfs, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.slurm import config


def environ_of(process: Process) -> Mapping[str, str]:
    return os.environ if process.pid == os.getpid() else procfs.environ(process)


def carried(pid: int, environ: Mapping[str, str]) -> str:
    """The run that a process belongs to by its mark or, without one, by its variable."""
    tag, run_id = mark.read(pid)
    if tag:
        return run_id if tag == mark.RUN else ""
    named = environ.get(settings.RUN_VARIABLE, "")
    return named if mark.is_run_id(named) else ""


def enclosing_run(root: Process) -> str:
    if run_id := carried(root.pid, environ_of(root)):
        # Every window of a tmux server carries the mark of the run that happened to start the server.
        daemons = settings.shared_daemons()
        for ancestor in procfs.ancestors(root.pid):
            shared = programs.is_shared_daemon(ancestor.name, procfs.argv(ancestor), daemons)
            if shared and carried(ancestor.pid, procfs.environ(ancestor)) == run_id:
                return ""
    return run_id


def of_root(root: Process, run_id: str, enclosing: str, directories: Directories) -> Opened:
    environ = environ_of(root)
    job = callers.ci_job() or callers.ci_job_of(root)
    opened = Opened(
        clock.now(),
        place.here(),
        root.identity,
        name=text.title(root.name),
        parent=_parent_of(run_id, enclosing),
        ci=job,
        shell=_shell_of(job),
        output=directories.output or "",
        marked=mark.read(root.pid) == (mark.RUN, run_id),
        pytest=programs.is_pytest(procfs.argv(root)),
        session=root.session,
        slurm_job=environ.get("SLURM_JOB_ID", ""),
        slurm_alias=config.job_alias(environ),
        slurm_components=place.slurm_components(environ),
        node=environ.get("SLURMD_NODENAME", ""),
        anchor=_anchor_above(root, run_id),
        stage=callers.stage(),
        step=_step_of(job, root),
        cookies=opt_out.cookies(job, {**callers.ci_environ(), **environ}),
        servers=tuple(multiplexers.servers_in(environ).values()),
        copy=directories.copy,
    )
    return _with_facts_of_job(opened)


def of_joiner(run_id: str, directories: Directories) -> Opened:
    """For a journal that has no first record yet. If the root's own write has failed, this makes up for it."""
    here, job = place.here(), callers.ci_job()
    lineage = filter(None, (procfs.process(os.getpid()), *procfs.ancestors(os.getpid())))
    if root := next((process for process in lineage if run_ids.is_root(run_id, here, process.identity)), None):
        return of_root(root, run_id, run_id, directories)
    opened = Opened(
        clock.now(),
        here,
        ci=job,
        shell=_shell_of(job),
        output=directories.output or "",
        marked=mark.read(0) == (mark.RUN, run_id),
        stage=callers.stage(),
        step=_step_of(job, procfs.process(os.getpid())),
        copy=directories.copy,
    )
    return _with_facts_of_job(opened)


def _with_facts_of_job(opened: Opened) -> Opened:
    job, environ = callers.ci_job(), callers.ci_environ()
    if not job:
        return opened
    return opened._replace(
        branch=ci.branch_of(job, environ),
        job_name=text.without_secrets(ci.name_of(job, environ)),
        times_out=ci.timeout_of(environ),
    )


def _parent_of(run_id: str, enclosing: str) -> str:
    outermost = mark.outermost(run_id)
    if outermost == run_id:
        return ""
    # A root that was recorded before carries its own mark, which names only the outermost run around it.
    return outermost if enclosing == run_id else enclosing


def _anchor_above(root: Process, run_id: str) -> Identity | None:
    parent = procfs.process(root.parent)
    return parent.identity if parent and mark.read(parent.pid) == (mark.ANCHOR, run_id) else None


def _step_of(job: ci.CiJob | None, process: Process | None) -> Identity | None:
    return callers.outermost_in_job(job, process).identity if job and process and job.provider == ci.JENKINS else None


def _shell_of(job: ci.CiJob | None) -> Identity | None:
    shell = callers.job_shell(job, os.getpid()) if job else None
    return shell.identity if shell else None
