"""Starts and lists the children that jobtrack makes for its own work. Any other child of a reaper may be a run's.

Work that can hang beyond SIGKILL, on a lost GPU or a dead file server, runs in a helper that can be left behind.
"""

import contextlib
import errno
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar, cast

from jobtrack.base import log, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause

if TYPE_CHECKING:
    import subprocess

T = TypeVar("T")
F = TypeVar("F")
_START_TIMEOUT, _EXIT_TIMEOUT = 1.0, 0.5
NO_ANSWER = "no answer in time"
# A helper stays listed after its end, since a scan may have seen it a moment before.
_started: set[int] = set()
_starts_under_way: set[threading.Event] = set()


class HelperFailed(Exception):
    """The work raised, or its process died."""


class HelperHung(HelperFailed):
    """The work did not end in time."""


class NoRoomForHelper(HelperFailed):
    """No process can be started now, as at the user's limit on processes."""


def pids() -> frozenset[int]:
    """Of every helper that has been born so far. Another thread may just be starting one, so this waits for that."""
    for start in list(_starts_under_way):
        start.wait(_START_TIMEOUT)
    return frozenset(_started)


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    start = threading.Event()
    _starts_under_way.add(start)
    try:
        yield
    finally:
        _starts_under_way.remove(start)
        start.set()


def start_command(argv: Sequence[str], **how: Any) -> "subprocess.Popen[bytes]":
    """Starts a program in a session of its own. `how` goes to Popen. Each stream that it does not name is a pipe."""
    import subprocess

    with _starting():
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = subprocess.Popen(argv, start_new_session=True, **pipes | how)
        _started.add(command.pid)
    return command


class Finished(NamedTuple):
    code: int
    output: bytes
    errors: bytes

    def complaint(self, name: str) -> str:
        """What to tell the user if it failed."""
        return text.last_words(self.errors) or f"{name} exited with {self.code}"


def run_command(argv: Sequence[str], deadline: Deadline, stdin: bytes = b"", **how: Any) -> Finished:
    """Raises TimeoutError, or another OSError if it cannot be started."""
    with log.timed_command(argv):
        finished = finish_command(start_command(argv, **how), deadline, stdin)
    if finished.code:
        log.trace(f"{argv[0]} exited with {finished.code}: {finished.complaint(argv[0])}")
    return finished


def finish_command(command: "subprocess.Popen[bytes]", deadline: Deadline, stdin: bytes | None = None) -> Finished:
    import subprocess

    try:
        output, errors = command.communicate(stdin, deadline.timeout)
    except subprocess.TimeoutExpired:
        abandon_command(command)
        raise TimeoutError(errno.ETIMEDOUT, NO_ANSWER) from None
    return Finished(command.returncode, output, errors)


def abandon_command(command: "subprocess.Popen[bytes]") -> None:
    """Kills it with its group. The wait is short, since it may be in state D."""
    import subprocess

    for pipe in filter(None, (command.stdin, command.stdout, command.stderr)):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if command.returncode is None:
            exit_of(command.pid)
            os.killpg(command.pid, signal.SIGKILL)
            command.wait(_EXIT_TIMEOUT)


def exit_of(child: int) -> "os.waitid_result | None":
    """None while it runs. It stays uncollected, so its PID stays its own. Raises ChildProcessError if it is not so."""
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)


class Helper(Generic[T]):
    """Starts at once. The result comes back pickled. A helper that has become another user is closed to that user.

    Where no process can be started, `result` does the work in line. That is never done with work that is `unsafe`
    for this process, such as calling a library that may hang or exit.
    """

    def __init__(self, work: Callable[[], T], *, unsafe: bool = False) -> None:
        self._work = work
        self._pid = 0
        self._refusal = ""
        try:
            self._start()
        except OSError as error:
            self._refusal = f"cannot start a helper process: {cause(error)}" if unsafe else ""

    def _start(self) -> None:
        self._pipe, writer = os.pipe()
        try:
            with _starting():
                self._pid = fork()
                if self._pid == 0:
                    _serve(self._work, writer)
                _started.add(self._pid)
        except OSError:
            os.close(self._pipe)
            raise
        finally:
            os.close(writer)

    def result(self, deadline: Deadline) -> T:
        if self._refusal:
            raise NoRoomForHelper(self._refusal)
        worked, value = self._wait(deadline) if self._pid else _attempt(self._work)
        if not worked:
            raise HelperFailed(value)
        return cast(T, value)

    def result_or(self, deadline: Deadline, if_failed: Callable[[str], F]) -> T | F:
        """`if_failed` gets the cause."""
        try:
            return self.result(deadline)
        except HelperFailed as error:
            return if_failed(str(error))

    def _wait(self, deadline: Deadline) -> tuple[bool, object]:
        try:
            data = read_to_end(self._pipe, deadline)
        finally:
            os.close(self._pipe)
        if data is None:
            os.kill(self._pid, signal.SIGKILL)
            raise HelperHung(NO_ANSWER)
        with contextlib.suppress(ChildProcessError):  # The host program ignores SIGCHLD.
            os.waitpid(self._pid, 0)
        try:
            return cast(tuple[bool, object], pickle.loads(data))
        except (EOFError, pickle.UnpicklingError):
            raise HelperFailed("the helper process died") from None


def fork() -> int:
    with warnings.catch_warnings():
        # Python warns of forking beside threads. Apart from imports, these children need no lock that a thread holds.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        _forget_imports_under_way()
    return pid


def _forget_imports_under_way() -> None:
    """The threads that began them do not exist in the child, so those modules would stay locked for ever."""
    locks = sys.modules["_frozen_importlib"]._module_locks
    for name in list(locks):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if getattr(spec, "_initializing", False):
            del sys.modules[name]
    locks.clear()


def read_to_end(fd: int, deadline: Deadline) -> bytes | None:
    chunks: list[bytes] = []
    while deadline.readable(fd):
        if not (chunk := os.read(fd, 1 << 20)):
            return b"".join(chunks)
        chunks.append(chunk)
    return None


def _attempt(work: Callable[[], object]) -> tuple[bool, object]:
    """Whether it worked, and its result or the cause of its failure."""
    try:
        return True, work()
    except Exception as error:
        return False, cause(error)


def _serve(work: Callable[[], object], writer: int) -> NoReturn:
    _starts_under_way.clear()  # They are the parent's. This helper may itself reap, and would wait for them.
    try:
        with open(keep_only(writer), "wb") as pipe:
            pipe.write(pickle.dumps(_attempt(work)))
    finally:
        os._exit(0)


def keep_only(fd: int) -> int:
    """Closes all but this descriptor and returns its new number: a child left behind must not hold the job's log."""
    os.dup2(fd, 3)
    os.set_inheritable(3, False)  # A program that this child spawns must not keep it open.
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 3:
            with contextlib.suppress(OSError):
                os.close(int(name))
    return 3
