"""A command on a terminal of its own."""

import contextlib
import os
import select

import psutil

from tests.support.sandbox import wait_until

CTRL_C, CTRL_Z = "\x03", "\x1a"


class Terminal:
    def __init__(self, box, argv, env=None):
        self._master, slave = os.openpty()
        streams = {"stdin": slave, "stdout": slave, "stderr": slave, "start_new_session": False}
        self.process = box.start(
            ["setsid", "--ctty", *argv], {"TERM": "xterm", "COLUMNS": "200"} | (env or {}), **streams
        )
        os.close(slave)
        self.screen = ""
        self._read_to = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._master)

    def _read(self):
        assert select.select([self._master], [], [], 30)[0], f"silence after: {self.screen}"
        try:
            self.screen += os.read(self._master, 65536).decode(errors="replace")
        except OSError:
            return False
        return True

    def answer(self, prompt, keys=""):
        while (found := self.screen.find(prompt, self._read_to)) < 0:
            assert self._read(), f"{prompt!r} never came: {self.screen}"
        self._read_to = found + len(prompt)
        os.write(self._master, keys.encode())

    def press(self, key):
        """Once the programs wait. One that gets a signal just before it blocks may not act on it until it wakes."""
        self._wait_until_all_are(psutil.STATUS_SLEEPING, self._in_foreground)
        os.write(self._master, key.encode())

    def suspend(self):
        """A shell says "Stopped" once its own child is. A reader further down takes what is typed until it stops."""
        self._wait_until_all_are(psutil.STATUS_SLEEPING, self._in_foreground)
        job = self._in_foreground()
        os.write(self._master, CTRL_Z.encode())
        self._wait_until_all_are(psutil.STATUS_STOPPED, lambda: job)

    def _in_foreground(self):
        group, members = os.tcgetpgrp(self._master), []
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(process.pid) == group:
                    members.append(process)
        return members

    def _wait_until_all_are(self, status, processes):
        def all_are():
            with contextlib.suppress(psutil.NoSuchProcess):
                return all(process.status() in (status, psutil.STATUS_ZOMBIE) for process in processes())

        wait_until(all_are)

    def exit_code(self):
        while self._read():
            pass
        return self.process.wait()
