"""Looks up the process tree: for the pytest that called, for the CI job, and for the shell that spans that job."""

import functools
import os
from collections.abc import Mapping
from itertools import takewhile

from jobtrack.base import ci, opt_out, settings
from jobtrack.linux import procfs, programs
from jobtrack.linux.procfs import Process

_SERVERS = ("slurmstepd", "sshd", "systemd", "tmux", "screen")
_NO_RUNNERS = (*_SERVERS, "tini", "dumb-init")
_SIGNS_OF_CI = ("CI", "TF_BUILD", "TEAMCITY_VERSION", "bamboo_buildKey", "CODEBUILD_BUILD_ID")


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
    letters, script = programs.shell_flags(argv)
    on_terminal = procfs.link(f"/proc/{process.pid}/fd/0").startswith(("/dev/pts/", "/dev/tty", "/dev/console"))
    return not script and ("i" in letters or on_terminal)


def ci_environ() -> Mapping[str, str]:
    """The environment that names this process's CI job: its own or, as under tox, an ancestor's."""
    if _answers_for_ci(os.environ):
        return os.environ
    return _inherited_ci_environ(os.getpid()) or os.environ


def ci_job() -> ci.CiJob | None:
    return ci.job_of(ci_environ())


def is_in_ci() -> bool:
    """Also under a CI system whose jobs jobtrack cannot tell apart."""
    is_said = any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _SIGNS_OF_CI)
    return is_said or ci_job() is not None


def stage() -> str:
    return ci.stage_of(ci_environ())


def ci_job_of(process: Process) -> ci.CiJob | None:
    environ = procfs.environ(process)
    return ci.job_of(environ if _answers_for_ci(environ) else _ci_environ_above(process.pid))


def _answers_for_ci(environ: Mapping[str, str]) -> bool:
    """An empty CI_JOB_ID is the way to say that a process belongs to no CI job."""
    return "CI_JOB_ID" in environ or ci.job_of(environ) is not None


def _ci_environ_above(pid: int) -> Mapping[str, str]:
    """A server that a CI job once started keeps the job's variables, but what it starts is not the job's."""
    for ancestor in takewhile(lambda process: not _serves_others(process), procfs.ancestors(pid)):
        if _answers_for_ci(environ := procfs.environ(ancestor)):
            return environ
    return {}


@functools.cache
def _inherited_ci_environ(pid: int) -> Mapping[str, str]:
    """Empty unless it names a job."""
    environ = _ci_environ_above(pid)
    return environ if ci.job_of(environ) else {}


def _serves_others(process: Process) -> bool:
    if process.name.startswith(_SERVERS):
        return True
    return programs.is_shared_daemon(process.name, procfs.argv(process), settings.shared_daemons())


def is_ci_agent(process: Process) -> bool:
    """By its name, or because it has handed this process a CI job that it does not belong to itself."""
    argv = procfs.argv(process)
    if programs.is_ci_agent(argv):
        return True
    job = ci.job_of(os.environ)
    is_ancestor = process.pid != os.getpid() and process.pid in procfs.own_lineage()
    # A job's shell exports the variables, and a retitled process has lost its own. Neither shows them in /proc.
    if not job or not is_ancestor or programs.is_shell(argv) or programs.is_pytest(argv):
        return False
    return "PATH" in procfs.environ(process) and not ci.same_job(ci_job_of(process), job)


def outermost_in_job(job: ci.CiJob, process: Process) -> Process:
    """The script of a Jenkins step: the highest ancestor that has the job's variables, else the process itself."""
    chain = takewhile(lambda ancestor: not _serves_others(ancestor), procfs.ancestors(process.pid))
    in_step = takewhile(lambda ancestor: not opt_out.is_step_wrapper(procfs.environ(ancestor)), chain)
    return [process, *(ancestor for ancestor in in_step if _has_variables_of(job, ancestor))][-1]


def _has_variables_of(job: ci.CiJob, process: Process) -> bool:
    return ci.same_job(ci.job_of(procfs.environ(process)), job)


def job_shell(job: ci.CiJob, pid: int) -> Process | None:
    """The ancestor of a process that lives exactly as long as the CI job's script, if there is one."""
    chain = list(procfs.ancestors(pid))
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
    carriers = [index for index, process in enumerate(chain) if _has_variables_of(job, process)]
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


def is_runners_shell(process: Process) -> bool:
    """By its looks: GitLab's shell executor starts one like this for each stage of a job."""
    return _is_shell(process) and _leads_its_group(process) and _reads_a_script_from_its_input(process)


def _is_shell(process: Process) -> bool:
    return programs.is_shell(procfs.argv(process))


def _leads_its_group(process: Process) -> bool:
    return process.pid == process.group


def _reads_a_script_from_its_input(shell: Process) -> bool:
    _, script = programs.shell_flags(procfs.argv(shell))
    return not script and not is_interactive_shell(shell)
