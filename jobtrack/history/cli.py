"""`jobtrack history`: the history as rows of text, and as JSON."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import click

from jobtrack.base import clock, codec, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.history import counts, store
from jobtrack.history.expiry import KEPT_FOR
from jobtrack.history.store import HistoryEntry, Things
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import state_dir
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import users
from jobtrack.linux.mark import short
from jobtrack.report import logs
from jobtrack.report.words import counted
from jobtrack.results import ItemKind, Outcome

T = TypeVar("T")
# Its cells, by their titles.
_Row = dict[str, str]
_LONGEST_BAR = 12
_MOST_THINGS_NAMED = 4
_MOST_ROWS_ON_A_TERMINAL = 100
_TITLES = {
    counts.RUNS: "runs",
    counts.LEAKS: "leaks",
    counts.INTERRUPTED: "interrupted",
    counts.UNCLEAR: "unclear",
    counts.GPUS_FREED: "GPUs freed",
    counts.GPUS_OBSERVED: "GPUs held",
}
_NO_NAME = {"project": counts.NO_PROJECT, "test": "(no test)", "host": "(no host)"}
_VERBS: dict[str, str] = {Outcome.PLANNED: "would end", Outcome.REMAINS: "REMAINS:", Outcome.UNKNOWN: "UNKNOWN:"}


class _Histories:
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

    def read_each(self, work: Callable[[store.Reader], T]) -> list[T]:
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
        each = self.read_each(lambda reader: reader.entries_since(since))
        return sorted((entry for found in each for entry in found), key=lambda entry: entry.time)


def _read(place: StateDir, work: Callable[[store.Reader], T]) -> tuple[T, list[str], list[str]]:
    users.become(place.user)
    reader = store.Reader(place.path)
    return work(reader), reader.notes, sorted(reader.problems)


def _ranking_rows(by: str, ranks: Sequence[tuple[str, Counter[str]]]) -> list[_Row]:
    """The columns that only some set-ups fill are left out where they are empty."""
    unused = {name for name in (counts.UNCLEAR, counts.GPUS_OBSERVED) if not any(found[name] for _, found in ranks)}
    return [
        {
            by: text.inert(name) or _NO_NAME[by],
            **{title: str(found[column]) for column, title in _TITLES.items() if column not in unused},
            "unresolved": str(_unresolved(found)),
        }
        for name, found in ranks
    ]


def _unresolved(found: Counter[str]) -> int:
    return found[counts.REMAINS] + found[counts.UNKNOWN]


def _entry_row(entry: HistoryEntry) -> _Row:
    row = {
        "time": time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time)),
        "run": short(entry.run),
        "project": entry.project,
        "job": " ".join(filter(None, (entry.job, entry.job_name))),
        "branch": entry.branch,
        "host": entry.host,
        "ending": entry.ending.replace("_", " "),
        "leaks": str(counts.of_things(entry)[counts.LEAKS]),
        "found": _found(entry),
    }
    return {title: text.inert(cell) or "-" for title, cell in row.items()}


def _found(entry: HistoryEntry) -> str:
    """What needs attention comes first, then what names a test."""
    ordered = sorted(entry.things, key=lambda things: (not counts.is_unresolved(things), not things.test))
    parts = list(map(_in_words, ordered[:_MOST_THINGS_NAMED]))
    if more := sum(things.number for things in ordered[_MOST_THINGS_NAMED:]):
        parts.append(f"and {more} more")
    return "; ".join(parts) or "nothing"


def _in_words(things: Things) -> str:
    verb, test = _VERBS.get(things.outcome, things.outcome), things.test and f"from {things.test}"
    if things.kind == ItemKind.GPU:
        verb = {Outcome.ENDED.value: "freed", Outcome.PLANNED.value: "would free"}.get(things.outcome, verb)
        words = [verb, f"GPU {', '.join(things.gpus)}", f"({text.size(things.memory)})" if things.memory else "", test]
    else:
        words = [verb, counted(things.number, things.kind), things.name and f"({things.name})", test]
    return " ".join(filter(None, words))


def _entry_as_json(entry: HistoryEntry) -> dict[str, Any]:
    found = counts.of_things(entry)
    tests = list(dict.fromkeys(things.test for things in entry.things if things.test))
    return {**codec.encode(entry), "tests": tests, **{name: found[name] for name in counts.ALL if name != counts.RUNS}}


def _rank_as_json(by: str, name: str, found: Counter[str]) -> dict[str, Any]:
    return {by: name} | {column: found[column] for column in counts.ALL} | {"unresolved": _unresolved(found)}


@click.command("history")
@click.option("--since", type=options.Duration(), help="Only this far back, such as 7d. Default: all 90 days.")
@click.option("--by", type=click.Choice(list(_NO_NAME)), help="Rank these by their leaks.")
@options.all_users
@click.option("--prometheus", is_flag=True, help="Print metrics for node_exporter's textfile collector.")
@options.of(settings.DEADLINE)
@options.of(settings.JSON)
@options.verbose
def history_command(
    since: float | None, by: str | None, all_users: bool, prometheus: bool, deadline: float, json: bool
) -> int:
    """List what earlier reaps have found, or rank who leaks.

    Exit 3: a part of the history could not be read.

    \b
    Example:
      jobtrack history --since 7d --by project
    """
    if prometheus and (by or since is not None):
        raise click.UsageError("--prometheus counts the whole history by project, so it takes no --since and no --by")
    histories = _Histories(Deadline(deadline), all_users=all_users)
    oldest = clock.now() - (KEPT_FOR if since is None else min(since, KEPT_FOR))
    try:
        if prometheus:
            from jobtrack.history import metrics

            figures = histories.read_each(metrics.figures_of)
            print(metrics.render(figures, len(histories.problems)), end="")
        elif json:
            _print_json(histories, by, oldest)
        else:
            _print_table(histories.entries(oldest), by)
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`.
        return 0
    for message in (*histories.notes, *histories.problems):
        warn(message)
    return 3 if histories.problems else 0


def _print_json(histories: _Histories, by: str | None, oldest: float) -> None:
    entries = histories.entries(oldest)
    if by:
        fields = {"groups": [_rank_as_json(by, *rank) for rank in counts.ranking(entries, by)]}
    else:
        fields = {"entries": list(map(_entry_as_json, entries))}
    result = "unknown" if histories.problems else "ok"
    print(logs.as_json(result, **fields, notes=[*histories.notes, *histories.problems]))


def _print_table(entries: Sequence[HistoryEntry], by: str | None) -> None:
    rows = _ranking_rows(by, counts.ranking(entries, by)) if by else list(map(_entry_row, entries))
    if not rows:
        print("The history has nothing for this time.")
    elif sys.stdout.isatty():
        _show_on_terminal(rows[:_MOST_ROWS_ON_A_TERMINAL] if by else rows[-_MOST_ROWS_ON_A_TERMINAL:])
        if left_out := len(rows[_MOST_ROWS_ON_A_TERMINAL:]):
            print(f"{left_out} more are not shown on a terminal. To see all, add `| less -S`.")
    else:
        print(*_aligned(rows), sep="\n")


def _show_on_terminal(rows: Sequence[_Row]) -> None:
    """The leaks get a bar. What a reap has found would not fit beside the rest, so that gets a line of its own."""
    from jobtrack.report import terminal

    most = max(int(row["leaks"]) for row in rows) or 1
    for row in rows:
        row["leaks"] += " " + "█" * math.ceil(int(row["leaks"]) / most * _LONGEST_BAR)
    if "found" in rows[0]:
        found = [row.pop("found") for row in rows]
        titles, *lines = _aligned(rows)
        print(titles)
        for line, things in zip(lines, found, strict=True):
            print(f"{line}\n  {things}")
    else:
        terminal.show_table(rows[0].keys(), (row.values() for row in rows), sys.stdout)


def _aligned(rows: Sequence[_Row]) -> list[str]:
    """The first line has the titles."""
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
