"""The users of this host, and how root does something as one of them."""

import functools
import os
import pwd
from typing import NamedTuple


class User(NamedTuple):
    uid: int
    name: str
    gid: int
    home: str

    @property
    def groups(self) -> list[int]:
        return os.getgrouplist(self.name, self.gid)


@functools.cache
def name_of(uid: int) -> str:
    return with_id(uid).name


def with_id(uid: int) -> User:
    """One that has no account gets the group of the same number, and no home."""
    try:
        return _user(pwd.getpwuid(uid))
    except KeyError:
        return User(uid, str(uid), uid, "")


def current() -> User:
    return with_id(os.geteuid())


def listed() -> list[User]:
    """A directory service may list only some of its users, or none."""
    return [_user(account) for account in pwd.getpwall()]


def _user(account: pwd.struct_passwd) -> User:
    return User(account.pw_uid, account.pw_name, account.pw_gid, account.pw_dir)


def become(user: User) -> None:
    """For good, so only in a helper process."""
    if user.uid != os.geteuid():
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
