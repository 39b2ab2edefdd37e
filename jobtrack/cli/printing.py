"""Where a command's report goes, and what a person is told before being asked for a yes."""

import contextlib
import os
import sys
from collections.abc import Iterable

from jobtrack.base import text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.cli import streams
from jobtrack.linux.mark import is_run_id, short
from jobtrack.report import logs
from jobtrack.results import Report, RunState, RunSummary

_GOING = {RunState.RUNNING: "{} is still running", RunState.UNSEEN: "it is not known whether {} is still running"}


def show(report: Report, deadline: Deadline, *, json: bool, status: bool = False) -> None:
    """A log that nobody reads any more changes no exit code, and stops no clean-up."""
    if not report.dry_run:
        logs.add_step_summary(report)
    try:
        with streams.waiting_until(deadline.within(deadline.left, at_least=streams.SHORTEST_WAIT)):
            if json:
                print(logs.report_as_json(report), flush=True)
            else:
                logs.show(report, sys.stdout, status=status)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if not isinstance(error, BrokenPipeError):
            warn(f"cannot print the report: {cause(error)}")


def progress(message: str) -> contextlib.AbstractContextManager[None]:
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    from jobtrack.report import terminal

    return terminal.progress(message, sys.stderr)


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


def tell(lines: Iterable[str]) -> None:
    for line in lines:
        print(text.inert(line), file=sys.stderr)


def about_run(run: RunSummary) -> str:
    title = f"run {short(run.id)}" if is_run_id(run.id) else run.id
    return text.columns(title, f"on {run.host}", whose(run))


def whose(run: RunSummary) -> str:
    """What a person needs to know before a yes: whose it is, and whether they still need it."""
    going = _GOING.get(run.state, "{} is over").format("the job" if run.ci else "it")
    job = (f"project {run.ci.project or 'unknown'}", run.ci.title, run.ci.url) if run.ci else ("no CI job",)
    return text.columns(f"user {run.user}", *job, going)
