"""JobTracker and the `jobtrack` fixture: recording from inside a test run, which it must never harm."""

import os
import sys
from collections.abc import Sequence
from typing import Protocol, cast

from jobtrack.base import log, settings
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import never_raising
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.record import record_jobs, spare_jobs
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal
from jobtrack.record import runs

# The directories stay as they were at record_pid(), when a test changes HOME or the working directory.
_pinned: dict[tuple[str | None, ...], Directories] = {}


class Recorder:
    """What JobTracker and the plugin's fixture have in common."""

    _makes_output_path = True

    @classmethod
    def _directories(cls) -> Directories:
        return current_directories(makes_output_path=cls._makes_output_path)

    @classmethod
    def _journal(cls) -> Journal:
        return runs.current_journal(cls._directories())

    @classmethod
    def record_job(cls, job_id: object, via: str | None = None) -> None:
        """Records a Slurm job: an ID, or what sbatch, srun or salloc printed.

        Only an int, or a str with nothing but IDs, takes a job that is older than the run.
        `via` is the ssh host through which Slurm is reached. Its default is JOBTRACK_SLURM_HOST.
        """
        with never_raising("record a job"):
            if isinstance(job_id, float):  # As text, 12.0 would name only a step of job 12.
                job_id = int(job_id) if job_id.is_integer() else f"{job_id} as a float"
            text = _text_of(job_id)
            output, found = ids.Output(), []
            for line in text.splitlines():
                with never_raising("record a job"):
                    found += output.new_jobs_in(line)
            login = settings.slurm_host(via)
            chatter = (login and output.numbers_before_sbatch) or ()
            if found:
                from_output = isinstance(job_id, bytes) or ids.is_output(text)
                jobs = [job for job in found if job not in chatter]
                record_jobs(jobs, cls._directories(), login, from_output=from_output)
            elif not text.strip():
                raise WrongCall("the job ID is empty")

    @classmethod
    def record_container(cls, container: object) -> None:
        """Records a container: its name or ID, what `docker run -d` printed, or an object of docker-py's."""
        with never_raising("record a container"):
            from jobtrack.kinds.containers.record import record_container

            record_container(_text_of(getattr(container, "id", container)).strip(), cls._journal())

    @classmethod
    def record_path(cls, *paths: "str | bytes | os.PathLike[str]") -> None:
        """Has the reap remove these files or directories, which must exist by now."""
        for path in paths:
            with never_raising("record a path"):
                from jobtrack.kinds.paths.record import record_path

                record_path(os.fsdecode(path), cls._journal())

    @classmethod
    def defer(cls, *command: object) -> None:
        """Has the reap run this command, given as its words or as one list of them."""
        with never_raising("defer a command"):
            from jobtrack.kinds.commands.record import defer

            is_one_list = len(command) == 1 and isinstance(command[0], list | tuple)
            words = cast(Sequence[object], command[0]) if is_one_list else command
            if any(word is None for word in words):
                raise WrongCall("one of its words is None")
            defer(list(map(_text_of, words)), cls._journal())


class JobTracker(Recorder):
    """Every method warns through loguru and returns when something fails."""

    @staticmethod
    def record_pid(guard: bool | None = None) -> None:
        """Makes this process the root of a run; in an xdist worker, its controller.

        In a CI job, a detached process reaps the run if the job is interrupted and never gets to its own reap.
        With `guard=True` it reaps as soon as the root dies, also outside CI. With `guard=False` there is none.
        """
        with never_raising("record this process"):
            from jobtrack.record.guards import guard_as_asked

            directories = _pinned[_settings()] = current_directories()
            recorded = runs.record_process(os.getpid(), directories, exported=True, pytest=_in_pytest())
            os.environ[settings.RUN_VARIABLE] = recorded.run_id
            guard_as_asked(recorded, guard)

    @staticmethod
    def get_pid_file() -> str:
        """The path of pytest.pid."""
        return _plain_path(files.PID_FILE)

    @staticmethod
    def get_jobs_file() -> str:
        """The path of jobs.txt."""
        return _plain_path(files.JOBS_FILE)


def _text_of(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _in_pytest() -> bool:
    """Also true under pytest.main(), which no command line shows."""
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith("_pytest."):
        frame = frame.f_back
    return frame.f_back is not None


def _settings() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, (settings.OUTPUT_DIR.variable, "OUTPUT_PATH", settings.STATE_DIR.variable)))


def current_directories(*, makes_output_path: bool = True) -> Directories:
    """Every method begins with this."""
    if settings.VERBOSE.read():
        log.be_verbose()
    return _pinned.get(_settings()) or Directories.for_recording(makes_output_path=makes_output_path)


def _plain_path(name: str) -> str:
    path = name
    with never_raising(f"make the directory of {name}"):
        journal = runs.current_journal(current_directories())
        folder = journal.directories.plain_files(journal.run_id)
        path = os.path.join(folder, name)
        os.makedirs(folder, exist_ok=True)
    return path


class HasPid(Protocol):
    @property
    def pid(self) -> int: ...


class Jobtrack(Recorder):
    """What the `jobtrack` fixture gives a test. As with JobTracker, a failure is a warning.

    A process is a PID, or anything with a `pid`.
    """

    _makes_output_path = False

    def record_pid(self, process: int | HasPid) -> None:
        """For a process that something else started on the test's behalf, such as a daemon."""
        with never_raising("record a process"):
            runs.adopt_process(_pid(process), self._directories())

    def spare_job(self, job_id: int | str | bytes) -> None:
        with never_raising("spare a job"):
            spare_jobs(ids.parse_given(_text_of(job_id)), self._directories())

    def spare_pid(self, process: int | HasPid) -> None:
        """The process and its subtree are then no leak, and no reap ends them."""
        with never_raising("spare a process"):
            runs.spare_process(_pid(process), self._directories())


def _pid(process: int | HasPid) -> int:
    return int(getattr(process, "pid", process))  # type: ignore[arg-type]
