"""Connections to hosts, for the kinds that use ssh: the route of each record, and an `sh` at the far end of it."""

import contextlib
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple, cast

from jobtrack.base import helper_process, log, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.groups import grouped
from jobtrack.base.helper_process import Finished
from jobtrack.kinds.ssh.record import FAR_PATH, Route, destination_of, host_of, is_route_id, route_to, stored_route
from jobtrack.reap.interface import Request, Scene
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import ItemKind

_LOOPBACK = ("localhost", "127", "::1")
# They come first, and ssh keeps the first value of each. None of them concerns host keys.
_UNATTENDED = (
    *("BatchMode=yes", "ControlMaster=no", "ClearAllForwardings=yes", "PermitLocalCommand=no"),
    *("ForwardAgent=no", "LogLevel=ERROR"),
)
_LOGIN_TIMEOUT = 30.0
_EXIT_TIMEOUT = 0.5
_LARGEST_ANSWER = 256 << 20
# ssh's own exit code for a failure. When sshd drops a login because too many are under way, ssh may print nothing.
_FAILED = 255
# These would only come again, and a site may lock an account after a few.
_REFUSALS = rb"Permission denied|Too many authentication failures|Host key verification failed"
# The configuration has a RemoteCommand. Only then is that switched off, since ssh before 7.6 knows no such option.
_HAS_OWN_COMMAND = b"command-line and remote command"
_MOST_LOGINS, _LOGIN_PAUSE = 4, 0.2


class FamilyRoute(NamedTuple):
    """One family of runs, and one of its routes."""

    family: str
    route_id: str

    @property
    def host(self) -> str:
        return host_of(self.route_id)


def family_route_of(owned: RecordedThing) -> FamilyRoute:
    record = owned.record
    return FamilyRoute(owned.run.family, record.id.partition("@")[2] if record.kind == ItemKind.JOB else record.id)


def by_family_route(records: Iterable[RecordedThing]) -> dict[FamilyRoute, list[RecordedThing]]:
    return grouped(records, family_route_of)


def route_of(key: FamilyRoute, records: Sequence[RecordedThing], scene: Scene, request: Request) -> Route:
    """Raises NoRoute. Without the state directory, as in a job's second container, a name may still lead there."""
    if not is_route_id(key.route_id):
        raise NoRoute("its record holds no host name")
    recorded_on = {owned.record.place.host for owned in records} - {request.view.here.host}
    if recorded_on and key.host.lower().partition(".")[0] in _LOOPBACK:
        raise NoRoute(f"that name means another host here. Reap on {min(recorded_on)}")
    for run_id in dict.fromkeys(owned.run.id for owned in records):
        if route := stored_route(key.route_id, scene.ledger.directories, run_id):
            return route
    if key.route_id != destination_of(key.route_id):
        raise NoRoute("the run gave ssh options, and only its state directory has them. Reap with that one")
    return route_to(key.route_id)


class Unreachable(Exception):
    """There is no shell to be had on the host, or it did not answer in time."""


class NoRoute(Unreachable):
    """This reap does not know the way to the host, so another try cannot help."""


class ConnectionLost(Unreachable):
    """A new connection may work."""


