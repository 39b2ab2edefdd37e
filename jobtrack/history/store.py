"""The files of one user's history. Each host appends to its own file of the day, so NFS needs no lock.

docs/history.md describes the format. Released histories must stay readable.
"""

import json
import os
import re
import time
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple, TypeVar

from jobtrack.base import clock, codec
from jobtrack.base.errors import cause
from jobtrack.ledger import files, records
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import opened_folder
from jobtrack.ledger.records import NewerFormat

T = TypeVar("T")
VERSION = 1
_LATEST_TIME = 1e11
_LARGEST_COUNT = 1 << 32
LARGEST_FILE = 64 << 20
_LONGEST_LINE = 1 << 20
_MOST_LINES_NAMED = 20


class Things(NamedTuple):
    """Things that are alike in all but their IDs."""

    kind: str
    name: str
    outcome: str
    test: str
    number: int
    # The first few.
    ids: tuple[str, ...]
    # The GPUs that they held, and for the kind "gpu" the bytes that were held there, or 0 if that is not known.
    gpus: tuple[str, ...]
    memory: int
    # 0.2.0 has written neither.
    ports: tuple[int, ...] = ()
    outlived_test: bool = False


class HistoryEntry(NamedTuple):
    """One reap of one run."""

    time: float
    run: str
    # 1 for the run's first reap, and 0 between two tests. The clocks of two hosts cannot be compared.
    number: int
    by: str
    # It has only looked, as under `hook --observe`.
    observed: bool
    # An entry that only looked has counted these things already.
    counted_before: bool
    host: str
    user: str
    project: str
    job: str
    job_name: str
    branch: str
    url: str
    ending: str
    result: str
    things: tuple[Things, ...]


def to_line(entry: tuple[object, ...]) -> str:
    return json.dumps({"v": VERSION, **codec.encode(entry, defaults=True)}, separators=(",", ":")) + "\n"


def from_json(kind: type[T], data: bytes) -> T:
    """Of an entry or the totals. Raises NewerFormat, or ValueError if it is damaged."""
    try:
        fields = json.loads(data)
        if fields["v"] != VERSION:
            raise NewerFormat if fields["v"] > VERSION else ValueError("not a version")
        return codec.decode(kind, fields)
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it has no version") from None


def from_line(line: bytes) -> HistoryEntry:
    entry = from_json(HistoryEntry, line)
    are_sound = all(0 <= things.number < _LARGEST_COUNT and things.memory >= 0 for things in entry.things)
    if not are_sound or not 0 <= entry.time < _LATEST_TIME:
        raise ValueError("a value is out of range")
    return entry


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
    """Root may have a user's state directory. A folder of root's there would keep that user from writing history."""
    if os.geteuid() == 0 and files.is_in_a_users_folder(Directories(None, state).state_journals):
        raise OSError("it is another user's, and root leaves no files there")
    os.close(files.open_folder(folder_in(state), create=True))
    return folder_in(state)


def append(state: str, added: Sequence[HistoryEntry]) -> bool:
    """Whether they are this host's first of the day."""
    lines, name = "".join(map(to_line, added)), files.journal_name(day_of(clock.now()))
    with opened_folder(_made_folder(state)) as folder, files.opened_to_append(name, folder) as (fd, size):
        if size + len(lines) > LARGEST_FILE:
            raise OSError(f"this host's file of today has reached {LARGEST_FILE >> 20} MiB")
        files.write_lines(fd, size, lines)
    return size == 0


class Reader:
    """Reads day files, and keeps account of what it had to pass over."""

    def __init__(self, state: str) -> None:
        self.state = state
        self.folder = folder_in(state)
        # The first few damaged lines.
        self.notes: list[str] = []
        # The files that may have entries which were not read, and why.
        self.problems: set[str] = set()

    def note_damage(self, path: str, line: int) -> None:
        note = f"{path}: line {line} is damaged"
        if note not in self.notes and len(self.notes) < _MOST_LINES_NAMED:
            self.notes.append(note)

    def entries_since(self, oldest: float) -> list[HistoryEntry]:
        names = (name for name in day_files(self.folder) if name >= day_of(oldest))
        return [entry for entry in self.entries_in(names) if entry.time >= oldest]

    def entries_in(self, names: Iterable[str]) -> Iterator[HistoryEntry]:
        for path in map(partial(os.path.join, self.folder), names):
            try:
                with open(files.open_regular(path, os.O_RDONLY)[0], "rb") as file:
                    yield from self._entries_of(file, path)
            except FileNotFoundError:  # It has expired meanwhile.
                continue
            except OSError as error:
                self.problems.add(f"{path} cannot be read: {cause(error)}")

    def _entries_of(self, file: BinaryIO, path: str) -> Iterator[HistoryEntry]:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), 1):
            # A whole entry can follow a torn one, or the zeros that a crash has left.
            for piece in records.pieces(line.removeprefix(BOM_UTF8)):
                try:
                    yield from_line(piece)
                except NewerFormat:
                    self.problems.add(f"{path} has entries in a newer format: upgrade jobtrack")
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
