"""Docker's HTTP API, which podman's service speaks too. It needs no docker command, except for contexts and ssh."""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from jobtrack.base import log, text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import NO_ANSWER, finish_command
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.calls import value_of
from jobtrack.kinds.containers.client import Container, EngineError, Network, complaint_of, started_client, understood
from jobtrack.linux import search_path

# A stop holds its connection for as long as the container takes.
_MOST_STOPS_AT_ONCE, _MOST_REMOVALS_AT_ONCE = 256, 16
_NOT_FOUND = 404
_PLAIN_PORT, _TLS_PORT = 2375, 2376
_SHORTEST_TIMEOUT = 0.01
_LONGEST_COMPLAINT = 300


class ApiBackend:
    def __init__(self, address: Address) -> None:
        self._address = address

    @understood()
    def containers(self, deadline: Deadline) -> list[Container]:
        return [Container.of_row(row) for row in self._get("/containers/json?all=1", deadline)]

    @understood()
    def networks(self, deadline: Deadline) -> list[Network]:
        return [Network.of_row(row) for row in self._get("/networks", deadline)]

    @understood()
    def labels_of_image(self, image_id: str, deadline: Deadline) -> Mapping[str, str]:
        image = self._get(f"/images/{quote(image_id, safe=':')}/json", deadline) or {}
        return (image.get("Config") or {}).get("Labels") or {}

    def stop(self, ids: Sequence[str], grace: int, deadline: Deadline) -> dict[str, str]:
        return self._for_each(ids, "POST", f"/containers/{{}}/stop?t={grace}", _MOST_STOPS_AT_ONCE, deadline)

    def remove(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        return self._for_each(ids, "DELETE", "/containers/{}?force=1&v=1", _MOST_REMOVALS_AT_ONCE, deadline)

    def remove_networks(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        return self._for_each(ids, "DELETE", "/networks/{}", _MOST_REMOVALS_AT_ONCE, deadline)

    def _for_each(self, ids: Sequence[str], method: str, path: str, at_once: int, deadline: Deadline) -> dict[str, str]:
        def ask(one: str) -> str:
            return complaint_of(partial(self._request, method, path.format(quote(one, safe="")), deadline))

        complaints = thread.for_each(ask, ids, at_once, deadline)
        return {one: complaints.get(one, NO_ANSWER) for one in ids}

    def _get(self, path: str, deadline: Deadline) -> Any:
        """On a thread, since looking a host's name up knows no timeout."""
        body = thread.Task(partial(self._request, "GET", path, deadline)).result(deadline)
        if body is None:
            raise EngineError(NO_ANSWER)
        return json.loads(body) if body else None

    def _request(self, method: str, path: str, deadline: Deadline) -> bytes:
        """Empty when there is no such thing."""
        from http.client import HTTPConnection, HTTPException

        try:
            with (
                log.timed(f"container engine: {method} {path}"),
                self._connection(deadline) as connected,
                contextlib.closing(HTTPConnection("localhost")) as http,
            ):
                http.sock = connected
                http.request(method, path)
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
        if self._address.host.startswith("tcp://") and not value_of(self._address.options, "--tls"):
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
    with ours, theirs, started_client(address, ["system", "dial-stdio"], stdin=theirs, stdout=theirs) as docker:
        theirs.close()
        ours.settimeout(timeout)
        try:
            yield ours
        except ConnectionError:
            raise EngineError(finish_command(docker, Deadline(1)).complaint(address.program)) from None
