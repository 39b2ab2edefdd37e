"""`jobtrack history`: reads the histories in reach, and lists or ranks their entries."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from jobtrack.base.deadline import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.ledger import locations, state_dirs
from jobtrack.ledger.history import counts, store
from jobtrack.ledger.history.entries import Entry, Things
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import users

GROUPINGS: dict[str, Callable[[Entry, Things], str]] = {
    "project": lambda entry, things: entry.project,
    "test": lambda entry, things: things.test,
    "host": lambda entry, things: entry.host,
}
_ORDER = (counts.LEAKS, counts.REMAINS, counts.UNCLEAR, counts.UNKNOWN, counts.INTERRUPTED, counts.RUNS)
_NO_THINGS = Things("", "", "", "", 0, [], [], 0)


class Rank(NamedTuple):
    name: str
    counts: Counter[str]


class Histories:
    """This user's, or for root those of all users. Each is read by a helper that has only its user's rights."""

    def __init__(self, deadline: Deadline, *, all_users: bool) -> None:
        self._deadline = deadline
        # Damaged lines, and the places that may have entries which were not read.
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._places = [StateDir(users.current(), locations.state_dir())]
        if all_users:
            # Not those that only a living process gives away: their counts would come and go.
            self._places, problems = state_dirs.find(deadline, by_processes=False)
            self.problems += [f"{problem.where} {problem.detail}" for problem in problems]

    def read_each(self, work: Callable[[store.Reader], Any]) -> list[Any]:
        """The results may hold only what a helper can return."""
        results = []
        for place in self._places:
            try:
                helper = Helper(partial(_read, place, work), unsafe=True)
                result, notes, problems = helper.result(self._deadline.within(self._deadline.left / 2))
            except HelperFailed as error:
                self.problems.append(f"{store.folder_in(place.path)} cannot be read: {error}")
                continue
            results.append(result)
            self.notes += notes
            self.problems += problems
        return results

    def entries(self, since: float) -> list[Entry]:
        """The oldest first."""
        each = self.read_each(lambda reader: [_as_tuple(entry) for entry in reader.entries_since(since)])
        return sorted((_from_tuple(fields) for found in each for fields in found), key=lambda entry: entry.time)

    def ranking(self, by: str, since: float) -> list[Rank]:
        """Those that leak most come first."""
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for found in self.read_each(lambda reader: _count(reader.entries_since(since), by)):
            for name, its_counts in found.items():
                groups[name].update(its_counts)
        ranks = map(Rank._make, groups.items())
        return sorted(ranks, key=lambda rank: ([-rank.counts[name] for name in _ORDER], rank.name))


def _read(place: StateDir, work: Callable[[store.Reader], Any]) -> tuple[Any, list[str], list[str]]:
    users.become(place.user)
    reader = store.Reader(place.path)
    return work(reader), reader.notes, reader.problems


def _as_tuple(entry: Entry) -> tuple[Any, ...]:
    return (*entry[:-1], list(map(tuple, entry.things)))


def _from_tuple(fields: Sequence[Any]) -> Entry:
    return Entry._make((*fields[:-1], list(map(Things._make, fields[-1]))))


def _count(entries: Iterator[Entry], by: str) -> dict[str, dict[str, int]]:
    """A test counts only the runs in which it has left something: a clean run names no tests."""
    group_of = GROUPINGS[by]
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    runs: dict[str, set[str]] = defaultdict(set)
    unresolved = counts.Unresolved()
    for entry in entries:
        unresolved.add(entry)
        if by != "test":
            runs[group_of(entry, _NO_THINGS)].add(entry.run)
        for things in entry.things:
            group = group_of(entry, things)
            runs[group].add(entry.run)
            if name := counts.counted_as(things, entry):
                groups[group][name] += things.number
    for group, its_counts in unresolved.by(group_of).items():
        groups[group].update(its_counts)
    return {group: {**groups[group], counts.RUNS: len(ids - {""})} for group, ids in runs.items()}
