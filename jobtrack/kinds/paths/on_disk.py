"""Examines recorded paths, removes them, and finds who uses them.

Any of this can hang on a dead file server, so it runs in a helper.
"""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import PurePosixPath
from typing import NamedTuple

from jobtrack.base.errors import cause
from jobtrack.kinds.paths.record import PathData, resolved_path, why_never_removed
from jobtrack.ledger.directories import Directories
from jobtrack.linux import file_identity, mark, mounts, procfs
from jobtrack.linux.libc import closing
from jobtrack.linux.procfs import Process
from jobtrack.reap.neighbours import Start
from jobtrack.rules.permission import Ground, Objection, State

_REPLACED = Objection(Ground.ANOTHER_THING, "another file has this name now")
# A path that is used, and a few words on who uses it and how.
Use = tuple[str, str]


class Wanted(NamedTuple):
    path: str
    # The latest, where a run has recorded several files under one name.
    record: PathData
    # The reaper's, and the run's own.
    ledgers: tuple[Directories, ...]
    # Its mount namespace may still be in use: there has been no reboot and no new container since.
    may_be_elsewhere: bool
    # Of a live job that may have reused it.
    later_job: Start | None = None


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
    is_same = wanted.record.identity.is_same_as(file_identity.of_path(path))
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
    identity, namespace = wanted.record.identity, wanted.record.mount_namespace
    if namespace in (0, mounts.namespace_of(os.getpid())) or not wanted.may_be_elsewhere:
        return None
    inside = next((pid for pid in procfs.pids() if mounts.namespace_of(pid) == namespace), None)
    try:
        is_there = inside and identity.is_same_as(file_identity.of_path(f"/proc/{inside}/root{wanted.path}"))
    except OSError:
        return None
    return inside if is_there else None


def remove(wanted: Wanted) -> str:
    """Only if it is still the same file. Returns what stood in the way, if anything did."""
    above, name = os.path.split(wanted.path)
    is_same = wanted.record.identity.is_same_as
    try:
        with (
            closing(os.open(above, os.O_PATH | os.O_DIRECTORY)) as folder,
            closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as handle,
        ):
            if not is_same(file_identity.of_descriptor(handle)):
                return ""
            if not stat.S_ISDIR(os.fstat(handle).st_mode):
                os.unlink(name, dir_fd=folder)
            elif obstacles := _empty(handle):
                return obstacles[0]
            elif is_same(file_identity.of_path(name, folder)):
                os.rmdir(name, dir_fd=folder)
    except OSError as error:
        return cause(error)
    return ""


def _empty(handle: int) -> list[str]:
    """Removes all that it can from a directory, given as an O_PATH descriptor. Returns what stood in the way.

    It follows no link and crosses no mount, whatever changes meanwhile.
    """
    obstacles = []
    with closing(_opened_for_removal(handle)) as folder:
        for entry in sorted(os.scandir(folder), key=os.DirEntry.inode):  # A disk frees them fastest that way.
            try:
                if entry.is_dir(follow_symlinks=False):
                    obstacles += [f"{entry.name}/{obstacle}" for obstacle in _remove_directory(entry.name, folder)]
                else:
                    os.unlink(entry.name, dir_fd=folder)
            except (OSError, RecursionError) as error:
                if not isinstance(error, FileNotFoundError):
                    obstacles.append(f"{entry.name}: {cause(error)}")
    return obstacles


def _remove_directory(name: str, folder: int) -> list[str]:
    with contextlib.suppress(OSError):
        os.rmdir(name, dir_fd=folder)  # An empty one needs no opening, which its owner may not allow.
        return []
    with closing(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)) as handle:
        if mounts.id_of(handle) != mounts.id_of(folder):
            raise OSError("a file system is mounted there")
        if obstacles := _empty(handle):
            return obstacles
    os.rmdir(name, dir_fd=folder)
    return []


def _opened_for_removal(handle: int) -> int:
    """Tools such as Go and Bazel make their directories read-only."""
    path, info = f"/proc/self/fd/{handle}", os.fstat(handle)
    if info.st_uid == os.geteuid() and info.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(path, stat.S_IMODE(info.st_mode) | stat.S_IRWXU)
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY)


def uses_of(paths: Collection[str], ignored: Collection[int], *, with_mounts: bool = True) -> dict[str, Objection]:
    """One use of each path, or of anything below it, as /proc shows it. The paths have no links in them."""
    wanted = set(paths)
    found: dict[str, Objection] = {}
    processes = [process for process in procfs.everyone() if process.pid not in ignored]
    mounted = _by_mounts(wanted, processes) if with_mounts else ()
    for used, how in chain(_by_processes(processes), _by_locks(wanted, ignored), mounted):
        for path in wanted.intersection(_with_parents(used)):
            found.setdefault(path, in_use(how))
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
    devices = {device for device, _ in sources}
    # A process whose namespace may not be read counts as one of its own.
    one_in_each_namespace = {mounts.namespace_of(process.pid) or -process.pid: process for process in processes}
    for process in one_in_each_namespace.values():
        for mount in (mount for mount in mounts.seen_by(process.pid) if mount.device in devices):
            for source in _with_parents(mount.source):
                if used := sources.get((mount.device, source)):
                    yield used, f"it is mounted at {mount.target} for pid {process.pid}"
