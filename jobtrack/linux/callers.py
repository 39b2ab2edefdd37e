"""Looks up the process tree: for the pytest that called, and for the shell that spans a CI job."""

import os
from itertools import takewhile

from jobtrack.base import ci
from jobtrack.linux import procfs, programs
from jobtrack.linux.procfs import Process

_NO_RUNNERS = ("slurmstepd", "sshd", "systemd", "tini", "dumb-init", "tmux", "screen")


def caller() -> Process | None:
    """The parent, or the pytest behind it when only wrappers stand in between."""
    for ancestor in procfs.ancestors(os.getpid()):
        argv = procfs.argv(ancestor)
        if programs.is_pytest(argv) or programs.is_xdist_worker(argv):
            return ancestor
        if not programs.is_wrapper(argv):
            break
    return procfs.process(os.getppid())


def controller_of(process: Process) -> Process:
    """The xdist controller of a worker. Any other process stands for itself."""
    if programs.is_xdist_worker(procfs.argv(process)) and (parent := procfs.process(process.parent)):
        argv = procfs.argv(parent)
        # The parent of a worker on another host is sshd or a shell.
        if programs.is_python(argv, procfs.link(f"/proc/{parent.pid}/exe")):
            return parent
    return process


def is_interactive_shell(process: Process) -> bool:
    argv = procfs.argv(process)
    if not programs.is_shell(argv):
        return False
    letters, has_script = programs.shell_flags(argv)
    on_terminal = procfs.link(f"/proc/{process.pid}/fd/0").startswith(("/dev/pts/", "/dev/tty", "/dev/console"))
    return not has_script and ("i" in letters or on_terminal)


def job_shell(job: ci.CiJob) -> Process | None:
    """The ancestor that lives exactly as long as the CI job's script, if there is one."""
    chain = list(procfs.ancestors(os.getpid()))
    if job.provider == ci.GITLAB:
        return _gitlab_shell(job, chain)
    # Here each step has a shell of its own, but the runner starts one process for the job.
    for ancestor in chain:
        argv = procfs.argv(ancestor)
        if ancestor.name == "Runner.Worker" or (ancestor.name == "buildkite-agent" and "bootstrap" in argv):
            return ancestor
    return None


def _gitlab_shell(job: ci.CiJob, chain: list[Process]) -> Process | None:
    """The runner makes the job's shell a process group leader, with or without `su`.

    The shell executor pipes a script into it that exports the job's variables, so they show only in the environment
    of what it starts. Other executors put them in the shell's own.
    """
    carriers = [index for index, process in enumerate(chain) if ci.same_job(ci.job_of(procfs.environ(process)), job)]
    boundary = carriers[-1] + 1 if carriers else 0
    in_the_job, above_the_job = chain[:boundary], chain[boundary:]
    shells = list(filter(_is_shell, in_the_job))
    leading_shells = list(filter(_leads_its_group, shells))
    outer = next(filter(_leads_its_group, takewhile(_is_shell, above_the_job)), None)
    if outer and (_reads_a_script_from_its_input(outer) or not leading_shells):
        return outer
    if not shells:
        return None
    # A shell that was detached, or that Slurm or ssh started, has the job's variables too but may end much sooner.
    shell = (leading_shells or shells)[-1]
    starter = above_the_job[0] if above_the_job else None
    started_by_runner = starter and starter.pid != 1 and not starter.name.startswith(_NO_RUNNERS)
    return shell if started_by_runner or shell.pid == 1 else None


def _is_shell(process: Process) -> bool:
    return programs.is_shell(procfs.argv(process))


def _leads_its_group(process: Process) -> bool:
    return process.pid == process.group


def _reads_a_script_from_its_input(shell: Process) -> bool:
    _, has_script = programs.shell_flags(procfs.argv(shell))
    return not has_script and not is_interactive_shell(shell)
