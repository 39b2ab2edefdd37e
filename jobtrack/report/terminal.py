"""Colour, tables and progress through rich. Imported only on a terminal."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.table import Column, Table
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


def show_table(columns: Sequence[str | Column], rows: Iterable[Sequence[str | Text]], stream: TextIO) -> None:
    folding = (Column(one, overflow="fold") if isinstance(one, str) else one for one in columns)
    table = Table(*folding, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(file=stream, markup=False, emoji=False).print(table)  # A process title may have "[red]" in it.


def show_table_with_bars(content: BarTable, stream: TextIO) -> None:
    """The bars stand right of the numbers that they show."""
    place, longest = content.titles.index(content.bars_of) + 1, max(content.bars) or 1
    columns = [
        Column(title, overflow="fold", justify="right" if all(map(str.isdecimal, cells)) else "left")
        for title, *cells in zip(content.titles, *content.rows, strict=True)
    ]
    columns.insert(place, Column(width=_LONGEST_BAR))
    with_bars = zip(content.rows, content.bars, strict=True)
    show_table(columns, ([*row[:place], _bar(length, longest), *row[place:]] for row, length in with_bars), stream)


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
