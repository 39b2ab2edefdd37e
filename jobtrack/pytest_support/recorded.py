"""Follows the run's journal for what the tests record, and asks which of those things are still there."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.log import warn
from jobtrack.ledger import files, records
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job, Owns, Record, Session, SessionEnd, Spared, SparedThing
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.reap.interface import Request, Scene, State, Thing
from jobtrack.record.runs import Recorded
from jobtrack.results import Caller, Outcome
from jobtrack.table import KINDS, ROWS, SLURM_JOBS, Row

_QUEUE_TIMEOUT = 10.0


class QueuedSubmission(NamedTuple):
    id: str
    description: str
    label: int


class Submissions:
    def __init__(self, recorded: Recorded) -> None:
        self.pending: list[Job | Session | Owns] = []
        self.keeps: list[SparedThing] = []
        self.spared: list[Spared] = []
        self._recorded = recorded
        self._ends: list[Record] = []
        name = files.journal_name(recorded.run_id)
        paths = [os.path.join(folder, name) for folder in recorded.journal.directories.journals]
        self._path = next(filter(os.path.isfile, paths), paths[0])
        self._offset = 0
        self._slurm_failed = False

    def catch_up(self) -> None:
        try:
            fd = files.open_regular(self._path, os.O_RDONLY)[0]
        except OSError:
            return
        try:
            data = os.pread(fd, max(0, os.fstat(fd).st_size - self._offset), self._offset)
        finally:
            os.close(fd)
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        # Most lines name a test, and are not worth parsing here.
        lines = [line for line in data.split(b"\n") if b'"type":"scope"' not in line]
        for record in records.from_lines(b"\n".join(lines)).records:
            if isinstance(record, Job | Session | Owns) and record.label:
                self.pending.append(record)
            elif isinstance(record, Spared):
                self.spared.append(record)
            elif isinstance(record, SparedThing):
                self.keeps.append(record)
            elif isinstance(record, SessionEnd):
                self._ends.append(record)

    def queued(self, submitted: Sequence[Job | Session]) -> list[QueuedSubmission]:
        """Those that have not ended, and are not ending. Slurm may fail only once."""
        if self._slurm_failed:
            return []
        queued = []
        known = [*submitted, *self.spared, *self._ends]
        for thing in _look(ROWS[SLURM_JOBS], self._recorded, known, _QUEUE_TIMEOUT):
            item = thing.item
            if thing.state is State.LIVE:
                description = f"job {item.id}  {item.name}  {item.detail}"
                queued.append(QueuedSubmission(item.id, description, thing.handle.job.recorded.label))
            elif item.outcome is Outcome.UNKNOWN and not self._slurm_failed:
                self._slurm_failed = True
                warn(f"leaked Slurm jobs are not looked for in the rest of this run: {item.detail}")
        return queued


# Asks which of the things that a test has `Owns` records of are still there, such as containers and paths.

_LOOK_TIMEOUT = 20.0
# For a kind whose things linger.
_TIME_TO_VANISH = 0.5


class RecordedThings:
    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self._failed_kinds: set[str] = set()

    def still_there(self, due: Sequence[Owns], keeps: Sequence[SparedThing | Spared]) -> Iterator[Thing]:
        """A kind may fail only once."""
        for row in KINDS:
            records = [record for record in due if record.kind in row.reads]
            if records and row.name not in self._failed_kinds:
                yield from self._lasting(row, records, keeps)

    def _lasting(self, row: Row, records: Sequence[Owns], keeps: Sequence[SparedThing | Spared]) -> list[Thing]:
        if not (found := self._live(row, records, keeps)) or not row.lingers:
            return found
        for _ in Deadline(_TIME_TO_VANISH).polls(_TIME_TO_VANISH / 2, _TIME_TO_VANISH):
            if not (found := self._live(row, records, keeps)):
                break
        return found

    def _live(self, row: Row, records: Sequence[Owns], keeps: Sequence[SparedThing | Spared]) -> list[Thing]:
        things = _look(row, self._recorded, [*records, *keeps], _LOOK_TIMEOUT)
        if unknown := next((thing.item for thing in things if thing.item.outcome is Outcome.UNKNOWN), None):
            self._failed_kinds.add(row.name)
            warn(f"leaked {row.name.replace('_', ' ')} are not looked for in the rest of this run: {unknown.detail}")
        # An engine also lists what other tests have made.
        labels = {record.label for record in records}
        return [thing for thing in things if thing.state is State.LIVE and thing.handle.label in labels]


# Lets a kind look at a part of the run that is still going. Most test runs never load this.


def _look(row: Row, recorded: Recorded, records: Iterable[Record], seconds: float) -> Sequence[Thing]:
    """At a run that has only these records."""
    run = Run(recorded.run_id, os.geteuid(), [recorded.opened, *records])
    ledger = Ledger(recorded.journal.directories, Snapshot())
    ledger.runs[run.key] = run
    deadline, view = Deadline(seconds), Viewpoint(own_runs=[run.id])
    request = Request(Caller.REAP, settings.options(dry_run=True, slurm_tries=1), view, deadline)
    return row.open(request).look(Scene([run], ledger), deadline).things