class Shell:
    """One connection, with an `sh` that runs command after command.

    Start-up files may print anything, and a forced command may exit 0. So an answer counts only between words that the
    shell there has put together itself.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._ssh: subprocess.Popen[bytes] | None = None
        self._output, self._errors = bytearray(), bytearray()

    @property
    def is_open(self) -> bool:
        return self._ssh is not None

    def open(self, program: str, deadline: Deadline, module: str = "") -> bool:
        """Logs in, and returns whether the program is there. It may take a login shell, and a module."""
        self.close()
        with log.timed(f"log in to {self._route.host} with ssh"):
            self._log_in(deadline.within(_LOGIN_TIMEOUT))
        if self._finds(program, deadline):
            return True
        greet, greeting = _greeting()
        loading = f"command -v {program} || module load {module};" if module else ""
        script = shlex.quote(f"{loading} {greet}; exec sh <&9 9<&-")
        try:
            self._exchange(f"exec bash -lc {script} 9<&0 </dev/null\n", greeting, b"", deadline)
        except ConnectionLost:  # There is no bash, or its profile starts another shell.
            return False
        return self._finds(program, deadline)

    def run(self, argv: Sequence[str], deadline: Deadline, stdin: str = "") -> Finished:
        with log.timed_command(["ssh", self._route.host, *argv]):
            return self.run_script(f"printf %s {shlex.quote(stdin)} | {shlex.join(argv)}", deadline)

    def run_script(self, script: str, deadline: Deadline) -> Finished:
        """What it does to the shell's variables lasts. It must not read standard input."""
        token = os.urandom(8).hex()
        begin, end = f"{token}-begin", f"{token}-end"
        lines = f"echo {begin}; echo {begin} >&2\n{script}\necho {token}$?{end}; echo {end} >&2\n"
        self._exchange(lines, f"{end}\n".encode(), f"{end}\n".encode(), deadline)
        output, errors = (_between(bytes(printed), begin, end) for printed in (self._output, self._errors))
        output, _, code = output.rpartition(token.encode())
        return Finished(int(code), output, errors)

    def close(self) -> None:
        if ssh := self._ssh:
            self._ssh = None
            helper_process.abandon_command(ssh)

    def _log_in(self, deadline: Deadline) -> None:
        own_options: tuple[str, ...] = _UNATTENDED
        for attempt in range(1, _MOST_LOGINS + 1):
            greet, greeting = _greeting()
            ssh = self._ssh = _start(self._route, own_options, f"sh -c '{greet}; exec sh'")
            try:
                return self._exchange("", greeting, b"", deadline)
            except ConnectionLost as error:
                if attempt == _MOST_LOGINS or ssh.returncode != _FAILED or re.search(_REFUSALS, self._errors):
                    raise Unreachable(str(error)) from None
            if _HAS_OWN_COMMAND in self._errors:
                own_options += ("RemoteCommand=none",)
            time.sleep(min(_LOGIN_PAUSE * attempt, deadline.left))

    def _finds(self, program: str, deadline: Deadline) -> bool:
        named = self._route.environ.get(FAR_PATH) or os.environ.get(FAR_PATH, "")
        folders = [_as_word(folder.strip()) for folder in named.split(":") if folder.strip()]
        path = ":".join([*folders, '"$PATH"', '"$HOME"/.local/bin'])
        return self.run_script(f"export PATH={path}; command -v {program}", deadline).code == 0

    def _exchange(self, lines: str, end_of_output: bytes, end_of_errors: bytes, deadline: Deadline) -> None:
        """Sends the lines, and reads until both ends have come."""
        if not self._ssh:
            raise ConnectionLost("the connection is closed")
        to_shell, output, errors = (pipe.fileno() for pipe in _pipes_of(self._ssh))
        self._output, self._errors = bytearray(), bytearray()
        received = {output: self._output, errors: self._errors}
        awaited = {fd: end for fd, end in ((output, end_of_output), (errors, end_of_errors)) if end}
        # Nothing has to be read meanwhile: the shell takes in a whole command before it runs it.
        with contextlib.suppress(BrokenPipeError):  # The end of its output tells why.
            deadline.write(to_shell, os.fsencode(lines))
        while awaited:
            ready = deadline.readable(*received)
            if not ready or deadline.over or len(self._output) + len(self._errors) > _LARGEST_ANSWER:
                self.close()
                raise Unreachable(helper_process.NO_ANSWER)
            for fd in ready:
                piece = os.read(fd, 1 << 16)
                received[fd] += piece
                if not piece and fd in awaited:
                    raise self._ended()
                if not piece:
                    del received[fd]
                elif fd in awaited and awaited[fd] in received[fd][-len(piece) - len(awaited[fd]) :]:
                    del awaited[fd]

    def _ended(self) -> ConnectionLost:
        assert self._ssh
        self._errors += helper_process.read_to_end(_pipes_of(self._ssh)[2].fileno(), Deadline(_EXIT_TIMEOUT)) or b""
        self.close()
        last_words = text.last_words(bytes(self._errors[-4096:]))
        return ConnectionLost(
            last_words or "ssh ended before a shell had answered, as with a busy sshd or a forced command"
        )


def _greeting() -> tuple[str, bytes]:
    """A command and its output, which only a shell can have printed, and no program that repeats the command."""
    token = os.urandom(8).hex()
    return f"echo {token}$((6*7))", f"{token}42\n".encode()


def _start(route: Route, own_options: Sequence[str], command: str) -> "subprocess.Popen[bytes]":
    """It has no terminal, so not even a jump host's ssh can prompt."""
    own = [word for option in own_options for word in ("-o", option)]
    of_the_run = [word for letter, value in route.options for word in (f"-{letter}", value) if word]
    argv = [route.program, "-T", "-x", *own, *of_the_run, "--", route.host, command]
    directory = route.directory if os.access(route.directory, os.X_OK) else "/"
    try:
        ssh = helper_process.start_command(argv, cwd=directory, env=_environ_for(route), bufsize=0)
    except OSError as error:
        raise Unreachable(f"cannot run {route.program}: {cause(error)}") from None
    os.set_blocking(_pipes_of(ssh)[0].fileno(), False)
    return ssh


def _environ_for(route: Route) -> dict[str, str]:
    dropped = (settings.RUN_VARIABLE, "DISPLAY", "WAYLAND_DISPLAY", "SSH_ASKPASS")
    environ = {name: value for name, value in os.environ.items() if name not in dropped}
    # If the run's agent is gone, this reap may have another.
    of_the_run = {
        name: value for name, value in route.environ.items() if name != "SSH_AUTH_SOCK" or os.path.exists(value)
    }
    return environ | of_the_run | {"SSH_ASKPASS_REQUIRE": "never"}


def _pipes_of(ssh: "subprocess.Popen[bytes]") -> list[IO[bytes]]:
    return cast(list[IO[bytes]], [ssh.stdin, ssh.stdout, ssh.stderr])


def _between(printed: bytes, begin: str, end: str) -> bytes:
    return printed.partition(f"{begin}\n".encode())[2].partition(end.encode())[0]


def _as_word(folder: str) -> str:
    """A "~" is the home directory there."""
    return f'"$HOME"{shlex.quote(folder[1:])}' if folder.startswith("~/") else shlex.quote(folder)
