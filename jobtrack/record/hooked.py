"""What a project's own recording has to know of the run that the runner's hook has put around its job."""

import contextlib
import os

from jobtrack.base import settings
from jobtrack.ledger import journal, records
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.records import Opened, Record
from jobtrack.linux import callers, mark


def run_id() -> str:
    """Empty without a hook."""
    named = os.environ.get(settings.HOOK_VARIABLE) or callers.ci_environ().get(settings.HOOK_VARIABLE, "")
    return named if mark.is_run_id(named) else ""


def is_around_this_job(some_run: str) -> bool:
    return bool(some_run) and some_run == run_id()


def is_hooks(some_run: str, directories: Directories) -> bool:
    """Also from after_script, which has none of the hook's variables."""
    return is_around_this_job(some_run) or _opening(some_run, directories) is not None


def add(directories: Directories, *added: Record) -> None:
    """Only to a journal that is there. The project may have a state directory of its own."""
    if (hook := run_id()) and (opened := _opening(hook, directories)):
        lines = "".join(map(records.to_line, added))
        with contextlib.suppress(OSError):
            journal.append(directories.state_journals, hook, lambda: opened, lines)


def _opening(some_run: str, directories: Directories) -> Opened | None:
    opened = journal.opening_in(directories.state_journals, some_run)
    return opened if opened and opened.hooked else None
