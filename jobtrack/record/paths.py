"""Records files and directories for removal, and makes a run's own TMPDIR."""

import os

from jobtrack.base import text
from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.log import warn
from jobtrack.ledger import owned_paths
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.owned_paths import PathData
from jobtrack.ledger.records import Owns
from jobtrack.linux import file_identity, mounts
from jobtrack.linux.file_identity import FileIdentity
from jobtrack.record import owning
from jobtrack.results import ItemKind

# A socket's path has 107 bytes. This leaves 60 of them to the run's programs.
_LONGEST_TMPDIR = 47
_TMPDIR_NAME_LENGTH = len("/jt-12345678")


def record_path(given: str, journal: Journal) -> None:
    """Raises WrongCall for a path that cannot be the run's."""
    try:
        if not given:
            raise WrongCall("it is empty")
        path = owned_paths.resolved(given)
        identity = file_identity.of_path(path)
        if refusal := owned_paths.refusal(path, journal.directories):
            raise WrongCall(refusal)
    except FileNotFoundError:
        raise WrongCall(f"{_shown(given)} does not exist: make it first, and record it then") from None
    except (OSError, ValueError) as error:
        raise WrongCall(f"{_shown(given)} is not recorded: {cause(error)}") from None
    journal.add(_record_of(path, identity))
    owning.warn_if_older_than_the_job(ItemKind.PATH, path, identity.birth / 1e9, journal)


def _shown(path: str) -> str:
    return repr(text.shortened(path, 200))


def own_tmpdir(journal: Journal) -> str | None:
    """Inside the present one, which a site may have put on a larger disk. None if it could not be recorded."""
    import tempfile

    given = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
    fits = len(os.fsencode(given)) + _TMPDIR_NAME_LENGTH <= _LONGEST_TMPDIR
    is_usable = fits and os.path.isdir(given) and os.access(given, os.W_OK)
    path = tempfile.mkdtemp(prefix="jt-", dir=given if is_usable else os.path.realpath("/tmp"))
    if journal.add(_record_of(path, file_identity.of_path(path), is_tmpdir=True)):
        return path
    os.rmdir(path)
    return None


def _record_of(path: str, identity: FileIdentity, *, is_tmpdir: bool = False) -> Owns:
    if not identity.is_unique:
        warn(f"{path} will be named and not removed: its file system keeps no birth time and no generation")
    return owning.record(ItemKind.PATH, path, PathData(identity, mounts.namespace_of(os.getpid()), is_tmpdir))
