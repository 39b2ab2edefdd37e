"""Who is connected to whom on this host, by the sockets' inodes. It covers this network namespace only."""

import os
import stat
import struct
from _socket import SOCK_RAW, socket
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

from jobtrack.linux import open_files, procfs
from jobtrack.linux.open_files import ESTABLISHED, LISTENING, InetSocket

# From sock_diag(7). /proc/net/unix does not name a socket's peer.
_NETLINK, _SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _UNIX, _ALL_STATES = 16, 4, 20, 0x301, 1, 0xFFFFFFFF
_NAME, _FILE, _PEER, _WAITING = range(4)
_UID = 7
_SHOWN = 0b1001111  # The name, the file, the peer, the waiting clients and the user.
_HEADER, _REQUEST, _ANSWER, _ATTRIBUTE = map(struct.Struct, ("IHHII", "BBHIIIII", "BBBBIII", "HH"))


class UnixSocket(NamedTuple):
    inode: int
    listens: bool
    # A path, or an abstract name after a zero. An accepted socket has that of its listener.
    name: bytes
    # The low 32 bits of the inode of the file at that path.
    file: int
    peer: int
    # The clients of a listener that it has not accepted yet.
    waiting: tuple[int, ...]
    # None before Linux 5.3.
    uid: int | None

    @property
    def path(self) -> str:
        return "" if self.name.startswith(b"\0") else os.fsdecode(self.name.rstrip(b"\0"))


class Connection(NamedTuple):
    client: int
    # The listener, and the accepted socket.
    server: frozenset[int]


class Sockets:
    """Each table is read once, when it is first needed."""

    @cached_property
    def unix(self) -> dict[int, UnixSocket]:
        try:
            return {found.inode: found for found in map(_unix_socket, _ask_for_unix_sockets())}
        except OSError:  # gVisor and some kernels have no sock_diag.
            return {}

    @cached_property
    def tcp(self) -> list[InetSocket]:
        return list(open_files.inet_sockets("tcp"))

    def of_user(self, uid: int) -> set[int]:
        return {found.inode for table in (self.unix.values(), self.tcp) for found in table if found.uid == uid}

    def connections_to(self, inodes: Collection[int]) -> list[Connection]:
        """Those in which one of these sockets is the server's end."""
        return [*self._unix_connections_to(inodes), *self._tcp_connections_to(inodes)] if inodes else []

    def _unix_connections_to(self, inodes: Collection[int]) -> Iterator[Connection]:
        named = [found for inode in inodes if (found := self.unix.get(inode)) and found.name]
        for listener in (found for found in named if found.listens):
            for accepted in named:
                if accepted.name == listener.name and accepted.peer:
                    yield Connection(accepted.peer, frozenset({listener.inode, accepted.inode}))
            yield from (Connection(client, frozenset({listener.inode})) for client in listener.waiting)

    def _tcp_connections_to(self, inodes: Collection[int]) -> Iterator[Connection]:
        listeners = {
            found.port: found.inode for found in self.tcp if found.state == LISTENING and found.inode in inodes
        }
        by_ends = {(found.local, found.remote): found for found in self.tcp if found.state == ESTABLISHED}
        for accepted in by_ends.values():
            client = by_ends.get((accepted.remote, accepted.local))
            # One that is still waiting to be accepted has no inode.
            if client and accepted.port in listeners and (accepted.inode in inodes or not accepted.inode):
                yield Connection(client.inode, frozenset({listeners[accepted.port], accepted.inode}))

    def peers_of(self, inodes: Collection[int]) -> set[int]:
        """The other ends of those that are socket pairs."""
        return {found.peer for inode in inodes if (found := self.unix.get(inode)) and found.peer and not found.name}

    def is_only_a_client(self, inodes: Collection[int]) -> bool:
        """Whether these are connected Unix sockets, and no listener."""
        found = [self.unix[inode] for inode in inodes if inode in self.unix]
        return any(one.peer for one in found) and not any(one.listens for one in found)

    def is_cut_off(self, pid: int, inodes: Collection[int]) -> bool:
        """Whether the process listens only on Unix sockets whose files are gone, and has no client left."""
        listeners = [found for inode in inodes if (found := self.unix.get(inode)) and found.listens]
        if not listeners or any(found.state == LISTENING and found.inode in inodes for found in self.tcp):
            return False
        return all(self._has_lost_its_file(pid, found) for found in listeners) and not self.connections_to(inodes)

    def _has_lost_its_file(self, pid: int, listener: UnixSocket) -> bool:
        """ssh binds its socket under one name and then gives it another, so the whole folder is searched."""
        if (start := _start_of(listener.path, pid)) is None:
            return False
        folder = start + os.path.dirname(listener.path)
        try:
            entries = [os.lstat(f"{folder}/{name}") for name in os.listdir(folder)]
        except FileNotFoundError:
            return not os.path.exists(folder)
        except OSError:
            return False
        files = {info.st_ino & 0xFFFFFFFF for info in entries if stat.S_ISSOCK(info.st_mode)}
        # An overlay may show another inode than the one below it. So a socket counts unless it is surely another's.
        of_others = {found.file for found in self.unix.values() if found.listens and found.file != listener.file}
        return listener.file not in files and (not os.path.exists(start + listener.path) or files <= of_others)


def _start_of(path: str, pid: int) -> str | None:
    """Where a path of that process begins, if that can be seen. A daemon that has gone to / no longer shows that."""
    if not os.path.isabs(path):
        return f"/proc/{pid}/cwd/" if path and procfs.link(f"/proc/{pid}/cwd") not in ("", "/") else None
    if os.path.exists(f"/proc/{pid}/root/"):
        return f"/proc/{pid}/root"
    return "" if procfs.read(f"/proc/{pid}/mountinfo") == procfs.read("/proc/self/mountinfo") else None


def _ask_for_unix_sockets() -> Iterator[bytes]:
    request = _REQUEST.pack(_UNIX, 0, 0, _ALL_STATES, 0, _SHOWN, 0, 0)
    with closing(socket(_NETLINK, SOCK_RAW, _SOCK_DIAG)) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST, 1, 0) + request)
        while data := kernel.recv(1 << 16):
            for kind, answer in _parts(data, _HEADER):
                if kind != _BY_FAMILY:  # The end, or an error.
                    return
                yield answer


def _unix_socket(answer: bytes) -> UnixSocket:
    _, _, state, _, inode, *_ = _ANSWER.unpack_from(answer)
    attributes = dict(_parts(answer[_ANSWER.size :], _ATTRIBUTE))

    def numbers(kind: int) -> tuple[int, ...]:
        return tuple(memoryview(attributes.get(kind, b"")).cast("I"))

    file, peer = (next(iter(numbers(kind)), 0) for kind in (_FILE, _PEER))
    uid = next(iter(numbers(_UID)), None)
    return UnixSocket(inode, state == LISTENING, attributes.get(_NAME, b""), file, peer, numbers(_WAITING), uid)


def _parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """The type and the body of each message or attribute. Each is padded to a multiple of four bytes."""
    while data:
        length, kind, *_ = header.unpack_from(data)
        yield kind, data[header.size : length]
        data = data[(length + 3) & ~3 :]
