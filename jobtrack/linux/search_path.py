"""Finds commands on PATH, and tells them from a run's stand-ins for them."""

import os
from collections.abc import Iterator

from jobtrack.base import hung

# The name of every folder of stand-ins. So one is known without a look at a disk that may hang.
STAND_INS = "jobtrack-stand-ins"


def which(name: str) -> str | None:
    """The real command, and never a stand-in."""
    return next(all_named(name), None)


def all_named(name: str) -> Iterator[str]:
    paths = (os.path.join(folder, name) for folder in _real_folders())
    return (path for path in paths if is_command(path) and not _is_link_to_stand_in(path))


def is_command(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def holds_stand_ins(folder: str) -> bool:
    return os.path.basename(folder.rstrip("/")) == STAND_INS


def without_stand_ins() -> str:
    """Also without the folders that are known to hang."""
    return os.pathsep.join(_real_folders())


def _real_folders() -> list[str]:
    return [folder for folder in os.get_exec_path() if not holds_stand_ins(folder) and not hung.is_known(folder)]


def _is_link_to_stand_in(path: str) -> bool:
    return os.path.islink(path) and holds_stand_ins(os.path.dirname(os.path.realpath(path)))
