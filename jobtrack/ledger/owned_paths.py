"""What the ledger says of a recorded path, and which paths it must never name."""

import contextlib
import functools
import os
import pwd
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from jobtrack.base import ci, settings
from jobtrack.ledger import files
from jobtrack.ledger.journal import Directories
from jobtrack.linux import callers, mounts
from jobtrack.linux.file_identity import FileIdentity

_OF_ALL_USERS = ("/tmp", "/var/tmp", "/dev/shm", "/home")


class PathData(NamedTuple):
    """Of an `Owns` record whose ID is the path."""

    identity: FileIdentity
    # The same path can name another file in another mount namespace.
    mount_namespace: int = 0
    is_tmpdir: bool = False


def resolved(path: str) -> str:
    """Absolute, and with no link but the last part. A link is recorded as itself, also with a slash after it."""
    absolute = path if os.path.isabs(path) else os.path.join(settings.working_directory(), path)
    folder, name = os.path.split(absolute.rstrip("/") or "/")
    return os.path.realpath(absolute) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)


@functools.cache
def common_folders() -> frozenset[str]:
    """That two jobs both use one of these says nothing."""
    return frozenset(map(os.path.realpath, ("/", os.path.expanduser("~"), *_OF_ALL_USERS)))


def overlap(ours: Iterable[str], theirs: Iterable[str]) -> bool:
    """Whether one of these resolved paths holds another, apart from the common folders."""
    pairs = product(set(ours) - common_folders(), set(theirs) - common_folders())
    return any(mounts.are_nested(one, other) for one, other in pairs)


def refusal(path: str, directories: Directories) -> str:
    """Why this resolved path, which exists, is never removed. Empty if it may be."""
    if path == "/":
        return "it is the root directory"
    for protected, what in _protected(path, directories):
        for form in {resolved(protected), os.path.realpath(protected)}:
            if mounts.is_within(form, path):
                return f"it is {what}" if form == path else f"it holds {what}"
    for folder in (directories.state, *directories.journals):
        if mounts.is_within(path, os.path.realpath(folder)):
            return "it is a part of the ledger"
    return "a file system is mounted there" if mounts.is_mount_point(path) else ""


def _protected(path: str, directories: Directories) -> Iterator[tuple[str, str]]:
    homes = [os.environ.get("HOME", "")]
    for uid in {os.geteuid(), os.lstat(path).st_uid}:
        with contextlib.suppress(KeyError):
            homes.append(pwd.getpwuid(uid).pw_dir)
    yield from ((home, "a home directory") for home in homes if os.path.isabs(home))
    yield from ((folder, "a directory of all users") for folder in _OF_ALL_USERS)
    yield settings.working_directory(), "the working directory"
    if checkout := ci.checkout_of(callers.ci_environ()):
        yield checkout, "the job's checkout"
    yield os.path.dirname(os.path.dirname(__file__)), "jobtrack itself"
    yield directories.state, "the state directory"
    if directories.output:
        yield directories.output, "the output directory"
        for name in (files.JOBS_FILE, files.PID_FILE, files.SPARED_FILE):
            yield os.path.join(directories.output, name), "a part of the ledger"
    if directories.builds:
        yield directories.builds, "a part of the ledger"
