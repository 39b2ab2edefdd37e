"""What a reap writes to the ledger. It makes no output directory, and does not wait for one that hangs."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial

from jobtrack.base.clock import Deadline
from jobtrack.base.groups import by_first
from jobtrack.base.helper_process import Helper
from jobtrack.ledger import files, journal
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped, Record
from jobtrack.ledger.run import Run
from jobtrack.ledger.snapshot import File
from jobtrack.linux import mark

Entry = tuple[Run, Record]
_WRITE_TIMEOUT = 5.0
_STAND_INS_KEPT_FOR = 30 * 86400


def failure_of(write: Callable[[], object], deadline: Deadline) -> str:
    """Does it in a helper. Returns why it failed, or nothing."""
    result = Helper(write).result_or(deadline.within(_WRITE_TIMEOUT, at_least=0.5), if_failed=str)
    return result if isinstance(result, str) else ""


def _append(folder: str, entries: Sequence[Entry]) -> None:
    for run, record in entries:
        is_settled = isinstance(record, Reaped) and record.clean
        # The first record that an empty journal gets now must not hide the loss.
        if run.condition.has_lost_records and not is_settled:
            with journal.opened_folder(folder) as opened:
                files.note_loss(run.id, opened)
        journal.append(folder, run.id, [record], run.opened)


def add(ledger: Ledger, entries: Sequence[Entry], deadline: Deadline) -> None:
    add_to_state(ledger, entries, deadline)
    add_to_output(ledger, entries, deadline)


def add_to_output(ledger: Ledger, entries: Sequence[Entry], deadline: Deadline) -> set[str]:
    """The runs whose output directory took the record."""

    def folders_of(run: Run) -> list[str]:
        return [os.path.join(output, files.JOURNALS)] if (output := output_of(run, ledger)) else []

    return _add(entries, folders_of, deadline)


def output_of(run: Run, ledger: Ledger) -> str | None:
    """Its output directory, unless that hangs. A sweep finds it in the run's first record."""
    output = ledger.directories.output if run.in_output else run.opened.output
    return None if ledger.snapshot.output.hung and output == ledger.directories.output else output or None


def add_to_state(ledger: Ledger, entries: Sequence[Entry], deadline: Deadline) -> set[str]:
    """Only for the runs that still have a journal there, or beside the checkout. Returns those that took it."""
    present = () if ledger.snapshot.state.hung else ledger.snapshot.state.files
    folders = by_first(dict.fromkeys((file.run_id, file.folder) for file in present))
    return _add(entries, lambda run: folders.get(run.id, []), deadline)


def _add(entries: Sequence[Entry], folders_of: Callable[[Run], list[str]], deadline: Deadline) -> set[str]:
    own = [(run, record) for run, record in entries if run.is_recorded and run.uid == os.geteuid()]
    by_folder = by_first((folder, (run, record)) for run, record in own for folder in folders_of(run))
    timeout = deadline.within(_WRITE_TIMEOUT, at_least=0.5)
    written: set[str] = set()
    for folder, its_entries in by_folder.items():
        if not timeout.over and not failure_of(partial(_append, folder, its_entries), timeout):
            written.update(run.id for run, _ in its_entries)
    return written


def begin_in_state(ledger: Ledger, run: Run, deadline: Deadline) -> None:
    """Gives a journal to a run that had none."""
    folder = ledger.directories.state_journals
    failure_of(partial(journal.append, folder, run.id, run.records, run.opened, create_folder=True), deadline)


def retire(ledger: Ledger, run_ids: Collection[str], deadline: Deadline, *, outlived: Collection[str] = ()) -> None:
    """Removes runs from the state directory.

    A run that is `outlived` keeps its copy of the stand-ins, switched off: a job's shell remembers where it found srun.
    """
    # An empty journal in the output directory could not take the result, and would count as unknown for ever.
    with_content = {file.run_id for file in ledger.snapshot.output.files if file.data}
    empty = [file for file in ledger.snapshot.output.files if file.run_id not in with_content]
    journals = [
        file for file in (*ledger.snapshot.state.files, *empty) if file.uid == os.geteuid() and file.run_id in run_ids
    ]
    if journals:
        failure_of(partial(_remove, ledger, journals, outlived), deadline)


def _remove(ledger: Ledger, journals: list[File], outlived: Collection[str]) -> None:
    for file in journals:
        with contextlib.suppress(FileNotFoundError), journal.opened_folder(file.folder) as folder:
            # One that has grown since it was read names something that nobody has looked for.
            if os.stat(file.name, dir_fd=folder).st_size != len(file.data):
                continue
            # At the far end of a visit they may be shared with the calling reap, which still needs its routes.
            if file.run_id not in ledger.directories.visited:
                _remove_files(ledger.directories.files_of(file.run_id), keep_stand_ins=file.run_id in outlived)
            os.unlink(file.name, dir_fd=folder)
            _remove_unread_copy(ledger, file)


def _remove_unread_copy(ledger: Ledger, file: File) -> None:
    """A sweep outside the job finds the copy beside the checkout in the run's first record."""
    copy = ledger.runs[file.uid, file.run_id].opened.copy
    if copy and copy != ledger.directories.builds:
        with contextlib.suppress(OSError), journal.opened_folder(copy) as folder:
            os.unlink(file.name, dir_fd=folder)


def _remove_files(path: str, *, keep_stand_ins: bool = False) -> None:
    if keep_stand_ins and os.path.isdir(os.path.join(path, files.STAND_INS)):
        for name in (files.CAPTURE_TARGET, files.JOBS_FILE):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(path, name))
    elif os.path.exists(path):
        import shutil  # Most runs have no such files, and this loads three compression libraries.

        shutil.rmtree(path, ignore_errors=True)


def remove_strays(ledger: Ledger, cutoff: float, deadline: Deadline) -> None:
    """Removes old stand-ins and plain files that no journal goes with."""

    def remove() -> None:
        with_journal = {name.partition(".")[0] for name in files.names_in(ledger.directories.state_journals)}
        with_files = set(filter(mark.is_run_id, files.names_in(ledger.directories.files_of(""))))
        for path in map(ledger.directories.files_of, with_files - with_journal):
            info = os.lstat(path)
            kept_for = _STAND_INS_KEPT_FOR if os.path.isdir(os.path.join(path, files.STAND_INS)) else 0
            if info.st_uid == os.geteuid() and info.st_mtime <= cutoff - kept_for:
                _remove_files(path)

    if not ledger.snapshot.state.hung:
        failure_of(remove, deadline)
