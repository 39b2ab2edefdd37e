"""Writes a run's journals and the two plain files. It takes no lock, and a failed write is a warning."""

import os
import posix
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import BinaryIO

from jobtrack.base import clock, codec, log
from jobtrack.base.errors import cause
from jobtrack.ledger import files, records
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.records import Job, Opened, Owns, Record, Scope, Session
from jobtrack.linux import label, mark, place
from jobtrack.linux.libc import closing
from jobtrack.linux.place import Place

# The first record of a journal, or how to make it when it is needed.
Header = Opened | Callable[[], Opened]
_LARGEST_JOURNAL = 128 << 20
_PAGE, _BLOCK, _LONGEST_RECORD = 4096, 1 << 16, 8 << 20


def opened_folder(path: str, *, create: bool = False) -> AbstractContextManager[int]:
    return closing(files.open_folder(path, create=create))


def read(name: str, folder: int) -> tuple[int, float, bytes]:
    """As `files.read`. Of other text in a journal, it keeps only the beginning."""
    return files.read(name, _LARGEST_JOURNAL, folder, lambda file, size: b"".join(_without_other_text(file, size)))


def _without_other_text(file: BinaryIO, size: int) -> Iterator[bytes]:
    other_lines = 0
    while block := file.read(min(_BLOCK, size - file.tell())):
        block += file.readline(min(_LONGEST_RECORD, size - file.tell()))
        if other_lines > records.MOST_BAD_LINES:
            yield from re.findall(re.escape(records.START) + rb".*\n?", block)
        elif len(block) > _BLOCK and records.START not in block:  # Other text, however few lines it has.
            yield block[:_BLOCK] + b"\n"
            other_lines = records.MOST_BAD_LINES + 1
        else:
            yield block
            other_lines += block.count(b"\n") - block.count(records.START)


def opening_in(path: str, run_id: str) -> Opened | None:
    """The record that named the run's root in one copy."""
    try:
        with opened_folder(path) as folder:
            _, _, data = read(files.journal_name(run_id), folder)
    except OSError:
        return None
    openings = b"\n".join(line for line in data.split(b"\n") if b'"type":"run"' in line)
    found = records.from_lines(openings).records
    return next((record for record in found if isinstance(record, Opened) and record.root), None)


def append(
    path: str, run_id: str, added: Sequence[Record], header: Header | None, *, create_folder: bool = False
) -> int:
    """Every record gets into a journal here. Returns the size that the journal had.

    One without its first record gets the `header`: it is new, or its first write has failed, or it is damaged.
    With no `header`, a journal that is missing or empty is not begun.
    """
    with (
        opened_folder(path, create=create_folder) as folder,
        files.opened_to_append(files.journal_name(run_id), folder, create=header is not None) as (fd, size),
    ):
        if header and not _has_header(fd, size):
            if size:
                files.note_loss(run_id, folder)
            if not any(isinstance(record, Opened) for record in added):
                added = [header if isinstance(header, Opened) else header(), *added]
        if header or size:
            files.write_lines(fd, size, "".join(map(records.to_line, added)))
    return size


def _has_header(fd: int, size: int) -> bool:
    """It is nearly always the first line."""
    texts = (posix.pread(fd, length, 0) for length in (_PAGE, size))
    lines = (line for text in texts for line in text.split(b"\n")[:-1] if b'"type":"run"' in line)
    return any(line.rstrip().endswith(b"}") and line.count(b"{") <= line.count(b"}") for line in lines)


def _name_of_test(added: Sequence[Record]) -> list[Scope]:
    """Only the plugin writes down beforehand what a label stands for."""
    if not any(isinstance(record, Job | Session | Owns) and record.label for record in added):
        return []
    its_label, name = label.for_a_record()
    return [Scope(clock.now(), its_label, name)] if name else []


class Journal:
    """This host's and this user's journal of one run, in both directories."""

    def __init__(self, directories: Directories, run_id: str, header: Header, *, is_quiet: bool = False) -> None:
        """A quiet one makes no folder, and a failure is no warning."""
        self._is_quiet = is_quiet
        self.directories = directories
        self.run_id = run_id
        self._header = header
        self._warned: set[str] = set()

    def add(self, *added: Record, folders: Sequence[str] | None = None) -> bool:
        """Whether any copy took them."""
        added = (*_name_of_test(added), *added)
        written = False
        for path in self.directories.journals if folders is None else folders:
            with (
                self._warning(path),
                log.timed(f"write to the journal of run {mark.short(self.run_id)} in {path}"),
            ):
                append(path, self.run_id, added, self._header, create_folder=not self._is_quiet)
                written = True
        return written

    def file(self, *names: str) -> str:
        """The path of one of the run's files in the state directory."""
        return os.path.join(self.directories.files_of(self.run_id), *names)

    def add_or_note_loss(self, *added: Record) -> bool:
        """For records without which a reap would miss something. If they are lost, it calls the run unknown."""
        if self.add(*added):
            return True
        for path in self.directories.journals:
            with self._warning(path), opened_folder(path) as folder:
                files.note_loss(self.run_id, folder)
        return False

    def add_plain_jobs(self, ids: Sequence[str]) -> None:
        with self._warning(path := self._plain_file(files.JOBS_FILE)):
            files.append(path, "".join(f"{job_id}\n" for job_id in ids))

    def add_plain_spares(self, ids: Sequence[str]) -> None:
        """jobs.txt may be handed on without the journals, and may outlive them."""
        for folder in filter(None, (self.directories.state, self.directories.output)):
            with self._warning(path := os.path.join(folder, files.SPARED_FILE)):
                files.append(path, "".join(f"{job_id} # {clock.now():.0f}\n" for job_id in ids))

    def set_plain_pid(self, pid: int) -> None:
        with self._warning(path := self._plain_file(files.PID_FILE)):
            files.replace(path, b"%d\n" % pid)

    def plain_pid(self) -> bytes:
        try:
            return files.read(os.path.join(self.directories.plain_files(self.run_id), files.PID_FILE), 1 << 20)[2]
        except OSError:
            return b""

    def _plain_file(self, name: str) -> str:
        folder = self.directories.plain_files(self.run_id)
        if not self.directories.output:
            with self._warning(folder):
                os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, name)

    @contextmanager
    def _warning(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if path not in self._warned and not self._is_quiet:
                self._warned.add(path)
                log.warn(f"cannot write {path}: {cause(error)}")


def owns_record(kind: str, thing_id: str, data: tuple[object, ...] | None = None, where: Place | None = None) -> Owns:
    """`data` is the kind's own named tuple."""
    owns = Owns(clock.now(), kind, thing_id, where or place.here(), label=label.for_a_record()[0])
    return owns._replace(data=codec.to_json(data)) if data else owns
