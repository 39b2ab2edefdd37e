"""A timer that is a descriptor. Python has its own only from 3.13."""

import os
import time

from jobtrack.linux import libc


def start(seconds: float) -> int:
    """The descriptor becomes readable after that time. Raises ImportError in a Python without ctypes."""
    import ctypes

    no_interval = (0, 0)
    setting = (ctypes.c_long * 4)(*no_interval, *divmod(round(seconds * 1e9), 10**9))
    fd = int(libc.load().timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))
    if fd < 0:
        raise OSError(ctypes.get_errno(), "cannot create a timer")
    if libc.load().timerfd_settime(fd, 0, setting, None) < 0:
        os.close(fd)
        raise OSError(ctypes.get_errno(), "cannot set a timer")
    return fd
