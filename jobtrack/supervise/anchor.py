"""The anchor: the parent of `run`'s command, and a subreaper, so that every orphan of the command becomes its child.

It leads a session and a group of its own, holds none of the job's files, and exits when its last child has. So whatever
is below it is the run's, with or without a mark, and its exit is the kernel's word that nothing is left.
"""

import contextlib
import os
import signal
from typing import NoReturn

from jobtrack.base import helper_process
from jobtrack.linux import libc, title
from jobtrack.linux.signals import CANCELS

try:
    import ctypes
except ImportError:  # Python was built without libffi. The command then runs without an anchor.
    ctypes = None  # type: ignore[assignment]

_SET_CHILD_SUBREAPER = 36
# The anchor sends this to `run` when it gets a SIGTERM of its own. Then Slurm or systemd is signalling every process.
ALL_WERE_SIGNALLED = signal.SIGRTMIN + 2


def become_subreaper() -> bool:
    if ctypes is None:
        return False
    on, unused = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(libc.load().prctl(_SET_CHILD_SUBREAPER, on, unused, unused, unused) == 0)


def serve(command: int, news: int) -> NoReturn:
    """Collects children until there is none. The command's exit code is written to `news`."""
    try:
        wrapper = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        title.show_as("anchor", hide_environment=True)  # Some CI systems kill whatever has their cookie.
        os.chdir("/")
        news = helper_process.keep_only(news)
        while True:
            command = _collect(command, news, wrapper)
            info = signal.sigwaitinfo((signal.SIGCHLD, *CANCELS))
            if info.si_signo in CANCELS and command and info.si_pid == command:  # As with `kill $PPID`.
                _tell(wrapper, info.si_signo)
            elif info.si_signo == signal.SIGTERM:
                _tell(wrapper, ALL_WERE_SIGNALLED)
    finally:
        os._exit(0)


def _collect(command: int, news: int, wrapper: int) -> int:
    """Returns the command's PID, or 0 once it has ended. Raises ChildProcessError when no child is left."""
    while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if ended.si_pid == command:  # Told first, so that the code is not lost if this process is killed.
            with contextlib.suppress(BrokenPipeError):
                os.write(news, bytes([exit_code(ended)]))
            _tell(wrapper, signal.SIGCHLD)
            command = 0
        os.waitpid(ended.si_pid, 0)
    return command


def exit_code(ended: os.waitid_result) -> int:
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status


def _tell(wrapper: int, signum: int) -> None:
    if os.getppid() == wrapper:
        with contextlib.suppress(ProcessLookupError):
            os.kill(wrapper, signum)
