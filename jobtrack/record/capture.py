"""What `run`, the plugin and the hook set up for a run's commands: the directories, the stand-ins and a TMPDIR."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jobtrack.base import codec, hung, log, settings
from jobtrack.base.errors import cause
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories
from jobtrack.linux import search_path
from jobtrack.record import stand_in_folder
from jobtrack.record.runs import Recorded
from jobtrack.record.stand_in import Description
from jobtrack.table import CONTAINERS, PATHS, ROWS, SLURM_JOBS, SSH_HOSTS, STOOD_IN_FOR


class Following(NamedTuple):
    """What the user has asked to have followed."""

    slurm: bool = True
    containers: bool = False
    # The patterns of the hosts.
    ssh: Sequence[str] = ()
    tmp: bool = False


class Exports(NamedTuple):
    """What the run's commands have to inherit."""

    variables: dict[str, str]
    first_on_path: str | None = None

    def as_variables(self) -> dict[str, str]:
        """For a command of this process."""
        if not self.first_on_path:
            return self.variables
        return self.variables | {"PATH": os.pathsep.join((self.first_on_path, *os.get_exec_path()))}


def usable_directories(output: str | None, warn: Callable[[str], None] = log.warn) -> Directories:
    """The first step: finds the directories that can be used without a wait."""
    named = Directories.from_settings(output)
    if found := hung.find([named.state, named.output or "", named.builds or "", *os.get_exec_path()]):
        warn(f"no answer from {', '.join(found)}. The job goes on, and is tracked as far as it can be")
    return Directories.for_recording(output, makes_output_path=False)


def ssh_patterns(given: Sequence[str] = ()) -> Sequence[str]:
    """Of what is given, else of the variable. Raises WrongCall."""
    texts = given or [settings.SSH.text]
    return ROWS[SSH_HOSTS].load("calls").parse_patterns(texts) if any(texts) else ()


def set_up(recorded: Recorded, asked: Following) -> Exports:
    journal, variables = recorded.journal, {}
    if asked.containers:
        with log.never_raising("record the container engines"):
            ROWS[CONTAINERS].load("record").follow_engines(journal)
    if asked.tmp:
        with log.never_raising("give the run a TMPDIR of its own"):
            variables = ROWS[PATHS].load("record").own_tmpdir(journal)
    return Exports(variables, _stand_ins(recorded, asked))


def _stand_ins(recorded: Recorded, asked: Following) -> str | None:
    """The folder to put first on PATH, if any. Only commands that exist get a stand-in."""
    journal = recorded.journal
    is_asked = {SLURM_JOBS: asked.slurm, CONTAINERS: asked.containers, SSH_HOSTS: asked.ssh}
    # A pytest that `run` has started is the same run, and may ask for more.
    earlier = [one for one in os.get_exec_path() if stand_in_folder.run_of(one) == journal.run_id]
    installed = [name for name in STOOD_IN_FOR if any(os.path.exists(os.path.join(one, name)) for one in earlier)]
    wanted = (name for name, row in STOOD_IN_FOR.items() if is_asked[row.name] or name in installed)
    if not (found := {name: real for name in wanted if (real := search_path.which(name))}):
        return None
    try:
        os.makedirs(journal.file(), exist_ok=True)
        if not os.path.exists(path := journal.file(files.CAPTURE_TARGET)):
            files.replace(path, codec.to_json(Description(journal.directories, recorded.opened)).encode())
        if asked.ssh:
            ROWS[SSH_HOSTS].load("record").follow_hosts(journal, asked.ssh, captures_jobs=asked.slurm)
        folder = stand_in_folder.make(journal.run_id, journal.directories.files_of(""), found)
    except OSError as error:
        missed = ", and ".join(dict.fromkeys(STOOD_IN_FOR[name].stand_ins.if_missing for name in found))
        log.warn(f"{missed}: {error.filename or 'no place for stand-ins'}: {cause(error)}")
        return None
    return None if folder in earlier else folder
