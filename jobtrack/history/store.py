"""The files of one user's history. Each host appends to its own file of the day, so NFS needs no lock.

docs/history.md describes the format. Released histories must stay readable.

Every key is always written. The lines have a reader of their own, since `base/codec.py` is too slow for 100,000.
"""

import json
import os
import re
import time
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple, get_origin

from jobtrack.base import clock, codec
from jobtrack.base.errors import cause
from jobtrack.ledger import files, records
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import opened_folder

VERSION = 1
_LATEST_TIME = 1e11
_LARGEST_COUNT = 1 << 32
_LARGEST_MEMORY = 1 << 64


class Things(NamedTuple):
    """Things that are alike in all but their IDs."""

    kind: str
    name: str
    outcome: str
    test: str
    number: int
    # The first few.
    ids: list[str]
    # The GPUs that they held, and for the kind "gpu" the bytes that were held there, or 0 if that is not known.
    gpus: list[str]
    memory: int


class HistoryEntry(NamedTuple):
    """One reap of one run."""

    time: float
    run: str
    # 1 for the run's first reap. The clocks of two hosts cannot be compared.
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
    things: list[Things]


class NewerHistory(Exception):
    pass


def to_line(entry: HistoryEntry) -> str:
    return json.dumps({"v": VERSION, **codec.encode(entry)}, separators=(",", ":")) + "\n"


def from_line(line: bytes) -> HistoryEntry:
    """Raises ValueError for a damaged one. Unknown keys are passed over, so that later releases can add some."""
    try:
        fields = json.loads(line.decode())
        if fields["v"] != VERSION:
            raise NewerHistory if fields["v"] > VERSION else ValueError("not a version")
        fields["time"] += 0.0  # jq writes a whole number without its ".0".
        fields["things"] = list(map(_read_things, fields["things"]))
        entry: HistoryEntry = _read_entry(fields)
    except (KeyError, TypeError, OverflowError, RecursionError):
        raise ValueError("not an entry") from None
    if not 0 <= entry.time < _LATEST_TIME or not all(map(_are_sound, entry.things)):
        raise ValueError("a value is out of range")
    return entry


def _are_sound(things: Things) -> bool:
    are_texts = {str}.issuperset(map(type, things.ids + things.gpus))
    return are_texts and 0 <= things.number < _LARGEST_COUNT and 0 <= things.memory < _LARGEST_MEMORY


def _reader_of(shape: Any) -> Callable[[dict[str, Any]], Any]:
    values_in = itemgetter(*shape._fields)
    types = [get_origin(annotation) or annotation for annotation in shape.__annotations__.values()]

    def read(fields: dict[str, Any]) -> Any:
        values = values_in(fields)
        if list(map(type, values)) != types:
            raise TypeError
        return shape._make(values)

    return read


_read_things, _read_entry = _reader_of(Things), _reader_of(HistoryEntry)


# The files of one user's history. Each host appends to its own file of the day, so NFS needs no lock.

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

    def entries_since(self, oldest: float) -> Iterator[HistoryEntry]:
        names = (name for name in day_files(self.folder) if name >= day_of(oldest))
        return (entry for entry in self.entries_in(names) if entry.time >= oldest)

    def entries_in(self, names: Iterable[str]) -> Iterator[HistoryEntry]:
        for path in map(partial(os.path.join, self.folder), names):
            try:
                with open(files.open_regular(path, os.O_RDONLY)[0], "rb") as file:
                    yield from self._entries_of(file, path)
            except FileNotFoundError:  # It has expired meanwhile.
                continue
            except OSError as error:
                self._unread[path] = f"cannot be read: {cause(error)}"

    def _entries_of(self, file: BinaryIO, path: str) -> Iterator[HistoryEntry]:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), 1):
            try:
                yield from_line(line)
            except (ValueError, NewerHistory):
                yield from self._entries_in_odd_line(line, path, number)

    def _entries_in_odd_line(self, line: bytes, path: str, number: int) -> Iterator[HistoryEntry]:
        """A whole entry can follow a torn one, or the zeros that a crash has left."""
        for piece in records.pieces(line.removeprefix(BOM_UTF8)):
            try:
                yield from_line(piece)
            except NewerHistory:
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
