"""Whether a dead job's command could hit a live one, as `docker compose down` would in a reused checkout."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial

from jobtrack.base.deadline import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds.neighbours import Neighbours, start_of
from jobtrack.kinds.owned import Owned
from jobtrack.ledger import deferred, owned_paths
from jobtrack.ledger.deferred import Deferred
from jobtrack.ledger.run import Run
from jobtrack.linux import tree_changes
from jobtrack.results import ItemKind


def reason_to_wait(command: Deferred, recorded: Owned, neighbours: Neighbours, timeout: Deadline) -> str:
    """Empty when there is none. It names no file, since the report may be another project's."""
    if title := neighbours.working_at(command.directory.path, recorded):
        return f"{title}, which is still going, works in its directory"
    if not (runs := neighbours.runs_at_work(recorded)):
        return ""
    try:
        return Helper(partial(_conflict_over_a_path, command, recorded.record.time, runs)).result(timeout)
    except HelperFailed as error:
        return f"it is not known whether another run uses what it names: {error}"


def _conflict_over_a_path(command: Deferred, recorded_at: float, runs: Sequence[Run]) -> str:
    """This reads the disk, which can hang."""
    named_files = deferred.named_in(command.arguments, command.directory.path)
    named = {os.path.realpath(one.path) for one in named_files} - owned_paths.common_folders()
    for run in runs:
        start = start_of(run)
        if owned_paths.overlap(named, [record.id for record in run.owned(ItemKind.PATH)]):
            return f"{start.title}, which is still going, has recorded a path that it names"
        if run.opened.time > recorded_at and any(_has_changed(path, start.time) for path in named):
            return f"a path that it names has changed since {start.title} began, which is still going"
    return ""


def _has_changed(path: str, moment: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return tree_changes.has_changed_since(path, moment)
    return False
