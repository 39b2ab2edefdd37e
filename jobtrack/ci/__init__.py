"""Recognises the CI job that an environment or a process belongs to. Each CI system has a module here."""

import functools
import math
import os
from itertools import takewhile
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.base.codec import digest
from jobtrack.ci import buildkite, github, gitlab, jenkins
from jobtrack.ci.system import SERVERS, Environ, System, says_do_not_kill
from jobtrack.ci.system import same_job as same_job
from jobtrack.linux import mark, procfs, programs
from jobtrack.linux.procfs import Process
from jobtrack.results import CiJob, RunEnd

# The first that finds its job in an environment counts.
SYSTEMS = (gitlab.SYSTEM, github.SYSTEM, buildkite.SYSTEM, jenkins.SYSTEM)
# The way to say that a process belongs to no CI job, whatever its ancestors do.
OUTSIDE_ANY_JOB = {"CI_JOB_ID": ""}
# Of the CI systems whose jobs jobtrack cannot tell apart.
_SIGNS_OF_CI = ("CI", "TF_BUILD", "TEAMCITY_VERSION", "bamboo_buildKey", "CODEBUILD_BUILD_ID")
_AGENTS = ("Agent.Worker", *(agent for system in SYSTEMS for agent in system.agents))
# How much of a job's time is kept for its reap, its after_script and its artifacts. The grace adds to the least.
_SHARE_KEPT_BACK, _LEAST_KEPT_BACK, _MOST_KEPT_BACK = 0.1, 30.0, 600.0


class Cookie(NamedTuple):
    name: str
    digest: int


def system_of(job: CiJob | None) -> System:
    return next((system for system in SYSTEMS if job and system.name == job.provider), System())


def job_of(environ: Environ, pid: int = 0) -> CiJob | None:
    """`pid` is a process that is in the job."""
    job = next(filter(None, (system.job_of(environ) for system in SYSTEMS)), None)
    if not job or not pid or not system_of(job).variables_repeat:
        return job
    worker = job_shell(job, pid)
    return job._replace(worker=worker.start) if worker else job


def same_build(one: CiJob | None, other: CiJob | None) -> bool:
    """As `same_job`, but also for two stages of it."""
    build_of = system_of(one).build_of
    return same_job(one and one._replace(job=build_of(one.job)), other and other._replace(job=build_of(other.job)))


def different_jobs(one: CiJob | None, other: CiJob | None) -> bool:
    """Both are known, and they differ."""
    return one is not None and other is not None and not same_job(one, other)


def stage_of(environ: Environ) -> str:
    return environ.get(system_of(job_of(environ)).stage, "")


def checkout_of(environ: Environ) -> str:
    """Empty outside CI."""
    return environ.get(system_of(job_of(environ)).checkout, "")


def is_step_wrapper(environ: Environ) -> bool:
    return any(system.is_step_wrapper(environ) for system in SYSTEMS)


def ending_of_job(environ: Environ, otherwise: RunEnd = RunEnd.UNKNOWN) -> RunEnd:
    endings = (system.ending_of(environ) for system in SYSTEMS)
    return next((ending for ending in endings if ending is not RunEnd.UNKNOWN), otherwise)


def cookies(job: CiJob | None, environ: Environ) -> tuple[Cookie, ...]:
    """Those by which a process can opt out of the CI system's clean-up."""
    return tuple(Cookie(name, digest(environ[name])) for name in system_of(job).opt_outs if name in environ)


def has_opted_out(job: CiJob, of_root: tuple[Cookie, ...], environ: Environ) -> bool:
    """A cookie that is like the root's says nothing. Nor does one that is missing: tox and `env -i` drop it too."""
    changed = [cookie.name for cookie in cookies(job, environ) if cookie not in of_root]
    own_cookies = {cookie.name for cookie in of_root}.difference(system_of(job).shared_opt_outs)
    return any(name in own_cookies or says_do_not_kill(environ[name]) for name in changed)


def own_environ() -> Environ:
    """The environment that names this process's CI job: its own or, as under tox, an ancestor's."""
    if _answers_for_ci(os.environ):
        return os.environ
    return _inherited_ci_environ(os.getpid()) or os.environ


def own_job() -> CiJob | None:
    return job_of(own_environ(), os.getpid())


def time_for_a_run(grace: float) -> float:
    """For `--timeout job`, in seconds from now. 0 if the job's limit is not known, or seems to be past."""
    environ, system = own_environ(), system_of(own_job())
    times_out = system.timeout_of(environ) if system.timeout_of else 0
    share = min((times_out - system.start_of(environ)) * _SHARE_KEPT_BACK, _MOST_KEPT_BACK)
    left = max(times_out - clock.now(), 0)
    return math.ceil(max(left - max(share, grace + _LEAST_KEPT_BACK), left / 2))


