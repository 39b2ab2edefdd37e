"""A run's ID is a hash over what the run is. So all who record it agree without a lock, and an ID can be checked."""

from jobtrack.base.ci import CiJob
from jobtrack.base.digest import digest
from jobtrack.linux import mark
from jobtrack.linux.place import Place
from jobtrack.linux.procfs import Identity


def of_root(place: Place, root: Identity, enclosing: str, attempt: int = 0) -> str:
    """A further attempt gives another ID, for the rare case that one is taken."""
    randomness = digest((place.host, place.boot, place.namespace, place.init_start), root.pid, root.start, attempt)
    run_id = mark.new_id(randomness)
    if enclosing and mark.outermost(enclosing) != run_id:
        return mark.new_id(randomness, enclosing)
    return run_id


def of_hook(place: Place, root: Identity, enclosing: str) -> str:
    """A project may record the same shell. That is then a run of its own, nested in this one."""
    return of_root(place, root, enclosing, attempt=-1)  # No other run uses a negative attempt.


def is_root(run_id: str, place: Place, process: Identity) -> bool:
    return of_root(place, process, run_id) == run_id


def rootless(job: CiJob | None, output: str, host: str, uid: int, stage: str = "") -> str:
    """For the jobs that are recorded outside any run: one ID for each CI job, else directory, else host.

    Jenkins stages can run side by side in one job, so each has its own.
    """
    if job and stage:
        return mark.new_id(digest(job.key, uid, stage, output))
    return mark.new_id(digest(job.key if job else output or host, uid))
