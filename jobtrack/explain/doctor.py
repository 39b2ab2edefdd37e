"""`jobtrack doctor`: checks what would make clean-up fail here."""

import contextlib
import os
import re
from functools import partial

from jobtrack.base import ci, settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.base.thread import Task
from jobtrack.gpu import nvml
from jobtrack.kinds import table
from jobtrack.kinds.health import Check, Health, Status
from jobtrack.ledger import files, hook_log, journal
from jobtrack.ledger.journal import Directories
from jobtrack.linux import gpu_files, local_dir, procfs
from jobtrack.linux.mounts import is_within

_CHECK_TIMEOUT = 6.0
_NOT_IN_GITLAB = "not in a GitLab job: run doctor in one to check this"
# What recording needs is shown first.
_FIRST = ("proc", "mark", "pidfd", "output directory", "state directory", "local directory")


def examine(directories: Directories) -> dict[str, Health]:
    """All checks at once, under one deadline."""
    deadline, options = Deadline(_CHECK_TIMEOUT), settings.options()
    checks: dict[str, Check] = {}
    for row in table.KINDS:
        checks |= row.load().checks(options, deadline)
    checks |= {
        "output directory": partial(_output, directories, deadline),
        "state directory": partial(_state, directories, deadline),
        "local directory": _local,
        "nvml": partial(_nvml, deadline),
        "hook": partial(_hook, directories, deadline),
        "su": _su,
        "script timeout": _script_timeout,
    }
    tasks = {name: Task(checks[name]) for name in dict.fromkeys((*_FIRST, *checks))}
    overtime = Deadline(_CHECK_TIMEOUT + 1)
    silence = Health(Status.FAIL, "no answer in time", "look for processes in state D")
    return {name: task.result(overtime) or silence for name, task in tasks.items()}


def _output(directories: Directories, deadline: Deadline) -> Health:
    if not directories.output_journals:
        return Health(Status.WARN, "none is set, so only the state directory is written", "set JOBTRACK_OUTPUT_DIR")
    return _writable(directories.output_journals, "JOBTRACK_OUTPUT_DIR", deadline)


def _state(directories: Directories, deadline: Deadline) -> Health:
    checkout = ci.checkout_of(os.environ)
    if checkout and is_within(directories.state, os.path.normpath(checkout)):
        return Health(
            Status.FAIL, f"{directories.state} is erased by the next checkout", "move JOBTRACK_STATE_DIR out of it"
        )
    return _writable(directories.state_journals, "JOBTRACK_STATE_DIR", deadline)


def _local() -> Health:
    try:
        return Health(Status.OK, f"stand-ins go to {local_dir.own()}")
    except OSError as error:
        return Health(Status.WARN, "there is none, so no call of sbatch, docker or ssh is seen", cause(error))


def _writable(folder: str, variable: str, deadline: Deadline) -> Health:
    def write() -> None:
        with journal.opened_folder(folder, create=True) as fd:
            name = f".doctor-{os.urandom(4).hex()}"
            try:
                files.append(name, "\n", fd)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=fd)

    try:
        Helper(write).result(deadline)
    except HelperFailed as error:
        return Health(
            Status.FAIL, f"cannot write {folder}: {error}", f"set {variable} to a directory that can be written"
        )
    return Health(Status.OK, f"{os.path.dirname(folder)} can be written")


def _hook(directories: Directories, deadline: Deadline) -> Health:
    try:
        complaint = Helper(partial(hook_log.last_recent_line, directories.state)).result(deadline)
    except HelperFailed as error:
        complaint = f"cannot read its log: {error}"
    if complaint:
        return Health(Status.WARN, complaint, f"see {hook_log.path_in(directories.state)}")
    return Health(Status.OK, "it has logged no problem in the last day")


def _nvml(deadline: Deadline) -> Health:
    if not gpu_files.nvidia_present():
        return Health(Status.OK, "no NVIDIA GPU")
    reading = nvml.read(deadline.left)
    if reading.timed_out:
        remedy = "check `nvidia-smi`. If that is only slow, turn persistence mode on: `nvidia-smi -pm 1`"
        return Health(Status.FAIL, f"{reading.error}; GPU memory may be unknown", remedy)
    if reading.errors:
        return Health(
            Status.FAIL, f"{reading.errors[0]}; GPU memory will be unknown", "check `nvidia-smi` and libnvidia-ml.so.1"
        )
    return Health(Status.OK, f"answers for GPU {', '.join(card.name for card in reading.cards) or 'none'}")


def _in_gitlab() -> bool:
    job = ci.job_of(os.environ)
    return job is not None and job.provider == ci.GITLAB


def _su() -> Health:
    if not _in_gitlab():
        return Health(Status.OK, _NOT_IN_GITLAB)
    if any(ancestor.name in ("su", "runuser") for ancestor in procfs.ancestors(os.getpid())):
        remedy = "start the tests with `jobtrack run` or with a guard: both notice the job's shell dying"
        return Health(Status.WARN, "jobs run through su, so a cancel sends the tests no signal", remedy)
    return Health(Status.OK, "jobs do not run through su")


def _script_timeout() -> Health:
    if not _in_gitlab():
        return Health(Status.OK, _NOT_IN_GITLAB)
    limit, job_limit = os.environ.get("RUNNER_SCRIPT_TIMEOUT", ""), os.environ.get("CI_JOB_TIMEOUT", "")
    remedy = "set RUNNER_SCRIPT_TIMEOUT, such as 55m, some minutes below the job's timeout"
    if not limit:
        return Health(Status.WARN, "RUNNER_SCRIPT_TIMEOUT is not set, so a timeout skips after_script", remedy)
    if not re.fullmatch(r"(\d+(\.\d+)?(h|ms|m|s))+", limit):
        return Health(Status.WARN, f"the runner ignores RUNNER_SCRIPT_TIMEOUT={limit}: it needs a unit", remedy)
    seconds = sum(map(settings.duration, re.findall(r"[\d.]+(?:h|m(?!s)|s)", limit)))
    if not seconds:
        return Health(Status.WARN, f"to the runner, RUNNER_SCRIPT_TIMEOUT={limit} means no timeout", remedy)
    if job_limit.isdecimal() and seconds >= int(job_limit):
        return Health(
            Status.WARN, f"RUNNER_SCRIPT_TIMEOUT={limit} is not below the job's timeout of {job_limit} s", remedy
        )
    return Health(Status.OK, f"RUNNER_SCRIPT_TIMEOUT={limit}")
