"""The history as rows of text, and as JSON."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from jobtrack.base import codec, text
from jobtrack.ledger.history import counts
from jobtrack.ledger.history.entries import Entry, Things
from jobtrack.linux.mark import short
from jobtrack.report.words import counted
from jobtrack.results import ItemKind, Outcome

_MOST_THINGS_NAMED = 4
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


class Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    # For each row, the length of its bar, and the title of the column that it stands for.
    bars: Sequence[int]
    bars_of: str

    def lines(self) -> list[str]:
        rows = [self.titles, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def ranking(by: str, ranks: Sequence[tuple[str, Counter[str]]]) -> Table:
    """The columns that only some set-ups fill are left out where they are empty."""
    unused = {name for name in (counts.UNCLEAR, counts.GPUS_OBSERVED) if not any(found[name] for _, found in ranks)}
    shown = [name for name in _TITLES if name not in unused]
    rows = [
        [text.inert(name) or _NO_NAME[by], *(str(found[column]) for column in shown), str(_unresolved(found))]
        for name, found in ranks
    ]
    titles = [by, *(_TITLES[name] for name in shown), "unresolved"]
    has_only_unclear = counts.UNCLEAR in shown and not any(found[counts.LEAKS] for _, found in ranks)
    bars_of = counts.UNCLEAR if has_only_unclear else counts.LEAKS
    return Table(titles, rows, [found[bars_of] for _, found in ranks], _TITLES[bars_of])


def _unresolved(found: Counter[str]) -> int:
    return found[counts.REMAINS] + found[counts.UNKNOWN]


def listing(entries: Sequence[Entry]) -> Table:
    titles = ["time", "run", "project", "job", "branch", "host", "ending", "leaks", "found"]
    leaks = [_counts_of(entry)[counts.LEAKS] for entry in entries]
    return Table(titles, list(map(_row, entries, leaks)), leaks, "leaks")


def _row(entry: Entry, leaks: int) -> list[str]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time))
    job = " ".join(filter(None, (entry.job, entry.job_name)))
    cells = [when, short(entry.run), entry.project, job, entry.branch, entry.host, entry.ending.replace("_", " ")]
    return [text.inert(cell) or "-" for cell in (*cells, str(leaks), _found(entry))]


def _found(entry: Entry) -> str:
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


def _counts_of(entry: Entry) -> Counter[str]:
    found: Counter[str] = Counter()
    for things in entry.things:
        found[counts.counted_as(things, entry) or things.outcome] += things.number
    return found


def entry_as_json(entry: Entry) -> dict[str, Any]:
    found = _counts_of(entry)
    tests = list(dict.fromkeys(things.test for things in entry.things if things.test))
    return {**codec.encode(entry), "tests": tests, **{name: found[name] for name in counts.ALL if name != counts.RUNS}}


def rank_as_json(by: str, name: str, found: Counter[str]) -> dict[str, Any]:
    return {by: name} | {column: found[column] for column in counts.ALL} | {"unresolved": _unresolved(found)}
