"""Parses the files of one snapshot within a share of the deadline. What was parsed before is not parsed again."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack.base.clock import Deadline
from jobtrack.ledger import plain_files, records
from jobtrack.ledger.plain_files import JobList
from jobtrack.ledger.records import (
    NOWHERE,
    BadLine,
    Guarded,
    Job,
    Members,
    Opened,
    Owns,
    Reaped,
    Record,
    Scope,
    Session,
    SessionEnd,
)
from jobtrack.ledger.run import LabelNames
from jobtrack.ledger.snapshot import File, Snapshot
from jobtrack.linux import mark, procfs
from jobtrack.linux.procfs import Identity

_SHORTEST_TIMEOUT = 0.5
# The user and the ID of a run.
_RunKey = tuple[int, str]


class _Parsed(NamedTuple):
    """What one journal says."""

    # Without the `Scope` records, which go to the run's `LabelNames`.
    records: list[Record]
    bad_lines: list[BadLine]
    first: Record | None
    # There was time for all of it.
    is_complete: bool


class ParsedFiles:
    def __init__(self, snapshot: Snapshot, deadline: Deadline | None, before: "ParsedFiles | None") -> None:
        # For all journals together, and then for each list of jobs.
        self._timeout = max(deadline.left / 4, _SHORTEST_TIMEOUT) if deadline else math.inf
        # They only grow, so all readings of one ledger share them.
        self.label_names: dict[_RunKey, LabelNames] = before.label_names if before else defaultdict(LabelNames)
        # By the run and the text, so that equal copies are parsed once.
        self._parsed: dict[tuple[_RunKey, bytes], _Parsed] = {}
        known, timeout = before._parsed if before else {}, Deadline(self._timeout)
        journals = [file for file in (*snapshot.state.files, *snapshot.output.files) if file.run_id]
        # Shortest first, so that one which is too long costs only itself.
        for journal in sorted(journals, key=lambda file: len(file.data)):
            run, data = key = _key_of(journal)
            self._parsed[key] = self._parsed.get(key) or known.get(key) or _parse(data, self.label_names[run], timeout)

    def bad_lines_of(self, journal: File) -> list[BadLine]:
        return self._parsed[_key_of(journal)].bad_lines

    def first_record_of(self, journal: File) -> Record | None:
        return self._parsed[_key_of(journal)].first

    def is_read_in_part(self, journal: File) -> bool:
        return not self._parsed[_key_of(journal)].is_complete

    def records_in(self, journals: Iterable[File]) -> list[Record]:
        return [record for key in dict.fromkeys(map(_key_of, journals)) for record in self._parsed[key].records]

    def jobs_in(self, file: File) -> JobList:
        return plain_files.read_jobs(file.data, Deadline(self._timeout))


def _key_of(journal: File) -> tuple[_RunKey, bytes]:
    return (journal.uid, journal.run_id), journal.data


def _parse(data: bytes, names: LabelNames, timeout: Deadline) -> _Parsed:
    content, is_complete = records.from_lines_in_time(data, timeout)
    others: list[Record] = []
    for record in content.records:
        if isinstance(record, Scope):
            names.add(record)
        else:
            others.append(record)
    first = content.records[0] if content.records else None
    return _Parsed(others, content.bad_lines, first, is_complete)


# Root's journals on NFS with root_squash. They belong to nobody, so root on any client could have written them.


def usable_despite_root_squash(records: Iterable[Record], run_id: str, trusted: Sequence[Record]) -> Iterator[Record]:
    """`trusted` are the records of the run's other copies, which win."""
    has_trusted_root = any(isinstance(record, Opened) and record.root for record in trusted)
    trusted_owns = {record for record in trusted if isinstance(record, Owns)}
    for record in records:
        if isinstance(record, Opened):
            if not has_trusted_root:
                yield _without_targets(record, run_id)
        elif isinstance(record, Members):
            yield Members(record.time, daemons=record.daemons)
        elif isinstance(record, Owns):
            if record not in trusted_owns:
                yield Owns(record.time, record.kind, record.id, NOWHERE)
        elif not isinstance(record, Job | Session | SessionEnd | Guarded):
            yield record


def has_hidden_jobs(records: Sequence[Record], trusted: Sequence[Record]) -> bool:
    """Whether only the squashed records know of a submission, and no reap has dealt with that."""
    submissions = {record for record in records if isinstance(record, Job | Session)}
    is_settled = any(isinstance(one, Reaped) and one.clean and one.covers >= len(submissions) for one in records)
    return not is_settled and not submissions.issubset(trusted)


def _without_targets(opening: Opened, run_id: str) -> Opened:
    root = opening.root if _is_dead_or_marked(opening.root, run_id) else None
    without_paths = opening._replace(root=root, anchor=None, output="", copy="")
    return without_paths._replace(slurm_job="", slurm_alias="", slurm_components=())


def _is_dead_or_marked(process: Identity | None, run_id: str) -> bool:
    living = procfs.living(process)
    return living is None or mark.read(living.pid)[1] == run_id
