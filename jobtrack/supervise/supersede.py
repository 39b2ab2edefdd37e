"""`run --supersede KEY`: a new run replaces this user's earlier ones with the same key, project and host."""

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Superseded
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux.place import Sight
from jobtrack.reap import choose
from jobtrack.reap.steps import reap
from jobtrack.record.runs import Recorded
from jobtrack.results import Report


def supersede(own: Recorded, options: Options) -> Report | Run:
    """The report on the earlier runs, or the later run that this one must give way to.

    Each run is recorded before it reads the ledger, so of two that start together at least one sees the other.
    Whichever does, the earlier one ends.
    """
    deadline, view = Deadline(options.deadline), Viewpoint()
    ledger = Ledger.read(own.journal.directories, deadline)
    this = Run(own.run_id, view.uid, [own.opened])
    enclosing = {run.id for run in ledger.lineage(this)}
    others = [run for run in ledger.runs.values() if run.root and run.id not in enclosing]
    rivals = [run for run in others if _slot(run) == _slot(this) and not run.finished]
    later = [run for run in rivals if view.sight(run) is Sight.HERE and _birth(run) > _birth(this)]
    if winner := next(filter(view.root_lives, later), None):
        return winner
    earlier = [run for run in rivals if run not in later]
    if not earlier:
        return Report()
    updates.add(ledger, [(run, Superseded(clock.now(), own.run_id)) for run in earlier], deadline)
    return reap(choose.exactly(ledger, view, earlier), options, deadline)


def _slot(run: Run) -> tuple[object, ...]:
    """What two runs must have in common for one to replace the other."""
    project = run.ci and (run.ci.provider, run.ci.server, run.ci.project)
    return run.uid, run.place.host, run.opened.key, project


def _birth(run: Run) -> tuple[int, int]:
    assert run.root
    return run.root.start, run.root.pid
