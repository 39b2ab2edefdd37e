"""Colour, tables and progress through rich. Imported only on a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

_STYLES = {
    "REMAINS": "bold red",
    "UNKNOWN": "bold yellow",
    "FAIL": "bold red",
    "warn": "yellow",
    "gone": "dim",
    "run": "bold",
}


def show_lines(lines: Iterable[str], stream: TextIO) -> None:
    console = Console(file=stream, soft_wrap=True)
    for line in lines:
        console.print(Text(line, style=_STYLES.get(line.lstrip().partition(" ")[0], "")))


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]], stream: TextIO) -> None:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # As Text, so that "[red]" in a process title is not markup.
    Console(file=stream).print(table)


@contextmanager
def progress(message: str, stream: TextIO) -> Iterator[None]:
    spinner = Console(file=stream).status(Text(message))
    with suppress(RuntimeError):  # At the user's limit on processes its thread cannot start, and it stands still.
        spinner.start()
    try:
        yield
    finally:
        spinner.stop()
