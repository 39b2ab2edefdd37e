"""What `run`, the plugin and the hook set up for a run's commands: the directories, the stand-ins and a TMPDIR.

The stand-ins are in one folder, which the run has on its PATH:

    LOCAL/.HASH-RANDOM/shared/jobtrack-stand-ins/   the scripts. All runs that need the same ones share them
    LOCAL/.HASH-RANDOM/RUN -> shared                so that the entry on PATH names its run

None of this is ever removed, because shells and build tools remember where they have found a command. The name is
random, so that on another node, where the folder is missing, no other user can make it. It is hidden, so that pytest
does not follow the links in it when it collects tests.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jobtrack.base import codec, hung, log, settings
from jobtrack.base.errors import cause
from jobtrack.ledger import files
from jobtrack.ledger.directories import SEARCH_ONLY, Directories, local_dir
from jobtrack.linux import procfs, search_path
from jobtrack.linux.search_path import STAND_INS
from jobtrack.record.runs import Recorded
from jobtrack.record.stand_in import FILES_LINK, Description, run_of
from jobtrack.table import CONTAINERS, PATHS, ROWS, SLURM_JOBS, SSH_HOSTS, STOOD_IN_FOR

_SHARED = "shared"
# `bash -p` reads no start-up file and passes exported functions on, such as `module`. dash drops them.
# It resets SHELLOPTS and BASHOPTS, so `env` puts back those that the job has exported.
# The loop takes the first command on PATH after the script's own folder, and else the one that was there at first.
# The variables have long names because the user's own are passed on.
_SCRIPT = """\
#!{shell}
# jobtrack has put this on PATH. It behaves as the next {name} there, also when jobtrack is gone.
jobtrack_rest=$PATH: jobtrack_path= jobtrack_search= jobtrack_env= jobtrack_real={real}
while [ -n "$jobtrack_rest" ]; do
  jobtrack_folder=${{jobtrack_rest%%:*}} jobtrack_rest=${{jobtrack_rest#*:}}
  case ${{jobtrack_folder%/}} in */{stand_ins}) ;; *)
    jobtrack_path=$jobtrack_path:$jobtrack_folder jobtrack_file=${{jobtrack_folder:-.}}/{name}
    if [ "$jobtrack_search" = on ] && [ -f "$jobtrack_file" ] && [ -x "$jobtrack_file" ]; then
      [ "$jobtrack_file" -ef "$0" ] || jobtrack_real=$jobtrack_file jobtrack_search=over
    fi
  esac
  [ "${{jobtrack_folder%/}}" != "${{0%/*}}" ] || jobtrack_search=${{jobtrack_search:-on}}
done
[ ! "$jobtrack_real" -ef "$0" ] || {{ echo "$0: this is jobtrack's stand-in, not the real command" >&2; exit 127; }}
[ -z "$BASH_VERSION" ] || while IFS= read -rd '' jobtrack_entry; do
  case $jobtrack_entry in SHELLOPTS=*|BASHOPTS=*) jobtrack_env="$jobtrack_env /usr/bin/env $jobtrack_entry"; esac
