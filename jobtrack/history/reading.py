"""`jobtrack history`: reads the histories in reach, and lists or ranks their entries."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.history import counts, store
from jobtrack.history.store import HistoryEntry, Things
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import state_dir
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import users

GROUPINGS: dict[str, Callable[[HistoryEntry, Things], str]] = {
    "project": lambda entry, things: entry.project,
    "test": lambda entry, things: things.test,
    "host": lambda entry, things: entry.host,
}
_ORDER = (counts.LEAKS, counts.REMAINS, counts.UNCLEAR, counts.UNKNOWN, counts.INTERRUPTED, counts.RUNS)
_NO_THINGS = Things("", "", "", "", 0, (), (), 0)


class Histories:
    """This user's, or for root those of all users. Each is read by a helper that has only its user's rights."""

    def __init__(self, deadline: Deadline, *, all_users: bool) -> None:
        self._deadline = deadline
        # Damaged lines, and the places that may have entries which were not read.
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._places = [StateDir(users.current(), state_dir())]
        if all_users:
            # Not those that only a living process gives away: their counts would come and go.
            self._places, problems = state_dirs.find(deadline, by_processes=False)
            self.problems += [f"{problem.id} {problem.detail}" for problem in problems]

    def read_each(self, work: Callable[[store.Reader], Any]) -> list[Any]:
        results = []
        for place in self._places:
            try:
                helper = Helper(partial(_read, place, work), unsafe=True)
                result, notes, problems = helper.result(self._deadline.within(self._deadline.left / 2))
            except HelperFailed as error:
                self.problems.append(f"{store.folder_in(place.path)} cannot be read: {error}")
            else:
                results.append(result)
                self.notes += notes
                self.problems += problems
        return results

    def entries(self, since: float) -> list[HistoryEntry]:
        """The oldest first."""
        each = self.read_each(lambda reader: list(reader.entries_since(since)))
        return sorted((entry for found in each for entry in found), key=lambda entry: entry.time)

    def ranking(self, by: str, since: float) -> list[tuple[str, Counter[str]]]:
        """Each name with its counts. Those that leak most come first."""
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for found in self.read_each(lambda reader: _count(reader.entries_since(since), by)):
            for name, its_counts in found.items():
                groups[name].update(its_counts)
        return sorted(groups.items(), key=_place_in_ranking)


def _place_in_ranking(group: tuple[str, Counter[str]]) -> tuple[list[int], str]:
    name, its_counts = group
    return [-its_counts[column] for column in _ORDER], name


def _read(place: StateDir, work: Callable[[store.Reader], Any]) -> tuple[Any, list[str], list[str]]:
    users.become(place.user)
    reader = store.Reader(place.path)
    return work(reader), reader.notes, sorted(reader.problems)


def _count(entries: Iterator[HistoryEntry], by: str) -> dict[str, dict[str, int]]:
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
