"""Works out the file that a batch job's standard output goes to. Slurm lists only the pattern for its name."""

import os
import re

from jobtrack.slurm.client import QueuedJob

_FIELD = re.compile(r"%(\d{0,9})(.?)", re.DOTALL)
_WIDEST_PADDING = 10
# What Slurm puts for %a in a job that is no array.
_NO_TASK = 0xFFFFFFFE


def of(job: QueuedJob, pattern: str, user: str) -> str:
    """`job` is a batch job. Empty if it has not run, if it throws its output away, or if the path cannot be known."""
    # A backslash turns the patterns off, and releases differ in what becomes of it.
    if not _has_run_its_script(job) or pattern in ("", os.devnull) or "\\" in pattern:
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


def _has_run_its_script(job: QueuedJob) -> bool:
    """Of a heterogeneous job, only the first component has a script."""
    if job.component:
        return False
    return job.restarts > 0 or job.state not in ("PENDING", "CONFIGURING")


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

    return _FIELD.sub(value_of, name)
