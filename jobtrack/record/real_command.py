"""The command that a stand-in stands for: the real one, or a site's wrapper around it."""

import errno
import os
import signal
import sys

from jobtrack.linux import procfs, search_path


def restore_signals() -> None:
    """As they were before Python started."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


class Command:
    def __init__(self, path: str, argv: list[str], *, may_be_a_wrapper: bool) -> None:
        self.path, self.argv = path, argv
        self.may_be_a_wrapper = may_be_a_wrapper
        # The PATH that it gets, if not the caller's. A wrapper may search that, and must not find a stand-in again.
        self.search_path = search_path.without_stand_ins() if may_be_a_wrapper else None
        # Runs instead when no keeper can be started. It is set if `argv` prints a line that a keeper has to take out.
        self.argv_without_keeper: list[str] = []
        self.on_child_exit = signal.getsignal(signal.SIGCHLD)

    def environ(self) -> dict[str, str]:
        environ = procfs.own_environ()
        if self.search_path is not None and "PATH" in environ:
            environ["PATH"] = self.search_path
        return environ

    def replace_this_process(self) -> None:
        environ = self.environ()
        signal.signal(signal.SIGCHLD, self.on_child_exit)
        try:
            os.execve(self.path, self.argv, environ)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # A script with no "#!" line.
                os.execve("/bin/sh", ["sh", self.path, *self.argv[1:]], environ)
            print(f"{self.argv[0]}: {error.strerror}", file=sys.stderr)
            os._exit(127 if error.errno == errno.ENOENT else 126)
