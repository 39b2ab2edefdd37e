from collections.abc import Sequence

import click

from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.ledger.journal import Directories
from jobtrack.record import commands, runs


@click.command("defer", context_settings=options.TAKES_COMMAND)
@options.output
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@options.verbose
def command(output: str | None, words: Sequence[str]) -> None:
    """Have the reap run a command that undoes something.

    It runs in this directory, after the run's processes are gone. Of several, the last one runs first.

    \b
    Example:
      jobtrack defer -- kubectl delete namespace ci-8812
    """
    try:
        commands.defer(words, runs.current_journal(Directories.for_recording(output)))
    except OSError as error:
        warn(f"cannot defer the command: {cause(error)}")
