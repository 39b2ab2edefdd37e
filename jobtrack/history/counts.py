"""What the entries of a history add up to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jobtrack.history.store import HistoryEntry, Things
from jobtrack.results import INTERRUPTIONS, ItemKind, Outcome, RunEnd

RUNS, LEAKS, INTERRUPTED, UNCLEAR = "runs", "leaks", "interrupted", "unclear"
GPUS_FREED, GPUS_OBSERVED = "gpus_freed", "gpus_observed"
REMAINS, UNKNOWN = Outcome.REMAINS.value, Outcome.UNKNOWN.value
# The last two fall when a later reap settles the run. The others only ever grow.
ALL = (RUNS, LEAKS, INTERRUPTED, UNCLEAR, GPUS_FREED, GPUS_OBSERVED, REMAINS, UNKNOWN)
# Bounds the number of time series. The projects that come after these are counted together.
MOST_PROJECTS = 500
OTHER_PROJECTS = "(other)"
NO_PROJECT = "(no project)"

_FOUND = (Outcome.ENDED.value, Outcome.REQUESTED.value, Outcome.PLANNED.value)
_BY_ENDING: dict[str, str] = {RunEnd.EXITED.value: LEAKS} | {ending.value: INTERRUPTED for ending in INTERRUPTIONS}


def counted_as(things: Things, entry: HistoryEntry) -> str:
    """Empty for what is unresolved. That is counted here only once it has been ended, and thus only once."""
    if things.outcome not in _FOUND:
        return ""
    if things.kind == ItemKind.GPU:
        return GPUS_FREED if things.outcome == Outcome.ENDED else GPUS_OBSERVED
    return "" if entry.counted_before else _BY_ENDING.get(entry.ending, UNCLEAR)


def is_unresolved(things: Things) -> bool:
    return things.outcome in (REMAINS, UNKNOWN)


class Unresolved:
    """What the latest reap of each run has left open. One that only observed has failed at nothing."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, float]] = {}
        self._open: dict[str, HistoryEntry] = {}

    def add(self, entry: HistoryEntry) -> None:
        order = entry.number, entry.time
        if order < self._latest.get(entry.run, order):
            return
        self._latest[entry.run] = order
        self._open.pop(entry.run, None)
        if entry.run and not entry.observed and any(map(is_unresolved, entry.things)):
            self._open[entry.run] = entry

    def by(self, group_of: Callable[[HistoryEntry, Things], str]) -> dict[str, Counter[str]]:
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for entry in self._open.values():
            for things in filter(is_unresolved, entry.things):
                groups[group_of(entry, things)][things.outcome] += things.number
        return groups


class _NamedNumber(NamedTuple):
    name: str
    number: int


class Total(NamedTuple):
    """As the file of the totals has it."""

    project: str
    # The time of its first entry, which decides whether it keeps a name of its own.
    since: float
    counts: tuple[_NamedNumber, ...]


class Totals:
    """The growing counts of each project. More entries never make one of them smaller."""

    def __init__(self, known: Iterable[Total] = ()) -> None:
        self._since: dict[str, float] = {}
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._runs: set[str] = set()
        for total in known:
            self._note(total.project, total.since).update(dict(total.counts))

    def _note(self, project: str, time: float) -> Counter[str]:
        self._since[project] = min(time, self._since.get(project, time))
        return self._counts[project]

    def add(self, entry: HistoryEntry) -> None:
        counts = self._note(entry.project, entry.time)
        if entry.run and entry.number == 1 and entry.run not in self._runs:  # Two reaps at once may both be the first.
            self._runs.add(entry.run)
            counts[RUNS] += 1
        for things in entry.things:
            if name := counted_as(things, entry):
                counts[name] += things.number

    def bounded(self) -> tuple[Total, ...]:
        projects = sorted(self._since.keys() - {OTHER_PROJECTS}, key=lambda project: (self._since[project], project))
        totals = [(project, self._since[project], self._counts[project]) for project in projects[:MOST_PROJECTS]]
        if rest := [project for project in (*projects[MOST_PROJECTS:], OTHER_PROJECTS) if project in self._since]:
            totals.append((OTHER_PROJECTS, 0.0, sum((self._counts[project] for project in rest), Counter())))
        return tuple(
            Total(name, since, tuple(map(_NamedNumber._make, counts.items()))) for name, since, counts in totals
        )
