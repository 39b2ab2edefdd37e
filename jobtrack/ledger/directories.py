"""Where a ledger is: the output directory, the state directory, and this user's local directory."""

import contextlib
import functools
import glob
import os
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import hung, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper
from jobtrack.ledger import files
from jobtrack.linux import mounts, users
from jobtrack.linux.mounts import is_within

LOCAL_STATE = "state"
SEARCH_ONLY = 0o711
_LOOK_TIMEOUT = 1.0
# What Docker gives a user without an account, and Debian a system user.
_NO_HOMES = ("/", "/nonexistent")
_REMOTE = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "afs", "fuse.")


class Directories(NamedTuple):
    output: str | None
    state: str
    # In some CI jobs: a folder beside the checkout. It outlives the job's container, which the home directory may not.
    builds: str | None = None
    # At the far end of a visit over ssh: the runs that it is for. The state directory may be the reap's own, shared.
    visited: tuple[str, ...] = ()

    @classmethod
    def from_settings(cls, output: str | None = None, *, makes_output_path: bool = True) -> "Directories":
        """OUTPUT_PATH is a common name, and may be meant for a file that the job is yet to write."""
        job_environ = ci.own_environ()
        environ = settings.with_directories_of(job_environ)
        beside_checkout = next(filter(None, (job_environ.get(system.lasting_folder) for system in ci.SYSTEMS)), "")
        builds = os.path.join(beside_checkout, f"jobtrack-{os.geteuid()}") if os.path.isabs(beside_checkout) else None
        is_named = output or environ.get(settings.OUTPUT_DIR.variable)
        path = settings.output_dir(output, environ)
        if path and not (is_named or makes_output_path or hung.is_known(path) or os.path.isdir(path)):
            path = None
        return cls(path, state_dir(environ), builds)

    @classmethod
    def for_recording(cls, output: str | None = None, *, makes_output_path: bool = True) -> "Directories":
        """Without those that are known to hang. A reap keeps them, since it has to report them."""
        named = cls.from_settings(output, makes_output_path=makes_output_path)
        output, builds = (None if hung.is_known(path or "") else path for path in (named.output, named.builds))
        state = local_state_dir() if hung.is_known(named.state) else named.state
        return cls(output, state, builds)

    @property
    def state_journals(self) -> str:
        return os.path.join(self.state, "runs")

    @property
    def output_journals(self) -> str | None:
        return self.output and os.path.join(self.output, files.JOURNALS)

    @property
    def copy(self) -> str:
        """Where there is no output directory, the second copy of a journal goes here."""
        return "" if self.output else self.builds or ""

    @property
    def journals(self) -> list[str]:
        """The state directory first: it outlives the checkout."""
        return [folder for folder in (self.state_journals, self.output_journals, self.copy) if folder]

    def files_of(self, run_id: str) -> str:
        """For its stand-ins, engines and deferred commands. With no output directory, also for its plain files."""
        return os.path.join(self.state, "files", run_id)

    def private_file(self, run_id: str, folder: str, name: str) -> str:
        """Among a run's files. The name may come from a journal, and cannot lead out of the folder."""
        return os.path.join(self.files_of(run_id), folder, os.path.basename(name))

    def plain_files(self, run_id: str) -> str:
        return self.output or self.files_of(run_id)


def state_dir(environ: Mapping[str, str] = os.environ) -> str:
    """Unless it is named, it is never in a checkout."""
    if named := environ.get(settings.STATE_DIR.variable):
        return settings.absolute(named)
    # `sudo -E` keeps the caller's home. A folder of root's there would keep that user from recording.
    if os.geteuid() == 0 and "SUDO_UID" in environ and environ.get("HOME") != users.current().home:
        environ = {"HOME": users.current().home}
    in_xdg = os.path.join(environ.get("XDG_STATE_HOME", ""), "jobtrack")
    home = environ.get("HOME") or os.path.expanduser("~")  # It stays "~" for a user without an account.
    is_no_home = home in _NO_HOMES and not os.access("/", os.W_OK)
    in_home = "" if is_no_home else settings.state_dir_under(home)
    defaults = map(os.path.normpath, filter(os.path.isabs, (in_xdg, in_home)))
    return next((path for path in defaults if not _is_in_a_checkout(path)), "") or local_state_dir()


def local_state_dir() -> str:
    """For a user without a usable home. With no local directory either, it is one that nothing can be written to."""
    try:
        return os.path.join(local_dir(), LOCAL_STATE)
    except OSError:
        return os.path.join(os.devnull, LOCAL_STATE)


def _is_in_a_checkout(path: str) -> bool:
    checkout = ci.checkout_of(ci.own_environ())
    if checkout and is_within(path, os.path.normpath(checkout)):
        return True
    # People keep their real home in git too.
    home = users.current().home
    is_usual = path == os.path.normpath(settings.state_dir_under(home))
    return not is_usual and not hung.is_known(path) and _has_git_above(path, home)


@functools.cache
def _has_git_above(path: str, home: str) -> bool:
    parts = path.split("/")
    above = ("/".join(parts[:end]) for end in range(2, len(parts)))
    signs = [os.path.join(folder, ".git") for folder in above if folder != os.path.normpath(home)]
    return Helper(lambda: any(map(os.path.exists, signs))).result_or(Deadline(_LOOK_TIMEOUT), lambda failure: False)


def local_dir() -> str:
    """Makes this user's directory on a local disk. Raises OSError if no place is fit.

    It allows programs, all users can search it, and nobody else can write it.
    """
    for parent in _fit_parents():
        path = os.path.join(parent, f"jobtrack-{os.geteuid()}")
        with contextlib.suppress(OSError):
            if _claim(path):
                return path
    tried = ", ".join(settings.LOCAL_DIR.read())
    raise OSError(f"no local folder that allows programs is among {tried}: set {settings.LOCAL_DIR.variable}")


def local_dirs_of_all_users() -> Iterator[tuple[int, str]]:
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
    others_may_rename = mode & files.OTHERS_MAY_WRITE and not mode & stat.S_ISVTX
    return not others_may_rename and not os.statvfs(parent).f_flag & (os.ST_NOEXEC | os.ST_RDONLY)


def _claim(path: str) -> bool:
    """False if another user was there first, or may have written to it."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, SEARCH_ONLY)
    info = os.lstat(path)
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & files.OTHERS_MAY_WRITE:
        return False
    os.chmod(path, SEARCH_ONLY)  # Whatever the umask.
    return True
