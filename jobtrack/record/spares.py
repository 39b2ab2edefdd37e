"""Writes down what is spared, so that every run which may claim the thing hears of it."""

import os
from collections.abc import Sequence

from jobtrack.ledger import records
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Record
from jobtrack.linux import procfs
from jobtrack.record import hooked, opening
from jobtrack.record.stand_in_ledger import Target, targets_in


def add(journal: Journal, spares: Sequence[Record], owner: str = "") -> bool:
    """Whether any journal took them. `owner` is the run of a spared process. The default is this process's run.

    Under the hook, a spare alone does not give the project a run of its own.
    """
    directories, carried = journal.directories, owner or opening.carried(0, os.environ)
    lines = "".join(map(records.to_line, spares))
    elsewhere = [target.add(lines) for target in _capturing() if directories.state_journals not in target.journals]
    in_hook_run = hooked.add(directories, carried, spares)
    if in_hook_run and hooked.is_hook_run(carried, directories):
        return True
    return journal.add(*spares) or in_hook_run or any(elsewhere)


def _capturing() -> list[Target]:
    """The runs whose stand-ins are on the PATH. A job that has changed its HOME since has another state directory."""
    paths = (procfs.variable(procfs.raw_environ(one), "PATH") for one in procfs.ancestors(os.getpid()))
    folders = (*os.get_exec_path(), *(folder for path in paths for folder in path.split(os.pathsep)))
    return targets_in(folders)
