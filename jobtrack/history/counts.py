"""What the entries of a history add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack.base.groups import grouped
from jobtrack.history.store import HistoryEntry, Things
from jobtrack.results import INTERRUPTIONS, ItemKind, Outcome, RunEnd

RUNS, LEAKS, INTERRUPTED, UNCLEAR = "runs", "leaks", "interrupted", "unclear"
GPUS_FREED, GPUS_OBSERVED = "gpus_freed", "gpus_observed"
REMAINS, UNKNOWN = Outcome.REMAINS.value, Outcome.UNKNOWN.value
_GROWING = (RUNS, LEAKS, INTERRUPTED, UNCLEAR, GPUS_FREED, GPUS_OBSERVED)
# The last two fall when a later reap settles the run.
ALL = (*_GROWING, REMAINS, UNKNOWN)
# The Slurm jobs among the unknown things.
UNKNOWN_JOBS = "unknown_jobs"
# A project, a host, or a test and its project.
Names = tuple[str, ...]
Rank = tuple[Names, Counter[str]]
# Bounds the number of time series. The projects that come after these are counted together.
MOST_PROJECTS = 500
OTHER_PROJECTS = "(other)"
NO_PROJECT = "(no project)"

_ORDER = (LEAKS, REMAINS, UNCLEAR, UNKNOWN, INTERRUPTED, RUNS)
_FOUND = (Outcome.ENDED.value, Outcome.REQUESTED.value, Outcome.PLANNED.value)
_BY_ENDING: dict[str, str] = {RunEnd.EXITED.value: LEAKS} | {ending.value: INTERRUPTED for ending in INTERRUPTIONS}


def _counted_as(things: Things, entry: HistoryEntry) -> str:
    """What is unresolved goes by its outcome. It adds to a growing count only once it has been ended, and thus once."""
    if things.outcome not in _FOUND:
        return things.outcome
    if things.kind == ItemKind.GPU:
        return GPUS_FREED if things.outcome == Outcome.ENDED else GPUS_OBSERVED
    return things.outcome if entry.counted_before else cause_of(things, entry)


def cause_of(things: Things, entry: HistoryEntry) -> str:
    """Why they were there: LEAKS, INTERRUPTED or UNCLEAR."""
    return LEAKS if things.outlived_test else _BY_ENDING.get(entry.ending, UNCLEAR)


def is_unresolved(things: Things) -> bool:
    return things.outcome in (REMAINS, UNKNOWN)


def unresolved(found: Counter[str]) -> int:
    return found[REMAINS] + found[UNKNOWN]


def of_things(*entries: HistoryEntry) -> Counter[str]:
    counts: Counter[str] = Counter()
    for entry in entries:
        for things in entry.things:
            counts[_counted_as(things, entry)] += things.number
    return counts


def ranking(entries: Sequence[HistoryEntry], by: str) -> list[Rank]:
    """Each project, test or host with its counts. Those that leak most come first."""
    latest = {entry.run: entry for entry in sorted(entries, key=lambda entry: (entry.number, entry.time))}
    groups: dict[Names, Counter[str]] = defaultdict(Counter)
    runs: dict[Names, set[str]] = defaultdict(set)
    for entry in entries:
        if by != "test":  # A clean run names no tests.
            runs[(getattr(entry, by),)].add(entry.run)
        # Only the latest reap of a run says what is open. One that only observed has failed at nothing.
        says_what_is_open = entry.run and latest[entry.run] is entry and not entry.observed
        for things in entry.things:
            names = (things.test, entry.project) if by == "test" else (getattr(entry, by),)
            runs[names].add(entry.run)
            if says_what_is_open or not is_unresolved(things):
                groups[names][_counted_as(things, entry)] += things.number
            if says_what_is_open and (things.kind, things.outcome) == (ItemKind.JOB, UNKNOWN):
                groups[names][UNKNOWN_JOBS] += things.number
    for group, ids in runs.items():
        groups[group][RUNS] = len(ids - {""})
    return sorted(groups.items(), key=_place_in_ranking)


def _place_in_ranking(rank: Rank) -> tuple[list[int], Names]:
    names, counts = rank
    return [-counts[column] for column in _ORDER], names


class _NamedNumber(NamedTuple):
    name: str
    number: int


class Total(NamedTuple):
    """The growing counts of a project, as the file of the totals has them."""

    project: str
    # The time of its first entry, which decides whether it keeps a name of its own.
    since: float
    counts: tuple[_NamedNumber, ...]


def totals_of(entries: Iterable[HistoryEntry]) -> Iterator[Total]:
    for project, its in grouped(entries, lambda entry: entry.project).items():
        counts = of_things(*its)
        # Two reaps at once may both be the first.
        counts[RUNS] = len({entry.run for entry in its if entry.run and entry.number == 1})
        growing = tuple(_NamedNumber(name, counts[name]) for name in _GROWING)
        yield Total(project, min(entry.time for entry in its), growing)


def added_up(totals: Iterable[Total]) -> Iterator[Total]:
    """One for each of the first projects, and one for all others. More totals never make a count smaller."""
    oldest_first = sorted(totals, key=lambda total: (total.since, total.project))
    projects = dict.fromkeys(total.project for total in oldest_first if total.project != OTHER_PROJECTS)
    named = set(list(projects)[:MOST_PROJECTS])
    groups = grouped(oldest_first, lambda total: total.project if total.project in named else OTHER_PROJECTS)
    for project, its in groups.items():
        counts: Counter[str] = sum((Counter(dict(total.counts)) for total in its), Counter())
        yield Total(project, its[0].since, tuple(map(_NamedNumber._make, counts.items())))
