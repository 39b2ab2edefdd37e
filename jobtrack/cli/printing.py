"""Where a command's report goes."""

import contextlib
import os
import sys
from collections.abc import Iterator

from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.cli import streams
from jobtrack.report import logs, shown
from jobtrack.results import Report


def show(report: Report, deadline: Deadline, *, json: bool, status: bool = False) -> None:
    """A log that nobody reads any more changes no exit code, and stops no clean-up."""
    if not report.dry_run:
        logs.add_step_summary(report)
    try:
        with streams.waiting_until(deadline.within(deadline.left, at_least=streams.SHORTEST_WAIT)):
            _print(report, json=json, status=status)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if not isinstance(error, BrokenPipeError):
            warn(f"cannot print the report: {cause(error)}")


def _print(report: Report, *, json: bool, status: bool) -> None:
    if json:
        from jobtrack.report import as_json

        print(as_json.of_report(shown.as_data(report)), flush=True)
    else:
        logs.show(report, sys.stdout, status=status)


@contextlib.contextmanager
def progress(message: str) -> Iterator[None]:
    if sys.stderr.isatty():
        from jobtrack.report import terminal

        with terminal.progress(message, sys.stderr):
            yield
    else:
        yield
