"""What a GPU's driver says of its cards, whoever has made them, and when a card counts as free."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from jobtrack.base import text

# What may be in use on a card that nothing computes on. The driver alone may report 870 MiB.
IDLE_MEMORY = 1 << 30
# A smaller client has no context to compute in. An idle MPS server has about 30 MiB.
_SMALLEST_CONTEXT = 64 << 20


class Card(NamedTuple):
    """A GPU, or one MIG instance of it."""

    name: str
    # Its file below /dev, such as nvidia0 or dri/renderD128. The number in that need not be the card's.
    device: str
    used: int | None = None
    # Memory by PID, as the driver counts: a PID may be a dead process's, or the host's when this is a container.
    clients: Mapping[int, int | None] = {}
    error: str = ""
    # Those of the clients that work through an MPS server.
    mps_clients: frozenset[int] = frozenset()
    # Those that only draw, as a display server does, and the MPS server itself.
    services: frozenset[int] = frozenset()
    # Of a MIG instance: the whole card's too.
    uuids: tuple[str, ...] = ()
    model: str = ""
    # Else only its device file is known.
    lists_clients: bool = True

    @property
    def is_amd(self) -> bool:
        return self.device.startswith("dri/")

    def memory_of(self, pids: Collection[int]) -> int | None:
        sizes = [size for pid in pids if (size := self.clients.get(pid)) is not None]
        return sum(sizes) if sizes else None

    @property
    def unlisted(self) -> int:
        """The memory in use that no listed client accounts for. One that computes, with no size, may have it all."""
        if self.used is None or any(self.clients[pid] is None for pid in self.clients.keys() - self.services):
            return 0
        return max(0, self.used - (self.memory_of(self.clients) or 0))

    @property
    def unseen(self) -> str:
        """A sentence on a holder out of sight, if it has one. A driver may list only this PID namespace."""
        amount = f"GPU {self.name} has {text.size(self.unlisted)} in use"
        return f"{amount} by something out of sight, such as another container" if self.unlisted > IDLE_MEMORY else ""

    @property
    def residents(self) -> set[int]:
        """The clients that an idle card may have. In a container only its size shows the MPS server."""
        small = {pid for pid, size in self.clients.items() if size is not None and size < _SMALLEST_CONTEXT}
        found = small | self.services
        return found if (self.memory_of(found) or 0) <= IDLE_MEMORY else set()

    def is_taken(self, max_used: int | None) -> bool:
        """`max_used` is the user's own idea of free."""
        if max_used is not None and self.used is not None:
            return self.used > max_used
        return bool(self.unseen or self.clients.keys() - self.residents)


class Reading(NamedTuple):
    cards: tuple[Card, ...] = ()
    error: str = ""
    # The driver may only be slow. Without persistence mode it takes seconds to wake each card that has no client.
    timed_out: bool = False

    @property
    def errors(self) -> list[str]:
        """Its own, and those of its cards."""
        of_cards = [f"GPU {card.name}: {card.error}" for card in self.cards if card.error]
        return [self.error, *of_cards] if self.error else of_cards
