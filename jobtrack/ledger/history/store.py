"""The files of one user's history. Each host appends to its own file of the day, so NFS needs no lock."""

import errno
import os
import re
import time
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

from jobtrack.base import clock
from jobtrack.base.errors import cause
from jobtrack.ledger import files, records
from jobtrack.ledger.history import entries
from jobtrack.ledger.history.entries import Entry, NewerFormat
from jobtrack.ledger.journal import Directories, opened_folder

LARGEST_FILE = 64 << 20
_LONGEST_LINE = 1 << 20
_MOST_LINES_NAMED = 5


def folder_in(state: str) -> str:
    return os.path.join(state, "history")


def day_of(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(moment))


def day_files(folder: str) -> list[str]:
    """The names of this user's, the oldest first."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return sorted(filter(re.compile(rf"\d{{4}}-\d\d-\d\d\..*\.{os.geteuid()}\.jsonl").fullmatch, names))


def _made_folder(state: str) -> str:
    """`sudo -E` gives root a user's home. A folder of root's there would keep that user from writing any history."""
    if os.geteuid() == 0 and files.is_in_a_users_folder(Directories(None, state).state_journals):
        raise OSError("it is another user's, and root leaves no files there")
    os.close(files.open_folder(folder_in(state), create=True))
    return folder_in(state)


def append(state: str, added: Sequence[Entry]) -> bool:
    """Whether they are this host's first of the day."""
    data = "".join(map(entries.to_line, added)).encode()
    with opened_folder(_made_folder(state)) as folder:
        fd, size = files.open_to_append(files.journal_name(day_of(clock.now())), folder)
    try:
        if size + len(data) > LARGEST_FILE:
            raise OSError(f"this host's file of today has reached {LARGEST_FILE >> 20} MiB")
        if size and os.pread(fd, 1, size - 1) != b"\n":
            data = b"\n" + data
        if os.write(fd, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(fd)
    return size == 0


class Reader:
    """Reads day files, and keeps account of what it had to pass over."""

    def __init__(self, state: str) -> None:
        self.folder = folder_in(state)
        # By path: the numbers of the first lines.
        self._damaged: dict[str, set[int]] = defaultdict(set)
        # By path: why it may have entries that were not read.
        self._unread: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        return [f"{path}: line {line} is damaged" for path, lines in self._damaged.items() for line in sorted(lines)]

    @property
    def problems(self) -> list[str]:
        return [f"{path} {reason}" for path, reason in self._unread.items()]

    def note_damage(self, path: str, line: int) -> None:
        if len(self._damaged[path]) < _MOST_LINES_NAMED:
            self._damaged[path].add(line)

    def entries_since(self, oldest: float) -> Iterator[Entry]:
        names = (name for name in day_files(self.folder) if name >= day_of(oldest))
        return (entry for entry in self.entries_in(names) if entry.time >= oldest)

    def entries_in(self, names: Iterable[str]) -> Iterator[Entry]:
        for path in map(partial(os.path.join, self.folder), names):
            try:
                with open(files.open_regular(path, os.O_RDONLY)[0], "rb") as file:
                    yield from self._entries_of(file, path)
            except FileNotFoundError:  # It has expired meanwhile.
                continue
            except OSError as error:
                self._unread[path] = f"cannot be read: {cause(error)}"

    def _entries_of(self, file: BinaryIO, path: str) -> Iterator[Entry]:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), 1):
            try:
                yield entries.from_line(line)
            except (ValueError, NewerFormat):
                yield from self._entries_in_odd_line(line, path, number)

    def _entries_in_odd_line(self, line: bytes, path: str, number: int) -> Iterator[Entry]:
        """A whole entry can follow a torn one, or the zeros that a crash has left."""
        for piece in records.pieces(line.removeprefix(BOM_UTF8)):
            try:
                yield entries.from_line(piece)
            except NewerFormat:
                self._unread[path] = "has entries in a newer format: upgrade jobtrack"
            except ValueError:
                self.note_damage(path, number)


def _sweep_file(folder: str) -> str:
    return os.path.join(folder, files.journal_name("swept").removesuffix(".jsonl"))


def note_sweep(state: str) -> None:
    files.replace(_sweep_file(_made_folder(state)), b"%d\n" % clock.now())


def last_sweep(folder: str) -> int:
    """Of this user on this host. 0 if there has been none."""
    try:
        return int(files.read(_sweep_file(folder), 100)[2])
    except (OSError, ValueError):
        return 0
