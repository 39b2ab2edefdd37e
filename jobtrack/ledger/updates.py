"""What a reap writes to the ledger. It makes no directory, and does not wait for one that hangs."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial

from jobtrack.base.deadline import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.ledger import files, journal, records
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Record
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.snapshot import File
from jobtrack.linux import mark
from jobtrack.slurm import config

Entry = tuple[Run, Record]
_PATIENCE = 5.0
_OUTLIVING_SECONDS = 30 * 86400


def _attempt(work: Callable[[], object], deadline: Deadline) -> bool:
    try:
        Helper(work).result(deadline.within(_PATIENCE, at_least=0.5))
    except HelperFailed:
        return False
    return True


def _append(folder: str, entries: Sequence[Entry]) -> None:
    for run, record in entries:
        journal.append(folder, run.id, lambda run=run: run.opened, records.to_line(record), create_folder=False)  # type: ignore[misc]


def _own(entries: Sequence[Entry]) -> list[Entry]:
    return [(run, record) for run, record in entries if run.origin is Origin.JOURNAL and run.uid == os.geteuid()]


def add_to_output(ledger: Ledger, entries: Sequence[Entry], deadline: Deadline) -> set[str]:
    """The runs whose output directory took the record. A sweep finds that directory in the run's first record."""
    by_folder: dict[str, list[Entry]] = {}
    for run, record in _own(entries):
        output = ledger.directories.output if run.in_output else run.opened.output
        if output and not (ledger.snapshot.output.hung and output == ledger.directories.output):
            by_folder.setdefault(ledger.directories._replace(output=output).journals[-1], []).append((run, record))
    patience = deadline.within(_PATIENCE, at_least=0.5)
    written = (
        some
        for folder, some in by_folder.items()
        if not patience.over and _attempt(partial(_append, folder, some), patience)
    )
    return {run.id for some in written for run, _ in some}


def add_to_state(ledger: Ledger, entries: Sequence[Entry], deadline: Deadline) -> None:
    kept = {file.name.partition(".")[0] for file in ledger.snapshot.state.files}
    if (own := [entry for entry in _own(entries) if entry[0].id in kept]) and not ledger.snapshot.state.hung:
        _attempt(partial(_append, ledger.directories.state_journals, own), deadline)


def add(ledger: Ledger, entries: Sequence[Entry], deadline: Deadline) -> None:
    add_to_state(ledger, entries, deadline)
    add_to_output(ledger, entries, deadline)


def retire(ledger: Ledger, run_ids: Collection[str], deadline: Deadline, *, outlived: Collection[str] = ()) -> None:
    """Removes runs from the state directory.

    A run that is `outlived` keeps its stand-ins, switched off: a shell that lives on remembers where it found srun.
    """
    own = [file for file in ledger.snapshot.state.files if file.uid == os.geteuid()]
    removable = set(run_ids) - {run.id for run in ledger.runs.values() if run.has_newer_lines}
    if journals := [file for file in own if file.name.partition(".")[0] in removable]:
        _attempt(partial(_remove, ledger, journals, outlived), deadline)


def _remove(ledger: Ledger, journals: list[File], outlived: Collection[str]) -> None:
    with journal.opened_folder(ledger.directories.state_journals) as folder:
        for file in journals:
            with contextlib.suppress(FileNotFoundError):
                # One that has grown since it was read names something that nobody has looked for.
                if os.stat(file.name, dir_fd=folder).st_size == len(file.data):
                    belongings = ledger.directories.belongings(run_id := file.name.partition(".")[0])
                    if run_id in outlived and os.path.isdir(stand_ins := os.path.join(belongings, files.STAND_INS)):
                        with contextlib.suppress(FileNotFoundError):
                            os.unlink(os.path.join(stand_ins, config.CAPTURE_TARGET))
                    else:
                        _remove_tree(belongings)
                    os.unlink(file.name, dir_fd=folder)


def remove_strays(ledger: Ledger, cutoff: float, deadline: Deadline) -> None:
    """Removes old stand-ins and plain files that no journal goes with."""

    def remove() -> None:
        known = {name.partition(".")[0] for name in _names_in(ledger.directories.state_journals)}
        for run_id in set(filter(mark.is_run_id, _names_in(ledger.directories.belongings("")))) - known:
            info = os.lstat(path := ledger.directories.belongings(run_id))
            kept_for = _OUTLIVING_SECONDS if os.path.isdir(os.path.join(path, files.STAND_INS)) else 0
            if info.st_uid == os.geteuid() and info.st_mtime <= cutoff - kept_for:
                _remove_tree(path)

    if not ledger.snapshot.state.hung:
        _attempt(remove, deadline)


def _names_in(path: str) -> list[str]:
    return os.listdir(path) if os.path.exists(path) else []


def _remove_tree(path: str) -> None:
    with contextlib.suppress(OSError), journal.opened_folder(os.path.dirname(path)) as parent:
        name = os.path.basename(path)
        for _, folders, names, fd in os.fwalk(name, topdown=False, dir_fd=parent):
            for entry in names:
                os.unlink(entry, dir_fd=fd)
            for entry in folders:
                os.rmdir(entry, dir_fd=fd)
        os.rmdir(name, dir_fd=parent)
