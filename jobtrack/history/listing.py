"""The history as text: a list of entries, a ranking, or some entries in full."""

import math
import sys
import time
from collections.abc import Iterator, Sequence

from jobtrack.base import text
from jobtrack.base.groups import grouped
from jobtrack.history import counts
from jobtrack.history.counts import Rank
from jobtrack.history.store import HistoryEntry, Things
from jobtrack.linux.mark import short
from jobtrack.report.words import counted, of_kind, ports, without_repeats
from jobtrack.results import ItemKind, Outcome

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
NO_NAME = {"project": counts.NO_PROJECT, "test": "(no test)", "host": "(no host)"}
_CAUSES = {counts.LEAKS: "leak", counts.INTERRUPTED: "interrupted", counts.UNCLEAR: "unclear"}
_VERBS: dict[str, str] = {Outcome.PLANNED: "would end", Outcome.REMAINS: "REMAINS:", Outcome.UNKNOWN: "UNKNOWN:"}


def show(entries: Sequence[HistoryEntry], by: str | None, *, is_chosen: bool) -> None:
    rows = _ranking_rows(by, counts.ranking(entries, by)) if by else list(map(_entry_row, entries))
    if is_chosen and not entries:
        print("The history has no such project or run for this time. `jobtrack history` lists what it has.")
    elif is_chosen and not by:
        _print_in_full(entries)
    elif not rows:
        print("The history has nothing for this time.")
    elif sys.stdout.isatty():
        _show_on_terminal(rows[:_MOST_ROWS_ON_A_TERMINAL] if by else rows[-_MOST_ROWS_ON_A_TERMINAL:])
        if left_out := len(rows[_MOST_ROWS_ON_A_TERMINAL:]):
            print(f"{left_out} more are not shown on a terminal. To see all, add `| less -S`.")
    else:
        print(*(line if by else "\n".join(text.folded(line)) for line in _aligned(rows)), sep="\n")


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
            print(line, *text.folded(f"  {things}"), sep="\n")
    else:
        terminal.show_table(rows[0].keys(), (row.values() for row in rows), sys.stdout)


def _aligned(rows: Sequence[_Row]) -> list[str]:
    """The first line has the titles."""
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def _ranking_rows(by: str, ranks: Sequence[Rank]) -> list[_Row]:
    """The columns that only some set-ups fill are left out where they are empty."""
    unused = {name for name in (counts.UNCLEAR, counts.GPUS_OBSERVED) if not any(found[name] for _, found in ranks)}
    rows = []
    for names, found in ranks:
        row = {by: text.inert(names[0]) or NO_NAME[by]}
        row |= {title: str(found[column]) for column, title in _TITLES.items() if column not in unused}
        row["unresolved"] = str(counts.unresolved(found))
        rows.append((row | {"project": text.inert(names[1]) or counts.NO_PROJECT}) if by == "test" else row)
    return rows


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
    ordered = sorted(entry.things, key=lambda things: (not counts.is_unresolved(things), not things.test, things.test))
    named = ordered[:_MOST_THINGS_NAMED]
    tests = without_repeats(things.test for things in named)
    parts = [_in_words(things) + (test and f" from {test}") for things, test in zip(named, tests, strict=True)]
    if more := sum(things.number for things in ordered[_MOST_THINGS_NAMED:]):
        parts.append(f"and {more} more")
    return "; ".join(parts) or "nothing"


def _in_words(things: Things) -> str:
    verb = _VERBS.get(things.outcome, things.outcome)
    if things.kind == ItemKind.GPU:
        verb = {Outcome.ENDED.value: "freed", Outcome.PLANNED.value: "would free"}.get(things.outcome, verb)
        words = [verb, f"GPU {', '.join(things.gpus)}", f"({text.size(things.memory)})" if things.memory else ""]
    else:
        words = [verb, counted(things.number, of_kind(things.kind).noun), things.name and f"({things.name})"]
    return " ".join(filter(None, words))


def _in_full(entry: HistoryEntry) -> Iterator[str]:
    """For the team whose run it was."""
    row = _entry_row(entry)
    job = (entry.project, entry.job and f"job {row['job']}", entry.branch)
    yield text.columns(row["time"], entry.run and f"run {row['run']}", *job, f"on {entry.host}", row["ending"])
    if entry.url:
        yield f"  {entry.url}"
    for test, its in grouped(entry.things, lambda things: things.test).items():
        yield f"  {test or 'no known test'}:"
        for things in its:
            gpus = f"GPU {', '.join(things.gpus)}" if things.gpus and things.kind != ItemKind.GPU else ""
            cause = "" if things.outcome == Outcome.UNKNOWN else _CAUSES[counts.cause_of(things, entry)]
            yield f"    {text.columns(cause, _in_words(things), ports(things.ports), gpus)}"


def _print_in_full(entries: Sequence[HistoryEntry]) -> None:
    with_things = [entry for entry in entries if entry.things]
    for entry in with_things:
        print(*map(text.inert, _in_full(entry)), sep="\n", end="\n\n")
    runs = {entry.run for entry in entries}
    print(f"{len({entry.run for entry in with_things})} of {counted(len(runs), 'run')} left something.")