def end_of_script_time(shell: Process | None) -> float:
    """From when on an interruption of this job is taken for its script's timeout. 0 if it has none.

    The runner starts its clock a little before the shell, so this is early by a hundredth of the limit and a second.
    """
    limit = system_of(own_job()).script_limit(own_environ())
    return procfs.wall_time(shell.start) + limit * 0.99 - 1 if shell and limit else 0


def is_in_ci() -> bool:
    """Also under a CI system whose jobs jobtrack cannot tell apart."""
    is_said = any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _SIGNS_OF_CI)
    return is_said or own_job() is not None


def job_of_process(process: Process) -> CiJob | None:
    environ = procfs.environ(process)
    return job_of(environ if _answers_for_ci(environ) else _ci_environ_above(process.pid), process.pid)


def _answers_for_ci(environ: Environ) -> bool:
    return any(name in environ for name in OUTSIDE_ANY_JOB) or job_of(environ) is not None


def _ci_environ_above(pid: int) -> Environ:
    """A server that a CI job once started keeps the job's variables, but what it starts is not the job's."""
    for ancestor in takewhile(lambda process: not _serves_others(process), procfs.ancestors(pid)):
        if _answers_for_ci(environ := procfs.environ(ancestor)):
            return environ
    return {}


@functools.cache
def _inherited_ci_environ(pid: int) -> Environ:
    """Empty unless it names a job."""
    environ = _ci_environ_above(pid)
    return environ if job_of(environ) else {}


def _serves_others(process: Process) -> bool:
    return process.name.startswith(SERVERS) or programs.is_listed_daemon(process)


def is_agent(process: Process) -> bool:
    """By its name, or because it has handed this process a CI job that it does not belong to itself."""
    argv = procfs.argv(process)
    names = [os.path.basename(word) for word in argv]
    if any(name in _AGENTS for name in (names if names[:1] == ["java"] else names[:1])):
        return True
    job = job_of(os.environ)
    is_ancestor = process.pid != os.getpid() and process.pid in procfs.own_lineage()
    # A job's shell exports the variables, and a retitled process has lost its own. Neither shows them in /proc.
    if not job or not is_ancestor or programs.is_shell(argv) or programs.is_pytest(argv):
        return False
    return "PATH" in procfs.environ(process) and not same_job(job_of_process(process), job)


def outermost_in_job(job: CiJob, process: Process) -> Process:
    """The script of a step: the highest ancestor that has the job's variables, else the process itself."""
    chain = takewhile(lambda ancestor: not _serves_others(ancestor), procfs.ancestors(process.pid))
    in_step = takewhile(lambda ancestor: not is_step_wrapper(procfs.environ(ancestor)), chain)
    return [process, *(ancestor for ancestor in in_step if same_job(job_of(procfs.environ(ancestor)), job))][-1]


def job_shell(job: CiJob, pid: int) -> Process | None:
    """The ancestor of a process that lives exactly as long as the CI job's script, if there is one."""
    find = system_of(job).spanning_process
    return find(job, list(procfs.ancestors(pid))) if find else None


def step_of(job: CiJob, process: Process) -> Process | None:
    """For a process with the job's variables: the living process that spans the step that it is in, or that it is."""
    system = system_of(job)
    step = system.spanning_process and system.spanning_process(job, [process, *procfs.ancestors(process.pid)])
    if not system.after_script:
        return step
    if not step and not mark.read(process.pid)[1]:  # The shell may have replaced itself with a command.
        step = process
    # A shell that the job has started itself may look the same, once the job's own is dead.
    return step if step and step.pid == step.group and _is_started_from_outside(step, job) else None


def is_detached(process: Process) -> bool:
    """Whether it has lost the parent that waited for it, or a server has started it. sshd waits for its commands."""
    parent = procfs.process(process.parent)
    return parent is not None and (parent.pid == 1 or _serves_others(parent)) and not parent.name.startswith("sshd")


def looks_like_a_step(process: Process) -> bool:
    is_shell = any(system.after_script and system.after_script.is_shell(process) for system in SYSTEMS)
    return is_shell and _is_started_from_outside(process, job_of(procfs.environ(process)))


def _is_started_from_outside(shell: Process, job: CiJob | None) -> bool:
    """Whether its parent may be a runner. A server, jobtrack's anchor and a command of the same job are none."""
    parent = procfs.process(shell.parent)
    if not parent or parent.pid == 1 or parent.name.startswith((*SERVERS, "jobtrack")):
        return False
    return not same_job(job, job_of(procfs.environ(parent)))
