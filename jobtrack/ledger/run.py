"""A run: the union of its records."""

import enum
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeVar

from jobtrack.base.codec import digest
from jobtrack.base.groups import grouped
from jobtrack.kinds.slurm.ids import number_in
from jobtrack.ledger.records import (
    OBSERVER,
    Count,
    Daemon,
    Guarded,
    Job,
    Leaked,
    Members,
    Opened,
    Owns,
    Reaped,
    Record,
    Released,
    Scope,
    Seen,
    Session,
    Spared,
    Superseded,
)
from jobtrack.linux import mark
from jobtrack.linux.label import is_of_a_test, maker
from jobtrack.linux.place import Place
from jobtrack.linux.procfs import Identity
from jobtrack.results import CiJob, Evidence, Item

R = TypeVar("R", bound=Record)
_WRITTEN_BY_OTHERS = (Reaped, Superseded, Spared, Released)


class Origin(enum.Enum):
    """What vouches for a run. The value is the evidence shown for its root."""

    JOURNAL = Evidence.RECORDED
    PID_FILE = Evidence.PID_FILE
    JOBS_FILE = Evidence.JOBS_FILE
    NAMED_PID = Evidence.NAMED_PID
    SLURM_JOB = Evidence.IN_SLURM_JOB


class Condition(NamedTuple):
    """How whole a run's journals are."""

    # Lines in a newer format may name things that this release cannot look for.
    has_newer_lines: bool = False
    # Lines that no copy has whole.
    torn_lines: int = 0
    # The record that names the root is gone, or a job could not be written down.
    has_lost_records: bool = False

    @property
    def is_damaged(self) -> bool:
        return self.torn_lines > 0 or self.has_lost_records


