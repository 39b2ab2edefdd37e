"""What the `jobtrack` fixture gives a test."""

from typing import Protocol

from jobtrack.base.log import never_raising
from jobtrack.record import runs
from jobtrack.slurm import ids
from jobtrack.tracker import Recorder


class HasPid(Protocol):
    @property
    def pid(self) -> int: ...


class Jobtrack(Recorder):
    """A process is a PID, or anything with a `pid`. As with JobTracker, a failure is a warning."""

    _makes_output_path = False

    def record_pid(self, process: int | HasPid) -> None:
        """For a process that something else started on the test's behalf, such as a daemon."""
        with never_raising("record a process"):
            runs.adopt_process(_pid(process), self._directories())

    def spare_job(self, job_id: int | str) -> None:
        with never_raising("spare a job"):
            runs.spare_jobs(ids.parse_given(str(job_id)), self._directories())

    def spare_pid(self, process: int | HasPid) -> None:
        """The process and its subtree are then no leak, and no reap ends them."""
        with never_raising("spare a process"):
            runs.spare_process(_pid(process), self._directories())


def _pid(process: int | HasPid) -> int:
    return int(getattr(process, "pid", process))  # type: ignore[arg-type]
