"""Finds the guards that a test has started."""

import contextlib
import os
from pathlib import Path

import psutil

from tests.support.sandbox import wait_until


def guards(box):
    return [process for process, command in box.command_lines().items() if command.startswith("jobtrack guard")]


def waiting_guard(box):
    def is_waiting(guard):
        return any("pidfd" in os.readlink(f"/proc/{guard.pid}/fd/{fd}") for fd in os.listdir(f"/proc/{guard.pid}/fd"))

    def found():
        try:
            return next(filter(is_waiting, guards(box)), None)
        except (OSError, psutil.Error):
            return None

    return wait_until(found)


def wait_until_a_guard_waits_for(box, pid):
    def is_waiting():
        with contextlib.suppress(OSError):
            files = (path for guard in guards(box) for path in Path(f"/proc/{guard.pid}/fdinfo").iterdir())
            return any(f"\nPid:\t{pid}\n" in path.read_text() for path in files)

    wait_until(is_waiting)
