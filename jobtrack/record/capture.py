"""Puts stand-ins on a run's PATH, which record its Slurm jobs, label its containers and follow its ssh."""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence

from jobtrack.base import clock, settings
from jobtrack.base.errors import cause
from jobtrack.base.log import never_raising, warn
from jobtrack.engine import calls
from jobtrack.ledger import files, records
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Opened, Session
from jobtrack.linux import place, search_path
from jobtrack.slurm import config
from jobtrack.ssh import patterns

_SLURM_COMMANDS = ("sbatch", "srun", "salloc")
_PROGRAMS = dict.fromkeys(_SLURM_COMMANDS, "stand_in.py") | {"ssh": "ssh_stand_in.py"}
_MISSED = dict.fromkeys(_SLURM_COMMANDS, "Slurm jobs are not captured") | {"ssh": "ssh is not followed"}
# `bash -p` reads no start-up file and passes exported functions on, such as `module`. dash drops them.
_SCRIPT = """\
#!{shell}
# jobtrack records the call, then this behaves as {name}. On a node without this Python it only does the latter.
if [ -x {python} ] && [ -r {program} ]; then exec {python} -I -S {program} {folder} {name} "$@"; fi
rest=$PATH: PATH=
while [ -n "$rest" ]; do [ "${{rest%%:*}}" = {folder} ] || PATH=$PATH:${{rest%%:*}}; rest=${{rest#*:}}; done
PATH=${{PATH#:}}
exec {name} "$@"
"""


def install(
    journal: Journal, opened: Opened, *, slurm: bool = True, containers: bool = False, ssh: Sequence[str] = ()
) -> str | None:
    """The new PATH, or None when it stays as it is. Only commands that exist get a stand-in. `ssh` are patterns."""
    if containers:
        with never_raising("record the container engines"):
            from jobtrack.record.containers import follow_engines

            follow_engines(journal)
    folder = os.path.join(journal.directories.files_of(journal.run_id), files.STAND_INS)
    is_on_path = folder in os.get_exec_path()
    wanted = [*(_SLURM_COMMANDS if slurm else ()), *(calls.CLIENTS if containers else ()), *(["ssh"] if ssh else [])]
    lacking = (name for name in wanted if not (is_on_path and os.path.exists(os.path.join(folder, name))))
    found = {name: real for name in lacking if (real := search_path.real_command(name))}
    if not found and not (ssh and is_on_path):
        return None
    try:
        if os.pathsep in folder:
            raise OSError("PATH cannot hold a directory with a colon in its name")
        if not is_on_path:
            _make_folder(folder, journal, opened)
        if ssh:
            _add_ssh_patterns(folder, ssh, captures_jobs=slurm)
        for name, real in found.items():
            _write_stand_in(folder, name, real)
    except OSError as error:
        warn(f"{_what_is_missed(found or ['ssh'])}: cannot use {folder}: {cause(error)}")
        return None
    return None if is_on_path else os.pathsep.join((folder, *os.get_exec_path()))


def ssh_patterns(given: Sequence[str]) -> Sequence[str]:
    """Of what is given, else of the variable. Raises WrongCall."""
    if not given and not settings.SSH.text:
        return ()
    from jobtrack.ssh import typed_patterns

    return typed_patterns.parse(given or [settings.SSH.text])


def _what_is_missed(names: Iterable[str]) -> str:
    missed = (_MISSED.get(name, "containers are not labelled") for name in names)
    return ", and ".join(dict.fromkeys(missed))


def _make_folder(folder: str, journal: Journal, opened: Opened) -> None:
    directories = journal.directories
    target = (journal.run_id, directories.plain_files(journal.run_id), *directories.journals)
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, search_path.CAPTURE_TARGET), "wb") as file:
        file.write(os.fsencode("\0".join(target)))
    with open(os.path.join(folder, search_path.CAPTURE_HEADER), "w", encoding="ascii") as header:
        header.write(records.to_line(opened))


def _add_ssh_patterns(folder: str, added: Sequence[str], *, captures_jobs: bool) -> None:
    """A pytest that `run` has started may bring more."""
    path = os.path.join(folder, patterns.FILE)
    known = set(files.text_of(path).split())
    if new := [pattern for pattern in added if pattern not in known]:
        files.append(path, "".join(f"{pattern}\n" for pattern in new))
    if not captures_jobs:
        files.replace(os.path.join(folder, search_path.CAPTURE_NO_JOBS), b"")


def _write_stand_in(folder: str, name: str, real: str) -> None:
    program = _PROGRAMS.get(name, "container_stand_in.py")
    values = {
        # The interpreter behind a virtual environment outlives the checkout.
        "python": os.path.realpath(sys.executable),
        "program": os.path.join(os.path.dirname(__file__), program),
        "folder": folder,
    }
    quoted = {key: shlex.quote(value) for key, value in values.items()}
    shell = "/bin/bash -p" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
    with open(os.path.join(folder, name), "wb") as file:
        file.write(os.fsencode(_SCRIPT.format(shell=shell, name=name, **quoted)))
        os.fchmod(file.fileno(), 0o755)
    with open(search_path.note_of_real(folder, name), "wb") as file:
        file.write(os.fsencode(settings.absolute(real)))
    if not os.access(os.path.join(folder, name), os.X_OK):
        raise OSError("its file system is mounted noexec")


def with_forwarders(path: str, state: str) -> str:
    """For a command that may be a shell, and may erase the state directory. forward.bash says why."""
    top = os.path.join(os.path.dirname(__file__), "forwarders")
    if os.pathsep in top or not search_path.is_command("/bin/bash"):
        return path
    # A virtual environment in the checkout is more likely to be erased than a state directory elsewhere.
    checkout = os.path.join(settings.working_directory(), "")
    if top.startswith(checkout) and not state.startswith(checkout):
        return path
    # A forwarder must not make a command appear that is not installed. Slurm's three come together.
    forwarded = {top: _SLURM_COMMANDS} | {os.path.join(top, name): (name,) for name in (*calls.CLIENTS, "ssh")}
    stand_ins = path.partition(os.pathsep)[0]
    folders = [folder for folder, names in forwarded.items() if _has_all(folder, names) and _has_all(stand_ins, names)]
    return os.pathsep.join((*folders, path))


def _has_all(folder: str, names: Iterable[str]) -> bool:
    return all(search_path.is_command(os.path.join(folder, name)) for name in names)


def record_session(journal: Journal, sid: int, kind: str, before: tuple[int, ...] = ()) -> Session:
    """For submissions that go around the stand-ins."""
    here = place.here()
    directory = "" if here.sees_whole_host else settings.working_directory()
    session = Session(clock.now(), here.host, sid, kind, config.submit_cluster(), directory=directory, before=before)
    journal.add(session)
    return session


def can_submit() -> bool:
    """Without a Slurm to submit to, a reap has nothing to ask."""
    return config.configured() and any(map(search_path.which, _SLURM_COMMANDS))
