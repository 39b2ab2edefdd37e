"""Examines and removes recorded paths. Any of this can hang on a dead file server, so it runs in a helper."""

import errno
import os
import stat
from typing import NamedTuple

from jobtrack.base.errors import cause
from jobtrack.kinds.paths.record import PathData, resolved_path, why_never_removed
from jobtrack.ledger.directories import Directories
from jobtrack.linux import file_identity, mounts, procfs
from jobtrack.linux.file_identity import FileIdentity
from jobtrack.linux.libc import closing
from jobtrack.reap.neighbours import Start
from jobtrack.rules.permission import Ground, Objection, State

_REPLACED = Objection(Ground.ANOTHER_THING, "another file has this name now")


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


def unseen(reason: str) -> Objection:
    return Objection(Ground.OUT_OF_SIGHT, f"not checked: {reason}")


def in_use(reason: str) -> Objection:
    return Objection(Ground.IN_USE, f"kept for a later sweep: {reason}")


def examine(wanted: Wanted) -> State | Objection:
    if not os.path.isabs(wanted.path) or os.path.normpath(wanted.path) != wanted.path or "\0" in wanted.path:
        return unseen("its record does not name a path")
    try:
        found = _examine_here(wanted)
    except (FileNotFoundError, NotADirectoryError):
        found = State.GONE
    except OSError as error:
        return unseen(cause(error))
    if found in (State.GONE, _REPLACED) and (pid := _seen_in_its_own_namespace(wanted)):
        return unseen(f"it is in another mount namespace, that of pid {pid}. Reap there")
    return found


def _examine_here(wanted: Wanted) -> State | Objection:
    path = wanted.path
    is_same = wanted.is_same_as(file_identity.of_path(path))
    if mounts.is_mount_point(path):  # The recorded file may be under it.
        return in_use("a file system is mounted there")
    if is_same is None:
        return Objection(
            Ground.KEPT, "kept: its file system keeps no birth time and no generation, so it may be another file"
        )
    if not is_same:
        return _REPLACED
    if resolved_path(path) != path:
        return Objection(Ground.KEPT, "kept: a directory above it has become a link")
    for ledger in wanted.ledgers:
        if refusal := why_never_removed(path, ledger):
            return in_use(refusal)
    if wanted.later_job and file_identity.has_changed_since(path, wanted.later_job.time):
        return in_use(f"it has changed since {wanted.later_job.title} began, which is still going")
    return State.THERE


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
    try:
        with (
            closing(os.open(above, os.O_PATH | os.O_DIRECTORY)) as folder,
            closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as handle,
        ):
            if not wanted.is_same_as(file_identity.of_descriptor(handle)):
                return ""
            if not stat.S_ISDIR(os.fstat(handle).st_mode):
                os.unlink(name, dir_fd=folder)
            elif obstacle := _Removal(handle).run():
                return obstacle
            elif wanted.is_same_as(file_identity.of_path(name, folder)):
                os.rmdir(name, dir_fd=folder)
    except OSError as error:
        return cause(error)
    return ""


class _Level(NamedTuple):
    name: str
    inode: int
    # The directories in it that are yet to be emptied.
    waiting: list[str]


class _Removal:
    """Empties a directory, given as an O_PATH descriptor.

    It follows no link and crosses no mount, whatever changes meanwhile.
    """

    def __init__(self, top: int) -> None:
        self._mount = mounts.id_of(top)
        self._levels: list[_Level] = []
        self._obstacle = ""
        self._current = _opened_for_removal(top)

    def run(self) -> str:
        """All is removed that can be. Returns the first obstacle, if there was any."""
        try:
            self._begin_level("")
            while self._levels[1:] or self._levels[0].waiting:
                if waiting := self._levels[-1].waiting:
                    self._go_down(waiting.pop())
                else:
                    self._go_up()
        finally:
            os.close(self._current)
        return self._obstacle

    def _begin_level(self, name: str) -> None:
        level = _Level(name, os.fstat(self._current).st_ino, [])
        self._levels.append(level)
        for entry in sorted(os.scandir(self._current), key=os.DirEntry.inode):  # A disk frees them fastest that way.
            try:
                if entry.is_dir(follow_symlinks=False):
                    level.waiting.append(entry.name)
                else:
                    os.unlink(entry.name, dir_fd=self._current)
            except OSError as error:
                self._note(entry.name, error)

    def _go_down(self, name: str) -> None:
        try:
            with closing(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._current)) as handle:
                if mounts.id_of(handle) != self._mount:
                    raise OSError("a file system is mounted there")
                below = _opened_for_removal(handle)
        except OSError as error:
            self._remove_folder(name, obstacle=error)  # An empty one needs no opening.
            return
        self._move_to(below)
        self._begin_level(name)

    def _go_up(self) -> None:
        emptied = self._levels.pop()
        self._move_to(os.open("..", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._current))
        if os.fstat(self._current).st_ino != self._levels[-1].inode or mounts.id_of(self._current) != self._mount:
            raise OSError("a directory in it was moved during the removal")
        self._remove_folder(emptied.name)

    def _move_to(self, folder: int) -> None:
        os.close(self._current)
        self._current = folder

    def _remove_folder(self, name: str, obstacle: OSError | None = None) -> None:
        try:
            os.rmdir(name, dir_fd=self._current)
        except OSError as error:
            self._note(name, obstacle or error)

    def _note(self, name: str, error: OSError) -> None:
        if error.errno != errno.ENOENT and not self._obstacle:
            path = os.path.join(*(level.name for level in self._levels), name)
            self._obstacle = f"{path}: {cause(error)}"


def _opened_for_removal(handle: int) -> int:
    """Tools such as Go and Bazel make their directories read-only."""
    path, info = f"/proc/self/fd/{handle}", os.fstat(handle)
    if info.st_uid == os.geteuid() and info.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(path, stat.S_IMODE(info.st_mode) | stat.S_IRWXU)
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY)
