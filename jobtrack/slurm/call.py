"""Runs one of Slurm's commands, unaffected by the user's own settings for it."""

import enum
import os
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.base import helper_process, log, text
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.linux import search_path
from jobtrack.slurm.client import SlurmAbsent, SlurmError, SlurmNotCalled, require_config_file

# The users' own variables turn scancel into a no-op or a prompt, hide rows from squeue and reshape an srun.
_STEERING = ("SCANCEL_", "SQUEUE_", "SCONTROL_", "SRUN_", "SLURM_", "JOBTRACK_RUN", "JOBTRACK_LABEL")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_FORMATS = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}


class Complaint(enum.Enum):
    """Causes that Slurm's exit codes do not tell apart. Each value is a part of what Slurm prints for it."""

    ANY_ERROR = b"error"
    NO_CONFIGURATION = b"configuration source"
    UNKNOWN_USER = b"Invalid user"
    UNKNOWN_JOB = b"Invalid job id"
    JOB_IS_OVER = b"xpired"
    NEEDS_COMPONENT = b"any available hetjob components"


class Reply(NamedTuple):
    code: int
    output: bytes
    complaints: frozenset[Complaint]
    # What to tell the user if it failed.
    reason: str


def run(argv: Sequence[str], deadline: Deadline, stdin: bytes = b"") -> Reply:
    with log.timed_command(argv):
        command = _start(argv)
        try:
            output, errors = command.communicate(stdin, timeout=deadline.timeout)
        except subprocess.TimeoutExpired:
            command.kill()  # And no wait: it may be in state D.
            raise SlurmError(f"{argv[0]} did not answer in time") from None
    return reply_of(argv[0], command.returncode, output, errors)


def reply_of(name: str, code: int, output: bytes, errors: bytes) -> Reply:
    complaints = frozenset(complaint for complaint in Complaint if complaint.value in errors)
    reason = text.last_words(errors) or f"{name} exited with {code}"
    if code:
        log.trace(f"{name} exited with {code}: {reason}")
    return Reply(code, output, complaints, reason)


def preparing_script() -> str:
    """Gives an `sh` on another host the variables that a command gets here."""
    names = r"env | sed -n 's/^\([A-Z0-9_]*\)=.*/\1/p'"
    steering = "|".join(f"{start}*" for start in _STEERING)
    unsetting = f"for name in $({names}); do case $name in {'|'.join(_NEEDED)}) ;; {steering}) unset $name;; esac; done"
    return "; ".join((unsetting, *(f"export {name}={value}" for name, value in _FORMATS.items())))


def _start(argv: Sequence[str]) -> subprocess.Popen[bytes]:
    require_config_file()
    environ = {name: value for name, value in os.environ.items() if name in _NEEDED or not name.startswith(_STEERING)}
    environ |= _FORMATS | {"PATH": search_path.without_stand_ins()}
    pipe = subprocess.PIPE
    try:
        return helper_process.start_command(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=environ)
    except BlockingIOError as error:
        raise SlurmNotCalled(f"cannot run {argv[0]}: {cause(error)}") from None
    except OSError as error:
        raise SlurmAbsent(f"cannot run {argv[0]}: {cause(error)}") from None
