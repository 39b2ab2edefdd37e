"""The C library, for the calls that Python does not offer."""

import errno
import functools
import os
from typing import Any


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
