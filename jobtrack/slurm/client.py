"""The one interface to Slurm."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from jobtrack.base.deadline import Deadline
from jobtrack.slurm import config
from jobtrack.slurm.ids import JobId, Tasks


class SlurmError(Exception):
    """A call failed, and may work when it is tried again."""


class SlurmAbsent(SlurmError):
    """There is no Slurm to call from here."""


class SlurmUnreachable(SlurmError):
    """A login host gives no way to its Slurm, and would give none at the next try."""


class SlurmNotCalled(SlurmError):
    """No process could be started for the call. There may be room once the run's processes have been ended."""


# REVOKED is none of them: a federation also shows that for a job which is running on another of its clusters.
ENDED_STATES = (
    *("COMPLETED", "FAILED", "OUT_OF_MEMORY", "CANCELLED", "TIMEOUT"),
    *("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"),
)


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
    # Where its standard output goes. `log_path.py` says when this is empty.
    log: str = ""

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


class Client(Protocol):
    """`cluster` is empty for the local one. Every call ends by the deadline."""

    def cluster_name(self, deadline: Deadline) -> str: ...

    def jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> list[QueuedJob]:
        """All that has not left the queue, in hidden partitions too."""

    def ended_jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> list[QueuedJob]:
        """Those that the controller still remembers: by default, for five minutes."""

    def owners(self, numbers: Collection[int], cluster: str, deadline: Deadline) -> dict[int, int]:
        """The user of each of these jobs that is in the queue."""

    def steps_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> set[tuple[int, int]]:
        """Running steps, as the job's own number and the step's."""

    def cancel(self, job_ids: Sequence[JobId], cluster: str, deadline: Deadline) -> None:
        """In this order. Returning proves nothing: only the queue does."""


def require_config_file() -> None:
    """With SLURM_CONF naming a missing file, every client waits a minute for it."""
    if missing := config.missing_file():
        raise SlurmAbsent(f"SLURM_CONF names {missing}, which does not exist")
