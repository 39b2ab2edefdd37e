"""Finds commands on PATH, tells them from a run's stand-ins for them, and becomes one."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn, TypeVar

from jobtrack.base import hung
from jobtrack.base.errors import cause
from jobtrack.base.text import inert

T = TypeVar("T")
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


def restore_signals() -> None:
    """As they were before Python started."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def on_terminal() -> bool:
    """Also with all three streams redirected, as long as this is the terminal's foreground job."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return True
    return any(map(os.isatty, range(3)))


def become(program: str, argv: Sequence[str], environ: Mapping[str, str], speaker: str = "") -> NoReturn:
    """If that fails, it says so and exits as a shell does."""
    restore_signals()
    try:
        if not program:
            raise FileNotFoundError
        start_like_a_shell(lambda path, words: os.execvpe(path, words, environ), program, argv)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        reason = "command not found" if missing else cause(error)
        print(inert(f"{speaker}{argv[0]}: {reason}"), file=sys.stderr, flush=True)
        os._exit(127 if missing else 126)


def start_like_a_shell(start: Callable[[str, list[str]], T], program: str, argv: Sequence[str]) -> T:
    """`start` gets a program and its words. For a script with no "#!" line, it then gets a shell."""
    try:
        return start(program, list(argv))
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return start("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", program, *argv[1:]])
