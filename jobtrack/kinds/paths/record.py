"""Records files and directories for removal, and makes a run's own TMPDIR."""

import contextlib
import os
import pwd
from collections.abc import Iterator
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import settings, text
from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.log import warn
from jobtrack.ledger import files, journal
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Owns
from jobtrack.linux import file_identity, mounts
from jobtrack.linux.file_identity import FileIdentity
from jobtrack.linux.mounts import OF_ALL_USERS
from jobtrack.record import runs
from jobtrack.results import ItemKind

# A socket's path has 107 bytes. This leaves 60 of them to the run's programs.
_LONGEST_TMPDIR = 47
_TMPDIR_NAME_LENGTH = len("/jt-12345678")


class PathData(NamedTuple):
    """Of an `Owns` record whose ID is the path."""

    identity: FileIdentity
    # The same path can name another file in another mount namespace.
    mount_namespace: int = 0
    is_tmpdir: bool = False
    # Release 0.2.0 did not write it down.
    may_be_in_checkout: bool = True
    # It is older than the job. The record only keeps other runs from removing it.
    is_older: bool = False


def resolved_path(path: str) -> str:
    """Absolute, and with no link but the last part. A link is recorded as itself, also with a slash after it."""
    absolute = path if os.path.isabs(path) else os.path.join(settings.working_directory(), path)
    folder, name = os.path.split(absolute.rstrip("/") or "/")
    return os.path.realpath(absolute) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)


def why_never_removed(path: str, directories: Directories) -> str:
    """Why this resolved path, which exists, is never removed. Empty if it may be."""
    if path == "/":
        return "it is the root directory"
    for protected, what in _protected(path, directories):
        for form in {resolved_path(protected), os.path.realpath(protected)}:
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
    yield from ((folder, "a directory of all users") for folder in OF_ALL_USERS)
    yield settings.working_directory(), "the working directory"
    if checkout := ci.checkout_of(ci.own_environ()):
        yield checkout, "the job's checkout"
    yield os.path.normpath(os.path.join(__file__, "../../..")), "jobtrack itself"
    yield directories.state, "the state directory"
    if directories.output:
        yield directories.output, "the output directory"
        for name in (files.JOBS_FILE, files.PID_FILE, files.SPARED_FILE):
            yield os.path.join(directories.output, name), "a part of the ledger"
    if directories.builds:
        yield directories.builds, "a part of the ledger"


def record_path(given: str, journal: Journal) -> None:
    """Raises WrongCall for a path that cannot be the run's."""
    shown = repr(text.shortened(given, 200))
    try:
        if not given:
            raise WrongCall("it is empty")
        path = resolved_path(given)
        identity = file_identity.of_path(path)
        if refusal := why_never_removed(path, journal.directories):
            raise WrongCall(refusal)
    except FileNotFoundError:
        raise WrongCall(f"{shown} does not exist: make it first, and record it then") from None
    except (OSError, ValueError) as error:
        raise WrongCall(f"{shown} is not recorded: {cause(error)}") from None
    # The runner fills the checkout before the job begins.
    if is_older := runs.is_older_than_the_job(identity.birth / 1e9, journal) and not _is_in_checkout(path):
        warn(f"{path} is older than the run, and will be left. To remove it anyway: jobtrack defer -- rm -r PATH")
    journal.add(_record_of(path, identity, is_older=is_older))


def _is_in_checkout(path: str) -> bool:
    checkout = ci.checkout_of(ci.own_environ())
    return bool(checkout) and mounts.is_within(path, os.path.realpath(checkout))


def own_tmpdir(journal: Journal) -> dict[str, str]:
    """Returns the variable, if that could be recorded. It is inside the present one, which may be on a larger disk."""
    import tempfile

    given = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
    fits = len(os.fsencode(given)) + _TMPDIR_NAME_LENGTH <= _LONGEST_TMPDIR
    is_usable = fits and os.path.isdir(given) and os.access(given, os.W_OK)
    path = tempfile.mkdtemp(prefix="jt-", dir=given if is_usable else os.path.realpath("/tmp"))
    if journal.add(_record_of(path, file_identity.of_path(path), is_tmpdir=True)):
        return {"TMPDIR": path}
    os.rmdir(path)
    return {}


def _record_of(path: str, identity: FileIdentity, *, is_tmpdir: bool = False, is_older: bool = False) -> Owns:
    if not identity.is_unique:
        warn(f"{path} will be named and not removed: its file system keeps no birth time and no generation")
    data = PathData(identity, mounts.namespace_of(os.getpid()), is_tmpdir, _is_in_checkout(path), is_older)
    return journal.owns_record(ItemKind.PATH, path, data)
