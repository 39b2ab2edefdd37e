"""What the stand-ins share: the runs that they record for, and the real command.

A stand-in never fails its command, and standard output stays the user's.
"""

import contextlib
import os
import signal
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from jobtrack.base import codec, hung
from jobtrack.base.groups import grouped
from jobtrack.base.text import inert, masked
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal, owns_record
from jobtrack.ledger.records import Opened, Owns, Record
from jobtrack.linux import mark, place, procfs, search_path

# In a folder of stand-ins, the link to the folder that holds the files of each run.
FILES_LINK = ".files"


class Description(NamedTuple):
    """Among a run's files, for its stand-ins."""

    directories: Directories
    opened: Opened


class Target(NamedTuple):
    """A run that a stand-in records for."""

    stand_ins: str
    journal: Journal


def write_as_owner_of(script: str) -> None:
    """sudo may have made this process root. The run's user could not read root's records, or add to root's files."""
    owner = os.stat(script)
    if os.geteuid() == 0 and owner.st_uid != 0:
        os.setegid(owner.st_gid)
        os.seteuid(owner.st_uid)


def is_under_sudo() -> bool:
    return os.getuid() == 0 and os.geteuid() != 0


def targets_of_call(script: str) -> list[Target]:
    """The runs whose stand-ins are on PATH, the innermost first. None for what is spared."""
    if mark.is_left_alone(0):
        return []
    # The caller may have looked the script up, and called it with another PATH. Another job may have remembered it.
    called = map(os.path.dirname, (script, procfs.link(script)))
    own = [folder for folder in called if mark.same_family(run_of(folder), mark.read(0)[1])]
    return targets_in([*os.get_exec_path(), *own])


def targets_in(folders: Iterable[str]) -> list[Target]:
    """Each run once, and without the directories that hang."""
    by_files = grouped(filter(search_path.holds_stand_ins, folders), files_of)
    targets = []
    for its_files in filter(None, _answering(*by_files)):
        with contextlib.suppress(ValueError):  # The run is over, and has lost this file.
            described = files.text_of(os.path.join(its_files, files.CAPTURE_TARGET))
            directories, opened = codec.from_json(Description, described)
            output, builds = _answering(directories.output, directories.builds)
            directories = directories._replace(output=output, builds=builds)
            journal = Journal(directories, os.path.basename(its_files), opened, is_quiet=True)
            targets.append(Target(by_files[its_files][0], journal))
    return targets


def run_of(folder: str) -> str:
    return os.path.basename(os.path.dirname(folder.rstrip("/")))


def files_of(folder: str) -> str:
    """The folder in the state directory that holds the files of its run. Empty if the stand-ins are gone."""
    files_of_runs = procfs.link(os.path.join(folder, FILES_LINK))
    return files_of_runs and os.path.join(files_of_runs, run_of(folder))


def copy_for_other_nodes(folder: str) -> str:
    """Among the run's files, which a cluster shares. Returns its entry for PATH. Raises OSError."""
    *_, top, run_id, _ = os.path.normpath(folder).split("/")
    copy = os.path.join(files_of(folder), files.STAND_INS, top, run_id)
    if not os.path.exists(copy):
        import shutil

        unfinished = f"{copy}.{os.urandom(4).hex()}"
        shutil.copytree(os.path.dirname(os.path.normpath(folder)), unfinished, symlinks=True)
        with contextlib.suppress(OSError):  # Another submission was quicker.
            os.rename(unfinished, copy)
    return os.path.join(copy, search_path.STAND_INS)


def _answering(*paths: str | None) -> list[str | None]:
    """None in place of each that hangs."""
    if found := hung.find(filter(None, paths)):
        warn(f"{', '.join(found)} does not answer, so this call is not recorded there")
    return [None if hung.is_known(path or "") else path for path in paths]


def owns(kind: str, thing_id: str, data: tuple[object, ...]) -> Owns:
    """Its place is only the host and the boot. The command may be in a sandbox that hides the rest."""
    return owns_record(kind, thing_id, data, place.Place(place.hostname(), place.boot_id()))


def add_for_all(targets: list[Target], *added: Record) -> None:
    """For records without which a reap would miss something."""
    for _, journal in targets:
        journal.add_or_note_loss(*added)


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"jobtrack: {inert(masked(message))}\n".encode())


class RealCommand:
    """The command that a stand-in stands for: the real one, or a site's wrapper around it."""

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

    def replace_this_process(self) -> NoReturn:
        if is_under_sudo():
            os.seteuid(0)
            os.setegid(os.getgid())
        environ = self.environ()
        signal.signal(signal.SIGCHLD, self.on_child_exit)
        search_path.become(self.path, self.argv, environ)
