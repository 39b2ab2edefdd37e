"""Records a command that the reap is to run. Its file is in the state directory, and only its owner can read it.

A command's file is emptied when it has succeeded. That takes one step, and no room on a full disk.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.base import codec, settings, text
from jobtrack.base.errors import WrongCall
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal, owns_record
from jobtrack.linux import file_identity, mounts, place, search_path
from jobtrack.linux.file_identity import FileIdentity
from jobtrack.results import ItemKind

_ID_BYTES = 4
_BETWEEN_PATHS = r"""[\s"'`;&|<>()=*]+"""
_NOT_ON_A_DISK = ("/proc/", "/sys/")


class Named(NamedTuple):
    """A file that a command depends on, as it was when the command was recorded."""

    path: str
    identity: FileIdentity
    # Only of the program: the time of its last change, in nanoseconds.
    changed: int = 0


class Deferred(NamedTuple):
    program: Named
    arguments: tuple[str, ...]
    directory: Named
    # What its arguments named: a script, a manifest or a directory to remove.
    argument_files: tuple[Named, ...] = ()
    host: str = ""
    home: str = ""

    @property
    def argv(self) -> list[str]:
        return [self.program.path, *self.arguments]

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(os.path.normpath(one.path) for one in (self.program, self.directory, *self.argument_files))


def would_be_public(directories: Directories) -> bool:
    output = directories.output
    return output is not None and mounts.is_within(os.path.realpath(directories.state), os.path.realpath(output))


def named_file(path: str, *, with_change: bool = False) -> Named:
    return Named(path, file_identity.of_path(path, follow=True), os.stat(path).st_mtime_ns if with_change else 0)


def named_in(arguments: Sequence[str], directory: str) -> list[Named]:
    """The files and directories that they name now, also inside a word such as `--file=a` or the script of `sh -c`."""
    parts = (part for argument in arguments for part in re.split(_BETWEEN_PATHS, argument))
    values = (argument.partition("=")[2] for argument in arguments)
    paths = dict.fromkeys(os.path.join(directory, word) for word in (*arguments, *values, *parts) if word)
    found = []
    for path in paths:
        if not path.startswith(_NOT_ON_A_DISK) and (os.path.isfile(path) or os.path.isdir(path)):
            with contextlib.suppress(OSError):
                found.append(named_file(path))
    return found


class CommandFiles:
    def __init__(self, directories: Directories, run_id: str, command_id: str) -> None:
        stem = directories.private_file(run_id, "deferred", command_id)
        self.path, self.output_path = f"{stem}.json", f"{stem}.log"

    def write(self, command: Deferred) -> None:
        files.write_private(self.path, codec.to_json(command).encode())
        with open(self.path, "rb") as file:
            os.fsync(file.fileno())  # After a power cut an unwritten file is empty, and would pass for done.

    def read(self) -> Deferred | None:
        """None once it has succeeded. Raises OSError or ValueError."""
        data = files.private_text(self.path)
        return codec.from_json(Deferred, data) if data else None


def defer(words: Sequence[str], journal: Journal) -> None:
    """Raises WrongCall for a command that no reap could run, and OSError when it cannot be written down."""
    if not words or any("\0" in word for word in words):
        raise WrongCall("the command is empty, or has a zero byte in it")
    if would_be_public(journal.directories):
        raise WrongCall("the state directory is inside the output directory, where a command would become public")
    if not os.path.isdir(directory := settings.working_directory()):
        raise WrongCall("the working directory has been deleted, and the command would run in it")
    command = Deferred(
        program=named_file(_program(words[0]), with_change=True),
        arguments=tuple(words[1:]),
        directory=named_file(directory),
        argument_files=tuple(named_in(words[1:], directory)),
        host=place.hostname(),
        home=os.path.expanduser("~"),
    )
    command_id = os.urandom(_ID_BYTES).hex()
    stored = CommandFiles(journal.directories, journal.run_id, command_id)
    stored.write(command)
    if not journal.add(owns_record(ItemKind.COMMAND, command_id)):
        os.unlink(stored.path)


def _program(name: str) -> str:
    """Links are kept, since a virtual environment's python and busybox go by the name that they are called by."""
    found = name if "/" in name else search_path.which(name)
    if found and search_path.is_command(found):
        return os.path.join(settings.working_directory(), found)
    raise WrongCall(f"{text.shortened(name, 200)!r} is not a program that can be run. Give each word by itself")
