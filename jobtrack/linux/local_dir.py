"""This user's directory on a local disk. It allows programs, all users can search it, and nobody else can write it."""

import contextlib
import os
import stat

from jobtrack.base import settings
from jobtrack.linux import mounts

_REMOTE = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "afs", "fuse.")
_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
SEARCH_ONLY = 0o711


def own() -> str:
    """Makes it, in the first place that is fit. Raises OSError if none is."""
    parents = [settings.absolute(parent) for parent in settings.LOCAL_DIR.read()]
    for parent in parents:
        path = os.path.join(parent, f"jobtrack-{os.geteuid()}")
        with contextlib.suppress(OSError):
            if _is_fit(os.path.realpath(parent)) and _claim(path):
                return path
    raise OSError(f"none of {', '.join(parents)} is a local folder for programs: set {settings.LOCAL_DIR.variable}")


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
