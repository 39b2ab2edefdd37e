"""Talks to a container engine.

That is done through Docker's HTTP API, which podman's service speaks too. It needs no docker command, except for
contexts and ssh. Local podman has no service to ask, and so gets its own commands.
"""

import contextlib
import json
import os
import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from jobtrack.base import helper_process, log, settings, text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import NO_ANSWER, finish_command
from jobtrack.kinds.containers import calls
from jobtrack.kinds.containers.address import PODMAN_VARIABLES, Address
from jobtrack.linux import search_path

PROJECT_LABEL, SERVICE_LABEL = "com.docker.compose.project", "com.docker.compose.service"
_AT_REST = ("created", "configured", "initialized", "exited", "stopped", "dead")
# A stop holds its connection, or its podman, for as long as the container takes.
_MOST_STOPS_AT_ONCE, _MOST_REMOVALS_AT_ONCE = 256, 16
# On one core podman works on four containers at a time. A fifth would get its signal only after the grace.
_IDS_IN_A_CALL = 4
_NOT_FOUND = 404
_PLAIN_PORT, _TLS_PORT = 2375, 2376
_SHORTEST_TIMEOUT = 0.01
_LONGEST_COMPLAINT = 300
# For a container's own sh. It sends SIGTERM to what an exec has started there, and waits until that is gone.
# Such a process has its parent outside the container. Or it is an orphan, in a session whose leader has exited.
# The first line stops it where the container shares the processes of the host or of another container.
ENDING_EXECS = """
read -r own </proc/self/mountinfo && read -r first </proc/1/mountinfo && [ "$own" = "$first" ] || exit
look_at() { read -r stat <"/proc/$1/stat" && set -- ${stat##*) } && parent=$2 session=$4 && [ "$1" != Z ]; }
is_of_an_exec() {
  [ "$1" != 1 ] && look_at "$1" || return
  case $parent in
    0) true ;;
    1) [ "$session" != "$first_session" ] && ! look_at "$session" ;;
    *) is_of_an_exec "$parent" ;;
  esac
}
look_at 1 && first_session=$session found= signalled=
for folder in /proc/[0-9]*; do
  pid=${folder#/proc/}
  if [ "$pid" != $$ ] && is_of_an_exec "$pid"; then found="$found $pid"; fi
done
for pid in $found; do
  if kill -TERM "$pid"; then signalled="$signalled $pid"; fi
done
for pid in $signalled; do
  while look_at "$pid"; do sleep 0.1 || sleep 1 || exit; done
done
"""


class EngineError(Exception):
    """The engine is down, hangs or refuses."""


class Container(NamedTuple):
    id: str
    name: str
    image: str
    image_id: str
    labels: Mapping[str, str]
    state: str
    # In whole seconds since the epoch, by the engine's clock.
    created: float
    # The names or IDs of those that it is connected to.
    networks: tuple[str, ...] = ()
    # The host's paths that are mounted into it. podman's own listing does not have them.
    mounted: tuple[str, ...] = ()
    # The host's TCP ports that lead to it.
    ports: tuple[int, ...] = ()

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Container":
        """As the API or podman lists it."""
        # A container that is linked to has further names, such as /web/db.
        own_name = min(row["Names"] or [""], key=lambda name: name.count("/"))
        mounts = [mount for mount in row.get("Mounts") or () if isinstance(mount, dict)]
        return cls(
            id=row["Id"],
            name=own_name.lstrip("/"),
            image=row["Image"],
            image_id=row["ImageID"],
            labels=row["Labels"] or {},
            state=row["State"],
            created=float(row["Created"]),
            networks=tuple((row.get("NetworkSettings") or row).get("Networks") or ()),
            mounted=tuple(mount["Source"] for mount in mounts if mount.get("Type") == "bind"),
            ports=tuple(port for published in row.get("Ports") or () for port in _host_ports(published)),
        )

    @property
    def may_have_processes(self) -> bool:
        return self.state not in _AT_REST

    def has_id(self, reference: str) -> bool:
        """docker takes any start of an ID. Here a stray number must not name a neighbour's container."""
        return calls.is_id(reference) and self.id.startswith(reference)

    def is_meant_by(self, reference: str, when: float) -> bool:
        """By what somebody typed at that time. A name may have gone to a newer container since."""
        return self.has_id(reference) or (self.created <= when and self.name == reference)


def _host_ports(published: Mapping[str, Any]) -> range:
    """podman's own listing has other keys, and ranges."""
    first = published.get("PublicPort") or published.get("host_port")
    is_tcp = "tcp" in (published.get("Type") or published.get("protocol", ""))
    return range(first, first + published.get("range", 1)) if first and is_tcp else range(0)


