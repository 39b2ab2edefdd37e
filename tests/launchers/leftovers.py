"""What stays of a job, in a form that can be compared between two jobs."""

from fnmatch import fnmatchcase
from typing import NamedTuple

# Names have random parts. A file's sort is the first of these that it matches, and else its own name.
SORTS = (
    "shm/joblib_memmapping_folder_*/*",
    "shm/joblib_memmapping_folder_*",
    "shm/sem.loky-*",
    "shm/sem.mp-*",
    "shm/torch_*",
    "shm/*_segment.*",
    "tmp/dask-scratch-space/scheduler-*",
    "tmp/dask-scratch-space/worker-*",
    "tmp/dask-scratch-space*",
    "tmp/ompi.*",
    "tmp/pymp-*",
    "tmp/torch-shm-dir-*",
    "tmp/torchelastic_*",
)


class Leftovers(NamedTuple):
    processes: list[str]
    sorts: set[str]

    def __str__(self):
        return f"{len(self.processes)} processes; {', '.join(sorted(self.sorts)) or 'no files'}"


def sort_of(file):
    return next((sort for sort in SORTS if fnmatchcase(file, sort)), file)


def on(node):
    """jobtrack's guard is not the job's. It may take a moment longer than the reap that it shared its work with."""
    processes = [line for line in node.processes() if "jobtrack guard" not in line]
    return Leftovers(processes, set(map(sort_of, node.files())))
