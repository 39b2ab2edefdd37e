"""What a GPU's driver says of its cards, whoever has made them, when a card counts as free, and which are a job's."""

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.errors import WrongCall

# What may be in use on a card that nothing computes on. The driver alone may report 870 MiB.
IDLE_MEMORY = 1 << 30
# A smaller client has no context to compute in. An idle MPS server has about 30 MiB.
_SMALLEST_CONTEXT = 64 << 20
_NO_CARD = ("", "-1", "NoDevFiles")
# The first that is set counts.
_OF_HIP = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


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


# Which cards a job's variables give it, as CUDA and ROCm read them.


def cards_of_job(cards: Sequence[Card], environ: Mapping[str, str]) -> Sequence[Card]:
    """Every card, if no variable is set. On AMD, HIP's variable chooses among the cards that ROCR's has left."""
    nvidia = [card for card in cards if not card.is_amd]
    if nvidia and "CUDA_VISIBLE_DEVICES" in environ:
        return _chosen(nvidia, "CUDA_VISIBLE_DEVICES", environ)
    of_hip = next((name for name in _OF_HIP if name in environ), "")
    has_amd = any(card.is_amd for card in cards)
    for variable in (name for name in ("ROCR_VISIBLE_DEVICES", of_hip) if has_amd and name in environ):
        cards = _chosen([card for card in cards if card.is_amd], variable, environ)
    return cards


def _chosen(cards: Sequence[Card], variable: str, environ: Mapping[str, str]) -> Sequence[Card]:
    """An entry that names no card ends the list."""
    entries = [entry.strip() for entry in environ[variable].split(",")]
    named = takewhile(bool, (_named_by(entry, cards) for entry in entries))
    chosen = list({card.name: card for some in named for card in some}.values())
    if cards and not chosen and entries[0] not in _NO_CARD:
        raise WrongCall(f"{variable}={text.shortened(environ[variable], 80)} names no GPU that is in sight")
    # CUDA counts from the fastest card, and nobody else can tell which that is.
    is_own_order = environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and len({card.model for card in cards} - {""}) > 1
    if is_own_order and any(map(str.isdecimal, entries)) and 0 < len(chosen) < len(cards):
        raise WrongCall("the cards differ, so CUDA may reorder them: set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs")
    return chosen


def _named_by(entry: str, cards: Sequence[Card]) -> list[Card]:
    """A number counts only the cards in reach, as in a Slurm job. The start of a UUID is enough."""
    if entry.isdecimal():
        wholes = list(dict.fromkeys(card.device for card in cards))
        return [card for card in cards if str(wholes.index(card.device)) == entry]
    # MIG-GPU-UUID/1/0 is the older name of an instance. It counts for its whole card.
    start = entry.replace("MIG-GPU-", "GPU-").partition("/")[0].lower()
    return [card for card in cards if start and any(uuid.lower().startswith(start) for uuid in card.uuids)]
