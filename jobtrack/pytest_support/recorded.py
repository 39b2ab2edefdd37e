"""Follows the run's journal for what the tests record, and asks which of those things are still there."""

import os
from collections.abc import Callable, Iterator, Sequence

from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.log import warn
from jobtrack.kinds.containers.processes import monitor_of
from jobtrack.ledger import files, records
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job, Owns, Session, SessionEnd, Spared
from jobtrack.ledger.run import Run
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux.libc import closing
from jobtrack.linux.procfs import Process
from jobtrack.reap.interface import Request, Scene, Thing
from jobtrack.reap.lane import plan
from jobtrack.record.runs import Recorded
from jobtrack.results import Item, ItemKind, Outcome
from jobtrack.rules import selection
from jobtrack.rules.permission import State
from jobtrack.table import KINDS, SLURM_JOBS, Row

_LOOK_TIMEOUT = 20.0
# For a kind whose things linger.
_TIME_TO_VANISH = 0.5
# A record that names what a test or a fixture has made.
OfTest = Job | Session | Owns


class RecordedThings:
    def __init__(self, recorded: Recorded) -> None:
        # Their test or fixture has not ended yet.
        self.pending: list[OfTest] = []
        # Every look gets these too.
        self._context: list[Spared | SessionEnd] = []
        self._recorded = recorded
        name = files.journal_name(recorded.run_id)
        paths = [os.path.join(folder, name) for folder in recorded.journal.directories.journals]
        self._path = next(filter(os.path.isfile, paths), paths[0])
        self._offset = 0
        self._failed_kinds: set[str] = set()

    def take(self, is_due: Callable[[OfTest], bool]) -> list[OfTest]:
        """Out of the pending records."""
        self._catch_up()
        due = list(filter(is_due, self.pending))
        self.pending = [record for record in self.pending if not is_due(record)]
        return due

    def _catch_up(self) -> None:
        try:
            fd, info = files.open_regular(self._path, os.O_RDONLY)
        except OSError:
            return
        with closing(fd):
            data = os.pread(fd, max(0, info.st_size - self._offset), self._offset)
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        # Most lines name a test, and are not worth parsing here.
        lines = [line for line in data.split(b"\n") if b'"type":"scope"' not in line]
        for record in records.from_lines(b"\n".join(lines)).records:
            if isinstance(record, OfTest) and record.label:
                self.pending.append(record)
            elif isinstance(record, Spared | SessionEnd):
                self._context.append(record)

    def is_spared(self, process: Process) -> bool:
        """Itself, or the container that it is the monitor of."""
        spares = [one for one in self._context if isinstance(one, Spared)]
        if any(one.process == process.identity for one in spares):
            return True
        return (monitor := monitor_of(process)) is not None and any(one.id == monitor.container for one in spares)

    def still_there(self, due: Sequence[OfTest]) -> Iterator[Item]:
        """What has not ended and is not ending, each with its test's label. A kind may fail only once."""
        for row in KINDS:
            its_records = [record for record in due if _reads(row, record)]
            if its_records and row.name not in self._failed_kinds:
                yield from self._lasting(row, its_records)

    def _lasting(self, row: Row, due: Sequence[OfTest]) -> list[Item]:
        if (found := self._live(row, due)) and row.lingers:
            for _ in Deadline(_TIME_TO_VANISH).polls(_TIME_TO_VANISH / 2, _TIME_TO_VANISH):
                if not (found := self._live(row, due)):
                    break
        return found

    def _live(self, row: Row, due: Sequence[OfTest]) -> list[Item]:
        things = self._look(row, due)
        if unknown := next((thing.item for thing in things if _shows_a_failed_look(thing.item)), None):
            self._failed_kinds.add(row.name)
            warn(f"leaked {row.name.replace('_', ' ')} are not looked for in the rest of this run: {unknown.detail}")
        live = (thing.item for thing in things if _is_there(thing))
        # An engine also lists what other tests have made.
        labels = {record.label for record in due}
        return [item for item in live if item.label in labels]

    def _look(self, row: Row, due: Sequence[OfTest]) -> Sequence[Thing]:
        """Lets the kind look at a run that has only these records."""
        run = Run(self._recorded.run_id, os.geteuid(), [self._recorded.opened, *due, *self._context])
        ledger = Ledger(self._recorded.journal.directories, Snapshot(), view=Viewpoint(own_runs=[run.id]))
        ledger.runs[run.key] = run
        options = settings.options(dry_run=True, slurm_tries=1)
        request = Request(selection.REAP, options, ledger.view, Deadline(_LOOK_TIMEOUT))
        return plan(row, Scene([run], ledger), request)


def _shows_a_failed_look(item: Item) -> bool:
    """Doubt about one job does not. The look lacks the other tests' records, so it may doubt their jobs."""
    is_doubt = item.is_lost_trail or (item.kind == ItemKind.JOB and not item.worth_retrying)
    return item.outcome is Outcome.UNKNOWN and not is_doubt


def _is_there(thing: Thing) -> bool:
    return thing.finding.state is not State.LEAVING and (thing.item.outcome is Outcome.PLANNED or thing.is_postponed)


def _reads(row: Row, record: OfTest) -> bool:
    return record.kind in row.reads if isinstance(record, Owns) else row.name == SLURM_JOBS
