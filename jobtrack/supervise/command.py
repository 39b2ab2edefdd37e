"""Starts a user's command as a shell would."""

import contextlib
import errno
import marshal
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from jobtrack.base import helper_process, settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.text import inert
from jobtrack.linux import procfs, signals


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


class HeldChild:
    """The command's process, kept from starting until it has been recorded and marked."""

    def __init__(self, command: Sequence[str], connect_output: Callable[[], None], mask: Iterable[int]) -> None:
        self.name = os.path.basename(command[0])[:15] or "?"
        self.own_session = not on_terminal()
        gate, self._gate = os.pipe()
        is_prepared, prepared = os.pipe()
        self.pid = helper_process.fork()
        if self.pid == 0:
            try:
                self._prepare(connect_output, mask)
                os.close(prepared)
                _become_when_released(command, gate)
            finally:
                os._exit(126)
        os.close(gate)
        os.close(prepared)
        os.read(is_prepared, 1)
        os.close(is_prepared)

    def _prepare(self, connect_output: Callable[[], None], mask: Iterable[int]) -> None:
        if self.own_session:
            os.setsid()
        connect_output()
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(self._gate)

    def release(self, variables: dict[str, str]) -> None:
        with contextlib.suppress(BrokenPipeError), open(self._gate, "wb") as gate:
            gate.write(marshal.dumps(variables))

    @property
    def ended(self) -> bool:
        """It is not collected yet: as a zombie it keeps its PID, which is also the run's session ID."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def collect(self, timeout: Deadline) -> int:
        if not self.ended and (process := procfs.process(self.pid)):
            if not signals.wait_for_any([process.identity], timeout):
                os.kill(self.pid, signal.SIGKILL)
            if not signals.wait_for_any([process.identity], Deadline(1)):
                return 128 + signal.SIGKILL
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return 128 - code if code < 0 else code


def _become_when_released(command: Sequence[str], gate: int) -> None:
    if variables := helper_process.read_to_end(gate, Deadline(math.inf)):
        environ = callers_environ() | marshal.loads(variables)
        environ.pop(settings.SUPERSEDE.variable, None)  # Else the runs nested in this one would end each other.
        become(command, environ)
