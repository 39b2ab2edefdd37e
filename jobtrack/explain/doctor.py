"""`jobtrack doctor`: checks what would make clean-up fail here."""

import contextlib
import os
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jobtrack.base import ci, settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.base.thread import Task
from jobtrack.gpu import nvml
from jobtrack.ledger import files, journal
from jobtrack.ledger.journal import Directories
from jobtrack.linux import gpu_files, mark, place, procfs, signals
from jobtrack.slurm import config
from jobtrack.slurm.client import SlurmAbsent, SlurmError
from jobtrack.slurm.connect import connect

OK, WARN, FAIL = "ok", "warn", "fail"
_PATIENCE = 6.0
_NOT_IN_GITLAB = "not in a GitLab job: run doctor in one to check this"


class Finding(NamedTuple):
    status: str
    detail: str
    remedy: str = ""


class Check(NamedTuple):
    name: str
    status: str
    detail: str
    remedy: str


def examine(directories: Directories) -> list[Check]:
    """All checks at once, under one deadline."""
    deadline = Deadline(_PATIENCE)
    checks: dict[str, Callable[[], Finding]] = {
        "proc": _proc,
        "mark": partial(_mark, deadline),
        "pidfd": _pidfd,
        "output directory": partial(_output, directories, deadline),
        "state directory": partial(_state, directories, deadline),
        "slurm": partial(_slurm, settings.options().slurm_backend, deadline),
        "nvml": _nvml,
        "su": _su,
        "script timeout": _script_timeout,
    }
    tasks = {name: Task(check) for name, check in checks.items()}
    overtime, silence = Deadline(_PATIENCE + 1), Finding(FAIL, "no answer in time", "look for processes in state D")
    return [Check(name, *(task.result(overtime) or silence)) for name, task in tasks.items()]


def worst(checks: list[Check]) -> str:
    return max((check.status for check in checks), key=(OK, WARN, FAIL).index)


def _proc() -> Finding:
    try:
        hidden = not place.here().init_start
    except OSError as error:
        return Finding(FAIL, str(error), "mount /proc in the container, as `unshare --mount-proc` does")
    if hidden:
        return Finding(WARN, "hidepid hides some processes, non-dumpable workers too", "exempt the CI user with gid=")
    return Finding(OK, "all processes are visible")


def _mark(deadline: Deadline) -> Finding:
    with contextlib.suppress(HelperFailed):
        if Helper(lambda: mark.write(0, mark.SPARED, mark.NO_RUN)).result(deadline):
            return Finding(OK, "RLIMIT_LOCKS can be set")
    detail = "RLIMIT_LOCKS cannot be set, so orphans that lose their environment escape"
    return Finding(
        FAIL, detail, "make `ulimit -Hx` unlimited; under gVisor use `jobtrack run`, which sets JOBTRACK_RUN"
    )


def _pidfd() -> Finding:
    if signals.have_pidfds():
        return Finding(OK, "available")
    return Finding(
        WARN, "not available: signals use a checked kill(), and waits poll", "use Linux 5.3, and allow pidfd_open"
    )


def _output(directories: Directories, deadline: Deadline) -> Finding:
    if not directories.output_journals:
        return Finding(WARN, "none is set, so only the state directory is written", "set JOBTRACK_OUTPUT_DIR")
    return _writable(directories.output_journals, "JOBTRACK_OUTPUT_DIR", deadline)


def _state(directories: Directories, deadline: Deadline) -> Finding:
    checkout = os.environ.get("CI_PROJECT_DIR") or os.environ.get("GITHUB_WORKSPACE")
    if checkout and os.path.join(directories.state, "").startswith(os.path.join(checkout, "")):
        return Finding(FAIL, f"{directories.state} is erased by the next checkout", "move JOBTRACK_STATE_DIR out of it")
    found = _writable(directories.state_journals, "JOBTRACK_STATE_DIR", deadline)
    if found.status == OK and config.which("sbatch") and os.statvfs(directories.state).f_flag & os.ST_NOEXEC:
        return Finding(
            WARN, f"{directories.state} is mounted noexec, so jobs are not captured", "move JOBTRACK_STATE_DIR"
        )
    return found


