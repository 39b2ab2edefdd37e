"""Where a command's report goes, and what a person is told before being asked for a yes."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

from jobtrack.base import text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.cli import streams
from jobtrack.linux.mark import is_run_id, short
from jobtrack.report import logs
from jobtrack.results import CiJob, Report, RunState, RunSummary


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

        print(as_json.of_report(logs.as_data(report)), flush=True)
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


# What a person is told before being asked for a yes: whose it is, and whether they still need it.


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


def tell(lines: Iterable[str]) -> None:
    for line in lines:
        print(text.inert(line), file=sys.stderr)


def about_run(run: RunSummary) -> str:
    title = f"run {short(run.id)}" if is_run_id(run.id) else run.id
    return text.columns(title, f"on {run.host}", whose(run.user, run.ci, run.state))


def whose(user: str, job: CiJob | None, state: RunState) -> str:
    subject = "the job" if job else "it"
    if state is RunState.UNSEEN:
        going = f"it is not known whether {subject} is still running"
    else:
        going = f"{subject} is still running" if state is RunState.RUNNING else f"{subject} is over"
    if not job:
        return text.columns(f"user {user}", "no CI job", going)
    return text.columns(f"user {user}", f"project {job.project or 'unknown'}", job.title, job.url, going)
