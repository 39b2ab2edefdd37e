"""For root: finds the state directories of this host's users, and reads each with its user's rights."""

import contextlib
import glob
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from jobtrack.base import settings, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.helper_process import NO_ANSWER, Helper, HelperFailed
from jobtrack.ledger import files, snapshot
from jobtrack.ledger.directories import LOCAL_STATE, Directories, local_dirs_of_all_users, state_dir
from jobtrack.ledger.reader import Ledger
from jobtrack.linux import procfs, scan, users
from jobtrack.linux.users import User
from jobtrack.results import Item, unchecked

_SEARCH_TIMEOUT = 10.0
_AT_ONCE = 32


class StateDir(NamedTuple):
    user: User
    path: str

    def read(self, deadline: Deadline) -> Ledger:
        return Ledger(Directories(None, self.path), snapshot.take_as(self.user, self.path, deadline))


class FoundStateDirs(NamedTuple):
    state_dirs: list[StateDir]
    # The places that could not be looked at.
    problems: list[Item]


class _Candidate(NamedTuple):
    path: str
    # None for a pattern that root has given: that stands for whoever has files there.
    user: User | None = None


def find(deadline: Deadline, *, by_processes: bool = True, only: Collection[int] | None = None) -> FoundStateDirs:
    """`by_processes` adds those that only a living process gives away. `only` are the IDs of the users to look for."""
    if os.geteuid() != 0:
        raise WrongCall("only root can act for other users")
    candidates = [_Candidate(glob.escape(state_dir()))]
    candidates += [_Candidate(settings.absolute(pattern)) for pattern in settings.OTHER_STATE_DIRS.read()]
    for uid, path in local_dirs_of_all_users():
        candidates.append(_Candidate(os.path.join(path, LOCAL_STATE), users.with_id(uid)))
    known = users.listed() if only is None else map(users.with_id, only)
    candidates += [_Candidate(settings.state_dir_under(user.home), user) for user in known if user.home]
    if by_processes:
        candidates += _named_by_processes()
    wanted = [one for one in dict.fromkeys(candidates) if only is None or not one.user or one.user.uid in only]
    timeout = deadline.within(min(_SEARCH_TIMEOUT, deadline.left / 4), at_least=1)
    results = thread.for_each(partial(_look_at, deadline=timeout), wanted, _AT_ONCE, timeout)
    found = FoundStateDirs([_roots_own()], [])
    for candidate in wanted:
        result = results.get(candidate, NO_ANSWER)
        if isinstance(result, str):
            found.problems.append(unchecked(candidate.path, f"cannot be looked at: {result}"))
        else:
            found.state_dirs.extend(result)
    distinct = {(one.user.uid, one.path): one for one in found.state_dirs if only is None or one.user.uid in only}
    return found._replace(state_dirs=[distinct[key] for key in sorted(distinct)])


def _roots_own() -> StateDir:
    """It need not exist yet. `sudo -E` and `su -m` may keep a user's, where root must leave nothing."""
    root, path = users.with_id(0), state_dir()
    is_anothers = files.is_in_a_users_folder(Directories(None, path).state_journals)
    return StateDir(root, os.path.realpath(settings.state_dir_under(root.home) if is_anothers else path))


def _named_by_processes() -> Iterator[_Candidate]:
    """A run's processes have the variables that it was recorded with. Their user need not be one that is listed."""
    of_runs = (process for process in procfs.everyone() if scan.look_at(process).run)
    seen = {(status.uid, _state_dir_in(procfs.environ(one))) for one in of_runs if (status := procfs.status(one.pid))}
    for uid, path in seen:
        user = users.with_id(uid)
        paths = (path, user.home and settings.state_dir_under(user.home))
        yield from (_Candidate(os.path.normpath(one), user) for one in paths if os.path.isabs(one))


def _state_dir_in(environ: Mapping[str, str]) -> str:
    home = environ.get("HOME", "")
    if named := environ.get(settings.STATE_DIR.variable):
        return home + named[1:] if named.startswith("~/") else named
    if os.path.isabs(environ.get("XDG_STATE_HOME", "")):
        return os.path.join(environ["XDG_STATE_HOME"], "jobtrack")
    return home and settings.state_dir_under(home)


def _look_at(candidate: _Candidate, deadline: Deadline) -> list[StateDir] | str:
    """Or why that failed. Links are resolved, so that no directory counts twice."""
    try:
        if not candidate.user:
            paths = map(os.path.realpath, filter(os.path.isdir, glob.glob(candidate.path)))
            return [StateDir(users.with_id(uid), path) for path in paths for uid in _users_of(path)]
        path = _resolved_if_used(candidate.path, candidate.user, deadline)
        return [StateDir(candidate.user, path)] if path else []
    except (OSError, HelperFailed) as error:
        return cause(error)


def _resolved_if_used(path: str, user: User, deadline: Deadline) -> str:
    try:
        return os.path.realpath(path) if user.uid in _users_of(path) else ""
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except PermissionError:  # NFS has squashed root.
        return Helper(partial(_resolved_as, user, path), unsafe=True).result(deadline)


def _resolved_as(user: User, path: str) -> str:
    users.become(user)
    return os.path.realpath(path) if os.path.isdir(path) and os.access(path, os.W_OK) else ""


def _users_of(path: str) -> set[int]:
    """Its owner and, if others may write there, the owners of its files. Root never works in a user's directory."""
    owner, found = os.stat(path).st_uid, set()
    for folder in (os.path.join(path, name) for name in ("runs", "history")):
        if os.path.lexists(folder) and stat.S_ISDIR((info := os.lstat(folder)).st_mode):
            found |= _owners_in(folder) if info.st_mode & files.OTHERS_MAY_WRITE else {info.st_uid}
    return {owner, *(found - {0})}


def _owners_in(folder: str) -> set[int]:
    owners = set()
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            owners.add(os.lstat(os.path.join(folder, name)).st_uid)
    return owners
