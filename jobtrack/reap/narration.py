"""What --verbose says of a reap: what each look decides, and what became of each thing."""

from collections.abc import Iterable

from jobtrack.base import log, text
from jobtrack.kinds.interface import Scene, State, Thing
from jobtrack.linux.mark import short
from jobtrack.results import Item


class Looks:
    """Of one kind. A thing is mentioned again only when the decision on it has changed."""

    def __init__(self, kind: str, *, dry_run: bool) -> None:
        self._dry_run = dry_run
        self._kind = kind
        self._said: set[str] = set()

    def tell(self, things: Iterable[Thing], scene: Scene) -> None:
        if not log.is_verbose():
            return
        decisions = (
            (thing.item, _outcome(thing.item) if self._dry_run else _decision(thing, scene)) for thing in things
        )
        lines = dict.fromkeys(f"{self._kind}: {_title(item)}: {decision}" for item, decision in decisions)
        for line in lines:
            if line not in self._said:
                log.trace(line)
        self._said = set(lines)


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
