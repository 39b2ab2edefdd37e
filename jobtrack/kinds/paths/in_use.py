"""Finds who uses a path, or anything below it. It reads only /proc, apart from the paths themselves."""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import PurePosixPath

from jobtrack.linux import mark, mounts, procfs
from jobtrack.linux.procfs import Process

# A path that is used, and a few words on who uses it and how.
Use = tuple[str, str]


def uses_of(paths: Collection[str], ignored: Collection[int], *, with_mounts: bool = True) -> dict[str, str]:
    """One use of each path that has any. The paths have no links in them."""
    wanted = set(paths)
    found: dict[str, str] = {}
    processes = [process for process in procfs.everyone() if process.pid not in ignored]
    mounted = _by_mounts(wanted, processes) if with_mounts else ()
    for used, how in chain(_by_processes(processes), _by_locks(wanted, ignored), mounted):
        for path in wanted.intersection(_with_parents(used)):
            found.setdefault(path, how)
    return found


def _with_parents(path: str) -> Iterator[str]:
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]


def _by_processes(processes: Iterable[Process]) -> Iterator[Use]:
    sockets = _bound_sockets()
    for process in processes:
        folder = procfs.directory(process)
        links = ("cwd", "root", "exe", *(f"fd/{fd}" for fd in procfs.listing(f"{folder}/fd") or ()))
        targets = {procfs.link(f"{folder}/{link}") for link in links}
        # A socket that was bound by a relative name is taken to be below the present working directory.
        bound = (sockets[target] for target in targets if target in sockets)
        targets |= {os.path.normpath(os.path.join(procfs.link(f"{folder}/cwd"), name)) for name in bound}
        targets |= set(map(os.fsdecode, re.findall(rb" (/.*)", procfs.read_memory(process, "maps"))))
        who = f"pid {process.pid} uses it"
        yield from ((target, who) for target in targets)
        # A reaper, its helpers and a guard have this mark. They may have inherited the variable, but make no use of it.
        if mark.read(process.pid) != (mark.SPARED, mark.NO_RUN):
            yield procfs.variable(procfs.raw_environ(process), "TMPDIR"), f"it is the TMPDIR of pid {process.pid}"


def _bound_sockets() -> dict[str, str]:
    """The path of each Unix socket that has one, by what a descriptor of it links to."""
    rows = (os.fsdecode(line).split(None, 7) for line in procfs.read("/proc/net/unix").split(b"\n")[1:])
    return {f"socket:[{row[6]}]": row[7] for row in rows if len(row) == 8 and not row[7].startswith("@")}


def _by_locks(paths: Iterable[str], ignored: Collection[int]) -> Iterator[Use]:
    """Locks are the one use of a file that shows also for another user's process."""
    locks = re.findall(rb" (-?\d+) (\w+):(\w+):(\d+) ", procfs.read("/proc/locks"))
    locked = {
        (os.makedev(int(major, 16), int(minor, 16)), int(inode))
        for pid, major, minor, inode in locks
        if int(pid) not in ignored
    }
    for path in paths if locked else ():
        with contextlib.suppress(OSError):
            info = os.lstat(path)
            if (info.st_dev, info.st_ino) in locked and not stat.S_ISLNK(info.st_mode):
                yield path, "a process holds a lock on it"


def _by_mounts(paths: Iterable[str], processes: Iterable[Process]) -> Iterator[Use]:
    """As a container's volume. Every user may read another's mounts."""
    own = {mount.id: mount for mount in mounts.seen_by(os.getpid())}
    sources = {}
    for path in paths:
        with contextlib.suppress(OSError, KeyError, ValueError):
            mount = own[mounts.id_at(path)]
            sources[mount.device, str(mount.source / PurePosixPath(path).relative_to(mount.target))] = path
    devices, namespaces = {device for device, _ in sources}, set()
    for process in processes:
        namespace = mounts.namespace_of(process.pid)
        if namespace and namespace in namespaces:
            continue
        namespaces.add(namespace)
        for mount in (mount for mount in mounts.seen_by(process.pid) if mount.device in devices):
            for source in _with_parents(mount.source):
                if used := sources.get((mount.device, source)):
                    yield used, f"it is mounted at {mount.target} for pid {process.pid}"
