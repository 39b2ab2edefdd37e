"""Follows the run's journal for labelled Slurm jobs, and asks which of them are still queued."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.log import warn
from jobtrack.ledger import files, records
from jobtrack.ledger.records import Job, Record, Session, SessionEnd, Spared
from jobtrack.ledger.run import Run
from jobtrack.record.runs import Recorded
from jobtrack.results import Caller, Outcome

if TYPE_CHECKING:
    from jobtrack.kinds.interface import Thing

_QUEUE_TIMEOUT = 10.0


class QueuedSubmission(NamedTuple):
    id: str
    description: str
    label: int


class Submissions:
    def __init__(self, recorded: Recorded) -> None:
        self.pending: list[Job | Session] = []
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
            if isinstance(record, Job | Session) and record.label:
                self.pending.append(record)
            elif isinstance(record, Spared):
                self.spared.append(record)
            elif isinstance(record, SessionEnd):
                self._ends.append(record)

    def queued(self, submitted: Sequence[Job | Session]) -> list[QueuedSubmission]:
        """Those that have not ended, and are not ending. Slurm may fail only once."""
        from jobtrack.kinds.interface import State

        if self._slurm_failed:
            return []
        queued = []
        for thing in self._look(submitted):
            item = thing.item
            if thing.state is State.LIVE:
                description = f"job {item.id}  {item.name}  {item.detail}"
                queued.append(QueuedSubmission(item.id, description, thing.handle.job.recorded.label))
            elif item.outcome is Outcome.UNKNOWN and not self._slurm_failed:
                self._slurm_failed = True
                warn(f"leaked Slurm jobs are not looked for in the rest of this run: {item.detail}")
        return queued

    def _look(self, submitted: Sequence[Job | Session]) -> "Sequence[Thing]":
        """At a run that has only these submissions. Most test runs never get here, so they need not load this."""
        from jobtrack.kinds.interface import Request, Scene
        from jobtrack.kinds.slurm_jobs.kind import SlurmJobs
        from jobtrack.ledger.reader import Ledger
        from jobtrack.ledger.run_state import Viewpoint
        from jobtrack.ledger.snapshot import Snapshot

        run = Run(self._recorded.run_id, os.geteuid(), [self._recorded.opened, *submitted, *self.spared, *self._ends])
        ledger = Ledger(self._recorded.journal.directories, Snapshot())
        ledger.runs[run.key] = run
        deadline = Deadline(_QUEUE_TIMEOUT)
        request = Request(Caller.REAP, settings.options(dry_run=True, slurm_tries=1), Viewpoint(), deadline)
        return SlurmJobs(request).look(Scene([run], ledger), deadline).things
