"""What takes the place of a reap under `hook --observe`."""

from collections.abc import Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.interface import Request
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.reap import choose, write_history
from jobtrack.reap.steps import reap
from jobtrack.results import Caller, Outcome


def observe(
    ledger: Ledger, view: Viewpoint, runs: Sequence[Run], options: Options, deadline: Deadline, caller: Caller
) -> None:
    """Writes to the history what a reap would end, and drops the runs, so that no later sweep ends it.

    The runs that the project has recorded inside them stay, for the project's own reap.
    """
    if not (open_runs := [run for run in runs if run.key in ledger.runs]):
        return
    only_looking = options._replace(dry_run=True)
    report = reap(choose.exactly(ledger, view, open_runs), only_looking, deadline, caller)
    write_history.add(open_runs, report, Request(caller, only_looking, view, deadline), ledger)
    with_survivors = {item.run for item in report.items if item.outcome is not Outcome.GONE}
    updates.retire(ledger.again(deadline), [run.id for run in open_runs], deadline, outlived=with_survivors)
