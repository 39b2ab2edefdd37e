"""Starts a user's command as a shell would."""

import errno
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from jobtrack.base.errors import cause
from jobtrack.base.text import inert
from jobtrack.record.real_command import restore_signals


def on_terminal() -> bool:
    """Also with all three streams redirected, as long as this is the terminal's foreground job."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return True
    except OSError:
        pass
    return any(map(os.isatty, range(3)))


def become(command: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    restore_signals()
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
