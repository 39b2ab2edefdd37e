import sys

import click

from jobtrack.base import clock, settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.explain.history import GROUPINGS, Histories
from jobtrack.ledger.history.expiry import KEPT_FOR
from jobtrack.report import as_json, history
from jobtrack.report.history import Table

_MOST_ROWS_ON_A_TERMINAL = 100


@click.command("history")
@click.option("--since", type=options.Duration(), help="Only this far back, such as 7d. Default: all 90 days.")
@click.option("--by", type=click.Choice(list(GROUPINGS)), help="Rank these by their leaks.")
@options.all_users
@click.option("--prometheus", is_flag=True, help="Print metrics for node_exporter's textfile collector.")
@options.of(settings.DEADLINE)
@options.of(settings.JSON)
@options.verbose
def command(since: float | None, by: str | None, all_users: bool, prometheus: bool, deadline: float, json: bool) -> int:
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
            from jobtrack.explain import metrics

            print(metrics.render(histories).decode(), end="")
        elif by:
            _print_ranking(histories, by, oldest, json=json)
        else:
            _print_entries(histories, oldest, json=json)
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`.
        return 0
    for message in (*histories.notes, *histories.problems):
        warn(message)
    return 3 if histories.problems else 0


def _print_ranking(histories: Histories, by: str, oldest: float, *, json: bool) -> None:
    ranks = histories.ranking(by, oldest)
    if json:
        _print_json(histories, groups=[history.rank_as_json(by, *rank) for rank in ranks])
    else:
        shown = ranks[:_MOST_ROWS_ON_A_TERMINAL] if sys.stdout.isatty() else ranks
        _print_table(history.ranking(by, shown), len(ranks) - len(shown))


def _print_entries(histories: Histories, oldest: float, *, json: bool) -> None:
    entries = histories.entries(oldest)
    if json:
        _print_json(histories, entries=list(map(history.entry_as_json, entries)))
    else:
        shown = entries[-_MOST_ROWS_ON_A_TERMINAL:] if sys.stdout.isatty() else entries
        _print_table(history.listing(shown), len(entries) - len(shown), are_entries=True)


def _print_json(histories: Histories, **fields: object) -> None:
    result = "unknown" if histories.problems else "ok"
    print(as_json.render(result, **fields, notes=[*histories.notes, *histories.problems]))


def _print_table(table: Table, left_out: int, *, are_entries: bool = False) -> None:
    if not table.rows:
        print("The history has nothing for this time.")
    elif sys.stdout.isatty():
        from jobtrack.report import terminal

        show = terminal.show_entries if are_entries else terminal.show_table_with_bars
        show(table, sys.stdout)
    else:
        print(*table.lines(), sep="\n")
    if left_out:
        print(f"{left_out} more are not shown on a terminal. To see all, add `| less -S`.")
