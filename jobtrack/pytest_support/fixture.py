"""What the `jobtrack` fixture gives a test."""

import os
from typing import Protocol

from jobtrack.base.log import never_raising
from jobtrack.record import runs
from jobtrack.slurm import ids
from jobtrack.tracker import JobTracker, current_directories


class HasPid(Protocol):
    @property
    def pid(self) -> int: ...


class Jobtrack:
    """A process is a PID, or anything with a `pid`. As with JobTracker, a failure is a warning."""

    def record_job(self, job_id: int | str | bytes, via: str | None = None) -> None:
        JobTracker.record_job(job_id, via)

    def record_container(self, container: object) -> None:
        JobTracker.record_container(container)

    def record_path(self, *paths: "str | bytes | os.PathLike[str]") -> None:
        JobTracker.record_path(*paths)

    def defer(self, *command: object) -> None:
        JobTracker.defer(*command)

    def record_pid(self, process: int | HasPid) -> None:
        """For a process that something else started on the test's behalf, such as a daemon."""
        with never_raising("record a process"):
            runs.adopt_process(_pid(process), current_directories())

    def spare_job(self, job_id: int | str) -> None:
        with never_raising("spare a job"):
            runs.spare_jobs(ids.parse_given(str(job_id)), current_directories())

    def spare_pid(self, process: int | HasPid) -> None:
        """The process and its subtree are then no leak, and no reap ends them."""
        with never_raising("spare a process"):
            runs.spare_process(_pid(process), current_directories())


def _pid(process: int | HasPid) -> int:
    return int(getattr(process, "pid", process))  # type: ignore[arg-type]
