"""Where the state directory is. Unless it is named, it is never in a checkout."""

import functools
import os
from collections.abc import Mapping

from jobtrack.base import ci, hung, settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.linux import callers, local_dir, users
from jobtrack.linux.mounts import is_within

LOCAL_STATE = "state"
_LOOK_TIMEOUT = 1.0
# What Docker gives a user without an account, and Debian a system user.
_NO_HOMES = ("/", "/nonexistent")


def state_dir(environ: Mapping[str, str] = os.environ) -> str:
    if named := environ.get(settings.STATE_DIR.variable):
        return settings.absolute(named)
    in_xdg = os.path.join(environ.get("XDG_STATE_HOME", ""), "jobtrack")
    home = os.path.expanduser("~")  # It stays "~" for a user without an account.
    is_no_home = home in _NO_HOMES and not os.access("/", os.W_OK)
    in_home = "" if is_no_home else settings.state_dir_under(home)
    defaults = map(os.path.normpath, filter(os.path.isabs, (in_xdg, in_home)))
    return next((path for path in defaults if not _is_in_a_checkout(path)), "") or local_state_dir()


def local_state_dir() -> str:
    """For a user without a usable home. With no local directory either, it is one that nothing can be written to."""
    try:
        return os.path.join(local_dir.own(), LOCAL_STATE)
    except OSError:
        return os.path.join(os.devnull, LOCAL_STATE)


def _is_in_a_checkout(path: str) -> bool:
    checkout = ci.checkout_of(callers.ci_environ())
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
    try:
        return Helper(lambda: any(map(os.path.exists, signs))).result(Deadline(_LOOK_TIMEOUT))
    except HelperFailed:
        return False
