"""Colour, tables and progress through rich. Imported only on a terminal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from jobtrack.report.plain import Line
from jobtrack.results import Outcome

_STYLES: dict[Outcome | None, str] = {Outcome.REMAINS: "bold red", Outcome.UNKNOWN: "bold yellow", Outcome.GONE: "dim"}


def show_lines(lines: Iterable[Line], stream: TextIO) -> None:
    console = Console(file=stream, soft_wrap=True)
    for line in lines:
        style = "bold" if line.is_bold else _STYLES.get(line.outcome, "")
        console.print(Text(line.text, style=style))


def show_table(titles: Iterable[str], rows: Iterable[Iterable[str]], stream: TextIO) -> None:
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(file=stream, markup=False, emoji=False).print(table)  # A process title may have "[red]" in it.


@contextmanager
def progress(message: str, stream: TextIO) -> Iterator[None]:
    spinner = Console(file=stream).status(Text(message))
    with suppress(RuntimeError):  # At the user's limit on processes its thread cannot start, and it stands still.
        spinner.start()
    try:
        yield
    finally:
        spinner.stop()
