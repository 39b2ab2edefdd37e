"""Runs work that may hang beyond SIGKILL (a lost GPU, a dead file server) in a child that can be left behind."""

import contextlib
import marshal
import os
import warnings
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar, cast

from jobtrack.deadline import Deadline
from jobtrack.errors import cause

T = TypeVar("T")


class ChildFailed(Exception):
    """The work raised, or its process died."""


class ChildHung(ChildFailed):
    """The work did not end in time."""


class Child(Generic[T]):
    """Starts at once. The result may hold only what `marshal` can: plain tuples, lists, dicts, bytes and scalars."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._pipe, writer = os.pipe()
        self._pid = fork()
        if self._pid == 0:
            _serve(work, writer)
        os.close(writer)

    def result(self, deadline: Deadline) -> T:
        try:
            data = read_to_end(self._pipe, deadline)
        finally:
            os.close(self._pipe)
        if data is None:
            from signal import SIGKILL

            os.kill(self._pid, SIGKILL)
            raise ChildHung("no answer in time")
        with contextlib.suppress(ChildProcessError):  # The host program ignores SIGCHLD.
            os.waitpid(self._pid, 0)
        try:
            worked, value = marshal.loads(data)
        except (EOFError, ValueError):
            raise ChildFailed("the helper process died") from None
        if not worked:
            raise ChildFailed(value)
        return cast(T, value)


def fork() -> int:
    with warnings.catch_warnings():
        # Python warns of forking beside threads. These children take no lock that jobtrack's threads hold.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def read_to_end(fd: int, deadline: Deadline) -> bytes | None:
    chunks: list[bytes] = []
    while deadline.readable(fd):
        if not (chunk := os.read(fd, 1 << 20)):
            return b"".join(chunks)
        chunks.append(chunk)
    return None


def _serve(work: Callable[[], object], writer: int) -> NoReturn:
    try:
        writer = keep_only(writer)
        try:
            answer = marshal.dumps((True, work()))  # type: ignore[arg-type]
        except Exception as error:  # Whatever it was, the parent reports it.
            answer = marshal.dumps((False, cause(error)))
        with open(writer, "wb") as pipe:
            pipe.write(answer)
    finally:
        os._exit(0)


def keep_only(fd: int) -> int:
    """Closes all but this descriptor and returns its new number: a child left behind must not hold the job's log."""
    os.dup2(fd, 3)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 3:
            with contextlib.suppress(OSError):
                os.close(int(name))
    return 3
