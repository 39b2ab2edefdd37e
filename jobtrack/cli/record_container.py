from collections.abc import Sequence

import click

from jobtrack.cli import options
from jobtrack.cli.recording import record_each
from jobtrack.record.containers import record_container


@click.command("record-container")
@click.argument("given", metavar="ID...", nargs=-1, required=True)
@options.output
@options.verbose
def command(given: Sequence[str], output: str | None) -> None:
    """Have the reap stop and remove containers.

    Give each by its name or its ID.

    \b
    Example:
      jobtrack record-container "$(docker run -d postgres)"
    """
    record_each((reference for word in given for reference in word.split() or [""]), record_container, output)
