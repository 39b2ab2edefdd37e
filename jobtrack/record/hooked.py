"""What a project's own recording has to know of the run that the runner's hook has put around its job."""

import functools
import os
from collections.abc import Sequence

from jobtrack import ci
from jobtrack.base import settings
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal, opening_in
from jobtrack.ledger.records import Opened, Record
from jobtrack.linux import mark, procfs
from jobtrack.record import opening
from jobtrack.record.stand_in import Target, targets_in


def hook_run_id() -> str:
    """By the hook's variable. Empty without one."""
    named = os.environ.get(settings.HOOK_VARIABLE) or ci.own_environ().get(settings.HOOK_VARIABLE, "")
    return named if mark.is_run_id(named) else ""


def is_hook_run(some_run: str, directories: Directories) -> bool:
    """Also after `env -i` and in after_script, which lack the hook's variables."""
    if not some_run or some_run == hook_run_id():
        return bool(some_run)
    return some_run != os.environ.get(settings.RUN_VARIABLE) and _opening(some_run, directories) is not None


def add_to_hook_run(directories: Directories, carried: str, added: Sequence[Record]) -> bool:
    """To the journal of the hook's run around `carried`, if that is in this state directory."""
    hook = hook_run_id() or (carried if is_hook_run(carried, directories) else "")
    if not hook or not (opened := _opening(hook, directories)):
        return False
    return Journal(directories, hook, opened, is_quiet=True).add(*added, folders=[directories.state_journals])


@functools.lru_cache(maxsize=8)  # It reads the whole journal, and a test may record thousands of jobs.
def _opening(some_run: str, directories: Directories) -> Opened | None:
    opened = opening_in(directories.state_journals, some_run)
    return opened if opened and opened.hooked else None


def add_spares(journal: Journal, spares: Sequence[Record], owner: str = "") -> bool:
    """Tells every run that may claim the things. Returns whether any journal took them.

    `owner` is the run of a spared process. The default is this process's run.
    Under the hook, a spare alone does not give the project a run of its own.
    """
    directories, carried = journal.directories, owner or opening.carried(0, os.environ)
    elsewhere = [one.journal.add(*spares) for one in _capturing() if one.journal.directories.state != directories.state]
    in_hook_run = add_to_hook_run(directories, carried, spares)
    if in_hook_run and is_hook_run(carried, directories):
        return True
    return journal.add(*spares) or in_hook_run or any(elsewhere)


def _capturing() -> list[Target]:
    """The runs whose stand-ins are on the PATH. A job that has changed its HOME since has another state directory."""
    paths = (procfs.variable(procfs.raw_environ(one), "PATH") for one in procfs.ancestors(os.getpid()))
    folders = (*os.get_exec_path(), *(folder for path in paths for folder in path.split(os.pathsep)))
    return targets_in(folders)