def _writable(folder: str, variable: str, deadline: Deadline) -> Finding:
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
        return Finding(FAIL, f"cannot write {folder}: {error}", f"set {variable} to a directory that can be written")
    return Finding(OK, f"{os.path.dirname(folder)} can be written")


def _slurm(backend: str, deadline: Deadline) -> Finding:
    try:
        slurm = connect(backend)
    except SlurmAbsent as error:
        if config.which("sbatch") or backend != "auto":
            return Finding(FAIL, str(error), "put Slurm's commands on PATH, or install jobtrack[pyslurm]")
        return Finding(OK, "not installed; needed only by runs that submit jobs")
    if not config.configured() and not config.missing_file():
        remedy = "if jobs are submitted from here, set SLURM_CONF or SLURM_CONF_SERVER"
        return Finding(WARN, "installed, but no configuration was found", remedy)
    try:
        jobs = slurm.jobs_of([os.getuid()], "", deadline)
    except SlurmError as error:
        return Finding(FAIL, cause(error), "check SLURM_CONF and `scontrol ping`")
    return Finding(OK, f"the controller answers; this user has {len(jobs)} in the queue")


def _nvml() -> Finding:
    if not gpu_files.nvidia_present():
        return Finding(OK, "no NVIDIA GPU")
    reading = nvml.read(Deadline(_PATIENCE * 2))
    if error := reading.error or next((f"GPU {card.name}: {card.error}" for card in reading.cards if card.error), ""):
        return Finding(FAIL, f"{error}; GPU memory will be unknown", "check `nvidia-smi` and libnvidia-ml.so.1")
    return Finding(OK, f"answers for GPU {', '.join(card.name for card in reading.cards) or 'none'}")


def _in_gitlab() -> bool:
    job = ci.job_of(os.environ)
    return job is not None and job.provider == ci.GITLAB


def _su() -> Finding:
    if not _in_gitlab():
        return Finding(OK, _NOT_IN_GITLAB)
    if any(ancestor.name in ("su", "runuser") for ancestor in procfs.ancestors(os.getpid())):
        remedy = "start the tests with `jobtrack run` or with a guard: both notice the job's shell dying"
        return Finding(WARN, "jobs run through su, so a cancel sends the tests no signal", remedy)
    return Finding(OK, "jobs do not run through su")


def _script_timeout() -> Finding:
    if not _in_gitlab():
        return Finding(OK, _NOT_IN_GITLAB)
    limit, job_limit = os.environ.get("RUNNER_SCRIPT_TIMEOUT", ""), os.environ.get("CI_JOB_TIMEOUT", "")
    remedy = "set RUNNER_SCRIPT_TIMEOUT, such as 55m, some minutes below the job's timeout"
    if not limit:
        return Finding(WARN, "RUNNER_SCRIPT_TIMEOUT is not set, so a timeout skips after_script", remedy)
    if not re.fullmatch(r"(\d+(\.\d+)?(h|ms|m|s))+", limit):
        return Finding(WARN, f"the runner ignores RUNNER_SCRIPT_TIMEOUT={limit}: it needs a unit", remedy)
    seconds = sum(map(settings.duration, re.findall(r"[\d.]+(?:h|m(?!s)|s)", limit)))
    if not seconds:
        return Finding(WARN, f"to the runner, RUNNER_SCRIPT_TIMEOUT={limit} means no timeout", remedy)
    if job_limit.isdecimal() and seconds >= int(job_limit):
        return Finding(WARN, f"RUNNER_SCRIPT_TIMEOUT={limit} is not below the job's timeout of {job_limit} s", remedy)
    return Finding(OK, f"RUNNER_SCRIPT_TIMEOUT={limit}")
