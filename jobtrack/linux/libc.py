"""The C library, for the calls that Python does not offer."""

import errno
import functools
import os
import signal
from typing import Any


@functools.cache
def load() -> Any:
    """Raises ImportError in a Python that was built without ctypes."""
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


# The two pidfd calls. conda's Pythons are built without them, though the kernel under them has them.

_SEND_SIGNAL, _OPEN = 424, 434  # On every architecture but MIPS, where these numbers are invalid, and Alpha.


def open_pidfd(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _system_call(_OPEN, pid, 0)


def send_signal(fd: int, signum: int) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(fd, signum)
    else:
        _system_call(_SEND_SIGNAL, fd, signum, 0, 0)


def _system_call(*numbers: int) -> int:
    try:
        import ctypes
    except ImportError:
        raise OSError(errno.ENOSYS, "this Python has neither pidfds nor ctypes") from None
    if (result := int(load().syscall(*map(ctypes.c_long, numbers)))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
