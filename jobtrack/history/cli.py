"""`jobtrack history`: the history as rows of text, and as JSON."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from jobtrack.base import clock, codec, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.history import counts
from jobtrack.history.expiry import KEPT_FOR
from jobtrack.history.reading import GROUPINGS, Histories
from jobtrack.history.store import HistoryEntry, Things
from jobtrack.linux.mark import short
from jobtrack.report import as_json
from jobtrack.report.plain import BarTable
from jobtrack.report.words import counted
from jobtrack.results import ItemKind, Outcome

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


def _ranking_table(by: str, ranks: Sequence[tuple[str, Counter[str]]]) -> BarTable:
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
    return BarTable(titles, rows, [found[bars_of] for _, found in ranks], _TITLES[bars_of])


def _unresolved(found: Counter[str]) -> int:
    return found[counts.REMAINS] + found[counts.UNKNOWN]


def _entries_table(entries: Sequence[HistoryEntry]) -> BarTable:
    titles = ["time", "run", "project", "job", "branch", "host", "ending", "leaks", "found"]
    leaks = [_counts_of(entry)[counts.LEAKS] for entry in entries]
    return BarTable(titles, list(map(_row, entries, leaks)), leaks, "leaks")


def _row(entry: HistoryEntry, leaks: int) -> list[str]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time))
    job = " ".join(filter(None, (entry.job, entry.job_name)))
    cells = [when, short(entry.run), entry.project, job, entry.branch, entry.host, entry.ending.replace("_", " ")]
    return [text.inert(cell) or "-" for cell in (*cells, str(leaks), _found(entry))]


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


def _counts_of(entry: HistoryEntry) -> Counter[str]:
    found: Counter[str] = Counter()
    for things in entry.things:
        found[counts.counted_as(things, entry) or things.outcome] += things.number
    return found


def _entry_as_json(entry: HistoryEntry) -> dict[str, Any]:
    found = _counts_of(entry)
    tests = list(dict.fromkeys(things.test for things in entry.things if things.test))
    return {**codec.encode(entry), "tests": tests, **{name: found[name] for name in counts.ALL if name != counts.RUNS}}


def _rank_as_json(by: str, name: str, found: Counter[str]) -> dict[str, Any]:
    return {by: name} | {column: found[column] for column in counts.ALL} | {"unresolved": _unresolved(found)}


@click.command("history")
@click.option("--since", type=options.Duration(), help="Only this far back, such as 7d. Default: all 90 days.")
@click.option("--by", type=click.Choice(list(GROUPINGS)), help="Rank these by their leaks.")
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
    histories = Histories(Deadline(deadline), all_users=all_users)
    oldest = clock.now() - (KEPT_FOR if since is None else min(since, KEPT_FOR))
    try:
        if prometheus:
            from jobtrack.history import metrics

            print(metrics.render(histories).decode(), end="")
        elif json:
            _print_json(histories, by, oldest)
        else:
            _print_table(histories, by, oldest)
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`.
        return 0
    for message in (*histories.notes, *histories.problems):
        warn(message)
    return 3 if histories.problems else 0


def _print_json(histories: Histories, by: str | None, oldest: float) -> None:
    if by:
        fields = {"groups": [_rank_as_json(by, *rank) for rank in histories.ranking(by, oldest)]}
    else:
        fields = {"entries": list(map(_entry_as_json, histories.entries(oldest)))}
    result = "unknown" if histories.problems else "ok"
    print(as_json.render(result, **fields, notes=[*histories.notes, *histories.problems]))


def _print_table(histories: Histories, by: str | None, oldest: float) -> None:
    most = _MOST_ROWS_ON_A_TERMINAL if sys.stdout.isatty() else sys.maxsize
    if by:
        ranks = histories.ranking(by, oldest)
        table, left_out = _ranking_table(by, ranks[:most]), len(ranks[most:])
    else:
        entries = histories.entries(oldest)
        table, left_out = _entries_table(entries[-most:]), len(entries[:-most])
    if not table.rows:
        print("The history has nothing for this time.")
    elif sys.stdout.isatty():
        from jobtrack.report import terminal

        show = terminal.show_table_with_bars if by else terminal.show_entries
        show(table, sys.stdout)
    else:
        print(*table.lines(), sep="\n")
    if left_out:
        print(f"{left_out} more are not shown on a terminal. To see all, add `| less -S`.")
