"""Follows the run's journal for what the tests record, and asks which of their Slurm jobs are still queued."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.base.log import warn
from jobtrack.ledger import files, records
from jobtrack.ledger.records import Job, Keeps, Owns, Record, Session, SessionEnd, Spared
from jobtrack.record.runs import Recorded
from jobtrack.results import Outcome

_QUEUE_TIMEOUT = 10.0


class QueuedSubmission(NamedTuple):
    id: str
    description: str
    label: int


class Submissions:
    def __init__(self, recorded: Recorded) -> None:
        self.pending: list[Job | Session | Owns] = []
        self.keeps: list[Keeps] = []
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
            elif isinstance(record, Keeps):
                self.keeps.append(record)
            elif isinstance(record, SessionEnd):
                self._ends.append(record)

    def queued(self, submitted: Sequence[Job | Session]) -> list[QueuedSubmission]:
        """Those that have not ended, and are not ending. Slurm may fail only once."""
        from jobtrack.kinds.interface import State
        from jobtrack.kinds.table import SLURM_JOBS, row_named
        from jobtrack.pytest_support import looking

        if self._slurm_failed:
            return []
        queued = []
        known = [*submitted, *self.spared, *self._ends]
        for thing in looking.look(row_named(SLURM_JOBS), self._recorded, known, _QUEUE_TIMEOUT):
            item = thing.item
            if thing.state is State.LIVE:
                description = f"job {item.id}  {item.name}  {item.detail}"
                queued.append(QueuedSubmission(item.id, description, thing.handle.job.recorded.label))
            elif item.outcome is Outcome.UNKNOWN and not self._slurm_failed:
                self._slurm_failed = True
                warn(f"leaked Slurm jobs are not looked for in the rest of this run: {item.detail}")
        return queued
