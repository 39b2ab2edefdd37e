"""Follows the run's journal for labelled Slurm jobs, and asks which of them are still queued."""

import os
from collections.abc import Sequence

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.log import warn
from jobtrack.ledger import files, records
from jobtrack.ledger.records import Job, Record, Session, SessionEnd, Spared
from jobtrack.ledger.run import Run
from jobtrack.record.runs import Recorded

_PATIENCE = 10.0


class Submissions:
    def __init__(self, recorded: Recorded) -> None:
        self.pending: list[Job | Session] = []
        self.spared: list[Spared] = []
        self._recorded = recorded
        self._ends: list[Record] = []
        paths = [
            os.path.join(folder, files.journal_name(recorded.run_id))
            for folder in recorded.journal.directories.journals
        ]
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
        for record in records.from_lines(
            b"\n".join(line for line in data.split(b"\n") if b'"type":"scope"' not in line)
        )[0]:
            if isinstance(record, Job | Session) and record.label:
                self.pending.append(record)
            elif isinstance(record, Spared):
                self.spared.append(record)
            elif isinstance(record, SessionEnd):
                self._ends.append(record)

    def queued(self, submitted: Sequence[Job | Session]) -> list[tuple[str, str, int]]:
        """The ID, a description and the label of each that has not ended. Slurm may fail only once."""
        from jobtrack.kinds.slurm_jobs.jobs import Jobs
        from jobtrack.ledger.reader import Ledger
        from jobtrack.ledger.snapshot import Snapshot
        from jobtrack.results import Outcome

        if self._slurm_failed:
            return []
        run = Run(self._recorded.run_id, os.geteuid(), [self._recorded.opened, *submitted, *self.spared, *self._ends])
        ledger = Ledger(self._recorded.journal.directories, Snapshot())
        ledger.runs[run.key] = run
        jobs = Jobs(settings.options(dry_run=True, slurm_tries=1), Deadline(_PATIENCE))
        jobs.round(ledger, [run], by_session=True)
        if unknown := next((item for item in jobs.items.values() if item.outcome is Outcome.UNKNOWN), None):
            self._slurm_failed = True
            warn(f"leaked Slurm jobs are not looked for in the rest of this run: {unknown.detail}")
        return [
            (item.id, f"job {item.id}  {item.name}  {item.detail}", jobs.label_of(key))
            for key, item in jobs.items.items()
            if item.outcome is Outcome.PLANNED and "COMPLETING" not in item.detail
        ]
