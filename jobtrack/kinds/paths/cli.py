"""`jobtrack record-path` and `spare --path`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from jobtrack.base.errors import WrongCall
from jobtrack.cli import options
from jobtrack.cli.record import record_each, spare_thing
from jobtrack.kinds.paths.record import record_path, resolved_path
from jobtrack.linux import mark, open_files, procfs
from jobtrack.linux.mounts import are_nested, is_within
from jobtrack.linux.open_files import SHM
from jobtrack.results import ItemKind

if TYPE_CHECKING:
    from jobtrack.ledger.reader import Ledger
    from jobtrack.ledger.run import Run


@click.command("record-path")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@options.output
@options.verbose
def record_path_command(paths: Sequence[str], output: str | None) -> None:
    """Have the reap remove files or directories.

    Each must exist by now. It is removed only if it is still the same file, and nothing outside the run uses it.

    \b
    Example:
      jobtrack record-path scratch
    """
    record_each(paths, record_path, output)


def spare(given: str, ledger: "Ledger") -> str:
    path = resolved_path(given)
    owners = ledger.owners_of(ItemKind.PATH, lambda recorded: are_nested(path, recorded))
    is_segment = is_within(path, os.path.realpath(SHM))  # A reap removes those without a record.
    if not given or not (owners or is_segment):
        raise WrongCall(f"no run has recorded {given!r}, or a path in it or above it")
    return spare_thing(ItemKind.PATH, path, [*owners, *(_runs_that_hold(path, ledger) if is_segment else ())], ledger)


def _runs_that_hold(segment: str, ledger: "Ledger") -> "list[Run]":
    try:
        info = os.stat(segment)
    except OSError:
        return []
    key = info.st_dev, info.st_ino
    holders = (process for process in procfs.everyone() if key in open_files.of(process, with_segments=True).segments)
    marks = {mark.read(holder.pid)[1] for holder in holders}
    return [run for run in ledger.runs.values() if run.id in marks]
