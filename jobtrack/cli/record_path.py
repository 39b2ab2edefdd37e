from collections.abc import Sequence

import click

from jobtrack.cli import options
from jobtrack.cli.recording import record_each
from jobtrack.record.paths import record_path


@click.command("record-path")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@options.output
@options.verbose
def command(paths: Sequence[str], output: str | None) -> None:
    """Have the reap remove files or directories.

    Each must exist by now. It is removed only if it is still the same file, and nothing outside the run uses it.

    \b
    Example:
      jobtrack record-path scratch
    """
    record_each(paths, record_path, output)
