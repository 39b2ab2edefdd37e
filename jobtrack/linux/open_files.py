"""What a process has open or mapped: GPUs, sockets, pipes and shared memory."""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jobtrack.base import settings
from jobtrack.linux import procfs
from jobtrack.linux.procfs import Process

SHM = os.path.normpath(settings.SHM_DIR.read())
DEV = settings.DEV_DIR.read().rstrip("/") + "/"
_GPU_FILES = tuple(DEV + name for name in ("nvidia", "kfd", "dri/renderD"))
# The states of a socket. A UDP socket that listens is an unconnected one.
ESTABLISHED, _UNCONNECTED, LISTENING = 1, 7, 10
_IPV4_IN_IPV6, _LOOPBACK = b"0000000000000000FFFF0000", b"0100007F"


class OpenFiles(NamedTuple):
    # Such as nvidia0, nvidiactl, kfd or dri/renderD128.
    # None when its descriptors may not be read, as with a process that is not dumpable.
    devices: frozenset[str] | None = frozenset()
    sockets: frozenset[int] = frozenset()
    # Device and inode, not name: a semaphore is mapped under a temporary name.
    segments: frozenset[tuple[int, int]] = frozenset()


def of(process: Process, *, with_segments: bool = False) -> OpenFiles:
    folder = procfs.directory(process)
    if (fds := procfs.listing(f"{folder}/fd")) is None:
        return OpenFiles(None if procfs.living(process.identity) else frozenset())
    devices, sockets, segments = set(), set(), set()
    for fd in fds:
        path = f"{folder}/fd/{fd}"
        target = procfs.link(path)
        if target.startswith("socket:["):
            sockets.add(int(target[8:-1]))
        elif target.startswith(_GPU_FILES):
            devices.add(target.removeprefix(DEV))
        elif with_segments and target.startswith(f"{SHM}/"):
            with contextlib.suppress(OSError):
                info = os.stat(path)
                segments.add((info.st_dev, info.st_ino))
    if with_segments and os.fsencode(SHM) in (maps := procfs.read_memory(process, "maps")):
        for major, minor, inode in re.findall(rb" (\w+):(\w+) (\d+) +%s/" % re.escape(os.fsencode(SHM)), maps):
            segments.add((os.makedev(int(major, 16), int(minor, 16)), int(inode)))
    return OpenFiles(frozenset(devices), frozenset(sockets), frozenset(segments))


class InetSocket(NamedTuple):
    inode: int
    state: int
    local: bytes
    remote: bytes
    uid: int

    @property
    def port(self) -> int:
        return int(self.local.rpartition(b":")[2], 16)

    @property
    def remote_port(self) -> int:
        return int(self.remote.rpartition(b":")[2], 16)

    @property
    def stays_on_this_host(self) -> bool:
        """A connection to one of the host's addresses comes from that address, or from 127.0.0.1."""
        return self.local.rpartition(b":")[0] in (self.remote.rpartition(b":")[0], _LOOPBACK)


def inet_sockets(protocol: str) -> Iterator[InetSocket]:
    """Those of this network namespace, for "tcp" or "udp"."""
    for table in (protocol, f"{protocol}6"):
        for fields in map(bytes.split, procfs.read(f"/proc/net/{table}").splitlines()[1:]):
            local, remote = (address.removeprefix(_IPV4_IN_IPV6) for address in fields[1:3])
            yield InetSocket(int(fields[9]), int(fields[3], 16), local, remote, int(fields[7]))


def listening_ports(sockets: Collection[int] | None = None) -> dict[int, int]:
    """The port of each listening socket, by the socket's inode."""
    listening = [found for found in inet_sockets("tcp") if found.state == LISTENING]
    listening += [found for found in inet_sockets("udp") if found.state == _UNCONNECTED]
    return {found.inode: found.port for found in listening if sockets is None or found.inode in sockets}


def pipe_at(process: Process, fd: int) -> str:
    """The name of the pipe that this descriptor leads to. Empty if it leads to none."""
    target = procfs.link(f"/proc/{process.pid}/fd/{fd}")
    return target if target.startswith("pipe:") else ""


def log_of(process: Process) -> set[str]:
    """The pipes that it writes its output to. A runner goes on only when those of the job have no writer left."""
    return {pipe_at(process, fd) for fd in (1, 2)} - {""}


def pipe_ends(process: Process) -> set[tuple[str, bool]]:
    """The name of each pipe that it has open, and whether that is the end for writing."""
    folder, ends = f"{procfs.directory(process)}/fd", set()
    for fd in procfs.listing(folder) or ():
        if (target := procfs.link(f"{folder}/{fd}")).startswith("pipe:"):
            with contextlib.suppress(OSError):
                ends.add((target, bool(os.lstat(f"{folder}/{fd}").st_mode & stat.S_IWUSR)))
    return ends


def has_nvidia() -> bool:
    return os.path.exists(DEV + "nvidiactl")


def has_amd() -> bool:
    return os.path.exists(DEV + "kfd")


def has_gpu() -> bool:
    return has_nvidia() or has_amd()
