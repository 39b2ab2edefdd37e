"""Colour, tables and progress through rich. Imported only on a terminal."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jobtrack.report.plain import BarTable, Line
from jobtrack.results import Outcome

_LONGEST_BAR = 12
_STYLES: dict[Outcome | None, str] = {Outcome.REMAINS: "bold red", Outcome.UNKNOWN: "bold yellow", Outcome.GONE: "dim"}


def show_lines(lines: Iterable[Line], stream: TextIO) -> None:
    console = Console(file=stream, soft_wrap=True)
    for line in lines:
        style = "bold" if line.is_bold else _STYLES.get(line.outcome, "")
        console.print(Text(line.text, style=style))


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]], stream: TextIO) -> None:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # As Text, so that "[red]" in a process title is not markup.
    Console(file=stream).print(table)


def show_table_with_bars(content: BarTable, stream: TextIO) -> None:
    """The bars stand right of the numbers that they show."""
    place, longest = content.titles.index(content.bars_of) + 1, max(content.bars) or 1
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(content.titles):
        is_number = all(row[index].isdecimal() for row in content.rows)
        table.add_column(title, overflow="fold", justify="right" if is_number else "left")
        if index + 1 == place:
            table.add_column(width=_LONGEST_BAR)
    for row, length in zip(content.rows, content.bars, strict=True):
        cells = list(map(Text, row))
        table.add_row(*cells[:place], _bar(length, longest), *cells[place:])
    Console(file=stream).print(table)


def show_entries(content: BarTable, stream: TextIO) -> None:
    """The last column would not fit beside the others, so it gets a line of its own."""
    short_rows = content._replace(titles=content.titles[:-1], rows=[row[:-1] for row in content.rows])
    title, *lines = short_rows.lines()
    console, longest = Console(file=stream, soft_wrap=True), max(content.bars) or 1
    console.print(Text(title, style="bold"))
    for line, row, length in zip(lines, content.rows, content.bars, strict=True):
        console.print(Text(line.ljust(len(title))), _bar(length, longest))
        console.print(Text(f"  {row[-1]}", style="dim"))


def _bar(length: int, longest: int) -> Text:
    return Text("█" * math.ceil(length / longest * _LONGEST_BAR), style="red")


@contextmanager
def progress(message: str, stream: TextIO) -> Iterator[None]:
    spinner = Console(file=stream).status(Text(message))
    with suppress(RuntimeError):  # At the user's limit on processes its thread cannot start, and it stands still.
        spinner.start()
    try:
        yield
    finally:
        spinner.stop()
