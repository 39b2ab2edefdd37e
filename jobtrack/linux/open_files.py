"""What a process has open or mapped. It can be read only while the process lives."""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Collection
from typing import NamedTuple

from jobtrack.base import settings
from jobtrack.linux import procfs
from jobtrack.linux.procfs import Process

SHM = os.path.normpath(settings.SHM_DIR.read())
_LISTENING = {"tcp": b"0A", "tcp6": b"0A", "udp": b"07", "udp6": b"07"}


class OpenFiles(NamedTuple):
    # None when its descriptors may not be read, as with a process that is not dumpable.
    devices: frozenset[str] | None = frozenset()
    sockets: frozenset[int] = frozenset()
    # Device and inode, not name: a semaphore is mapped under a temporary name.
    segments: frozenset[tuple[int, int]] = frozenset()


def of(process: Process, *, with_segments: bool = False) -> OpenFiles:
    folder = procfs.directory(process)
    if (fds := procfs.listing(f"{folder}/fd")) is None:
        return OpenFiles(None if procfs.living(process.identity) else frozenset())
    held, sockets, segments = set(), set(), set()
    for fd in fds:
        path = f"{folder}/fd/{fd}"
        target = procfs.link(path)
        if target.startswith("socket:["):
            sockets.add(int(target[8:-1]))
        elif device := gpu_file(target):
            held.add(device)
        elif with_segments and target.startswith(f"{SHM}/"):
            with contextlib.suppress(OSError):
                info = os.stat(path)
                segments.add((info.st_dev, info.st_ino))
    if with_segments and os.fsencode(SHM) in (maps := procfs.read_memory(process, "maps")):
        for major, minor, inode in re.findall(rb" (\w+):(\w+) (\d+) +%s/" % re.escape(os.fsencode(SHM)), maps):
            segments.add((os.makedev(int(major, 16), int(minor, 16)), int(inode)))
    return OpenFiles(frozenset(held), frozenset(sockets), frozenset(segments))


def listening_ports(sockets: Collection[int] | None = None) -> dict[int, int]:
    """The port of each listening socket of this network namespace, by the socket's inode."""
    ports = {}
    for table, listening in _LISTENING.items():
        for line in procfs.read(f"/proc/net/{table}").splitlines()[1:]:
            fields = line.split()
            address, state, inode = fields[1], fields[3], int(fields[9])
            if state == listening and (sockets is None or inode in sockets):
                ports[inode] = int(address.rpartition(b":")[2], 16)
    return ports


def pipe_at(process: Process, fd: int) -> str:
    """The name of the pipe that this descriptor leads to. Empty if it leads to none."""
    target = procfs.link(f"/proc/{process.pid}/fd/{fd}")
    return target if target.startswith("pipe:") else ""


def pipe_ends(process: Process) -> set[tuple[str, bool]]:
    """The name of each pipe that it has open, and whether that is the end for writing."""
    folder, ends = f"{procfs.directory(process)}/fd", set()
    for fd in procfs.listing(folder) or ():
        if (target := procfs.link(f"{folder}/{fd}")).startswith("pipe:"):
            with contextlib.suppress(OSError):
                ends.add((target, bool(os.lstat(f"{folder}/{fd}").st_mode & stat.S_IWUSR)))
    return ends


# The device files through which a process holds a GPU.


@functools.cache
def _dev_folder() -> str:
    return settings.DEV_DIR.read().rstrip("/") + "/"


def gpu_file(path: str) -> str:
    """Such as nvidia0, nvidiactl, kfd or dri/renderD128. Empty for any other file."""
    name = path[len(_dev_folder()) :] if path.startswith(_dev_folder()) else ""
    return name if name.startswith(("nvidia", "kfd", "dri/renderD")) else ""


def is_nvidia(name: str) -> bool:
    return name.startswith("nvidia")


def minor_of(name: str) -> int | None:
    """The number in nvidiaN, which need not be the card's index."""
    digits = name.removeprefix("nvidia")
    return int(digits) if digits.isdecimal() else None


def has_nvidia() -> bool:
    return os.path.exists(_dev_folder() + "nvidiactl")


def has_gpu() -> bool:
    return has_nvidia() or os.path.exists(_dev_folder() + "kfd")
