"""Finds commands on PATH, and tells them from a run's stand-ins for them.

The stand-ins import this file, so it keeps to modules that load at once.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# Beside a run's stand-ins: the file that tells them where to record.
CAPTURE_TARGET = ".jobtrack-capture"
# Also there: the run's first record, for a journal that has none yet.
CAPTURE_HEADER = ".jobtrack-header"
# Also there, if the run leaves Slurm's commands unwatched.
CAPTURE_NO_JOBS = ".jobtrack-no-jobs"
# In the package: the commands that lead to a run's stand-ins for as long as those exist.
_FORWARDERS = "/jobtrack/record/forwarders"


def which(command: str) -> str | None:
    paths = (os.path.join(folder, command) for folder in os.get_exec_path())
    return next(filter(is_command, paths), None)


def is_command(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def holds_stand_ins(folder: str) -> bool:
    """The forwarders count too. Stand-ins that have been switched off still have their header."""
    signs = (os.path.join(folder, name) for name in (CAPTURE_TARGET, CAPTURE_HEADER))
    holds_forwarders = folder.endswith(_FORWARDERS) or os.path.dirname(folder).endswith(_FORWARDERS)
    return holds_forwarders or any(map(os.path.exists, signs))


def without_stand_ins() -> str:
    return os.pathsep.join(folder for folder in os.get_exec_path() if not holds_stand_ins(folder))


def real_command(name: str) -> str | None:
    return next(iter(commands_behind_stand_ins(name, os.get_exec_path())), None)


def commands_behind_stand_ins(name: str, folders: "Sequence[str]") -> list[str]:
    paths = (os.path.join(folder, name) for folder in folders if not holds_stand_ins(folder))
    return [path for path in paths if is_command(path) and not _is_link_to_stand_in(path)]


def _is_link_to_stand_in(path: str) -> bool:
    return os.path.islink(path) and holds_stand_ins(os.path.dirname(os.path.realpath(path)))


def note_of_real(stand_ins: str, name: str) -> str:
    """The file that says where the real command was when the run began."""
    return os.path.join(stand_ins, f".jobtrack-{name}")
