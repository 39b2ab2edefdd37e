"""Orders the kinds of one reap, and knows none by name.

A lane is one kind at one place. Each goes through look, end, look again, at its own pace. Its calls run on other
threads, so that one which hangs holds up no other. Only the driver's thread changes state or touches the ledger.
"""

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from jobtrack.base import log, text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.groups import by_first, grouped
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Released
from jobtrack.ledger.run import Run
from jobtrack.ledger.updates import Entry
from jobtrack.reap import recorded_things
from jobtrack.reap.choose import Choice
from jobtrack.reap.interface import Look, Request, Scene, Summary, Thing
from jobtrack.reap.lane import Lane
from jobtrack.results import UNSETTLED, Evidence, Item, ItemKey, Outcome
from jobtrack.table import KINDS, Row

T = TypeVar("T")
# Waiting ends this much before the deadline, to leave time for confirming and for the ledger.
_TIME_TO_CONFIRM = 1.0
# This much before that, all turns are over, so that what waits for a stuck kind is still ended.
_TIME_AFTER_TURNS = 1.5
# Every call keeps to its deadline, unless the kernel blocks it. It is left behind this much later.
_OVERTIME = 2.0
# No look begins later than this after the deadline, so that it can end within the overtime.
_LAST_LOOK = 1.0
# A reading of the ledger that is no older than this still counts as the latest when the reap ends.
_LEDGER_STAYS_FRESH = 0.1


class TakenRuns:
    """The runs that a reap has taken, kept up to date with a ledger that may still grow."""

    def __init__(self, choice: Choice, request: Request) -> None:
        self.ledger = choice.ledger
        self.runs = list(choice.taken)
        self._request = request
        self.takes_latecomers = choice.whole_directory

    def what_to_look_for(self) -> dict[tuple[int, str], object]:
        """It changes when a run records more, gets its lost first record back, or has a daemon left by another reap."""
        return {run.key: (run.things_recorded, run.opened, len(run.daemons)) for run in self.runs}

    def read_again(self, deadline: Deadline) -> None:
        ledger = self.ledger.again(deadline)
        if ledger is not self.ledger:
            self.runs = ledger.with_nested([*self.runs, *self._latecomers(ledger)])
            self.ledger = ledger

    def _latecomers(self, ledger: Ledger) -> list[Run]:
        """The run without a root and the bare lines that a submitter added while it was being ended."""
        if not self.takes_latecomers:
            return []
        view = self._request.view
        new = [run for key, run in ledger.runs.items() if key not in self.ledger.runs]
        without_root = [run for run in new if run.has_no_root and view.may_act_on(run)]
        return [run for run in without_root if view.in_this_job(run) or (run.in_output and not run.ci)]

    def record(self, entries: Sequence[Entry]) -> None:
        """A dry run keeps the records to itself. A reap between two tests settles nothing, since the run goes on."""
        if self._request.policy.only:
            entries = [(run, record) for run, record in entries if not isinstance(record, Released)]
        added = by_first((run.key, record) for run, record in entries)
        self.runs = [run.plus(added[run.key]) if run.key in added else run for run in self.runs]
        if not self._request.options.dry_run:
            updates.add(self.ledger, entries, self._request.deadline)


