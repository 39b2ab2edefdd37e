"""Which engine a call of docker, podman or Compose reaches, in a form that reaches it again from anywhere here."""

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from jobtrack.base.codec import digest
from jobtrack.kinds.containers.calls import COMPOSE, DOCKER, PODMAN, ClientOptions, EngineCall, value_of
from jobtrack.linux import procfs

# The labels that tie a container or a network to a run, and to the test that made it.
RUN_LABEL, TEST_LABEL = "jobtrack.run", "jobtrack.test"
# The PID of the `docker run` that stays attached to a container.
CLIENT_LABEL = "jobtrack.client"

_UNIX = "unix://"
_USUAL_SOCKET = "/var/run/docker.sock"
_CERTIFICATES = {"--tlscacert": "ca.pem", "--tlscert": "cert.pem", "--tlskey": "key.pem"}
# With these, podman finds its configuration and its storage.
PODMAN_VARIABLES = (
    *("HOME", "XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "STORAGE_DRIVER", "STORAGE_OPTS"),
    *("CONTAINERS_CONF", "CONTAINERS_CONF_OVERRIDE", "CONTAINERS_STORAGE_CONF"),
    *("CONTAINER_HOST", "CONTAINER_CONNECTION", "CONTAINER_SSHKEY"),
)
_PODMAN_PATHS = ("--root", "--runroot", "--tmpdir", "--volumepath", "--imagestore", "--identity")
_PODMAN_OUTPUT_OPTIONS = ("--log-level", "--syslog", "--noout", "--out", "-D", "--debug")


class Address(NamedTuple):
    """A program, and the options and variables that lead it to one engine. Some of those options run commands."""

    program: str
    options: ClientOptions
    variables: Mapping[str, str] = {}

    @classmethod
    def of_socket(cls, path: str) -> "Address":
        return cls(DOCKER, [("--host", _UNIX + os.path.abspath(path))])

    @classmethod
    def from_text(cls, text: str) -> "Address":
        program, *words = text.split("\0")
        pairs = [(name, value) for name, _, value in (word.partition("=") for word in words)]
        options = [(name, value) for name, value in pairs if name.startswith("-")]
        return cls(program, options, {name: value for name, value in pairs if not name.startswith("-")})

    def to_text(self) -> str:
        return "\0".join((*self.argv, *(f"{name}={value}" for name, value in self.variables.items())))

    @property
    def argv(self) -> list[str]:
        return [self.program, *(f"{name}={value}" for name, value in self.options)]

    @property
    def id(self) -> str:
        return f"{digest(self.to_text()):016x}"[:10]

    @property
    def is_podman(self) -> bool:
        return self.program != DOCKER

    @property
    def host(self) -> str:
        return value_of(self.options, "--host")

    @property
    def socket(self) -> str:
        """Empty unless that path is all that it takes."""
        return self.host.removeprefix(_UNIX) if self.host.startswith(_UNIX) and not self.is_podman else ""


def of_call(call: EngineCall, real_program: str) -> Address:
    if call.argv[0] == COMPOSE:
        return of_docker(call.compose_options)
    if call.argv[0] == PODMAN or _is_podman_in_disguise(real_program):
        return of_podman(call.options, os.environ)
    return of_docker(call.options)


def _is_podman_in_disguise(docker: str) -> bool:
    """The package podman-docker installs a script named docker."""
    start = procfs.read(docker, whole=False)[:1024]
    return os.path.basename(os.path.realpath(docker)) == PODMAN or (start.startswith(b"#!") and b"podman" in start)


def of_docker(options: ClientOptions) -> Address:
    """In the order in which docker itself decides."""
    folder = value_of(options, "--config") or os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    host = value_of(options, "-H", "--host") or os.environ.get("DOCKER_HOST", "")
    context = value_of(options, "-c", "--context")
    if not context and not host:
        context = os.environ.get("DOCKER_CONTEXT") or _current_context(folder)
    if context not in ("", "default"):
        return Address(DOCKER, [("--config", os.path.abspath(folder)), ("--context", context)])
    if not host or host.startswith(_UNIX):
        return Address.of_socket(host.removeprefix(_UNIX) or _USUAL_SOCKET)
    host = host if "://" in host else f"tcp://{host}"
    return Address(DOCKER, [("--host", host), *_tls_options(options, folder)])


def _current_context(folder: str) -> str:
    try:
        with open(os.path.join(folder, "config.json"), "rb") as file:
            return str(json.load(file).get("currentContext", ""))
    except (OSError, ValueError, AttributeError):
        return ""


def _tls_options(options: ClientOptions, config_folder: str) -> ClientOptions:
    verifies = value_of(options, "--tlsverify") == "true" or os.environ.get("DOCKER_TLS_VERIFY")
    if not verifies and value_of(options, "--tls") != "true" and not os.environ.get("DOCKER_TLS"):
        return []
    folder = os.environ.get("DOCKER_CERT_PATH") or config_folder
    paths = {name: value_of(options, name) or os.path.join(folder, file) for name, file in _CERTIFICATES.items()}
    existing = [(name, os.path.abspath(path)) for name, path in paths.items() if os.path.exists(path)]
    return [("--tlsverify" if verifies else "--tls", "true"), *existing]


def of_podman(options: ClientOptions, environ: Mapping[str, str]) -> Address:
    url = value_of(options, "--url", "-H", "--host") or environ.get("CONTAINER_HOST", "")
    if url.startswith(_UNIX) and not value_of(options, "-c", "--connection"):
        return Address.of_socket(url.removeprefix(_UNIX))  # Its service speaks Docker's API.
    return _through_podman(PODMAN, options, environ)


def of_local_podman(options: ClientOptions, environ: Mapping[str, str], program: str) -> Address:
    """Also where the variables name a service: this is the podman behind it."""
    local = {name: value for name, value in environ.items() if not name.startswith("CONTAINER_")}
    return _through_podman(program, options, local)


def _through_podman(program: str, options: ClientOptions, environ: Mapping[str, str]) -> Address:
    kept = ((name, value) for name, value in options if name not in _PODMAN_OUTPUT_OPTIONS)
    absolute = [(name, os.path.abspath(value) if name in _PODMAN_PATHS else value) for name, value in kept]
    return Address(program, absolute, {name: environ[name] for name in PODMAN_VARIABLES if name in environ})


def named_by_environment() -> list[Address]:
    """The engines that an SDK would reach from this process. Local podman is not among them: it has no socket."""
    docker = of_docker([])
    is_there = docker.socket != _USUAL_SOCKET or os.access(_USUAL_SOCKET, os.W_OK) or os.environ.get("DOCKER_HOST")
    found = [docker] if is_there else []
    if os.environ.get("CONTAINER_HOST"):
        found.append(of_podman([], os.environ))
    return found
