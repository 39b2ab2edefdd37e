"""What Python does not offer: some calls of the C library, and a `with` for a bare descriptor."""

import contextlib
import errno
import functools
import os
import posix
from collections.abc import Iterator
from typing import Any

_CLOSE_ON_EXEC = 1


@functools.cache
def load() -> Any:
    """Raises ImportError in a Python that was built without ctypes."""
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def system_call(*numbers: int) -> int:
    try:
        import ctypes
    except ImportError:
        raise OSError(errno.ENOSYS, "this Python has no ctypes") from None
    if (result := int(load().syscall(*map(ctypes.c_long, numbers)))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def file_in_memory(name: str) -> int:
    """Not every build of Python has `os.memfd_create`. A failure gives -1, which the next call refuses."""
    return int(load().memfd_create(name.encode(), _CLOSE_ON_EXEC))


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        posix.close(fd)  # A test may have mocked `os`.
