"""Finds the sockets through which other live runs may be using a run's processes."""

from collections import defaultdict
from collections.abc import Sequence

from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import mark, open_files, procfs, scan
from jobtrack.linux.procfs import Process


def sockets_of_live_runs(ledger: Ledger, taken: Sequence[Run], view: Viewpoint) -> dict[int, int]:
    """For each socket, when its run began, in ticks. A run whose ledger is not in reach may be alive."""
    by_run: dict[str, list[Process]] = defaultdict(list)
    for seen in map(scan.look_at, procfs.everyone()):
        if seen.run and seen.tag in (mark.NONE, mark.RUN):
            by_run[seen.run].append(seen.process)
    found: dict[int, int] = {}
    for run_id, processes in by_run.items():
        known = ledger.named(run_id)
        is_over = known is not None and not view.state(known).may_be_alive
        if not is_over and not any(_is_related(run_id, run) for run in taken):
            began = min(process.start for process in processes)
            found |= {socket: began for process in processes for socket in open_files.of(process).sockets}
    return found


def _is_related(run_id: str, taken: Run) -> bool:
    """It goes with the taken run, or is around it. A run may be connected to a nested one, and still want it ended."""
    return taken.id in (run_id, mark.outermost(run_id)) or run_id in (taken.opened.parent, taken.family)
