"""Examines and removes recorded paths. Any of this can hang on a dead file server, so it runs in a helper."""

import enum
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.base.errors import cause
from jobtrack.kinds.neighbours import Start
from jobtrack.ledger import owned_paths
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.owned_paths import PathData
from jobtrack.linux import file_identity, mounts, procfs, tree_changes, tree_removal
from jobtrack.linux.file_identity import FileIdentity


class Found(enum.Enum):
    SAME = enum.auto()
    ABSENT = enum.auto()
    REPLACED = enum.auto()
    # It may be the same file, and will never be proved to be.
    UNPROVED = enum.auto()
    # It is the same file, and must stay for now.
    PROTECTED = enum.auto()
    UNSEEN = enum.auto()


class Wanted(NamedTuple):
    path: str
    # A run may have recorded several files under one name.
    records: tuple[PathData, ...]
    # The reaper's, and the run's own.
    ledgers: tuple[Directories, ...]
    # Its mount namespace may still be in use: there has been no reboot and no new container since.
    may_be_elsewhere: bool
    # Of a live job that may have reused it.
    later_job: Start | None = None

    def is_same_as(self, identity: FileIdentity) -> bool | None:
        answers = {record.identity.is_same_as(identity) for record in self.records}
        if True in answers:
            return True
        return None if None in answers else False


def examine(wanted: Wanted) -> tuple[Found, str]:
    """What is there now, and a few words on it."""
    if not os.path.isabs(wanted.path) or os.path.normpath(wanted.path) != wanted.path or "\0" in wanted.path:
        return Found.UNSEEN, "its record does not name a path"
    try:
        found, detail = _examine_here(wanted)
    except (FileNotFoundError, NotADirectoryError):
        found, detail = Found.ABSENT, ""
    except OSError as error:
        return Found.UNSEEN, cause(error)
    if found in (Found.ABSENT, Found.REPLACED) and (pid := _seen_in_its_own_namespace(wanted)):
        return Found.UNSEEN, f"it is in another mount namespace, that of pid {pid}. Reap there"
    return found, detail


def _examine_here(wanted: Wanted) -> tuple[Found, str]:
    path = wanted.path
    is_same = wanted.is_same_as(file_identity.of_path(path))
    if mounts.is_mount_point(path):  # The recorded file may be under it.
        return Found.PROTECTED, "a file system is mounted there"
    if is_same is None:
        return Found.UNPROVED, "its file system keeps no birth time and no generation, so it may be another file"
    if not is_same:
        return Found.REPLACED, "another file has this name now"
    if owned_paths.resolved(path) != path:
        return Found.UNPROVED, "a directory above it has become a link"
    refusal = next(filter(None, (owned_paths.refusal(path, ledger) for ledger in wanted.ledgers)), "")
    if refusal:
        return Found.PROTECTED, refusal
    if wanted.later_job and tree_changes.has_changed_since(path, wanted.later_job.time):
        return Found.PROTECTED, f"it has changed since {wanted.later_job.title} began, which is still going"
    return Found.SAME, ""


def _seen_in_its_own_namespace(wanted: Wanted) -> int | None:
    """As under systemd's PrivateTmp. Returns a process there."""
    others = {record.mount_namespace for record in wanted.records} - {0, mounts.namespace_of(os.getpid())}
    if not others or not wanted.may_be_elsewhere:
        return None
    inside = next((pid for pid in procfs.pids() if mounts.namespace_of(pid) in others), None)
    try:
        is_there = inside and wanted.is_same_as(file_identity.of_path(f"/proc/{inside}/root{wanted.path}"))
    except OSError:
        return None
    return inside if is_there else None


def remove(wanted: Wanted) -> str:
    """Only if it is still the same file. Returns what stood in the way, if anything did."""
    above, name = os.path.split(wanted.path)
    opened: list[int] = []
    try:
        opened.append(folder := os.open(above, os.O_PATH | os.O_DIRECTORY))
        opened.append(handle := os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
        if not wanted.is_same_as(file_identity.of_descriptor(handle)):
            return ""
        if not stat.S_ISDIR(os.fstat(handle).st_mode):
            os.unlink(name, dir_fd=folder)
        elif obstacle := tree_removal.empty(handle):
            return obstacle
        elif wanted.is_same_as(file_identity.of_path(name, folder)):
            os.rmdir(name, dir_fd=folder)
    except OSError as error:
        return cause(error)
    finally:
        for fd in opened:
            os.close(fd)
    return ""


def examine_all(paths: Sequence[Wanted]) -> list[tuple[int, str]]:
    """In a form that a helper can return."""
    return [(found.value, detail) for found, detail in map(examine, paths)]
