"""One job over the course of a reap: what the queue shows of it, and what has been tried."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.kinds.slurm import matching
from jobtrack.kinds.slurm.matching import Part, Queue
from jobtrack.kinds.slurm.recorded import RecordedJob, Spare
from jobtrack.kinds.slurm.sessions import OtherClaims
from jobtrack.reap.interface import Request
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.rules.permission import Finding, Ground, Left, Objection, Proof, State, decide
from jobtrack.table import NODES, PROCESSES

_SEEN_GONE = Objection(
    Ground.ANOTHER_THING, "an earlier reap has seen the run's job gone, so the ID now belongs to another"
)


class SpecialParts(NamedTuple):
    """The parts of one queue that are not simply cancelled."""

    # Each with its spare. Those in a spared.txt hold only against a line of jobs.txt.
    spared: Sequence[tuple[Spare, Part]]
    plainly_spared: Sequence[Part]
    # This reap runs in them.
    own: Sequence[Part]
    # A run was recorded in them. It gets its teardown, and its node a visit, before they go.
    hosting: Sequence[Part]
    claims: OtherClaims

    def spared_from(self, job: RecordedJob) -> list[Part]:
        spared = [part for spare, part in self.spared if not job.overrules(spare)]
        return [*spared, *self.plainly_spared] if job.evidence is Evidence.JOBS_FILE else spared


class CancelGroup(NamedTuple):
    """The handle of a finding: those parts of a job that may be cancelled at the same time."""

    job: "TrackedJob"
    parts: Sequence[Part] = ()
    hosts_a_run: bool = False


class TrackedJob:
    def __init__(self, recorded: RecordedJob, test: str, request: Request) -> None:
        self.recorded = recorded
        self._test, self._options, self._policy = test, request.options, request.policy
        self._name = self._log = self._first_state = self._error = ""
        # As of the last look: all parts that may be cancelled, and of those the ones that this reap is in.
        self.wanted: Sequence[Part] = ()
        self._own: Sequence[Part] = ()
        # Also as of the last look: the parts that a cancel still has to take, and all that the bare ID would take.
        self._active: Sequence[Part] = ()
        self._under_id: Sequence[Part] = ()
        self._due: Sequence[CancelGroup] = ()
        # By `CancelGroup.hosts_a_run`: the two groups are cancelled at different times, and each has its own tries.
        self._attempts = {False: 0, True: 0}
        self._is_cancelled = False
        self.was_looked_for = False
        self.finding = self._gone("seen gone by an earlier reap")

    @property
    def attempts(self) -> int:
        return max(self._attempts.values())

    @property
    def is_gone(self) -> bool:
        return self.finding.state is State.GONE

    @property
    def outcome_for_guests(self) -> Outcome | None:
        return Outcome.GONE if self._is_cancelled and not self._own else None

    def _finding(self, *objections: Objection, outcome: Outcome = Outcome.REMAINS, detail: str = "") -> Finding:
        """Another reap does not help with a job that may be someone else's."""
        job = self.recorded
        item = Item(
            kind=ItemKind.JOB,
            id=str(job.id),
            outcome=outcome,
            evidence=job.evidence,
            run=job.run.id,
            name=self._name,
            detail=detail,
            test=self._test,
            label=job.label,
            log=self._log,
            worth_retrying=all(objection.ground is Ground.OUT_OF_SIGHT for objection in objections),
        )
        return Finding(item, objections, Proof.WEAK if job.is_weak else Proof.STRONG, handle=CancelGroup(self))

    def _gone(self, detail: str, remark: str = "") -> Finding:
        words = {Outcome.GONE: detail, Outcome.ENDED: f"was {self._first_state}{remark}"}
        return self._finding()._replace(state=State.GONE, words=words)

    def findings(self) -> list[Finding]:
        due = []
        for group in self._due:
            # A retry waits until the processes are ended, so that the controller has time to recover.
            is_retry = self._attempts[group.hosts_a_run] > 0
            due.append(
                self.finding._replace(after=(NODES, PROCESSES) if group.hosts_a_run or is_retry else (), handle=group)
            )
        is_leaving = bool(self.wanted) and self.finding.item.outcome is Outcome.REMAINS
        idle = self.finding._replace(state=State.LEAVING) if is_leaving else self.finding._replace(tries=0)
        own = [self.finding._replace(last=True, handle=CancelGroup(self, self._own))] if self._own else []
        return [*(due or [idle]), *own]

    def could_not_look(self, reason: str) -> None:
        is_open = bool(self.wanted) or not (self.was_looked_for or self.recorded.seen_gone)
        if is_open and self.finding.item.outcome is not Outcome.REQUESTED:
            self._due = self._own = ()
            self.finding = self._finding(Objection(Ground.OUT_OF_SIGHT, reason))

    def mark_as_another_users(self) -> None:
        self.finding = self._finding(matching.OF_ANOTHER_USER)

    def look_in(self, queue: Queue, special: SpecialParts) -> None:
        self.wanted = self._own = self._active = self._under_id = self._due = ()
        self.was_looked_for = True
        listed = queue.parts(self.recorded.id)
        spared = special.spared_from(self.recorded) if listed else []
        findings = {part: self._finding(*self._objections(part, spared, special)) for part in listed}
        decisions = {part: decide(finding, self._policy) for part, finding in findings.items()}
        left = {part: decision for part, decision in decisions.items() if isinstance(decision, Left)}
        self.wanted = matching.without([part for part in listed if part not in left], spared)
        ours = self.wanted or [part for part in left if left[part].outcome is not Outcome.NOT_OURS]
        self._note_name_and_log(ours)
        in_doubt = [part for part in left if left[part].outcome is Outcome.UNKNOWN]
        if self.wanted:
            self._found(listed, special)
        elif in_doubt or (listed and not self.attempts):
            self.finding = self._finding(*findings[(in_doubt or ours or listed)[0]].objections)
        elif matching.OF_ANOTHER_USER not in self.finding.objections:
            self.finding = self._gone("not in the queue", "; its spared part stays" if ours else "")

    def _objections(self, part: Part, spared: Sequence[Part], special: SpecialParts) -> Iterator[Objection]:
        yield from matching.objections(self.recorded, part.row, self._options.clock_skew)
        yield from special.claims.objections(self.recorded, part.row)
        if not matching.without([part], spared):
            yield Objection(Ground.SPARED, f"is {part.row.state}")
        elif self.recorded.seen_gone:
            yield _SEEN_GONE

    def _note_name_and_log(self, parts: Sequence[Part]) -> None:
        """An array gets the log of the first of its tasks that was seen to have started. A step has none."""
        self._name = self._name or (shown_name(parts[0].row.name) if parts else "")
        with_log = [part.row for part in parts if part.row.log and part.id.step is None]
        if with_log and not self._log:
            first = min(with_log, key=lambda row: [tasks.start for tasks in row.tasks])
            self._log = text.without_secrets(first.log)

    def _found(self, listed: Sequence[Part], special: SpecialParts) -> None:
        self._first_state = self._first_state or self._state_in_words()
        self._own = matching.touched_by(self.wanted, special.own)
        outcome, detail = Outcome.REQUESTED, "this reap runs in it, so it is cancelled last"
        if others := matching.without(self.wanted, special.own):
            outcome, detail = self._plan(listed, others, special.hosting)
        planned = {Outcome.PLANNED: f"is {self.wanted[0].row.state}"}
        self.finding = self._finding(outcome=outcome, detail=detail)._replace(words=planned)

    def _state_in_words(self) -> str:
        asked, taken = self.recorded.id, self.wanted[0]
        if asked.component is not None and asked.step is None and taken.id.component is None:
            return f"{taken.row.state}, so all its components went"
        return taken.row.state

    def _plan(self, listed: Sequence[Part], present: Sequence[Part], hosting: Sequence[Part]) -> tuple[Outcome, str]:
        # A job that is being requeued shows as leaving too, and comes back unless it has been cancelled.
        leaving = {part for part in present if part.row.is_leaving and (self.attempts or self._options.dry_run)}
        self._active = [part for part in present if part not in leaving]
        self._under_id = [part for part in listed if part not in leaving]
        row = (self._active or present)[0].row
        if self._options.no_wait and (self._is_cancelled or not self._active):
            return Outcome.REQUESTED, f"was {self._first_state}"
        self._due = self._groups(hosting)
        if self._active and self._error:
            return Outcome.UNKNOWN, f"{'cannot cancel it' if self._due else f'still {row.state}'}: {self._error}"
        return Outcome.REMAINS, f"still {row.state} on {row.nodes}" if row.nodes else f"still {row.state}"

    def _groups(self, hosting: Sequence[Part]) -> list[CancelGroup]:
        """Those that have tries left."""
        free = CancelGroup(self, matching.without(self._active, hosting))
        with_a_run = CancelGroup(self, matching.touched_by(self._active, hosting), hosts_a_run=True)
        tries = self._options.slurm_tries
        return [group for group in (free, with_a_run) if group.parts and self._attempts[group.hosts_a_run] < tries]

    def begin_cancel(self, groups: Sequence[CancelGroup]) -> list[Part]:
        """Counts a try, and returns what to ask Slurm for."""
        for group in groups:
            self._attempts[group.hosts_a_run] += 1
        chosen = [part for group in groups for part in group.parts]
        return matching.to_cancel(self.recorded.id, self._under_id, chosen)

    def finish_cancel(self, groups: Sequence[CancelGroup], error: str) -> None:
        self._error = error
        if not error and sum(len(group.parts) for group in groups) == len(self._active):
            self._is_cancelled = True


@functools.lru_cache(256)
def shown_name(name: str) -> str:
    return text.shortened(text.without_secrets(name), 80)
