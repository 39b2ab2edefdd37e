"""What the two backends for container engines share. Both have the same methods.

Their queries raise EngineError. The other calls return the engine's complaints by ID, and prove nothing.
`stop` takes all containers at once: each gets its stop signal, and SIGKILL after the grace. `remove` takes their
anonymous volumes too. `remove_networks` never uses force, which in podman would take the containers along.
"""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jobtrack.base import helper_process, settings
from jobtrack.base.errors import cause
from jobtrack.kinds.containers import calls
from jobtrack.kinds.containers.address import PODMAN_VARIABLES, Address
from jobtrack.linux import search_path

PROJECT_LABEL, SERVICE_LABEL = "com.docker.compose.project", "com.docker.compose.service"
_AT_REST = ("created", "configured", "initialized", "exited", "stopped", "dead")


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
def started_client(address: Address, words: Sequence[str], **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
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
        raise EngineError(helper_process.NO_ANSWER) from None
    finally:
        helper_process.abandon_command(client)


@contextlib.contextmanager
def understood() -> Iterator[None]:
    """Around a query that takes the engine's answer apart."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EngineError("its answer is not that of a container engine") from None


def complaint_of(call: Callable[[], object]) -> str:
    try:
        call()
    except EngineError as error:
        return str(error)
    return ""
