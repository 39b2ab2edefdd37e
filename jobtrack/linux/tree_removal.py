"""Removes a directory with all that is in it. It follows no link and crosses no mount, whatever changes meanwhile.

shutil.rmtree crosses mounts, stops at read-only directories, and needs a descriptor for each level.
"""

import errno
import os
import stat
from typing import NamedTuple

from jobtrack.base.errors import cause
from jobtrack.linux import mounts


class _Level(NamedTuple):
    name: str
    inode: int
    # The directories in it that are yet to be emptied.
    waiting: list[str]


def empty(top: int) -> str:
    """`top` is an O_PATH descriptor. All is removed that can be. Returns the first obstacle, if there was any."""
    return _Removal(top).run()


class _Removal:
    def __init__(self, top: int) -> None:
        self._mount = mounts.id_of(top)
        self._levels: list[_Level] = []
        self._obstacle = ""
        self._current = _opened_for_removal(top)

    def run(self) -> str:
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
        with os.scandir(self._current) as entries:
            listed = sorted(entries, key=os.DirEntry.inode)  # The order in which a disk frees them fastest.
        for entry in listed:
            try:
                if entry.is_dir(follow_symlinks=False):
                    level.waiting.append(entry.name)
                else:
                    os.unlink(entry.name, dir_fd=self._current)
            except OSError as error:
                self._note(entry.name, error)

    def _go_down(self, name: str) -> None:
        try:
            handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._current)
            try:
                if mounts.id_of(handle) != self._mount:
                    raise OSError("a file system is mounted there")
                below = _opened_for_removal(handle)
            finally:
                os.close(handle)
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