class Driver:
    def __init__(self, table: Sequence[Row], request: Request, taken: TakenRuns) -> None:
        self._table = table
        self._request = request
        self._taken = taken
        self._lanes: list[Lane] = []
        self._opened: set[tuple[str, Hashable]] = set()
        self._mailbox = thread.Mailbox()
        seconds = request.deadline.left
        # The deadline that the kinds are given.
        self.waiting = Deadline(seconds - min(_TIME_TO_CONFIRM, seconds / 10))
        self._turns = Deadline(self.waiting.left - min(_TIME_AFTER_TURNS, seconds / 4))
        self._last_look = Deadline(seconds + _LAST_LOOK)
        self._overtime = Deadline(seconds + _OVERTIME)
        self._ledger_is_fresh = Deadline(0)
        self._has_looked_since_reading = False
        self._is_confirming = False
        self._open_lanes(table)

    def end_until_settled(self) -> None:
        """Until every kind has looked at the newest ledger, and has nothing to end or to wait for."""
        self._has_looked_since_reading = True
        while not self._overtime.over:
            if self._mailbox.do_next(Deadline(0)):
                continue
            self._act_on_timers()
            behind = [lane for lane in self._lanes if lane.is_behind and not lane.is_busy]
            if behind and not self._last_look.over:
                self._look(behind[0])
            elif any(lane.is_busy for lane in self._lanes):
                self._mailbox.do_next(self._next_timer())
            elif self._has_looked_since_reading:
                self._read_ledger()
            elif any(lane.next_poll for lane in self._lanes):
                self._mailbox.do_next(self._next_timer())
            else:
                return

    def confirm(self) -> Summary:
        self._is_confirming = True
        self._give_up_on_busy_kinds()
        scene = self._scene()
        for lane in self._lanes:
            if not lane.failure:
                confirm = partial(lane.kind.confirm, lane.things, scene, self.waiting)
                self._call(lane, confirm, partial(setattr, lane, "summary"))
        timeout = Deadline(max(self._overtime.left, _TIME_TO_CONFIRM))
        while any(lane.is_busy for lane in self._lanes) and self._mailbox.do_next(timeout):
            pass
        self._give_up_on_busy_kinds()
        things = [thing for lane in self._lanes if not lane.failure for thing in lane.things]
        settled = (thing for thing in things if thing.item.outcome not in UNSETTLED and not thing.is_postponed)
        recorded_things.release(scene, (record for thing in settled for record in thing.finding.records))
        if self._ledger_is_fresh.over:
            self._read_ledger()
        return self._summary({thing.item.run for thing in things if thing.is_postponed})

    def _summary(self, postponed: set[str]) -> Summary:
        lanes = self._lanes[::-1]  # A report names a host before what was inside it.
        answered_for = {key for lane in lanes for key in lane.summary.answered_for}
        items = _once_each([item for lane in lanes for item in lane.items(self._runs_of(lane.row))])
        return Summary(
            items=[*(item for item in items if not _is_answered(item, answered_for)), *self._of_unknown_kinds()],
            notes=[note for lane in lanes for note in lane.summary.notes],
            partly_traced=any(lane.summary.partly_traced for lane in lanes),
            postponed=postponed.union(*(lane.summary.postponed for lane in lanes)),
            broke_off=any(lane.failure for lane in lanes),
        )

    def _of_unknown_kinds(self) -> list[Item]:
        """A later release has recorded these. They keep their journal."""
        known = {kind for row in KINDS for kind in row.reads}
        detail = "not checked: this release does not know its kind. Upgrade jobtrack"
        return [
            Item(
                kind=owns.kind,
                id=owns.id,
                outcome=Outcome.UNKNOWN,
                evidence=Evidence.RECORDED,
                run=run.id,
                detail=detail,
            )
            for run in self._taken.runs
            for owns in run.unsettled()
            if owns.kind not in known
        ]

    def end_last_things(self) -> list[Item]:
        """This may end the reaper itself. Returns an unknown item for each thing whose kind failed at it."""
        failed = []
        for lane in self._lanes:
            last = [thing for thing in lane.things if thing.permit and thing.finding.last]
            if last and not lane.failure:
                try:
                    lane.ending(last, self._scene(), self.waiting)()
                except Exception as error:
                    log.warn(cause(error))
                    failed += [thing.item._replace(outcome=Outcome.UNKNOWN) for thing in last]
        return failed

    def _look(self, lane: Lane, *, after_ending: bool = False) -> None:
        lane.is_behind, lane.next_poll = False, None
        scene = self._scene()
        look = partial(lane.kind.look, scene, self.waiting)
        self._call(lane, look, partial(self._after_look, lane, scene, after_ending))

    def _after_look(self, lane: Lane, scene: Scene, after_ending: bool, look: Look) -> None:
        lane.take(look, scene)
        self._record(look.seen)
        if log.is_verbose():
            lane.tell_decisions(scene)
        self._has_looked_since_reading = True
        hosts = {thing.finding.inside[0] for thing in lane.things if thing.finding.inside}
        self._open_lanes(row for row in self._table if row.name in hosts)
        due = [thing for thing in lane.things if lane.may_end and scene.is_due(thing)]
        if ready := [thing for thing in due if scene.is_turn_after(thing.finding.after)]:
            self._end(lane, ready)
            return
        if not due and not lane.is_behind:
            lane.in_turn = False
        if look.again and not self._request.options.dry_run:
            lane.poll_later(self.waiting)
        if after_ending:  # What was ended may have recorded or spared something, which the next in turn must know.
            self._read_ledger()

    def _end(self, lane: Lane, things: Sequence[Thing]) -> None:
        """Even when time has run out, each kind gets one more go."""
        lane.may_end = not self.waiting.over
        log.trace(f"{lane.row.name}: ending {len(things)}, with {self.waiting.left:.1f} s left")
        end = lane.ending(things, self._scene(), self.waiting)
        self._call(lane, end, lambda _: self._look(lane, after_ending=True))

    def _call(self, lane: Lane, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Has the work done on a thread, and `then` on this one."""

        def on_thread() -> None:
            try:
                next_step = partial(then, work())
            except Exception as error:
                next_step = partial(lane.fail, _reason_for(error))
            self._mailbox.post(partial(self._finish_call, lane, next_step))

        lane.is_busy = True
        thread.start(on_thread)

    def _finish_call(self, lane: Lane, next_step: Callable[[], None]) -> None:
        if not lane.failure:  # Else it was given up while it was at work.
            lane.is_busy = False
            self._change(lane, next_step)

    def _change(self, lane: Lane, change: Callable[[], None]) -> None:
        before = lane.news_for_others()
        change()
        if lane.news_for_others() != before and not self._is_confirming:
            self._have_look_again([other for other in self._lanes if other is not lane])

    def _have_look_again(self, lanes: Sequence[Lane]) -> None:
        for lane in lanes:
            lane.is_behind = not lane.failure

    def _act_on_timers(self) -> None:
        for lane in self._lanes:
            if lane.next_poll and lane.next_poll.over:
                lane.is_behind, lane.next_poll = True, None
            if lane.in_turn and self._turns.over:
                self._change(lane, partial(setattr, lane, "in_turn", False))

    def _next_timer(self) -> Deadline:
        timers = [self._overtime, *(lane.next_poll for lane in self._lanes if lane.next_poll)]
        if any(lane.in_turn for lane in self._lanes):
            timers.append(self._turns)
        return min(timers, key=lambda timer: timer.left)

    def _give_up_on_busy_kinds(self) -> None:
        for lane in self._lanes:
            if lane.is_busy:
                lane.fail("the reap was blocked in the kernel past its deadline")

    def _read_ledger(self) -> None:
        """A dry run keeps to what it read first: a live run may go on recording for ever."""
        self._has_looked_since_reading = False
        if self._request.options.dry_run:
            return
        before = self._taken.what_to_look_for()
        self._taken.read_again(self.waiting)
        self._ledger_is_fresh = Deadline(_LEDGER_STAYS_FRESH)
        after = self._taken.what_to_look_for()
        if after.keys() != before.keys():  # A new run has its things ended in the same order as the others.
            for lane in self._lanes:
                lane.in_turn = not lane.failure
        if after != before:
            self._have_look_again(self._lanes)
            self._open_lanes(self._table)

    def _open_lanes(self, rows: Iterable[Row]) -> None:
        """For the kinds that a run may own something of, and those that a thing is inside."""
        for row in rows:
            scene = self._scene()
            if (row.name, None) in self._opened or not (self._runs_of(row) or scene.guests_of(row.name)):
                continue
            try:
                for place, open_kind in row.places(scene, self._request).items():
                    if (row.name, place) not in self._opened:
                        kind = open_kind()
                        self._add_lane(row, place).kind = kind
            except Exception as error:
                self._add_lane(row, None).fail(_reason_for(error))

    def _add_lane(self, row: Row, place: Hashable) -> Lane:
        """Without a place, it stands for a kind that could not be opened."""
        lane = Lane(row, self._request)
        self._opened.add((row.name, place))
        self._lanes = sorted([*self._lanes, lane], key=lambda lane: self._table.index(lane.row))
        return lane

    def _runs_of(self, row: Row) -> list[Run]:
        is_closed = row.leaves_this_host and self._request.policy.this_host_only
        return [] if is_closed else [run for run in self._taken.runs if row.concerns(run, self._request.view)]

    def _scene(self) -> Scene:
        lanes = self._lanes
        return Scene(
            runs=self._taken.runs,
            ledger=self._taken.ledger,
            things=by_first((lane.row.name, thing) for lane in lanes for thing in lane.things),
            hosts={host: outcome for lane in lanes for host, outcome in lane.hosts.items()},
            item_ids={host: item_id for lane in lanes for host, item_id in lane.item_ids.items()},
            in_turn={lane.row.name for lane in lanes if lane.in_turn},
            have_ended={lane.row.name for lane in lanes if lane.tries},
            record=self._record,
        )

    def _record(self, entries: Sequence[Entry]) -> None:
        """Also called by the kinds, on their threads."""
        if entries:
            self._mailbox.post_and_wait(partial(self._taken.record, entries))
            if self._is_confirming:  # A journal that has grown since it was last read is not dropped.
                self._ledger_is_fresh = Deadline(0)


def _once_each(items: Sequence[Item]) -> list[Item]:
    """Two routes may lead to one host, and to the same process or job. The item that says the most stands."""
    alike = grouped(items, lambda item: item.key if item.via else item)
    return [max(same, key=_weight) for same in alike.values()]


def _weight(item: Item) -> tuple[bool, bool, bool]:
    return item.outcome in UNSETTLED, item.outcome is Outcome.ENDED, item.outcome is not Outcome.GONE


def _is_answered(item: Item, answered_for: Collection[ItemKey]) -> bool:
    return item.outcome is Outcome.UNKNOWN and not item.via and item.key in answered_for


def _reason_for(error: Exception) -> str:
    """Anything but the system's refusal is a bug, and gets its traceback."""
    if isinstance(error, OSError):
        return f"not checked: {text.masked(cause(error))}"
    sys.excepthook(type(error), error, error.__traceback__)
    return f"not checked: a bug in jobtrack raised {type(error).__name__}"
