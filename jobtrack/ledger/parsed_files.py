"""Parses the files of one snapshot within a share of the deadline. What was parsed before is not parsed again."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from jobtrack.base.deadline import Deadline
from jobtrack.ledger import records
from jobtrack.ledger.label_names import LabelNames
from jobtrack.ledger.packing import Block
from jobtrack.ledger.records import BadLine, Record, Scope
from jobtrack.ledger.snapshot import File, Snapshot

if TYPE_CHECKING:
    from jobtrack.ledger.plain_files import JobList

_SHORTEST_TIMEOUT = 0.5
# The user and the ID of a run.
_RunKey = tuple[int, str]
# A run, the number of the first line, and the text from there on.
_PartKey = tuple[_RunKey, int, Block | bytes]


class _Part(NamedTuple):
    """What one block of a journal says, or the text after the last block."""

    # Without the `Scope` records, which go to the run's `LabelNames`.
    records: list[Record]
    bad_lines: list[BadLine]
    first: Record | None
    next_line: int
    # There was time for all of it.
    is_complete: bool


class ParsedFiles:
    def __init__(self, snapshot: Snapshot, deadline: Deadline | None, before: "ParsedFiles | None") -> None:
        # For all journals together, and then for each list of jobs.
        self._timeout = max(deadline.left / 4, _SHORTEST_TIMEOUT) if deadline else math.inf
        # They only grow, so all readings of one ledger share them.
        self.label_names: dict[_RunKey, LabelNames] = before.label_names if before else defaultdict(LabelNames)
        self._parts: dict[_PartKey, _Part] = {}
        self._journals: dict[File, list[_Part]] = {}
        known = before._parts if before else {}
        complete = {key: part for key, part in known.items() if part.is_complete}
        timeout = Deadline(self._timeout)
        journals = [file for file in (*snapshot.state.files, *snapshot.output.files) if file.run_id]
        for journal in sorted(journals, key=lambda file: file.size):  # So that one which is too long costs only itself.
            # What there was no time for gets another try only when its journal has changed.
            is_unchanged = before is not None and journal in before._journals
            self._journals[journal] = self._parts_of(journal, known if is_unchanged else complete, timeout)

    def _parts_of(self, journal: File, known: dict[_PartKey, _Part], timeout: Deadline) -> list[_Part]:
        run = journal.uid, journal.run_id
        parts, line = [], 1
        texts: list[Block | bytes] = [*journal.blocks, journal.data]
        for text in texts:
            key = run, line, text
            part = self._parts.get(key) or known.get(key) or _parse(text, line, self.label_names[run], timeout)
            self._parts[key] = part
            parts.append(part)
            line = part.next_line
        return parts

    def bad_lines_of(self, journal: File) -> list[BadLine]:
        return records.limited(line for part in self._journals[journal] for line in part.bad_lines)

    def first_record_of(self, journal: File) -> Record | None:
        return next((part.first for part in self._journals[journal] if part.first), None)

    def is_read_in_part(self, journal: File) -> bool:
        return not all(part.is_complete for part in self._journals[journal])

    def records_in(self, journals: Iterable[File]) -> list[Record]:
        """A part that several copies have counts once."""
        distinct = {id(part): part for journal in journals for part in self._journals[journal]}
        return [record for part in distinct.values() for record in part.records]

    def jobs_in(self, file: File) -> "JobList":
        from jobtrack.ledger import plain_files

        return plain_files.read_jobs(file.data, Deadline(self._timeout))


def _parse(text: Block | bytes, first_line: int, names: LabelNames, timeout: Deadline) -> _Part:
    data = text.text() if isinstance(text, Block) else text
    content, is_complete = records.from_lines_in_time(data, timeout, first_line)
    others: list[Record] = []
    for record in content.records:
        if isinstance(record, Scope):
            names.add(record)
        else:
            others.append(record)
    first = content.records[0] if content.records else None
    return _Part(others, content.bad_lines, first, first_line + data.count(b"\n"), is_complete)
