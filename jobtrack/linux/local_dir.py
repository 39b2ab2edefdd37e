"""This user's directory on a local disk. It allows programs, all users can search it, and nobody else can write it."""

import contextlib
import glob
import os
import stat
from collections.abc import Iterator

from jobtrack.base import settings
from jobtrack.linux import mounts

_REMOTE = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "afs", "fuse.")
_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
SEARCH_ONLY = 0o711


def own() -> str:
    """Makes it, in the first place that is fit. Raises OSError if none is."""
    for parent in _fit_parents():
        path = os.path.join(parent, f"jobtrack-{os.geteuid()}")
        with contextlib.suppress(OSError):
            if _claim(path):
                return path
    tried = ", ".join(settings.LOCAL_DIR.read())
    raise OSError(f"no local folder that allows programs is among {tried}: set {settings.LOCAL_DIR.variable}")


def of_all_users() -> Iterator[tuple[int, str]]:
    """Each user ID and its directory. Anyone can make `jobtrack-UID`, so it counts only if that user owns it."""
    for parent in _fit_parents():
        for path in glob.glob(os.path.join(glob.escape(parent), "jobtrack-[0-9]*")):
            with contextlib.suppress(OSError):
                if path.endswith(f"-{(uid := os.lstat(path).st_uid)}"):
                    yield uid, path


def _fit_parents() -> Iterator[str]:
    for parent in map(settings.absolute, settings.LOCAL_DIR.read()):
        with contextlib.suppress(OSError):
            if _is_fit(os.path.realpath(parent)):
                yield parent


def _is_fit(parent: str) -> bool:
    mount_id = mounts.id_at(parent)
    if any(one.id == mount_id and one.file_system.startswith(_REMOTE) for one in mounts.seen_by(os.getpid())):
        return False
    mode = os.stat(parent).st_mode
    others_may_rename = mode & _OTHERS_MAY_WRITE and not mode & stat.S_ISVTX
    return not others_may_rename and not os.statvfs(parent).f_flag & (os.ST_NOEXEC | os.ST_RDONLY)


def _claim(path: str) -> bool:
    """False if another user was there first, or may have written to it."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, SEARCH_ONLY)
    info = os.lstat(path)
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & _OTHERS_MAY_WRITE:
        return False
    os.chmod(path, SEARCH_ONLY)  # Whatever the umask.
    return True
