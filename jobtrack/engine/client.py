"""What jobtrack needs of a container engine."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from jobtrack.base.deadline import Deadline
from jobtrack.engine import calls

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


class Client(Protocol):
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
