"""What takes the place of a reap under `hook --observe`."""

from collections.abc import Sequence

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.interface import Request
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import OBSERVER, Reaped
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.reap import choose, write_history
from jobtrack.reap.steps import reap
from jobtrack.results import Caller, Outcome


def observe(
    ledger: Ledger, view: Viewpoint, runs: Sequence[Run], options: Options, deadline: Deadline, caller: Caller
) -> None:
    """Writes to the history, once, what a reap would end. A run stays in the ledger for as long as it holds something.

    That goes for the runs nested in these too, unless the project has reaped them itself. Those are never dropped here.
    """
    if not (observed := [run for run in runs if run.key in ledger.runs]):
        return
    choice, only_looking = choose.exactly(ledger, view, observed), options._replace(dry_run=True)
    report = reap(choice, only_looking, deadline, caller)
    new = [run for run in choice.taken if not run.all(Reaped)]
    write_history.add(new, report, Request(caller, only_looking, view, deadline), ledger)
    looked = Reaped(clock.now(), OBSERVER, processes_gone=False, clean=False)
    updates.add(ledger, [(run, looked) for run in new], deadline)

    holding = report.holding
    empty = [run.id for run in observed if holding.isdisjoint(inner.id for inner in ledger.with_nested([run]))]
    with_survivors = {item.run for item in report.items if item.outcome is not Outcome.GONE}
    updates.retire(ledger.again(deadline), empty, deadline, outlived=with_survivors)
