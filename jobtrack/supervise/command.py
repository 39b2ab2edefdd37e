"""Starts a user's command as a shell would."""

import errno
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from jobtrack.base.errors import cause
from jobtrack.base.text import inert
from jobtrack.linux import procfs


def on_terminal() -> bool:
    """Also with all three streams redirected, as long as this is the terminal's foreground job."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return True
    except OSError:
        pass
    return any(map(os.isatty, range(3)))


def callers_environ() -> dict[str, str]:
    """As this process got it: in the C locale Python adds LC_CTYPE to os.environ."""
    process = procfs.process(os.getpid())
    return (procfs.environ(process) if process else {}) or dict(os.environ)


def become(command: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        if not command[0]:
            raise FileNotFoundError
        os.execvpe(command[0], list(command), environ)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script with no "#!" line.
            os.execve("/bin/sh", ["sh", "-c", '"$@"', "sh", *command], environ)
        missing = isinstance(error, FileNotFoundError)
        reason = "command not found" if missing else cause(error)
        print(inert(f"jobtrack: {command[0]}: {reason}"), file=sys.stderr, flush=True)
        os._exit(127 if missing else 126)
