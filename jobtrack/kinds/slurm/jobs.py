"""One job over the course of a reap: what the queue shows of it, and what has been tried."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.settings import Options
from jobtrack.kinds.slurm import matching
from jobtrack.kinds.slurm.client import QueuedJob
from jobtrack.kinds.slurm.matching import Objection, Part, Queue
from jobtrack.kinds.slurm.recorded import Claimant, RecordedJob, Spare
from jobtrack.reap.interface import State, Thing
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.table import NODES, PROCESSES


class SpecialParts(NamedTuple):
    """The parts of one queue that are not simply cancelled."""

    # Each with its spare. Those in a spared.txt hold only against a line of jobs.txt.
    spared: Sequence[tuple[Spare, Part]]
    plainly_spared: Sequence[Part]
    # This reap runs in them.
    own: Sequence[Part]
    # A run was recorded in them. It gets its teardown, and its node a visit, before they go.
    hosting: Sequence[Part]
    # The live run that has a better claim on a row than this record, if any.
    claimant_of: Callable[[RecordedJob, QueuedJob], Claimant | None]

    def spared_from(self, job: RecordedJob) -> list[Part]:
        spared = [part for spare, part in self.spared if not job.overrules(spare)]
        return [*spared, *self.plainly_spared] if job.evidence is Evidence.JOBS_FILE else spared


class CancelGroup(NamedTuple):
    """The handle of a thing: those parts of a job that may be cancelled at the same time."""

    job: "TrackedJob"
    parts: Sequence[Part] = ()
    hosts_a_run: bool = False


class TrackedJob:
    def __init__(self, recorded: RecordedJob, test: str, options: Options) -> None:
        self.recorded = recorded
        self.item = Item(
            kind=ItemKind.JOB,
            id=str(recorded.id),
            outcome=Outcome.UNKNOWN,
            evidence=recorded.evidence,
            run=recorded.run.id,
            detail="time ran out",
            test=test,
            label=recorded.label,
            worth_retrying=True,
        )
        if recorded.seen_gone:
            self.set_outcome(Outcome.GONE, "seen gone by an earlier reap")
        # As of the last look: all parts that are the run's and not spared, and of those the ones that this reap is in.
        self.wanted: Sequence[Part] = ()
        self._own: Sequence[Part] = ()
        # Also as of the last look: the parts that a cancel still has to take, and all that the bare ID would take.
        self._active: Sequence[Part] = ()
        self._under_id: Sequence[Part] = ()
        self._due: Sequence[CancelGroup] = ()
        self._options = options
        self._first_state = ""
        # By `CancelGroup.hosts_a_run`: the two groups are cancelled at different times, and each has its own tries.
        self._attempts = {False: 0, True: 0}
        self._is_cancelled = False
        self._error = ""

    @property
    def attempts(self) -> int:
        return max(self._attempts.values())

    @property
    def outcome_for_guests(self) -> Outcome:
        return Outcome.GONE if self._is_cancelled and not self._own else self.item.outcome

    def record_again(self, again: RecordedJob) -> None:
        if self.recorded.seen_gone and not again.seen_gone:
            self.item = self.item._replace(run=again.run.id, evidence=again.evidence, label=again.label)
            self.set_outcome(Outcome.UNKNOWN, "time ran out")
        self.recorded = self.recorded.merged_with(again)

    def set_outcome(self, outcome: Outcome, detail: str, name: str = "", *, is_in_doubt: bool = False) -> None:
        """Another reap does not help with a job that may be someone else's."""
        name = self.item.name or shown_name(name)
        self.item = self.item._replace(outcome=outcome, detail=detail, name=name, worth_retrying=not is_in_doubt)

    def things(self) -> list[Thing]:
        things = []
        for group in self._due:
            # A retry waits until the processes are ended, so that the controller has time to recover.
            is_retry = self._attempts[group.hosts_a_run] > 0
            after = (NODES, PROCESSES) if group.hosts_a_run or is_retry else ()
            things.append(Thing(self.item, State.LIVE, after, handle=group))
        if self._own:
            things.append(Thing(self.item, State.LIVE, last=True, handle=CancelGroup(self, self._own)))
        if not self._due:
            state = State.LEAVING if self.item.outcome in (Outcome.REMAINS, Outcome.PLANNED) else State.SETTLED
            things.append(Thing(self.item, state, handle=CancelGroup(self)))
        return things

    def could_not_look(self, reason: str) -> None:
        self._due = ()
        if self.item.outcome in (Outcome.REMAINS, Outcome.UNKNOWN):
            self.set_outcome(Outcome.UNKNOWN, reason)

    def look_in(self, queue: Queue, special: SpecialParts) -> None:
        self.wanted = self._own = self._active = self._under_id = self._due = ()
        listed = queue.parts(self.recorded.id)
        spared = special.spared_from(self.recorded) if listed else []
        objections = {part.row: found for part in listed if (found := self._objection(part.row, special))}
        foreign = {row: objection.words for row, objection in objections.items() if not objection.is_doubt}
        ours = [part for part in listed if part.row not in foreign]
        unspared = matching.without(ours, spared)
        self.wanted = [part for part in unspared if part.row not in objections]
        self._note_log(self.wanted or ours)
        if self.wanted:
            self._found(listed, special)
        elif unspared:
            row = unspared[0].row
            self.set_outcome(Outcome.UNKNOWN, objections[row].words, row.name, is_in_doubt=True)
        elif self.recorded.seen_gone and matching.without(listed, spared) != listed:
            self._not_found(listed, list(foreign.values()))
        else:
            self._not_found(ours, list(foreign.values()))

    def _note_log(self, parts: Sequence[Part]) -> None:
        """An array gets the log of the first of its tasks that was seen to have started. A step has none."""
        with_log = [part.row for part in parts if part.row.log and part.id.step is None]
        if with_log and not self.item.log:
            first = min(with_log, key=lambda row: [tasks.start for tasks in row.tasks])
            self.item = self.item._replace(log=text.without_secrets(first.log))

    def _objection(self, row: QueuedJob, special: SpecialParts) -> Objection | None:
        return matching.objection(self.recorded, row, self._options.clock_skew, special.claimant_of(self.recorded, row))

    def _not_found(self, spared: Sequence[Part], objections: Sequence[str]) -> None:
        if self.attempts:
            remark = "; its spared part stays" if spared else ""
            self.set_outcome(Outcome.ENDED, f"was {self._first_state}{remark}")
        elif spared:
            self.set_outcome(Outcome.SPARED, f"is {spared[0].row.state}", spared[0].row.name)
        elif objections:
            self.set_outcome(Outcome.NOT_OURS, objections[0])
        elif self.item.outcome is not Outcome.NOT_OURS:
            self.set_outcome(Outcome.GONE, "not in the queue")

    def _found(self, listed: Sequence[Part], special: SpecialParts) -> None:
        row = self.wanted[0].row
        self._first_state = self._first_state or self._state_in_words()
        if self._options.dry_run:
            self.set_outcome(Outcome.PLANNED, f"is {row.state}", row.name)
            self._due = () if row.is_leaving else [CancelGroup(self, self.wanted)]
            return
        self._own = matching.touched_by(self.wanted, special.own)
        if others := matching.without(self.wanted, special.own):
            self._plan(listed, others, special.hosting)
        else:
            self.set_outcome(Outcome.REQUESTED, "this reap runs in it, so it is cancelled last", row.name)

    def _state_in_words(self) -> str:
        asked, taken = self.recorded.id, self.wanted[0]
        if asked.component is not None and asked.step is None and taken.id.component is None:
            return f"{taken.row.state}, so all its components went"
        return taken.row.state

    def _plan(self, listed: Sequence[Part], present: Sequence[Part], hosting: Sequence[Part]) -> None:
        # A job that is being requeued shows as leaving too, and comes back unless it has been cancelled.
        leaving = {part for part in present if part.row.is_leaving and self.attempts}
        self._active = [part for part in present if part not in leaving]
        self._under_id = [part for part in listed if part not in leaving]
        row = (self._active or present)[0].row
        due = self._groups(hosting)
        if self._options.no_wait and (self._is_cancelled or not self._active):
            self.set_outcome(Outcome.REQUESTED, f"was {self._first_state}", row.name)
        elif self._active and self._error:
            situation = "cannot cancel it" if due else f"still {row.state}"
            self.set_outcome(Outcome.UNKNOWN, f"{situation}: {self._error}", row.name)
            self._due = due
        else:
            where = f" on {row.nodes}" if row.nodes else ""
            self.set_outcome(Outcome.REMAINS, f"still {row.state}{where}", row.name)
            self._due = due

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
        if error:
            self.set_outcome(Outcome.UNKNOWN, f"cannot cancel it: {error}")
        elif sum(len(group.parts) for group in groups) == len(self._active):
            self._is_cancelled = True


@functools.lru_cache(256)
def shown_name(name: str) -> str:
    return text.shortened(text.without_secrets(name), 80)
