"""One kind at one place: what has become of each of its findings in one reap, and what --verbose says of that."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from jobtrack.base import log, text
from jobtrack.base.clock import Deadline
from jobtrack.ledger.run import Run
from jobtrack.linux.mark import short
from jobtrack.reap.interface import Kind, Look, Request, Scene, Summary, Thing
from jobtrack.results import Item, ItemKey, Outcome, unchecked
from jobtrack.rules import verdict
from jobtrack.rules.permission import Finding, Left, Permit, State, decide
from jobtrack.table import Row

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Lane:
    kind: Kind

    def __init__(self, row: Row, request: Request) -> None:
        self.row = row
        self.things: Sequence[Thing] = ()
        self.hosts: Mapping[tuple[str, str], Outcome] = {}
        self.item_ids: Mapping[str, str] = {}
        self.summary = Summary()
        # One of its calls is under way.
        self.is_busy = False
        # Something has happened since its last look began.
        self.is_behind = True
        self.in_turn = True
        self.may_end = not request.options.dry_run
        self.tries: Counter[ItemKey] = Counter()
        self.next_poll: Deadline | None = None
        # Why it gets no more calls.
        self.failure = ""
        self._request = request
        self._permitted: dict[ItemKey, Finding] = {}
        self._obstacles: dict[ItemKey, str] = {}
        self._pause = _FIRST_PAUSE
        self._said: Collection[str] = ()

    def take(self, look: Look, scene: Scene) -> None:
        """What had a permit before, and is not found any more, is gone."""
        found = {finding.item.key for finding in look.findings}
        vanished = [one._replace(state=State.GONE) for key, one in self._permitted.items() if key not in found]
        self.things = [self._judged(finding, scene) for finding in (*look.findings, *vanished)]
        outcomes = {thing.item.id: thing.item.outcome for thing in self.things}
        self.item_ids = look.item_ids
        self.hosts = {
            (self.row.name, host): outcome or outcomes[look.item_ids.get(host, host)]
            for host, outcome in look.hosts.items()
        }

    def _judged(self, finding: Finding, scene: Scene) -> Thing:
        key, dry_run = finding.item.key, self._request.options.dry_run
        decision = decide(finding, self._request.policy)
        of_host = scene.hosts.get(finding.inside, Outcome.UNKNOWN) if finding.inside else None
        outcome = verdict.outcome_of(finding, decision, of_host, was_tried=key in self.tries, dry_run=dry_run)
        if isinstance(decision, Left) and outcome is decision.outcome:
            item = finding.item._replace(outcome=outcome, detail=decision.detail)
            return Thing(finding, item, is_postponed=decision.is_postponed)
        detail = finding.words.get(outcome, "")
        if outcome is finding.item.outcome:  # It is still there.
            detail = self._obstacles.get(key) or finding.item.detail
        item = finding.item._replace(outcome=outcome, detail=detail)
        if finding.state is not State.THERE or not isinstance(decision, Permit):
            return Thing(finding, item, is_leaving=finding.state is State.LEAVING and not dry_run)
        if finding.may_vanish:
            self._permitted[key] = finding
        if finding.tries is not None and self.tries[key] >= finding.tries:
            return Thing(finding, item)
        if outcome is Outcome.REMAINS and not detail:
            item = item._replace(detail="time ran out", worth_retrying=True)
        return Thing(finding, item, None if dry_run else decision)

    def ending(self, things: Sequence[Thing], scene: Scene, deadline: Deadline) -> Callable[[], None]:
        """Counts a try for each. Returns the work."""
        permits = [thing.permit for thing in things if thing.permit]
        self.tries.update({thing.item.key for thing in things})
        return lambda: self._obstacles.update(self.kind.end(permits, scene, deadline) or {})

    def news_for_others(self) -> object:
        """Other kinds look again whenever this changes.

        They have to hear of guests and of hosts. They also have to hear when something has been ended, because it may
        have started one of their things in its last moments.
        """
        hosts_named = {thing.finding.inside for thing in self.things} - {None}
        unsettled = {thing.item.id for thing in self.things if thing.permit or thing.is_leaving} if self.tries else None
        return hosts_named, self.hosts, unsettled, self.in_turn, self.failure

    def tell_decisions(self, scene: Scene) -> None:
        """For --verbose. A thing is mentioned again only when the decision on it has changed."""
        lines = dict.fromkeys(f"{self.row.name}: {_title(one.item)}: {_decision(one, scene)}" for one in self.things)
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
        self.hosts = {host: outcome for host, outcome in self.hosts.items() if outcome is Outcome.GONE}

    def items(self, concerned: Sequence[Run]) -> list[Item]:
        """What it confirmed, and an unknown item for all that it did not get to. `concerned` are its runs."""
        if self.failure:
            return [*self._items_of_last_look(), *self._unknown(concerned, self.failure)]
        if self.is_behind:
            return [*self.summary.items, *self._unknown(concerned, "the reap ended before it had looked at all of it")]
        return list(self.summary.items)

    def _items_of_last_look(self) -> Iterable[Item]:
        """Several things may share one item. It keeps its outcome only if that look saw all of them settled."""
        items = {thing.item.key: thing.item for thing in self.things}
        for item in (thing.item for thing in self.things if thing.permit or thing.is_leaving):
            items[item.key] = item._replace(outcome=Outcome.UNKNOWN, detail=self.failure, worth_retrying=True)
        return items.values()

    def _unknown(self, runs: Sequence[Run], detail: str) -> list[Item]:
        problems = (unchecked(short(run.id), detail, run.id, self.row.item_kind) for run in runs)
        return [problem._replace(worth_retrying=True) for problem in problems]


def plan(row: Row, scene: Scene, request: Request) -> list[Thing]:
    """What one look of a dry run shows, with no other kind."""
    things: list[Thing] = []
    for open_kind in row.places(scene, request).values():
        lane = Lane(row, request)
        lane.take(open_kind().look(scene, request.deadline), scene)
        things += lane.things
    return things


def _decision(thing: Thing, scene: Scene) -> str:
    finding = thing.finding
    if thing.is_leaving:
        return "on its way out, or waiting for something that is"
    if not thing.permit:
        return _outcome(thing.item)
    if finding.last:
        return "to be ended after the report, since this reap runs in it"
    if finding.inside and not scene.is_due(thing):
        kind, host = finding.inside
        return f"runs inside {host} ({kind}), and is ended only once that is gone"
    awaited = [kind for kind in finding.after if kind in scene.in_turn]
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
