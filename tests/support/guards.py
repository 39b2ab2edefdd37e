"""Finds the guards that a test has started."""

import os

import psutil

from tests.support.sandbox import wait_until


def guards(box):
    return [process for process, command in box.command_lines().items() if "jobtrack.supervise.guard" in command]


def waiting_guard(box):
    def is_waiting(guard):
        return any("pidfd" in os.readlink(f"/proc/{guard.pid}/fd/{fd}") for fd in os.listdir(f"/proc/{guard.pid}/fd"))

    def found():
        try:
            return next(filter(is_waiting, guards(box)), None)
        except (OSError, psutil.Error):
            return None

    return wait_until(found)
