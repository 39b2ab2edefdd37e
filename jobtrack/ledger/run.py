"""A run: the union of its records."""

import enum
from collections.abc import Iterable
from functools import cached_property
from typing import TypeVar

from jobtrack.ledger.records import Job, Members, Opened, Reaped, Record, Scope, Seen, Session
from jobtrack.linux import mark
from jobtrack.linux.place import Place
from jobtrack.linux.procfs import Identity
from jobtrack.results import Evidence

R = TypeVar("R", bound=Record)


class Origin(enum.Enum):
    """What vouches for a run. The value is the evidence shown for its root."""

    JOURNAL = Evidence.RECORDED
    PID_FILE = Evidence.PID_FILE
    JOBS_FILE = Evidence.JOBS_FILE
    NAMED_PID = Evidence.NAMED_PID
    SLURM_JOB = Evidence.IN_SLURM_JOB


class Run:
    """Records speak only for the user who owns their file, so one ID in two users' files is two runs."""

    def __init__(
        self,
        run_id: str,
        uid: int,
        records: Iterable[Record],
        *,
        origin: Origin = Origin.JOURNAL,
        in_output: bool = False,
        host: str = "",
        has_newer_lines: bool = False,
    ) -> None:
        self.id = run_id
        self.uid = uid
        self.origin = origin
        self.in_output = in_output
        # Its journal has lines in a newer format, which may name things that this release cannot look for.
        self.has_newer_lines = has_newer_lines
        # Two named tuples of different types can be equal.
        unique = {(type(record), record): record for record in records}
        self.records = sorted(unique.values(), key=lambda record: record.time)
        self._by_type: dict[type, list[Record]] = {}
        for record in self.records:
            self._by_type.setdefault(type(record), []).append(record)
        openings = self.all(Opened) or [Opened(self.records[0].time if self.records else 0, Place(host))]
        self.opened = next((opening for opening in openings if opening.root), openings[0])
        self.root = self.opened.root
        self.place = self.opened.place
        self.ci = self.opened.ci

    def all(self, kind: type[R]) -> list[R]:
        return self._by_type.get(kind, [])  # type: ignore[return-value]

    def plus(self, added: Iterable[Record]) -> "Run":
        return Run(
            self.id,
            self.uid,
            [*self.records, *added],
            origin=self.origin,
            in_output=self.in_output,
            host=self.place.host,
            has_newer_lines=self.has_newer_lines,
        )

    @property
    def key(self) -> tuple[int, str]:
        return self.uid, self.id

    @property
    def evidence(self) -> Evidence:
        return self.origin.value

    @cached_property
    def family(self) -> str:
        """The ID of the outermost run that this one is nested in, else its own."""
        return mark.outermost(self.id) if self.origin is Origin.JOURNAL else self.id

    @cached_property
    def members(self) -> frozenset[Identity]:
        return frozenset(process for members in self.all(Members) for process in members.processes)

    @cached_property
    def adopted(self) -> list[str]:
        """The IDs of runs that began without this one, and go with it."""
        return [run_id for members in self.all(Members) for run_id in members.runs]

    @cached_property
    def scopes(self) -> dict[int, str]:
        return {scope.label: scope.name for scope in self.all(Scope)}

    @property
    def last_record(self) -> float:
        """A reap that did not finish does not make a run any younger."""
        return max((record.time for record in self.records if not isinstance(record, Reaped)), default=0)

    @property
    def submissions(self) -> int:
        """How many of its records may lead to a Slurm job."""
        return len(self.all(Job)) + len(self.all(Session))

    @property
    def things_recorded(self) -> int:
        """How many of its records name something to look for. A reap covers the run only as far as it knew them."""
        return self.submissions

    @property
    def is_unidentified(self) -> bool:
        """Even the record that says whose run it is has a newer format, so it may be any job's."""
        return self.has_newer_lines and not self.all(Opened)

    @property
    def finished(self) -> bool:
        if self.has_newer_lines:
            return False
        return any(reaped.clean and reaped.covers >= self.things_recorded for reaped in self.all(Reaped))

    @property
    def processes_gone(self) -> bool:
        return any(reaped.processes_gone for reaped in self.all(Reaped))

    @property
    def unfreed(self) -> tuple[int, ...]:
        return self.all(Reaped)[-1].unfreed if self.all(Reaped) else ()

    @property
    def root_ended(self) -> int | None:
        """In ticks, when a guard or `run` saw it."""
        return min((seen.ticks for seen in self.all(Seen) if seen.ended), default=None)

    @property
    def root_last_seen(self) -> int:
        ticks = [seen.ticks for seen in self.all(Seen) if not seen.session_only]
        return max([self.root.start if self.root else 0, *ticks])
