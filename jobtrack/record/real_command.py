"""The command that a stand-in stands for: the real one, or a site's wrapper around it.

The stand-ins import this file, so it keeps to modules that load at once.
"""

import _signal  # type: ignore[import-not-found]
import errno
import os
import sys

from jobtrack.ledger import files
from jobtrack.linux import search_path


def folders_from(own_folder: str) -> list[str]:
    """The stand-in's and the rest of PATH. What comes before it can only be a wrapper that has just called it."""
    folders = os.get_exec_path()
    return folders[folders.index(own_folder) :] if own_folder in folders else [own_folder, *folders]


def candidates(name: str, folders: list[str]) -> list[str]:
    """The caller would have run the first of them. With none, this exits as a shell does."""
    own_folder = folders[0]
    found = search_path.commands_behind_stand_ins(name, [folder for folder in folders if folder != own_folder])
    if own_folder not in os.get_exec_path():  # The caller has looked this stand-in up, and called it with another PATH.
        noted = files.text_of(search_path.note_of_real(own_folder, name))
        found = [noted, *found] if search_path.is_command(noted) else found
    if not found:
        print(f"{name}: command not found", file=sys.stderr, flush=True)
        os._exit(127)
    return found


def restore_signals() -> None:
    """As they were before Python started."""
    for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)


class Command:
    def __init__(self, found: list[str], argv: list[str]) -> None:
        """`found` are the candidates."""
        self.path, self.argv = found[0], argv
        self.may_be_a_wrapper = _may_be_a_wrapper(found)
        # Runs instead when no keeper can be started. It is set if `argv` prints a line that a keeper has to take out.
        self.argv_without_keeper: list[str] = []
        self.on_child_exit = _signal.getsignal(_signal.SIGCHLD)

    def environ(self) -> dict[bytes, bytes]:
        # Python adds LC_CTYPE to os.environ in the C locale, and sbatch would hand that to the job.
        with open("/proc/self/environ", "rb") as file:
            pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
        environ = {name: value for name, equals, value in pairs if name and equals}
        if self.may_be_a_wrapper and b"PATH" in environ:
            environ[b"PATH"] = os.fsencode(search_path.without_stand_ins())
        return environ

    def replace_this_process(self) -> None:
        environ = self.environ()
        _signal.signal(_signal.SIGCHLD, self.on_child_exit)
        try:
            os.execve(self.path, self.argv, environ)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # A script with no "#!" line.
                os.execve("/bin/sh", ["sh", self.path, *self.argv[1:]], environ)
            print(f"{self.argv[0]}: {error.strerror}", file=sys.stderr)
            os._exit(126)


def _may_be_a_wrapper(found: list[str]) -> bool:
    """Whether the first of these commands is a script, or hides another. It may then search PATH for the real one."""
    if not all(os.path.samefile(found[0], other) for other in found):
        return True
    try:
        with open(found[0], "rb") as file:
            return file.read(4) != b"\x7fELF"
    except OSError:
        return False
