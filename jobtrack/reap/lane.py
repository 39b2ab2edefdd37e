"""One kind, how far it has got in one reap, and what --verbose says of that."""

from collections.abc import Collection, Iterable, Sequence

from jobtrack.base import log, text
from jobtrack.base.clock import Deadline
from jobtrack.ledger.run import Run
from jobtrack.linux.mark import short
from jobtrack.reap.interface import Findings, Kind, Look, Scene, State, Thing
from jobtrack.results import Item, Outcome, Problem
from jobtrack.table import Row

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Lane:
    kind: Kind

    def __init__(self, row: Row, *, may_end: bool) -> None:
        self.row = row
        self.look = Look()
        self.findings = Findings()
        # One of its calls is under way.
        self.is_busy = False
        # Something has happened since its last look began.
        self.is_behind = True
        self.in_turn = True
        self.may_end = may_end
        self.has_ended = False
        self.next_poll: Deadline | None = None
        # Why it gets no more calls.
        self.failure = ""
        self._pause = _FIRST_PAUSE
        self._said: Collection[str] = ()

    def news_for_others(self) -> object:
        """Other kinds look again whenever this changes.

        They have to hear of guests and of hosts. They also have to hear when something has been ended, because it may
        have started one of their things in its last moments.
        """
        things = self.look.things
        hosts_named = {thing.inside for thing in things if thing.inside}
        unsettled = {thing.item.id for thing in things if thing.state is not State.SETTLED} if self.has_ended else None
        return hosts_named, self.look.hosts, unsettled, self.in_turn, self.failure

    def tell_decisions(self, scene: Scene, *, dry_run: bool) -> None:
        """For --verbose. A thing is mentioned again only when the decision on it has changed."""
        lines = dict.fromkeys(
            f"{self.row.name}: {_title(thing.item)}: {_outcome(thing.item) if dry_run else _decision(thing, scene)}"
            for thing in self.look.things
        )
        for line in lines:
            if line not in self._said:
                log.trace(line)
        self._said = lines

    def poll_later(self, deadline: Deadline) -> None:
        """Ever more slowly, and for the last time at the deadline."""
        if not deadline.over:
            self.next_poll = deadline.within(self._pause)
            self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)

    def fail(self, reason: str) -> None:
        log.trace(f"{self.row.name}: given up: {reason}")
        self.failure = reason
        self.is_busy = self.is_behind = self.in_turn = False
        self.next_poll = None
        gone = {host: outcome for host, outcome in self.look.hosts.items() if outcome is Outcome.GONE}
        self.look = self.look._replace(hosts=gone)

    def items(self, concerned: Sequence[Run]) -> list[Item]:
        """What it confirmed, and an unknown item for all that it did not get to. `concerned` are its runs."""
        if self.failure:
            return [*self._items_of_last_look(), *self._unknown(concerned, self.failure)]
        if self.is_behind:
            return [*self.findings.items, *self._unknown(concerned, "the reap ended before it had looked at all of it")]
        return list(self.findings.items)

    def _items_of_last_look(self) -> Iterable[Item]:
        """Several things may share one item. It keeps its outcome only if that look saw all of them settled."""
        items = {thing.item: thing.item for thing in self.look.things}
        for thing in self.look.things:
            if thing.state is not State.SETTLED:
                items[thing.item] = thing.item._replace(
                    outcome=Outcome.UNKNOWN, detail=self.failure, worth_retrying=True
                )
        return items.values()

    def _unknown(self, runs: Sequence[Run], detail: str) -> list[Item]:
        problems = (Problem(short(run.id), detail, run.id, self.row.item_kind, worth_retrying=True) for run in runs)
        return [problem.as_item() for problem in problems]


def _decision(thing: Thing, scene: Scene) -> str:
    if thing.state is State.SETTLED:
        return _outcome(thing.item)
    if thing.state is State.LEAVING:
        return "on its way out, or waiting for something that is"
    if thing.last:
        return "to be ended after the report, since this reap runs in it"
    if thing.inside and not scene.is_due(thing):
        kind, host = thing.inside
        return f"runs inside {host} ({kind}), and is ended only once that is gone"
    awaited = [kind for kind in thing.after if kind in scene.in_turn]
    return f"to be ended after {' and '.join(awaited)}" if awaited else "to be ended"


def tell_results(items: Iterable[Item]) -> None:
    for item in items if log.is_verbose() else ():
        log.trace(f"result: {_title(item)}: {_outcome(item)}")


def _title(item: Item) -> str:
    run = f"run {short(item.run)}" if item.run else ""
    facts = (item.name, run, f"on {item.host}" if item.via else "", f"evidence: {item.evidence}")
    return f"{item.kind} {item.id} ({', '.join(filter(None, facts))})"


def _outcome(item: Item) -> str:
    return text.columns(item.outcome, item.detail)
