"""What jobtrack needs of a container engine."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jobtrack.base import helper_process, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.kinds.containers import calls
from jobtrack.kinds.containers.address import PODMAN_VARIABLES, Address
from jobtrack.linux import search_path

PROJECT_LABEL, SERVICE_LABEL = "com.docker.compose.project", "com.docker.compose.service"
# What an engine may need beyond the grace in order to kill a container.
KILL_TIMEOUT = 15.0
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

    def is_meant_by(self, reference: str) -> bool:
        return reference == self.name or self.id.startswith(reference)


class EngineClient(Protocol):
    """The queries raise EngineError. The other calls return the engine's complaints by ID, and prove nothing."""

    def containers(self, deadline: Deadline) -> list[Container]:
        """All of them, also those that do not run."""

    def networks(self, deadline: Deadline) -> list[Network]: ...

    def labels_of_image(self, image_id: str, deadline: Deadline) -> Mapping[str, str]:
        """Empty when it is gone."""

    def stop(self, ids: Sequence[str], grace: int, deadline: Deadline) -> dict[str, str]:
        """All at once: each gets its stop signal, and SIGKILL after the grace."""

    def remove(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        """With their anonymous volumes."""

    def remove_networks(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        """Never by force, which in podman would take their containers along."""


# Runs docker or podman against one engine, whatever this process's own variables say.

LONGEST_COMPLAINT = 300


def is_installed(program: str) -> bool:
    return search_path.which(program) is not None


@contextlib.contextmanager
def started_client(address: Address, words: Sequence[str], **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """It is abandoned in the end, with its group, which holds docker's ssh."""
    dropped = (settings.RUN_VARIABLE, *(PODMAN_VARIABLES if address.is_podman else ()))
    environ = {
        name: value for name, value in os.environ.items() if name not in dropped and not name.startswith("DOCKER_")
    }
    environ |= address.variables | {"PATH": search_path.without_stand_ins()}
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
    """For taking an answer apart."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EngineError("its answer is not that of a container engine") from None
