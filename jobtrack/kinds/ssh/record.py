"""How a run has reached a host with ssh, and what the ledger says of that.

A route has the ssh, its options and its directory. A journal names it by the host, the user and a hash. The options can
run commands, so they are kept only in the state directory. Each record here is an `Owns` record.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.base import settings
from jobtrack.base.codec import digest
from jobtrack.base.errors import WrongCall
from jobtrack.base.text import QUOTES
from jobtrack.kinds.ssh import calls
from jobtrack.kinds.ssh.calls import Option, SshCall
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal
from jobtrack.linux import search_path

FAR_PATH = settings.SSH_PATH.variable
_VARIABLES = ("SSH_AUTH_SOCK", "KRB5CCNAME", FAR_PATH)
# The options that say how to get there and log in. The others concern only one call.
_OF_THE_CONNECTION = "46BFIJKPSbciklmop"
_SETTINGS_OF_ONE_CALL = ("remotecommand", "sessiontype", "stdinnull", "forkafterauthentication", "requesttty")
# The value of each of these may be the name of a file.
_MAY_NAME_A_FILE = "FISio"
# Among a run's files: the patterns of its hosts, and a sign that it leaves Slurm's commands there unwatched.
PATTERNS, NO_JOBS = "hosts", "no-jobs"


class Route(NamedTuple):
    program: str
    host: str
    options: list[Option]
    directory: str
    environ: dict[str, str]

    @classmethod
    def of_call(cls, call: SshCall, program: str) -> "Route":
        """As this process would connect."""
        options = [option for option in call.options if _is_of_the_connection(option)]
        environ = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        environ["PATH"] = search_path.without_stand_ins()
        directory = os.readlink("/proc/self/cwd")
        return cls(os.path.join(directory, program), call.host, options, directory, environ)

    @property
    def id(self) -> str:
        """Such as user@host, with "#" and a hash of any other options. Those themselves are not for a journal."""
        users = [value for letter, value in self.options if letter == "l"]
        is_named = bool(users) and calls.is_user_name(users[0])
        name = f"{users[0]}@{self.host}" if is_named else self.host
        if len(self.options) == (1 if is_named else 0):
            return name
        is_relative = any(letter in "FIi" and not value.startswith(("/", "~")) for letter, value in self.options)
        return f"{name}#{digest(self.options, self.directory if is_relative else ''):016x}"

    @property
    def files(self) -> tuple[str, ...]:
        """Those that it may need, such as a key."""
        options = (option for option in self.options if option[0] in _MAY_NAME_A_FILE)
        values = (calls.setting(value)[1] if letter == "o" else value for letter, value in options)
        paths = (os.path.join(self.directory, os.path.expanduser(value)) for value in values)
        return tuple(os.path.realpath(path) for path in (self.program, *paths) if os.path.isfile(path))

    def to_text(self) -> str:
        variables = [f"={name}={value}" for name, value in self.environ.items()]
        options = [f"-{letter}{value}" for letter, value in self.options]
        return "\0".join((self.program, self.host, self.directory, *variables, *options))

    @classmethod
    def from_text(cls, text: str) -> "Route":
        """Raises ValueError."""
        program, host, directory, *rest = text.split("\0")
        variables = (word[1:].partition("=") for word in rest if word.startswith("="))
        options = [(word[1:2], word[2:]) for word in rest if word.startswith("-")]
        return cls(program, host, options, directory, {name: value for name, _, value in variables})


def _is_of_the_connection(option: Option) -> bool:
    letter, value = option
    is_for_one_call = letter == "o" and calls.setting(value)[0] in _SETTINGS_OF_ONE_CALL
    return letter in _OF_THE_CONNECTION and not is_for_one_call


def destination_of(route_id: str) -> str:
    return route_id.partition("#")[0]


def host_of(route_id: str) -> str:
    return destination_of(route_id).rpartition("@")[2]


def is_route_id(text: str) -> bool:
    destination, has_options, options = text.partition("#")
    user, has_user, host = destination.rpartition("@")
    is_hash = len(options) == 16 and not options.strip("0123456789abcdef")
    return calls.is_host_name(host) and (not has_user or calls.is_user_name(user)) and (not has_options or is_hash)


def route_to(typed: str) -> Route:
    """With the ssh that is on PATH. Raises WrongCall for anything but a destination: no option gets in this way."""
    destination = typed.strip().strip(QUOTES)
    call = SshCall(["--", destination])
    has_port_after_name = call.host.count(":") == 1 and not destination.startswith("ssh://")
    are_plain = all(calls.is_user_name(value) if letter == "l" else value.isdigit() for letter, value in call.options)
    if not calls.is_host_name(call.host) or has_port_after_name or not are_plain:
        forms = "HOST, USER@HOST or ssh://USER@HOST:PORT"
        raise WrongCall(f"{typed[:60]!r} is not {forms}. Other options of ssh go into its configuration file")
    return Route.of_call(call, search_path.which("ssh") or "/usr/bin/ssh")


class HostUse(NamedTuple):
    """Of the kind "host", whose ID is a route's: a command may have left processes there."""

    # It could not be given the mark.
    unmarked: bool = False
    # Apart from Slurm's commands it has only read a file with `source`. Such a host need not have jobtrack.
    only_sourced: bool = False


def store_route(route: Route, directories: Directories, run_id: str) -> None:
    files.write_private(directories.private_file(run_id, "ssh", route.id), os.fsencode(route.to_text()))


def stored_route(route_id: str, directories: Directories, run_id: str) -> Route | None:
    try:
        route = Route.from_text(files.private_text(directories.private_file(run_id, "ssh", route_id)))
    except (OSError, ValueError):
        return None
    return route if route.id == route_id else None


def latest_route_to(destination: str, directories: Directories, run_id: str) -> Route | None:
    """The route by which the run has last reached "host" or "user@host"."""
    folder = directories.private_file(run_id, "ssh", "")
    ids = (name for name in files.names_in(folder) if destination in (host_of(name), destination_of(name)))
    latest = max(ids, key=lambda name: os.path.getmtime(os.path.join(folder, name)), default="")
    return stored_route(latest, directories, run_id) if latest else None


def follow_hosts(journal: Journal, patterns: Sequence[str], *, captures_jobs: bool) -> None:
    """Tells the run's stand-in."""
    known = set(files.text_of(journal.file(PATTERNS)).split())
    files.append(journal.file(PATTERNS), "".join(f"{pattern}\n" for pattern in patterns if pattern not in known))
    if not captures_jobs:
        files.replace(journal.file(NO_JOBS), b"")
