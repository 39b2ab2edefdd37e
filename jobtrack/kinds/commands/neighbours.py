"""Whether a dead job's command could hit a later job, as `docker compose down` would in a reused checkout."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial
from itertools import product

from jobtrack.base.deadline import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds import later_jobs
from jobtrack.ledger import deferred, owned_paths
from jobtrack.ledger.deferred import Deferred
from jobtrack.ledger.run import Run
from jobtrack.linux import procfs, tree_changes
from jobtrack.linux.mounts import is_within
from jobtrack.results import ItemKind


def reason_to_wait(command: Deferred, later_runs: Sequence[Run], timeout: Deadline) -> str:
    """Empty when there is none. It names no file, since the report may be another project's."""
    at_work = [run for run in later_runs if not _is_held_back(run)]
    if not at_work:
        return ""
    try:
        return Helper(partial(_first_conflict, command, at_work)).result(timeout)
    except HelperFailed as error:
        return f"it is not known whether a later run uses what it names: {error}"


def _is_held_back(run: Run) -> bool:
    """A run that supersedes another starts its command only when it has reaped that one."""
    return run.root is not None and any(ancestor.pid == os.getpid() for ancestor in procfs.ancestors(run.root.pid))


def _first_conflict(command: Deferred, later_runs: Sequence[Run]) -> str:
    directory = os.path.realpath(command.directory.path)
    named = [os.path.realpath(one.path) for one in deferred.named_in(command.arguments, directory)]
    # That two jobs have these in common says nothing.
    everyones = {os.path.realpath(folder) for folder in ("/", command.home, *owned_paths.OF_ALL_USERS)}

    def overlap(ours: Sequence[str], theirs: Sequence[str]) -> bool:
        pairs = product(set(ours) - everyones, set(theirs) - everyones)
        return any(is_within(one, other) or is_within(other, one) for one, other in pairs)

    for run in later_runs:
        start = later_jobs.start_of(run)
        if overlap([directory], _working_directories(run)):
            return f"{start.title}, which is still going, works in its directory"
        if overlap(named, [record.id for record in run.owned(ItemKind.PATH)]):
            return f"{start.title}, which is still going, has recorded a path that it names"
        if any(_has_changed(path, start.time) for path in set(named) - everyones):
            return f"a path that it names has changed since {start.title} began, which is still going"
    return ""


def _working_directories(run: Run) -> list[str]:
    """Not that of its job's shell, which may be the runner's own, above all checkouts."""
    first = run.opened.shell or run.root
    assert first
    processes = filter(None, (procfs.living(run.root), *procfs.descendants(first.pid)))
    return list(filter(None, (procfs.link(f"{procfs.directory(process)}/cwd") for process in processes)))


def _has_changed(path: str, moment: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return tree_changes.has_changed_since(path, moment)
    return False