class Network(NamedTuple):
    id: str
    name: str
    labels: Mapping[str, str]

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Network":
        """podman's own list has its keys in lower case. Before podman 4 it had no ID."""
        fields = {key.lower(): value for key, value in row.items()}
        return cls(fields.get("id") or fields["name"], fields["name"], fields.get("labels") or {})

    def is_meant_by(self, reference: str) -> bool:
        return reference == self.name or self.id.startswith(reference)


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    """Around a query that takes the engine's answer apart."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EngineError("its answer is not that of a container engine") from None


class Client:
    """Each method gives its request in both forms: for the API, and as podman's words.

    The queries raise EngineError. The other methods return the engine's complaints by ID, and prove nothing.
    """

    def __init__(self, address: Address) -> None:
        self._address = address

    @_understood()
    def containers(self, deadline: Deadline) -> list[Container]:
        rows = self._query("/containers/json?all=1", ["ps", "--all", "--no-trunc"], deadline)
        return [Container.of_row(row) for row in rows]

    @_understood()
    def networks(self, deadline: Deadline) -> list[Network]:
        return [Network.of_row(row) for row in self._query("/networks", ["network", "ls"], deadline)]

    @_understood()
    def labels_of_image(self, image_id: str, deadline: Deadline) -> Mapping[str, str]:
        if not image_id:  # podman has started it with --rootfs.
            return {}
        answer = self._query(f"/images/{quote(image_id, safe=':')}/json", ["image", "inspect", image_id], deadline)
        image = answer[0] if self._address.is_podman else answer or {}
        return (image.get("Config") or {}).get("Labels") or {}

    def end_execs(self, ids: Sequence[str], deadline: Deadline) -> None:
        """An engine's stop signals only a container's first process. This does nothing in an image without an sh."""
        command = ["sh", "-c", ENDING_EXECS]

        def in_one(container: str) -> None:
            with contextlib.suppress(EngineError), _understood():
                if self._address.is_podman:
                    self._run(["exec", "--user=0", "--", container, *command], deadline)
                else:
                    wanted = {"Cmd": command, "User": "0", "AttachStdout": True}
                    created = json.loads(self._request("POST", f"/containers/{container}/exec", deadline, wanted))
                    self._request("POST", f"/exec/{created['Id']}/start", deadline, {"Detach": False})

        thread.for_each(in_one, ids, _MOST_STOPS_AT_ONCE, deadline)

    def stop(self, ids: Sequence[str], grace: int, deadline: Deadline) -> dict[str, str]:
        """All at once: each gets its stop signal, and SIGKILL after the grace."""
        words = ["stop", "--ignore", f"--time={grace}"]
        return self._change(ids, "POST", f"/containers/{{}}/stop?t={grace}", words, _MOST_STOPS_AT_ONCE, deadline)

    def remove(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        """With their anonymous volumes."""
        words = ["rm", "--force", "--ignore", "--volumes"]
        return self._change(ids, "DELETE", "/containers/{}?force=1&v=1", words, _MOST_REMOVALS_AT_ONCE, deadline)

    def remove_networks(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        """Never by force, which in podman would take the containers along."""
        return self._change(ids, "DELETE", "/networks/{}", ["network", "rm"], _MOST_REMOVALS_AT_ONCE, deadline)

    def _query(self, path: str, words: Sequence[str], deadline: Deadline) -> Any:
        if self._address.is_podman:
            return json.loads(self._run([*words, "--format=json"], deadline))
        # On a thread, since looking a host's name up knows no timeout.
        body = thread.Task(partial(self._request, "GET", path, deadline)).result(deadline)
        if body is None:
            raise EngineError(NO_ANSWER)
        return json.loads(body) if body else None

    def _change(
        self, ids: Sequence[str], method: str, path: str, words: Sequence[str], at_once: int, deadline: Deadline
    ) -> dict[str, str]:
        def complaint_of(batch: Sequence[str]) -> str:
            try:
                if self._address.is_podman:
                    self._run([*words, "--", *batch], deadline)
                else:
                    self._request(method, path.format(quote(batch[0], safe="")), deadline)
            except EngineError as error:
                return str(error)
            return ""

        size = _IDS_IN_A_CALL if self._address.is_podman else 1
        batches = [tuple(ids[start : start + size]) for start in range(0, len(ids), size)]
        complaints = thread.for_each(complaint_of, batches, at_once // size, deadline)
        return {one: complaints.get(batch, NO_ANSWER) for batch in batches for one in batch}

    def _run(self, words: Sequence[str], deadline: Deadline) -> bytes:
        with _started_client(self._address, words) as podman, log.timed_command([*self._address.argv, *words]):
            reply = finish_command(podman, deadline)
        if reply.code:
            raise EngineError(reply.complaint(self._address.program))
        return reply.output

    def _request(self, method: str, path: str, deadline: Deadline, content: object = None) -> bytes:
        """Empty when there is no such thing."""
        from http.client import HTTPConnection, HTTPException

        try:
            with (
                log.timed(f"container engine: {method} {path}"),
                self._connection(deadline) as connected,
                contextlib.closing(HTTPConnection("localhost")) as http,
            ):
                http.sock = connected
                http.request(
                    method, path, json.dumps(content) if content else None, {"Content-Type": "application/json"}
                )
                response = http.getresponse()
                body = response.read()
        except TimeoutError:
            raise EngineError(NO_ANSWER) from None
        except (OSError, HTTPException, ValueError) as error:
            raise EngineError(cause(error)) from None
        if response.status < 400:
            return body
        if response.status == _NOT_FOUND:
            return b""
        raise EngineError(_complaint_in(body) or f"HTTP status {response.status}")

    def _connection(self, deadline: Deadline) -> contextlib.AbstractContextManager[socket.socket]:
        timeout = max(deadline.timeout, _SHORTEST_TIMEOUT)
        path = self._address.socket
        # A site's docker may be a wrapper with more rights.
        is_forbidden = os.path.exists(path) and not os.access(path, os.W_OK)
        if path and not (is_forbidden and search_path.which(self._address.program)):
            return _over_unix_socket(path, timeout)
        if self._address.host.startswith("tcp://") and not calls.value_of(self._address.options, "--tls"):
            return _over_tcp(self._address, timeout)
        return _through_docker(self._address, timeout)


def _complaint_in(body: bytes) -> str:
    try:
        return text.shortened(str(json.loads(body)["message"]), _LONGEST_COMPLAINT)
    except (ValueError, KeyError, TypeError):
        return ""


@contextlib.contextmanager
def _over_unix_socket(path: str, timeout: float) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as connection:
        # With Python's own timeout, a connect to a socket whose queue is full fails at once instead of waiting.
        seconds, fraction = divmod(timeout, 1)
        connection.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(seconds), int(fraction * 1e6))
        )
        connection.connect(path)
        connection.settimeout(timeout)
        yield connection


def _over_tcp(address: Address, timeout: float) -> socket.socket:
    import ssl  # Every guard loads this module, and few need this.

    url, options = urlsplit(address.host), dict(address.options)
    host = url.hostname or "localhost"
    if "--tlsverify" not in options:
        return socket.create_connection((host, url.port or _PLAIN_PORT), timeout)
    context = ssl.create_default_context(cafile=options.get("--tlscacert"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As docker does. Python 3.13 would refuse Docker's own CA.
    if "--tlscert" in options:
        context.load_cert_chain(options["--tlscert"], options.get("--tlskey"))
    return context.wrap_socket(socket.create_connection((host, url.port or _TLS_PORT), timeout), server_hostname=host)


@contextlib.contextmanager
def _through_docker(address: Address, timeout: float) -> Iterator[socket.socket]:
    """docker connects its standard input and output to the engine, wherever that is."""
    ours, theirs = socket.socketpair()
    with ours, theirs, _started_client(address, ["system", "dial-stdio"], stdin=theirs, stdout=theirs) as docker:
        theirs.close()
        ours.settimeout(timeout)
        try:
            yield ours
        except ConnectionError:
            raise EngineError(finish_command(docker, Deadline(1)).complaint(address.program)) from None


@contextlib.contextmanager
def _started_client(address: Address, words: Sequence[str], **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs docker or podman against one engine, whatever this process's own variables say.

    It is abandoned in the end, with its group, which holds docker's ssh.
    """
    dropped = (settings.RUN_VARIABLE, *(PODMAN_VARIABLES if address.is_podman else ()))
    environ = {
        name: value for name, value in os.environ.items() if name not in dropped and not name.startswith("DOCKER_")
    }
    environ |= {**address.variables, "PATH": search_path.without_stand_ins()}
    try:
        client = helper_process.start_command([*address.argv, *words], env=environ, cwd="/", **streams)
    except OSError as error:
        raise EngineError(f"cannot run {address.program}: {cause(error)}") from None
    try:
        yield client
    except TimeoutError:
        raise EngineError(NO_ANSWER) from None
    finally:
        helper_process.abandon_command(client)
