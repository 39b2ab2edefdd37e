"""One engine during one reap: its latest listing, and the run's things that were ever seen on it."""

from collections.abc import Iterator, Mapping, Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.engine import connect
from jobtrack.engine.address import Address
from jobtrack.engine.client import Container, EngineError, Network
from jobtrack.kinds.containers import claims
from jobtrack.kinds.containers.claims import Claim, Records, Verdict
from jobtrack.kinds.interface import State
from jobtrack.kinds.owned import Owned
from jobtrack.results import ItemKind, Outcome

_QUERY_TIMEOUT = 30.0
_SHORTEST_TIMEOUT = 0.5
# The first can fail because another container of the run still depended on this one.
_MOST_ATTEMPTS = 2
_OUTCOMES = {
    Verdict.SPARED: Outcome.SPARED,
    Verdict.IN_USE: Outcome.SPARED,
    Verdict.ANOTHERS: Outcome.NOT_OURS,
    Verdict.DOUBTFUL: Outcome.UNKNOWN,
    Verdict.UNTRACKED: Outcome.UNTRACKED,
}


class Tracked:
    """A container or a network that some run has a claim on."""

    def __init__(self, engine: "Engine", listed: Container | Network, claim: Claim) -> None:
        self.engine, self.listed, self.claim = engine, listed, claim
        self.kind = ItemKind.CONTAINER if isinstance(listed, Container) else ItemKind.NETWORK
        self.first_state = listed.state if isinstance(listed, Container) else ""
        self.is_listed = True
        self.attempts = 0
        self.complaint = ""

    @property
    def label(self) -> int:
        return self.claim.label

    @property
    def may_have_processes(self) -> bool:
        return self.is_listed and isinstance(self.listed, Container) and self.listed.may_have_processes

    @property
    def needs(self) -> tuple[str, ...]:
        """One that stays cannot be started again without what is mounted into it."""
        stays = self.is_listed and self.claim.verdict in _OUTCOMES
        return self.listed.mounted if stays and isinstance(self.listed, Container) else ()

    @property
    def is_over(self) -> bool:
        return not self.is_listed or (self.claim.verdict is Verdict.STOP and not self.may_have_processes)

    @property
    def state(self) -> State:
        if self.is_over or self.engine.error or self.claim.verdict in _OUTCOMES:
            return State.SETTLED
        if self.attempts and isinstance(self.listed, Container) and self.listed.state == "removing":
            return State.LEAVING  # The engine was removing it already, as after --rm.
        return State.LIVE if self.attempts < _MOST_ATTEMPTS else State.SETTLED

    def fate(self, *, dry_run: bool) -> tuple[Outcome, str]:
        if self.is_over and not self.attempts:
            return Outcome.GONE, "ended meanwhile"
        if self.is_over and self.is_listed:
            return Outcome.ENDED, "stopped, and not removed: it lacks the label that --containers adds"
        if self.is_over:
            return Outcome.ENDED, f"was {self.first_state}" if self.first_state else ""
        if outcome := _OUTCOMES.get(self.claim.verdict):
            return outcome, self.claim.detail
        if self.engine.error:
            return Outcome.UNKNOWN, self.engine.failure
        if dry_run:
            state = f"is {self.first_state}" if self.first_state else ""
            return Outcome.PLANNED, f"{state}; only to be stopped" if self.claim.verdict is Verdict.STOP else state
        return Outcome.REMAINS, self.complaint or ("still listed" if self.attempts else "time ran out")


class Engine:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.client = connect.connect(address)
        # The taken runs' records that name it.
        self.followed: list[Owned] = []
        self.recorded: list[Owned] = []
        # After one failure it is left alone: each further call could take as long.
        self.error = ""
        self.has_listed = False
        self.containers: list[Container] = []
        self._networks: list[Network] = []
        self._image_labels: dict[str, Mapping[str, str]] = {}

    @property
    def failure(self) -> str:
        return f"not checked: {connect.title(self.address)}: {self.error}"

    def list_again(self, records: Records, deadline: Deadline) -> None:
        """It takes no more than a quarter of the time, since the deferred commands and the paths wait for it."""
        if self.error:
            return
        timeout = deadline.within(min(_QUERY_TIMEOUT, deadline.left / 4), at_least=_SHORTEST_TIMEOUT)
        try:
            containers = self.client.containers(timeout)
            self._networks = self.client.networks(timeout) if self.followed else []
            images = {container.image_id for container in containers if records.run_in(container.labels)}
            for image in images - self._image_labels.keys():
                self._image_labels[image] = self.client.labels_of_image(image, timeout)
        except EngineError as error:
            self.error = str(error)
            return
        self.containers, self.has_listed = containers, True

    def claims(self, records: Records) -> Iterator[tuple[Container | Network, Claim]]:
        staying = []
        for container in self.containers:
            claim = claims.of_container(container, records, self._image_labels.get(container.image_id, {}))
            if claim:
                yield container, claim
            if not claim or claim.verdict is not Verdict.REMOVE:
                staying.append(container)
        for network in self._networks:
            if claim := claims.of_network(network, records, staying):
                yield network, claim

    def listed_ids(self) -> set[str]:
        return {one.id for one in self.containers} | {one.id for one in self._networks}

    def end(self, things: Sequence[Tracked], grace: float, deadline: Deadline) -> None:
        """Each step leaves half of the time to those after it."""
        containers = [one for one in things if one.kind is ItemKind.CONTAINER]
        running = [one.listed.id for one in containers if one.may_have_processes]
        removable = [one.listed.id for one in containers if one.claim.verdict is Verdict.REMOVE]
        networks = [one.listed.id for one in things if one.kind is ItemKind.NETWORK]
        # Engines count in whole seconds.
        seconds = int(min(max(grace, 1) if grace else 0, deadline.left / 4))
        complaints = self.client.stop(running, seconds, _half_of(deadline)) if running else {}
        complaints |= self.client.remove(removable, _half_of(deadline)) if removable else {}
        complaints |= self.client.remove_networks(networks, _half_of(deadline)) if networks else {}
        for one in things:
            one.attempts += 1
            one.complaint = complaints.get(one.listed.id, "")


def _half_of(deadline: Deadline) -> Deadline:
    return Deadline(max(deadline.left / 2, _SHORTEST_TIMEOUT))
