"""Lets a kind look at a part of the run that is still going. Most test runs never load this."""

import os
from collections.abc import Iterable, Sequence

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.kinds.interface import Request, Scene, Thing
from jobtrack.kinds.table import Row
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Record
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.record.runs import Recorded
from jobtrack.results import Caller


def look(row: Row, recorded: Recorded, records: Iterable[Record], seconds: float) -> Sequence[Thing]:
    """At a run that has only these records."""
    run = Run(recorded.run_id, os.geteuid(), [recorded.opened, *records])
    ledger = Ledger(recorded.journal.directories, Snapshot())
    ledger.runs[run.key] = run
    deadline, view = Deadline(seconds), Viewpoint(own_runs=[run.id])
    request = Request(Caller.REAP, settings.options(dry_run=True, slurm_tries=1), view, deadline)
    return row.load().open_kind(request).look(Scene([run], ledger), deadline).things
