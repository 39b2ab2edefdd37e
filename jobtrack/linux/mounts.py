"""Where a file lies: on which mount, and within which folders."""

import functools
import os
import re
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from jobtrack.linux import libc, procfs

OF_ALL_USERS = ("/tmp", "/var/tmp", "/dev/shm", "/home")


class Mount(NamedTuple):
    id: int
    # As major:minor.
    device: str
    # What is mounted, as a path within its own file system, and where.
    source: str
    target: str
    # Such as ext4 or nfs4.
    file_system: str


def id_of(fd: int) -> int:
    """A bind mount has an ID of its own, though its device number may be its parent's."""
    found = re.search(rb"mnt_id:\s*(\d+)", procfs.read(f"/proc/self/fdinfo/{fd}"))
    return int(found[1]) if found else -os.fstat(fd).st_dev


def id_at(path: str) -> int:
    with libc.closing(os.open(path, os.O_PATH | os.O_NOFOLLOW)) as fd:
        return id_of(fd)


def is_mount_point(path: str) -> bool:
    return id_at(path) != id_at(os.path.dirname(path))


def seen_by(pid: int) -> list[Mount]:
    return [_mount_in(line.split(b" ")) for line in procfs.read(f"/proc/{pid}/mountinfo").split(b"\n") if line]


def _mount_in(row: list[bytes]) -> Mount:
    file_system = _unescaped(row[row.index(b"-", 5) + 1])
    return Mount(int(row[0]), row[2].decode(), _unescaped(row[3]), _unescaped(row[4]), file_system)


def _unescaped(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), path))


def namespace_of(pid: int) -> int:
    """0 when it may not be read."""
    return int(procfs.link(f"/proc/{pid}/ns/mnt").strip("mnt:[]") or 0)


def is_within(path: str, top: str) -> bool:
    """Also true of `top` itself."""
    return path == top or path.startswith(os.path.join(top, ""))


def are_nested(one: str, other: str) -> bool:
    """Whether either path is within the other."""
    return is_within(one, other) or is_within(other, one)


@functools.cache
def common_folders() -> frozenset[str]:
    """That two jobs both use one of these says nothing."""
    return frozenset(map(os.path.realpath, ("/", os.path.expanduser("~"), *OF_ALL_USERS)))


def overlap(ours: Iterable[str], theirs: Iterable[str]) -> bool:
    """Whether one of these resolved paths holds another, apart from the common folders."""
    pairs = product(set(ours) - common_folders(), set(theirs) - common_folders())
    return any(are_nested(one, other) for one, other in pairs)
