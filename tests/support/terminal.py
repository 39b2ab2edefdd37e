"""A command on a terminal of its own."""

import os
import select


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

    def exit_code(self):
        while self._read():
            pass
        return self.process.wait()
