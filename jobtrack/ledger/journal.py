"""Writes a run's journals and the two plain files. It takes no lock, and a failed write is a warning."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from jobtrack.base import clock, hung, log, settings
from jobtrack.base.errors import cause
from jobtrack.ledger import files, locations, records
from jobtrack.ledger.records import Job, Opened, Owns, Record, Scope
from jobtrack.linux import callers, label, mark

_LARGEST_JOURNAL = 128 << 20
_BLOCK, _LONGEST_RECORD = 1 << 16, 8 << 20


class Directories(NamedTuple):
    output: str | None
    state: str
    # In a GitLab job: a folder beside the checkout. It outlives the job's container, which the home directory may not.
    builds: str | None = None
    # At the far end of a visit over ssh: the runs that it is for. The state directory may be the reap's own, shared.
    visited: tuple[str, ...] = ()

    @classmethod
    def from_settings(cls, output: str | None = None, *, makes_output_path: bool = True) -> "Directories":
        """OUTPUT_PATH is a common name, and may be meant for a file that the job is yet to write."""
        job_environ = callers.ci_environ()
        environ = settings.with_directories_of(job_environ)
        beside_checkout = job_environ.get("RUNNER_TEMP_PROJECT_DIR", "")
        builds = os.path.join(beside_checkout, f"jobtrack-{os.geteuid()}") if os.path.isabs(beside_checkout) else None
        is_named = output or environ.get(settings.OUTPUT_DIR.variable)
        path = settings.output_dir(output, environ)
        if path and not (is_named or makes_output_path or hung.is_known(path) or os.path.isdir(path)):
            path = None
        return cls(path, locations.state_dir(environ), builds)

    @classmethod
    def for_recording(cls, output: str | None = None, *, makes_output_path: bool = True) -> "Directories":
        """Without those that are known to hang. A reap keeps them, since it has to report them."""
        named = cls.from_settings(output, makes_output_path=makes_output_path)
        output, builds = (None if hung.is_known(path or "") else path for path in (named.output, named.builds))
        state = locations.local_state_dir() if hung.is_known(named.state) else named.state
        return cls(output, state, builds)

    @property
    def state_journals(self) -> str:
        return os.path.join(self.state, "runs")

    @property
    def output_journals(self) -> str | None:
        return self.output and os.path.join(self.output, files.JOURNALS)

    @property
    def copy(self) -> str:
        """Where there is no output directory, the second copy of a journal goes here."""
        return "" if self.output else self.builds or ""

    @property
    def journals(self) -> list[str]:
        """The state directory first: it outlives the checkout."""
        return [folder for folder in (self.state_journals, self.output_journals, self.copy) if folder]

    def files_of(self, run_id: str) -> str:
        """For its stand-ins, engines and deferred commands. With no output directory, also for its plain files."""
        return os.path.join(self.state, "files", run_id)

    def plain_files(self, run_id: str) -> str:
        return self.output or self.files_of(run_id)


@contextmanager
def opened_folder(path: str, *, create: bool = False) -> Iterator[int]:
    folder = files.open_folder(path, create=create)
    try:
        yield folder
    finally:
        os.close(folder)


def read(name: str, folder: int) -> tuple[int, float, bytes]:
    """As `files.read`. Of other text in a journal, it keeps only the beginning."""
    return files.read_with(lambda file, size: b"".join(_without_other_text(file, size)), name, _LARGEST_JOURNAL, folder)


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


def append(path: str, run_id: str, header: Callable[[], Opened], lines: str, *, create_folder: bool = True) -> None:
    """`header` is called only when the journal has none."""
    with opened_folder(path, create=create_folder) as folder:
        files.append_to_journal(run_id, lines, folder, lambda: records.to_line(header()))


def _name_of_test(added: Sequence[Record]) -> list[Scope]:
    """Only the plugin writes down beforehand what a label stands for."""
    if not any(isinstance(record, Job | Owns) and record.label for record in added):
        return []
    its_label, name = label.for_a_record()
    return [Scope(clock.now(), its_label, name)] if name else []


class Journal:
    """This host's and this user's journal of one run, in both directories."""

    def __init__(self, directories: Directories, run_id: str, header: Callable[[], Opened]) -> None:
        self.directories = directories
        self.run_id = run_id
        self._header = header
        self._warned: set[str] = set()

    def add(self, *added: Record, folders: Sequence[str] | None = None) -> bool:
        """Whether any copy took them."""
        lines = "".join(map(records.to_line, (*_name_of_test(added), *added)))
        written = False
        for path in self.directories.journals if folders is None else folders:
            with (
                self._warning(path),
                log.timed(f"write to the journal of run {mark.short(self.run_id)} in {path}"),
            ):
                append(path, self.run_id, self._header, lines)
                written = True
        return written

    def note_loss(self) -> None:
        """Tells the reap that the run has a job which its journal does not name."""
        for path in self.directories.journals:
            with self._warning(path), opened_folder(path) as folder:
                files.note_loss(self.run_id, folder)

    def add_plain_jobs(self, ids: Sequence[str]) -> None:
        with self._plain_file(files.JOBS_FILE) as path:
            files.append(path, "".join(f"{job_id}\n" for job_id in ids))

    def add_plain_spares(self, ids: Sequence[str]) -> None:
        """jobs.txt may be handed on without the journals, and may outlive them."""
        for folder in filter(None, (self.directories.state, self.directories.output)):
            with self._warning(path := os.path.join(folder, files.SPARED_FILE)):
                files.append(path, "".join(f"{job_id} # {clock.now():.0f}\n" for job_id in ids))

    def set_plain_pid(self, pid: int) -> None:
        with self._plain_file(files.PID_FILE) as path:
            files.replace(path, b"%d\n" % pid)

    def plain_pid(self) -> bytes:
        try:
            return files.read(os.path.join(self.directories.plain_files(self.run_id), files.PID_FILE), 1 << 20)[2]
        except OSError:
            return b""

    @contextmanager
    def _plain_file(self, name: str) -> Iterator[str]:
        folder = self.directories.plain_files(self.run_id)
        if not self.directories.output:
            with self._warning(folder):
                os.makedirs(folder, exist_ok=True)
        with self._warning(path := os.path.join(folder, name)):
            yield path

    @contextmanager
    def _warning(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if path not in self._warned:
                self._warned.add(path)
                log.warn(f"cannot write {path}: {cause(error)}")
