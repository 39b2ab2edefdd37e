"""What a project's own recording has to know of the run that the runner's hook has put around its job."""

import functools
import os
from collections.abc import Sequence

from jobtrack.base import settings
from jobtrack.ledger import journal, records
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.records import Opened, Record
from jobtrack.linux import callers, mark


def run_id() -> str:
    """By the hook's variable. Empty without one."""
    named = os.environ.get(settings.HOOK_VARIABLE) or callers.ci_environ().get(settings.HOOK_VARIABLE, "")
    return named if mark.is_run_id(named) else ""


def is_hook_run(some_run: str, directories: Directories) -> bool:
    """Also after `env -i` and in after_script, which lack the hook's variables."""
    if not some_run or some_run == run_id():
        return bool(some_run)
    return some_run != os.environ.get(settings.RUN_VARIABLE) and _opening(some_run, directories) is not None


def add(directories: Directories, carried: str, added: Sequence[Record]) -> bool:
    """To the journal of the hook's run around `carried`, if that is in this state directory."""
    hook = run_id() or (carried if is_hook_run(carried, directories) else "")
    if not hook or not (opened := _opening(hook, directories)):
        return False
    try:
        journal.append(directories.state_journals, hook, lambda: opened, "".join(map(records.to_line, added)))
    except OSError:
        return False
    return True


@functools.lru_cache(maxsize=8)  # It reads the whole journal, and a test may record thousands of jobs.
def _opening(some_run: str, directories: Directories) -> Opened | None:
    opened = journal.opening_in(directories.state_journals, some_run)
    return opened if opened and opened.hooked else None
