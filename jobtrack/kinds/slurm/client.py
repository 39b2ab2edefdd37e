"""What the backends for Slurm share. They have the same methods, and every call ends by its deadline.

`cluster` is empty for the local one. The methods of `CommandClient` say what each returns.
"""

import os
import re
from typing import NamedTuple

from jobtrack.kinds.slurm.ids import JobId, Tasks

# REVOKED is none of them: a federation also shows that for a job which is running on another of its clusters.
ENDED_STATES = (
    *("COMPLETED", "FAILED", "OUT_OF_MEMORY", "CANCELLED", "TIMEOUT"),
    *("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"),
)
_LOG_FIELD = re.compile(r"%(\d{0,9})(.?)", re.DOTALL)
_WIDEST_PADDING = 10
# What Slurm puts for %a in a job that is no array.
_NO_TASK = 0xFFFFFFFE


class SlurmError(Exception):
    """A call failed, and may work when it is tried again."""


class SlurmAbsent(SlurmError):
    """There is no Slurm to call from here."""


class SlurmUnreachable(SlurmError):
    """There is no way to a login host's Slurm or to a node, and the next try would find none either."""


class SlurmNotCalled(SlurmError):
    """No process could be started for the call. There may be room once the run's processes have been ended."""


class QueuedJob(NamedTuple):
    """A job, a component of a heterogeneous job, a started array task, or all waiting tasks of an array."""

    number: int
    uid: int
    state: str
    submitted: float
    array: int | None = None
    tasks: Tasks = ()
    leader: int | None = None
    component: int | None = None
    restarts: int = 0
    session: int = 0
    submit_host: str = ""
    nodes: str = ""
    depends_on: tuple[int, ...] = ()
    name: str = ""
    directory: str = ""
    # Once it has started: the node of its batch script, and the times. The end is that of its limit while it runs.
    batch_host: str = ""
    started: float = 0
    ended: float = 0
    # Where its standard output goes. `log_path` says when this is empty.
    log: str = ""
    # Why it waits.
    reason: str = ""

    @property
    def whole(self) -> int:
        """The number that sbatch printed."""
        return self.array or self.leader or self.number

    @property
    def allocation(self) -> int:
        """The SLURM_JOB_ID of its tasks. All components of a heterogeneous job have the leader's."""
        return self.leader or self.number

    @property
    def is_leaving(self) -> bool:
        return self.state in ("COMPLETING", "STAGE_OUT")

    @property
    def id(self) -> JobId:
        return JobId(self.whole, self.tasks, self.component)


def require_config_file() -> None:
    """With SLURM_CONF naming a missing file, every client waits a minute for it."""
    if (named := os.environ.get("SLURM_CONF")) and not os.path.isfile(named):
        raise SlurmAbsent(f"SLURM_CONF names {named}, which does not exist")


def has_log(job: QueuedJob, output: str) -> bool:
    """Whether a batch job has run, and keeps its output. Only a heterogeneous job's first component has a script."""
    has_run = job.restarts > 0 or job.state not in ("PENDING", "CONFIGURING")
    return has_run and not job.component and output not in ("", os.devnull)


def log_path(job: QueuedJob, pattern: str, user: str) -> str:
    """The file of a batch job's standard output, from the pattern that squeue lists. Empty if none is known."""
    # A backslash turns the patterns off, and releases differ in what becomes of it.
    if not has_log(job, pattern) or "\\" in pattern:
        return ""
    # A % in the working directory's own name is no pattern.
    name = pattern.removeprefix(os.path.join(job.directory, ""))
    # Before 24.05, squeue lists the default name of a plain job for an array task too.
    if job.array and name == f"slurm-{job.number}.out":
        name = "slurm-%A_%a.out"
    try:
        return os.path.join(job.directory, _filled_in(name, job, user))
    except KeyError:
        return ""


def _filled_in(name: str, job: QueuedJob, user: str) -> str:
    """Raises KeyError for a field that depends on the release, such as %N: the node's name, or its host's."""
    task = job.tasks[0][0] if job.tasks else _NO_TASK
    numbers = {"j": job.number, "J": job.number, "A": job.array or job.number, "a": task, "n": 0, "t": 0}
    words = {"x": job.name, "u": user, "%": "%"}

    def value_of(field: re.Match[str]) -> str:
        width, letter = field.groups()
        if letter in words:
            return words[letter]
        return str(numbers[letter]).zfill(min(int(width or 0), _WIDEST_PADDING))

    return _LOG_FIELD.sub(value_of, name)
