"""The anchor: the parent of `run`'s command, and a subreaper, so that every orphan of the command becomes its child.

It lives in a session of its own, holds none of the job's files, and exits when its last child has. So whatever
is below it is the run's, with or without a mark, and its exit is the kernel's word that nothing is left.
"""

import contextlib
import os
import signal
from typing import NoReturn

from jobtrack.base import helper_process
from jobtrack.linux import libc, procfs

try:
    import ctypes
except ImportError:  # Python was built without libffi. The command then runs without an anchor.
    ctypes = None  # type: ignore[assignment]

_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_TITLE = b"jobtrack anchor"
# The anchor sends this to `run` when it gets a SIGTERM of its own. Then Slurm or systemd is signalling every process.
ALL_WERE_SIGNALLED = signal.SIGRTMIN + 2
_PASSED_UP = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# Where the arguments and the environment lie in memory: fields 48 to 51 of /proc/PID/stat, counted after the name.
_MEMORY_FIELDS = slice(45, 49)


def become_subreaper() -> bool:
    return ctypes is not None and _prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0


def _prctl(option: int, value: object) -> int:
    unused = ctypes.c_ulong(0)
    return int(libc.load().prctl(option, value, unused, unused, unused))


def serve(command: int, news: int) -> NoReturn:
    """Collects children until there is none. The command's exit code is written to `news`."""
    try:
        wrapper = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        news = helper_process.keep_only(news)
        os.chdir("/")
        _hide_arguments_and_environment()
        while True:
            command = _collect(command, news, wrapper)
            info = signal.sigwaitinfo((signal.SIGCHLD, *_PASSED_UP))
            if info.si_signo in _PASSED_UP and command and info.si_pid == command:  # As with `kill $PPID`.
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


def _hide_arguments_and_environment() -> None:
    """So that neither a `pkill -f pytest` nor a CI system that kills by its cookie finds the anchor."""
    _prctl(_SET_NAME, _TITLE)
    addresses = procfs.stat(os.getpid()).rpartition(b") ")[2].split()[_MEMORY_FIELDS]
    if len(addresses) == 4 and all(map(int, addresses)):
        arguments, end_of_arguments, environment, end_of_environment = map(int, addresses)
        ctypes.memset(arguments, 0, end_of_arguments - arguments)
        ctypes.memset(environment, 0, end_of_environment - environment)
        ctypes.memmove(arguments, _TITLE, min(len(_TITLE), end_of_arguments - arguments - 1))
