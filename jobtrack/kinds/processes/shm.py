"""Removes the shared memory segments that a run's dead processes leave in /dev/shm."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from jobtrack.base.errors import cause
from jobtrack.ledger import stored_items
from jobtrack.ledger.run import Run
from jobtrack.linux import open_files, procfs
from jobtrack.linux.open_files import SHM
from jobtrack.results import Evidence, Item, ItemKind, Outcome

_IPC_NAMES = ("nccl-*", "torch_*", "psm_*", "sem.mp-*")
_CLOCK_GRAIN = 0.01
Key = tuple[int, int]


def any_exist() -> bool:
    try:
        with os.scandir(SHM) as entries:
            return any(entries)
    except OSError:
        return False


def release(held: Mapping[Key, Run], doomed: Collection[int], *, dry_run: bool) -> list[Item]:
    """`doomed` are the processes that a dry run would end."""
    if not held:
        return []
    found = _named(held)
    reasons = {path: _reason_to_keep(path, info, held[_key(info)]) for path, info in found.items()}
    users = {} if all(reasons.values()) else _users(doomed)
    items = []
    for path, info in found.items():
        if reasons[path]:
            outcome, detail = Outcome.SPARED, f"kept: {reasons[path]}"
        elif _key(info) in users:
            outcome, detail = Outcome.SPARED, f"kept: pid {users[_key(info)]} uses it"
        elif dry_run:
            outcome, detail = Outcome.PLANNED, ""
        else:
            outcome, detail = _remove(path, info)
        item = Item(kind=ItemKind.SHM, id=path, outcome=outcome, evidence=Evidence.OPEN_OR_MAPPED)
        items.append(item._replace(run=held[_key(info)].id, detail=detail, memory=info.st_size))
    return items


def still_there(runs: Iterable[Run], looked_at: Collection[str]) -> list[Item]:
    """The segments that an earlier reap could not remove. Their users are dead, so nothing else leads to them."""
    segments = (item for run in runs for item in run.remaining if item.kind == ItemKind.SHM)
    return [stored_items.restore(item) for item in segments if item.id not in looked_at and os.path.lexists(item.id)]


def _key(info: os.stat_result) -> Key:
    return info.st_dev, info.st_ino


def _named(held: Collection[Key]) -> dict[str, os.stat_result]:
    found = {}
    for folder, _, names in os.walk(SHM):
        for path in (os.path.join(folder, name) for name in sorted(names)):
            with contextlib.suppress(OSError):
                if _key(info := os.lstat(path)) in held and stat.S_ISREG(info.st_mode):
                    found[path] = info
    return found


def _reason_to_keep(path: str, info: os.stat_result, run: Run) -> str:
    if os.path.dirname(path) != SHM or not any(fnmatchcase(os.path.basename(path), name) for name in _IPC_NAMES):
        return "not a known IPC name"
    if info.st_uid != run.uid:
        return "another user's"
    if _birth(path, info) < procfs.wall_time(run.began) - _CLOCK_GRAIN:
        return "made before the run"
    return "" if run.root else "it is not known when the run began"


def _birth(path: str, info: os.stat_result) -> float:
    """From statx(2), which Python does not offer. Before Linux 5.18 tmpfs has no birth time: then the oldest other."""
    import ctypes
    import struct

    want_birth, birth_offset, no_follow, here = 0x800, 80, 0x100, -100
    buffer = ctypes.create_string_buffer(256)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    answered = statx and statx(here, os.fsencode(path), no_follow, want_birth, buffer) == 0
    if answered and struct.unpack_from("I", buffer)[0] & want_birth:
        seconds, nanoseconds = struct.unpack_from("qI", buffer, birth_offset)
        return float(seconds + nanoseconds / 1e9)
    return min(info.st_atime, info.st_mtime, info.st_ctime)


def _users(ignored: Collection[int]) -> dict[Key, int]:
    processes = filter(None, (procfs.process(pid) for pid in procfs.pids() if pid not in ignored))
    return {key: process.pid for process in processes for key in open_files.of(process, with_segments=True).segments}


def _remove(path: str, info: os.stat_result) -> tuple[Outcome, str]:
    try:
        if _key(os.lstat(path)) != _key(info):
            return Outcome.GONE, ""
        os.unlink(path)
    except FileNotFoundError:
        return Outcome.GONE, ""
    except OSError as error:
        return Outcome.REMAINS, f"cannot be removed: {cause(error)}"
    return Outcome.ENDED, ""
