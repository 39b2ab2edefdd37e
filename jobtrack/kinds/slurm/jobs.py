"""One job over the course of a reap: what the queue shows of it, and what has been tried."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtrack.base import clock, text
from jobtrack.kinds.slurm import matching
from jobtrack.kinds.slurm.matching import Part, Queue
from jobtrack.kinds.slurm.recorded import RecordedJob, Spare
from jobtrack.kinds.slurm.sessions import OtherClaims
from jobtrack.reap.interface import Request
from jobtrack.results import Evidence, Item, ItemKind, Outcome, Whereabouts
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


class Cancel(NamedTuple):
    """The handle of a finding: what to ask Slurm for."""

    job: "TrackedJob"
    parts: Sequence[Part] = ()
    # The kinds that get their turn first.
    after: tuple[str, ...] = ()
    # It leaves no part for a later one.
    is_complete: bool = True


class TrackedJob:
    def __init__(self, recorded: RecordedJob, test: str, request: Request) -> None:
        self.recorded = recorded
        self._test, self._options, self._policy = test, request.options, request.policy
        self._locating = request.locating
        self._name = self._log = self._first_state = self._error = ""
        # As of the last look: all parts with its ID, those that may be cancelled, and those that this reap is in.
        self.listed: Sequence[Part] = ()
        self.wanted: Sequence[Part] = ()
        self._own: Sequence[Part] = ()
        self._due: Cancel | None = None
        self.attempts = 0
        self._is_cancelled = False
        self.was_looked_for = self.is_another_users = False
        self.finding = self._gone("seen gone by an earlier reap")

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
        return Finding(item, objections, Proof.WEAK if job.is_weak else Proof.STRONG, handle=Cancel(self))

    def _gone(self, detail: str, remark: str = "") -> Finding:
        words = {Outcome.GONE: detail, Outcome.ENDED: f"was {self._first_state}{remark}"}
        return self._finding()._replace(state=State.GONE, words=words)

    def findings(self) -> list[Finding]:
        own = [self.finding._replace(last=True, handle=Cancel(self, self._own))] if self._own else []
        if self._due:
            return [self.finding._replace(after=self._due.after, handle=self._due), *own]
        is_leaving = bool(self.wanted) and self.finding.item.outcome is Outcome.REMAINS
        return [self.finding._replace(state=State.LEAVING) if is_leaving else self.finding._replace(tries=0), *own]

    def could_not_look(self, reason: str) -> None:
        is_open = bool(self.wanted) or not (self.was_looked_for or self.recorded.seen_gone)
        if is_open and self.finding.item.outcome is not Outcome.REQUESTED:
            self._due, self._own = None, ()
            self.finding = self._finding(Objection(Ground.OUT_OF_SIGHT, reason))

    def look_in(self, queue: Queue, special: SpecialParts) -> None:
        self._due, self._own = None, ()
        self.was_looked_for = True
        listed = self.listed = queue.parts(self.recorded.id)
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
            self._locating.note(map(self._whereabouts, self.wanted))
        elif in_doubt or (listed and not self.attempts):
            self.finding = self._finding(*findings[(in_doubt or ours or listed)[0]].objections)
        elif self.is_another_users:
            self.finding = self._finding(matching.OF_ANOTHER_USER)
        else:
            self.finding = self._gone("not in the queue", "; its spared part stays" if ours else "")

    def _whereabouts(self, part: Part) -> Whereabouts:
        row = part.row
        return Whereabouts(
            ItemKind.JOB,
            str(part.id),
            self.recorded.run.id,
            shown_name(row.name),
            row.state,
            waits_for="" if row.reason == "None" else shown_name(row.reason),
            nodes=row.nodes,
            # While a job waits, its start time is Slurm's guess.
            seconds=max(round(clock.now() - (row.started if row.nodes else row.submitted)), 0),
        )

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
        self._first_state = self._first_state or self.wanted[0].row.state
        self._own = matching.touched_by(self.wanted, special.own)
        outcome, detail = Outcome.REQUESTED, "this reap runs in it, so it is cancelled last"
        if others := matching.without(self.wanted, special.own):
            outcome, detail = self._plan(listed, others, special.hosting)
        planned = {Outcome.PLANNED: f"is {self.wanted[0].row.state}"}
        self.finding = self._finding(outcome=outcome, detail=detail)._replace(words=planned)

    def _plan(self, listed: Sequence[Part], present: Sequence[Part], hosting: Sequence[Part]) -> tuple[Outcome, str]:
        # A job that is being requeued shows as leaving too, and comes back unless it has been cancelled.
        leaving = {part for part in present if part.row.is_leaving and (self.attempts or self._options.dry_run)}
        active = [part for part in present if part not in leaving]
        row = (active or present)[0].row
        if self._options.no_wait and (self._is_cancelled or not active):
            return Outcome.REQUESTED, f"was {self._first_state}"
        self._due = self._next_cancel(active, [part for part in listed if part not in leaving], hosting)
        if active and self._error:
            return Outcome.UNKNOWN, f"{'cannot cancel it' if self._due else f'still {row.state}'}: {self._error}"
        return Outcome.REMAINS, f"still {row.state} on {row.nodes}" if row.nodes else f"still {row.state}"

    def _next_cancel(self, active: Sequence[Part], under_id: Sequence[Part], hosting: Sequence[Part]) -> Cancel | None:
        """`under_id` is all that the bare ID would take.

        The first cancel goes at once, and leaves out the parts that host a run. Those get a try more for that.
        Any other waits until the processes are ended, which also gives the controller time to recover.
        """
        free = matching.without(active, hosting)
        hosts_a_run = free != active
        if free and not self.attempts:
            return Cancel(self, matching.to_cancel(self.recorded.id, under_id, free), is_complete=not hosts_a_run)
        if active and self.attempts < self._options.slurm_tries + hosts_a_run:
            return Cancel(self, matching.to_cancel(self.recorded.id, under_id, active), after=(NODES, PROCESSES))
        return None

    def note_attempt(self, cancel: Cancel, error: str) -> None:
        self.attempts += 1
        self._error = error
        self._is_cancelled |= cancel.is_complete and not error


@functools.lru_cache(256)
def shown_name(name: str) -> str:
    return text.shortened(text.without_secrets(name), 80)
