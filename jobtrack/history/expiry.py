"""Keeps the history within its age and its size. What expires is first added to the totals, so no counter falls."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.history import counts, store
from jobtrack.history.counts import Total
from jobtrack.ledger import files
from jobtrack.ledger.records import NewerFormat

KEPT_FOR = 90 * 86400
LARGEST_HISTORY = 256 << 20
# One call stops after this much, so that it holds up no job. The next goes on.
_MOST_AT_ONCE = 8 << 20
_LARGEST_TOTALS = 16 << 20
_LOCK_LASTS = 600


class Expired(NamedTuple):
    """The file of the totals."""

    projects: tuple[Total, ...] = ()
    # The day files that were added last. They count no more, even if they could not be deleted yet.
    files: tuple[str, ...] = ()


def totals_file(folder: str) -> str:
    return os.path.join(folder, f"totals.{os.geteuid()}.json")


def read(folder: str) -> Expired:
    """Raises OSError, NewerFormat, or ValueError if the file is damaged."""
    try:
        return store.from_json(Expired, files.read(totals_file(folder), _LARGEST_TOTALS)[2])
    except FileNotFoundError:
        return Expired()


def expire(state: str) -> None:
    folder = store.folder_in(state)
    for name in files.names_in(folder):  # Containers get a new host name for each job.
        if name.startswith("swept.") and name.endswith(f".{os.geteuid()}"):
            _remove_if_older(os.path.join(folder, name), KEPT_FOR)
    lock = os.path.join(folder, f"expiring.{os.geteuid()}")
    if _due(folder) and _take_lock(lock):
        try:
            with contextlib.suppress(NewerFormat):  # That release will do it.
                _add_and_remove(state)
        finally:
            os.unlink(lock)


def _add_and_remove(state: str) -> None:
    folder = store.folder_in(state)
    try:
        before = read(folder)
    except ValueError:
        before = Expired()
    _remove(folder, before.files)
    entries, added, size = [], [], 0
    for name, its_size in _due(folder):
        reader = store.Reader(state)
        found = list(reader.entries_in([name]))
        if reader.problems:  # Its entries would be lost to the counters.
            continue
        entries += found
        added.append(name)
        size += its_size
        if size >= _MOST_AT_ONCE:
            break
    totals = counts.added_up([*before.projects, *counts.totals_of(entries)])
    files.replace(totals_file(folder), store.to_line(Expired(tuple(totals), tuple(added))).encode())
    _remove(folder, added)


def _due(folder: str) -> list[tuple[str, int]]:
    """Names and sizes, the oldest first. Today's files stay, since their hosts still append to them."""
    sizes = {}
    for name in store.day_files(folder):
        with contextlib.suppress(FileNotFoundError):
            sizes[name] = os.lstat(os.path.join(folder, name)).st_size
    oldest_kept, today = store.day_of(clock.now() - KEPT_FOR), store.day_of(clock.now())
    due, excess = [], sum(sizes.values()) - LARGEST_HISTORY
    for name, size in sizes.items():
        if name < oldest_kept or (excess > 0 and name < today):
            due.append((name, size))
            excess -= size
    return due


def _remove(folder: str, names: Sequence[str]) -> None:
    for name in set(store.day_files(folder)).intersection(names):
        os.unlink(os.path.join(folder, name))


def _remove_if_older(path: str, seconds: float) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.lstat(path).st_mtime < clock.now() - seconds:
            os.unlink(path)


def _take_lock(path: str) -> bool:
    """Among all hosts. Making a file is atomic on NFS too, and needs no lock daemon."""
    _remove_if_older(path, _LOCK_LASTS)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True
