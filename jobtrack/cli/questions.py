"""What a person is told before being asked for a yes: whose it is, and whether they still need it."""

import os
import sys
from collections.abc import Iterable

from jobtrack.base import text
from jobtrack.base.ci import CiJob
from jobtrack.linux.mark import is_run_id, short
from jobtrack.results import RunState, RunSummary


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