_WHOLE = Condition()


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
        has_no_root: bool = False,
        condition: Condition = _WHOLE,
        presumed: Opened | None = None,
    ) -> None:
        """`presumed` is what could be found out about a run whose journal does not name its root."""
        self.id = run_id
        self.uid = uid
        self.key = uid, run_id
        self.origin = origin
        self.evidence: Evidence = origin.value
        self.is_recorded = origin is Origin.JOURNAL
        self.in_output = in_output
        # It has only jobs, and never had a root.
        self.has_no_root = has_no_root or origin is Origin.JOBS_FILE
        self.condition = condition
        self._presumed = presumed
        # With their types, since two named tuples of different types can be equal.
        distinct = dict.fromkeys((type(record), record) for record in records)
        self.records = sorted((record for _, record in distinct), key=attrgetter("time"))
        self._by_type = grouped(self.records, type)
        openings = self.all(Opened) or [Opened(0, Place(""))]
        self.opened = next((opening for opening in openings if opening.root), presumed or openings[0])
        self.root = self.opened.root
        self.place = self.opened.place
        self.ci = self.opened.ci
        # In ticks. None of its processes is older.
        self.began = self.root.start if self.root else 0
        self.has_newer_lines = condition.has_newer_lines
        # Even the record that says whose run it is has a newer format, so it may be any job's.
        self.is_unidentified = self.has_newer_lines and not self.all(Opened)
        # Also when its root is not known: the ID is the mark.
        self.has_processes = not self.has_no_root and not self.is_unidentified
        # How many of its records may lead to a Slurm job, and how many name anything to look for.
        self.submissions = len(self.all(Job)) + len(self.all(Session))
        self.things_recorded = self.submissions + len(self.all(Owns))
        self.may_have_jobs = self.submissions > 0 or condition.is_damaged
        self.guards = [guarded.guard for guarded in self.all(Guarded)]
        self.was_observed = any(reaped.by == OBSERVER for reaped in self.all(Reaped))

    def all(self, kind: type[R]) -> list[R]:
        return self._by_type.get(kind, [])  # type: ignore[return-value]

    def plus(self, added: Iterable[Record]) -> "Run":
        return Run(
            self.id,
            self.uid,
            [*self.records, *added],
            origin=self.origin,
            in_output=self.in_output,
            has_no_root=self.has_no_root,
            condition=self.condition,
            presumed=self._presumed,
        )

    @cached_property
    def family(self) -> str:
        """The ID of the outermost run that this one is nested in, else its own."""
        return mark.outermost(self.id) if self.is_recorded else self.id

    @cached_property
    def label_names(self) -> dict[int, str]:
        """What its labels stand for. The newest record of each counts."""
        return {scope.label: scope.name for scope in self.all(Scope)}

    @property
    def running_tests(self) -> list[Scope]:
        """The last of each pytest process. One that has finished its tests has named an empty one."""
        last_tests = {maker(scope.label): scope for scope in self.all(Scope) if is_of_a_test(scope.label)}
        return list({scope.name: scope for scope in last_tests.values() if scope.name}.values())

    @cached_property
    def finished_tests(self) -> set[str]:
        """The names of those that are over, and whose things no wider fixture is going to end."""
        tests = [scope for scope in self.all(Scope) if is_of_a_test(scope.label) and scope.name]
        in_doubt = [*self.running_tests, *(test for test in tests if test.shares)]
        return {test.name for test in tests} - {test.name for test in in_doubt}

    @cached_property
    def members(self) -> frozenset[Identity]:
        return frozenset(process for members in self.all(Members) for process in members.processes)

    @cached_property
    def adopted(self) -> list[str]:
        """The IDs of runs that began without this one, and go with it."""
        return [run_id for members in self.all(Members) for run_id in members.runs]

    @cached_property
    def daemons(self) -> list[Daemon]:
        """The latest record of each."""
        return list({daemon.process: daemon for members in self.all(Members) for daemon in members.daemons}.values())

    @cached_property
    def last_record(self) -> float:
        """What others write about a run does not make it any younger."""
        own = [record.time for record in self.records if not isinstance(record, _WRITTEN_BY_OTHERS)]
        return max([self.opened.time, *own])

    @cached_property
    def owned_counts(self) -> tuple[Count, ...]:
        """A reap covers the run only as far as it knew these records."""
        return tuple(map(Count._make, sorted(Counter(owns.kind for owns in self.all(Owns)).items())))

    def owned(self, kind: str) -> list[Owns]:
        return [owns for owns in self.all(Owns) if owns.kind == kind]

    def spares(self, kind: str) -> list[Spared]:
        return [spared for spared in self.all(Spared) if spared.kind == kind]

    @cached_property
    def spared_processes(self) -> list[Identity]:
        return [spared.process for spared in self.all(Spared) if spared.process]

    def is_settled(self, claim: Job | Owns) -> bool:
        """Whether a reap has dealt with the thing for good. Its ID may be another thing's by now."""
        if isinstance(claim, Job):
            return claim in self._jobs_seen_gone
        return claim.time <= self._released_until.get((claim.kind, claim.id, claim.place.host), -1)

    def unsettled(self, *kinds: str) -> list[Owns]:
        """Of these kinds, or else of all."""
        return [owns for owns in self.all(Owns) if (not kinds or owns.kind in kinds) and not self.is_settled(owns)]

    @cached_property
    def _released_until(self) -> dict[tuple[str, str, str], float]:
        in_order = sorted(self.all(Released), key=lambda released: released.until)
        return {(released.kind, released.id, released.host): released.until for released in in_order}

    @cached_property
    def latest_reaps(self) -> list[Reaped]:
        """Those that no other reap came after. Each has taken over what the ones before it left open."""
        return _latest(self.all(Reaped))

    @cached_property
    def _latest_looks(self) -> list[Reaped]:
        """A reap that could not see the run's processes does not outdo one that could, whatever their numbers."""
        return (
            _latest([reaped for reaped in self.all(Reaped) if reaped.looked or reaped.processes_gone])
            or self.latest_reaps
        )

    @property
    def finished(self) -> bool:
        if self.has_newer_lines or not self.processes_gone:
            return False
        return any(reaped.clean and self._is_covered_by(reaped) for reaped in self.all(Reaped))

    def _is_covered_by(self, reaped: Reaped) -> bool:
        covered = dict(reaped.covers_owned)
        covers_all_owned = all(covered.get(kind, 0) >= records for kind, records in self.owned_counts)
        return covers_all_owned and reaped.covers >= self.submissions

    @property
    def processes_gone(self) -> bool:
        return any(reaped.processes_gone for reaped in self._latest_looks)

    @property
    def unfreed(self) -> tuple[int, ...]:
        reaps = [] if self.processes_gone else self._latest_looks
        leaks = [] if self.latest_reaps else [item for leaked in self.all(Leaked) for item in leaked.items]
        of_leaks = {pid for item in leaks if not item.host for pid in item.pids}  # One with a host is behind ssh.
        return tuple(sorted(of_leaks.union(*(reaped.unfreed for reaped in reaps))))

    @property
    def remaining(self) -> list[Item]:
        """What was seen to remain on the run's host, and has not been seen gone."""
        reaps = [] if self.processes_gone else self._latest_looks
        return list({(item.kind, item.id): item for reaped in reaps for item in reaped.remaining}.values())

    @property
    def is_postponed(self) -> bool:
        return any(reaped.postponed for reaped in self._latest_looks)

    @cached_property
    def _jobs_seen_gone(self) -> frozenset[Job]:
        gone: set[Job] = set()
        for reaped in self.all(Reaped):
            if reaped.clean or reaped.jobs_seen:
                still_open = set(map(number_in, reaped.open_jobs))
                gone.update(job for job in self._jobs_covered_by(reaped) if number_in(job.id) not in still_open)
        return frozenset(gone)

    def _jobs_covered_by(self, reaped: Reaped) -> list[Job]:
        """Clocks of two hosts cannot be compared, so the times count only if they agree with the reap's own count."""
        if reaped.covers >= self.submissions:
            return self.all(Job)
        submissions: list[Job | Session] = [*self.all(Job), *self.all(Session)]
        earlier = [record for record in submissions if record.time <= reaped.time]
        return [record for record in earlier if isinstance(record, Job)] if len(earlier) == reaped.covers else []

    @property
    def root_ended(self) -> int | None:
        """In ticks, when a guard or `run` saw it."""
        return min((seen.ticks for seen in self.all(Seen) if seen.ended), default=None)


