"""Puts stand-ins on a run's PATH, which record its Slurm jobs, label its containers and follow its ssh."""

import os
from collections.abc import Iterable, Sequence

from jobtrack.base import clock, settings
from jobtrack.base.errors import cause
from jobtrack.base.log import never_raising, warn
from jobtrack.engine import calls
from jobtrack.ledger import files, records
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Opened, Session
from jobtrack.linux import place, search_path
from jobtrack.record import stand_in_folder
from jobtrack.record.stand_in_folder import ALL_COMMANDS, SLURM_COMMANDS
from jobtrack.slurm import config

_MISSED = dict.fromkeys(SLURM_COMMANDS, "Slurm jobs are not captured") | {"ssh": "ssh is not followed"}


def install(
    journal: Journal, opened: Opened, *, slurm: bool = True, containers: bool = False, ssh: Sequence[str] = ()
) -> str | None:
    """The folder to put first on PATH, if any. Only commands that exist get a stand-in. `ssh` are patterns."""
    if containers:
        with never_raising("record the container engines"):
            from jobtrack.record.containers import follow_engines

            follow_engines(journal)
    # A pytest that `run` has started is the same run, and may ask for more.
    earlier = [one for one in os.get_exec_path() if stand_in_folder.run_of(one) == journal.run_id]
    kept = [name for name in ALL_COMMANDS if any(os.path.exists(os.path.join(one, name)) for one in earlier)]
    wanted = [*(SLURM_COMMANDS if slurm else ()), *(calls.CLIENTS if containers else ()), *(["ssh"] if ssh else [])]
    found = {name: real for name in ALL_COMMANDS if name in (*kept, *wanted) and (real := search_path.which(name))}
    if not found:
        return None
    try:
        _describe_run(journal, opened, ssh, captures_jobs=slurm)
        files_of_runs = journal.directories.files_of("")
        folder = stand_in_folder.make(journal.run_id, files_of_runs, found)
    except OSError as error:
        warn(f"{_what_is_missed(found)}: {error.filename or 'no place for stand-ins'}: {cause(error)}")
        return None
    return None if folder in earlier else folder


def first_on_path(folder: str) -> str:
    return os.pathsep.join((folder, *os.get_exec_path()))


def ssh_patterns(given: Sequence[str]) -> Sequence[str]:
    """Of what is given, else of the variable. Raises WrongCall."""
    if not given and not settings.SSH.text:
        return ()
    from jobtrack.ssh import typed_patterns

    return typed_patterns.parse(given or [settings.SSH.text])


def _what_is_missed(names: Iterable[str]) -> str:
    missed = (_MISSED.get(name, "containers are not labelled") for name in names)
    return ", and ".join(dict.fromkeys(missed))


def _describe_run(journal: Journal, opened: Opened, ssh: Sequence[str], *, captures_jobs: bool) -> None:
    directories = journal.directories
    folder = directories.files_of(journal.run_id)
    os.makedirs(folder, exist_ok=True)
    if not os.path.exists(path := os.path.join(folder, files.CAPTURE_TARGET)):
        target = (journal.run_id, directories.plain_files(journal.run_id), *directories.journals)
        files.replace(os.path.join(folder, files.CAPTURE_HEADER), records.to_line(opened).encode())
        files.replace(path, os.fsencode("\0".join(target)))
    if ssh:
        _add_ssh_patterns(os.path.join(folder, files.SSH_PATTERNS), ssh)
    if ssh and not captures_jobs:
        files.replace(os.path.join(folder, files.CAPTURE_NO_JOBS), b"")


def _add_ssh_patterns(path: str, added: Sequence[str]) -> None:
    known = set(files.text_of(path).split())
    if new := [pattern for pattern in added if pattern not in known]:
        files.append(path, "".join(f"{pattern}\n" for pattern in new))


def record_session(journal: Journal, sid: int, kind: str, before: tuple[int, ...] = ()) -> Session:
    """For submissions that go around the stand-ins."""
    here = place.here()
    directory = "" if here.sees_whole_host else settings.working_directory()
    session = Session(clock.now(), here.host, sid, kind, config.submit_cluster(), directory=directory, before=before)
    journal.add(session)
    return session


def can_submit() -> bool:
    """Without a Slurm to submit to, a reap has nothing to ask."""
    return any(map(search_path.which, SLURM_COMMANDS)) and config.configured()
