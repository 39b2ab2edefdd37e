"""Tells a file from a later one with the same name. An inode's number is no help alone: it is reused at once.

Python offers neither statx(2) nor name_to_handle_at(2), so both are called through ctypes.
"""

import contextlib
import os
import stat
import struct
from typing import NamedTuple

from jobtrack.linux import libc

_AT_EMPTY_PATH = 0x1000
_STATX_BTIME, _STATX_SIZE, _BIRTH_OFFSET = 0x800, 256, 80
_LONGEST_HANDLE = 128
# FUSE gives handles of this type, an inode's number and its generation, also where it counts no generations.
_FILEID_INO64_GEN = 0x81


class FileIdentity(NamedTuple):
    """It has no device number, since that can change with every mount."""

    inode: int
    # In nanoseconds since the epoch. 0 where the file system keeps none.
    birth: int = 0
    # The file system's handle in hexadecimal, which holds the inode's generation. Empty where it gives none.
    handle: str = ""

    @property
    def is_unique(self) -> bool:
        return bool(self.birth or self.handle)

    def is_same_as(self, other: "FileIdentity") -> bool | None:
        """None when that cannot be told."""
        proofs = [(self.birth, other.birth), (self.handle, other.handle)]
        comparable = [(own, others) for own, others in proofs if own and others]
        if self.inode != other.inode or any(own != others for own, others in comparable):
            return False
        return True if comparable else None


def of_path(path: str, folder: int | None = None, *, follow: bool = False) -> FileIdentity:
    with libc.closing(os.open(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as fd:
        return of_descriptor(fd)


def of_descriptor(fd: int) -> FileIdentity:
    inode = os.fstat(fd).st_ino
    try:
        return FileIdentity(inode, _birth(fd), _handle(fd))
    except ImportError:
        return FileIdentity(inode)


def _birth(fd: int) -> int:
    import ctypes

    buffer = ctypes.create_string_buffer(_STATX_SIZE)
    statx = getattr(libc.load(), "statx", None)  # glibc has it from 2.28.
    if not statx or statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, buffer) != 0:
        return 0
    (fields_given,) = struct.unpack_from("I", buffer)
    seconds, nanoseconds = struct.unpack_from("qI", buffer, _BIRTH_OFFSET)
    return int(seconds * 10**9 + nanoseconds) if fields_given & _STATX_BTIME else 0


def _handle(fd: int) -> str:
    import ctypes

    header = struct.Struct("Ii")
    buffer = ctypes.create_string_buffer(header.pack(_LONGEST_HANDLE, 0), header.size + _LONGEST_HANDLE)
    mount_id = ctypes.create_string_buffer(8)
    if libc.load().name_to_handle_at(fd, b"", buffer, mount_id, _AT_EMPTY_PATH) != 0:
        return ""
    length, handle_type = header.unpack_from(buffer)
    handle: bytes = buffer.raw[header.size : header.size + length]
    lacks_generation = handle_type == _FILEID_INO64_GEN and not any(handle[-4:])
    return "" if lacks_generation else handle.hex()


def has_changed_since(path: str, moment: float) -> bool:
    """Whether it, or anything in it, has changed.

    It follows no link and stays on one file system. What cannot be read counts as unchanged.
    """
    device, waiting = os.lstat(path).st_dev, [path]
    while waiting:
        entry = waiting.pop()
        with contextlib.suppress(OSError):
            info = os.lstat(entry)
            if info.st_ctime >= moment:
                return True
            if stat.S_ISDIR(info.st_mode) and info.st_dev == device:
                waiting += (os.path.join(entry, name) for name in os.listdir(entry))
    return False
