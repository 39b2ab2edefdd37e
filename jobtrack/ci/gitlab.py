"""GitLab CI."""

import math
import os
import re
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from itertools import takewhile

from jobtrack.ci.system import SERVERS, AfterScript, Environ, System, joined, public_url, same_job
from jobtrack.linux import procfs, programs
from jobtrack.linux.procfs import Process
from jobtrack.results import CiJob, Health, RunEnd, Status

_ENDINGS = {
    "success": RunEnd.EXITED,
    "failed": RunEnd.EXITED,
    "canceled": RunEnd.CANCELLED,
    "terminated": RunEnd.CANCELLED,
    "timedout": RunEnd.TIMED_OUT,
}
_NO_RUNNERS = (*SERVERS, "tini", "dumb-init")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_ERASE_LINE = "\x1b[0K"


def _job_of(environ: Environ) -> CiJob | None:
    get = partial(joined, environ)
    if not get("CI_JOB_ID"):
        return None
    project = get("CI_PROJECT_PATH") or get("CI_PROJECT_ID")
    return CiJob(SYSTEM.name, get("CI_SERVER_HOST"), get("CI_JOB_ID"), project, public_url(get("CI_JOB_URL")))


def _start_of(environ: Environ) -> float:
    try:
        # Python 3.10 does not know the Z.
        start = datetime.fromisoformat(environ.get("CI_JOB_STARTED_AT", "").replace("Z", "+00:00"))
    except ValueError:
        return 0
    return start.timestamp() if start.tzinfo else 0


def _timeout_of(environ: Environ) -> float:
    start, seconds = _start_of(environ), environ.get("CI_JOB_TIMEOUT", "")
    return start + int(seconds) if start and seconds.isdecimal() and len(seconds) <= 9 and int(seconds) else 0


def _script_limit(environ: Environ) -> float:
    """The runner reads it as Go does, and ignores one without units."""
    limit = environ.get("RUNNER_SCRIPT_TIMEOUT", "")
    has_units = re.fullmatch(r"(\d{1,9}(\.\d+)?(h|ms|m|s))+", limit)
    parts = re.findall(r"([\d.]+)(ms|.)", limit) if has_units else ()
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def _job_shell(job: CiJob, chain: Sequence[Process]) -> Process | None:
    """The runner makes the job's shell a process group leader, with or without `su`.

    The shell executor pipes a script into it that exports the job's variables, so they show only in the environment
    of what it starts. Other executors put them in the shell's own.
    """
    carriers = [index for index, process in enumerate(chain) if same_job(_job_of(procfs.environ(process)), job)]
    boundary = carriers[-1] + 1 if carriers else 0
    in_the_job, above_the_job = chain[:boundary], chain[boundary:]
    shells = list(filter(_is_shell, in_the_job))
    leading_shells = list(filter(_leads_its_group, shells))
    outer = next(filter(_leads_its_group, takewhile(_is_shell, above_the_job)), None)
    if outer and (_reads_a_script_from_its_input(outer) or not leading_shells):
        # The job that has sent a command over ssh goes on when that command's shell has returned.
        return None if any(one.pid == outer.parent and one.name.startswith("sshd") for one in chain) else outer
    if not shells:
        return None
    # A shell that was detached, or that Slurm or ssh started, has the job's variables too but may end much sooner.
    shell = (leading_shells or shells)[-1]
    starter = above_the_job[0] if above_the_job else None
    started_by_runner = starter and starter.pid != 1 and not starter.name.startswith(_NO_RUNNERS)
    return shell if started_by_runner or shell.pid == 1 else None


def _is_runners_shell(process: Process) -> bool:
    """By its looks: the shell executor starts one like this for each stage of a job."""
    return _leads_its_group(process) and _is_shell(process) and _reads_a_script_from_its_input(process)


def _is_shell(process: Process) -> bool:
    return programs.is_shell(procfs.argv(process))


def _leads_its_group(process: Process) -> bool:
    return process.pid == process.group


def _reads_a_script_from_its_input(shell: Process) -> bool:
    _, script = programs.shell_flags(procfs.argv(shell))
    return not script and not programs.is_interactive_shell(shell)


def _after_script_timeout(environ: Environ) -> float:
    """The runner ends the script at its own limit, so this only has to be no less."""
    return 86400 if environ.get("RUNNER_AFTER_SCRIPT_TIMEOUT") else 300


def _folded(lines: list[str], is_collapsed: bool) -> list[str]:
    if not os.environ.get("GITLAB_CI"):
        return lines
    section = f"{int(time.time())}:jobtrack_{os.getpid()}"
    option = "[collapsed=true]" if is_collapsed else ""
    start = f"{_ERASE_LINE}section_start:{section}{option}\r{_ERASE_LINE}jobtrack: details"
    end = f"{_ERASE_LINE}section_end:{section}\r{_ERASE_LINE}"
    return [start, *lines, end]


def _in_a_job(check: Callable[[], Health]) -> Health:
    return check() if _job_of(os.environ) else Health(Status.OK, "not in a GitLab job: run doctor in one to check this")


def _check_su() -> Health:
    if any(ancestor.name in ("su", "runuser") for ancestor in procfs.ancestors(os.getpid())):
        remedy = "start the tests with `jobtrack run` or with a guard: both notice the job's shell dying"
        return Health(Status.WARN, "jobs run through su, so a cancel sends the tests no signal", remedy)
    return Health(Status.OK, "jobs do not run through su")


def _check_script_timeout() -> Health:
    limit, job_limit = os.environ.get("RUNNER_SCRIPT_TIMEOUT", ""), os.environ.get("CI_JOB_TIMEOUT", "")
    if not limit and _timeout_of(os.environ):
        return Health(Status.OK, f"`run --timeout job` can end a hang before the job's timeout of {job_limit} s")
    job_seconds = int(job_limit) if job_limit.isdecimal() else math.inf
    if 0 < _script_limit(os.environ) < job_seconds:
        return Health(Status.OK, f"RUNNER_SCRIPT_TIMEOUT={limit}")
    return Health(
        Status.WARN,
        f"RUNNER_SCRIPT_TIMEOUT={limit} has no effect" if limit else "`run --timeout job` sets no limit in this job",
        "set RUNNER_SCRIPT_TIMEOUT with a unit, such as 55m, some minutes below the job's timeout",
    )


SYSTEM: System = System(
    "GitLab",
    _job_of,
    checkout="CI_PROJECT_DIR",
    job_name="CI_JOB_NAME",
    branch=("CI_COMMIT_REF_NAME",),
    lasting_folder="RUNNER_TEMP_PROJECT_DIR",
    agents=("gitlab-runner", "gitlab-ci-multi-runner"),
    spanning_process=_job_shell,
    after_script=AfterScript(
        is_in=lambda environ: environ.get("CI_JOB_STATUS", "running") != "running",
        is_shell=_is_runners_shell,
        timeout=_after_script_timeout,
        kill_after_cancel=600,
        job_timeout=3600,
    ),
    ending_of=lambda environ: _ENDINGS.get(environ.get("CI_JOB_STATUS", ""), RunEnd.UNKNOWN),
    start_of=_start_of,
    timeout_of=_timeout_of,
    script_limit=_script_limit,
    fetchers=("git", "gitlab-runner"),
    folded=_folded,
    checks={"su": partial(_in_a_job, _check_su), "script timeout": partial(_in_a_job, _check_script_timeout)},
)