done 2>/dev/null </proc/$$/environ
{recording}
PATH=${{jobtrack_path#:}}
exec $jobtrack_env "$jobtrack_real" "$@"
"""
_RECORDING = """\
[ -x {python} ] && [ -r {main} ] &&
  exec $jobtrack_env {python} -I -S {main} "$0" "$jobtrack_real" {plain} {name} "$@"\
"""


class Following(NamedTuple):
    """What the user has asked to have followed."""

    # Slurm's commands, and the calls of docker and podman.
    captures: bool = True
    # The reap is to remove the containers.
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
    is_asked = {SLURM_JOBS: asked.captures, CONTAINERS: asked.captures or asked.containers, SSH_HOSTS: asked.ssh}
    # A pytest that `run` has started is the same run, and may ask for more.
    earlier = [one for one in os.get_exec_path() if run_of(one) == journal.run_id]
    installed = [name for name in STOOD_IN_FOR if any(os.path.exists(os.path.join(one, name)) for one in earlier)]
    wanted = (name for name, row in STOOD_IN_FOR.items() if is_asked[row.name] or name in installed)
    if not (found := {name: real for name in wanted if (real := search_path.which(name))}):
        return None
    try:
        os.makedirs(journal.file(), exist_ok=True)
        if not os.path.exists(path := journal.file(files.CAPTURE_TARGET)):
            files.replace(path, codec.to_json(Description(journal.directories, recorded.opened)).encode())
        if asked.ssh:
            ROWS[SSH_HOSTS].load("record").follow_hosts(journal, asked.ssh, captures_jobs=asked.captures)
        folder = _make_folder(journal.run_id, journal.directories.files_of(""), found)
    except OSError as error:
        missed = ", and ".join(dict.fromkeys(STOOD_IN_FOR[name].stand_ins.if_missing for name in found))
        log.warn(f"{missed}: {error.filename or 'no place for stand-ins'}: {cause(error)}")
        return None
    return None if folder in earlier else folder


def _make_folder(run_id: str, files_of_runs: str, commands: Mapping[str, str]) -> str:
    """Returns the entry for PATH. `commands` are the real ones that get a stand-in, by name."""
    scripts = {name: _script(name, real, _recording(name)) for name, real in commands.items()}
    links = {}
    for name in _siblings_of(commands):
        if plain := _plain_program(name):
            links[name] = plain
        elif real := search_path.which(name):
            scripts[name] = _script(name, real)
    for command, real in reversed(list(commands.items())):  # The first command's prefix counts.
        prefix = os.path.dirname(os.path.dirname(settings.absolute(real)))
        links |= {f"../{name}": os.path.join(prefix, name) for name in STOOD_IN_FOR[command].stand_ins.in_prefix}
    top = _top_with(scripts, links | {FILES_LINK: files_of_runs})
    with contextlib.suppress(FileExistsError):
        os.symlink(_SHARED, os.path.join(top, run_id))
    return os.path.join(top, run_id, STAND_INS)


def _siblings_of(commands: Mapping[str, str]) -> list[str]:
    """Every name in a folder that is mostly these commands' own. From one such as /usr/bin, only the known names.

    A link to any other program could break it: Python finds its own files by the path that it is called by.
    """
    names = set()
    places = {
        (os.path.dirname(settings.absolute(real)), STOOD_IN_FOR[name].stand_ins.siblings)
        for name, real in commands.items()
    }
    for folder, theirs in places:
        listed = files.names_in(folder)
        known = [name for name in listed if name in (*theirs, *STOOD_IN_FOR)]
        names.update(listed if 2 * len(known) >= len(listed) else known)
    return sorted(name for name in names if name not in STOOD_IN_FOR and name.isprintable())


def _plain_program(name: str) -> str:
    """Empty for a script, or for a program that hides another. That may be a wrapper, which searches PATH again."""
    found = list(search_path.all_named(name))
    if not found or not all(os.path.samefile(found[0], other) for other in found):
        return ""
    with contextlib.suppress(PermissionError), open(found[0], "rb") as file:
        if file.read(4) != b"\x7fELF":
            return ""
    return settings.absolute(found[0])


def _script(name: str, real: str, recording: str = "") -> str:
    shell = "/bin/bash -p" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
    quoted = {"name": shlex.quote(name), "real": shlex.quote(settings.absolute(real))}
    return _SCRIPT.format(shell=shell, stand_ins=STAND_INS, recording=recording, **quoted)


def _recording(name: str) -> str:
    values = {
        # The interpreter behind a virtual environment outlives the checkout.
        "python": os.path.realpath(sys.executable),
        "main": os.path.join(os.path.dirname(__file__), "stand_in_main.py"),
        "plain": _plain_program(name),
    }
    return _RECORDING.format(name=name, **{key: shlex.quote(value) for key, value in values.items()})


def _top_with(scripts: Mapping[str, str], links: Mapping[str, str]) -> str:
    local, prefix = local_dir(), f".{codec.digest(scripts, links):016x}"[:9]
    for name in os.listdir(local):
        if name.startswith(prefix) and _is_whole(os.path.join(local, name, _SHARED, STAND_INS), scripts, links):
            return os.path.join(local, name)
    top = os.path.join(local, f"{prefix}-{os.urandom(8).hex()}")
    folder = os.path.join(top, _SHARED, STAND_INS)
    for path, mode in ((top, SEARCH_ONLY), (os.path.dirname(folder), 0o755), (folder, 0o755)):
        os.mkdir(path, 0o700)
        os.chmod(path, mode)
    for name, script in scripts.items():
        files.replace(os.path.join(folder, name), os.fsencode(script), 0o700)
        os.chmod(os.path.join(folder, name), 0o755)
    for name, target in links.items():
        os.symlink(target, os.path.join(folder, name))
    return top


def _is_whole(folder: str, scripts: Mapping[str, str], links: Mapping[str, str]) -> bool:
    """Another run may be writing it, a cleaner of old files may have been there, or a crash may have emptied a file."""
    has_links = all(procfs.link(os.path.join(folder, name)) == target for name, target in links.items())
    return has_links and all(files.text_of(os.path.join(folder, name)) == text for name, text in scripts.items())
