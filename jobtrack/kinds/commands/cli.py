"""`jobtrack defer` and `spare --deferred`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from jobtrack.base.errors import WrongCall
from jobtrack.base.log import never_raising
from jobtrack.cli import options
from jobtrack.cli.record import spare_thing
from jobtrack.kinds.commands.record import defer
from jobtrack.ledger.directories import Directories
from jobtrack.record import runs
from jobtrack.results import ItemKind

if TYPE_CHECKING:
    from jobtrack.ledger.reader import Ledger


@click.command("defer", context_settings=options.TAKES_COMMAND)
@options.output
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@options.verbose
def defer_command(output: str | None, words: Sequence[str]) -> None:
    """Have the reap run a command that undoes something.

    It runs in this directory, after the run's processes are gone. Of several, the last one runs first.

    \b
    Example:
      jobtrack defer -- kubectl delete namespace ci-8812
    """
    with never_raising("defer the command", OSError):
        defer(words, runs.current_journal(Directories.for_recording(output)))


def spare(command_id: str, ledger: "Ledger") -> str:
    command_id = command_id.strip()
    if not (owners := ledger.owners_of(ItemKind.COMMAND, command_id.__eq__)):
        raise WrongCall(f"no deferred command has the ID {command_id!r}. `jobtrack status` lists them")
    return spare_thing(ItemKind.COMMAND, command_id, owners, ledger)