def _latest(reaps: list[Reaped]) -> list[Reaped]:
    newest = max((reaped.number for reaped in reaps), default=0)
    return [reaped for reaped in reaps if reaped.number == newest]


# A run's ID is a hash over what the run is. So all who record it agree without a lock, and an ID can be checked.


def id_of_root(place: Place, root: Identity, enclosing: str, attempt: int = 0) -> str:
    """A further attempt gives another ID, for the rare case that one is taken."""
    randomness = digest((place.host, place.boot, place.namespace, place.init_start), root.pid, root.start, attempt)
    run_id = mark.new_id(randomness)
    if enclosing and mark.outermost(enclosing) != run_id:
        return mark.new_id(randomness, enclosing)
    return run_id


def id_of_hook(place: Place, root: Identity, enclosing: str) -> str:
    """A project may record the same shell. That is then a run of its own, nested in this one."""
    return id_of_root(place, root, enclosing, attempt=-1)  # No other run uses a negative attempt.


def is_root_of(run_id: str, place: Place, process: Identity) -> bool:
    return id_of_root(place, process, run_id) == run_id


def id_without_root(job: CiJob | None, output: str, host: str, uid: int, stage: str = "") -> str:
    """For the jobs that are recorded outside any run: one ID for each CI job, else directory, else host.

    Jenkins stages can run side by side in one job, so each has its own.
    """
    if job and stage:
        return mark.new_id(digest(job.key, uid, stage, output))
    if job and (job.workspace or job.worker):
        return mark.new_id(digest(job.key, uid, job.workspace, job.worker))
    return mark.new_id(digest(job.key if job else output or host, uid))
