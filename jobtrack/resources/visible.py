"""Which cards a job's variables give it, as CUDA and ROCm read them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from jobtrack.base import text
from jobtrack.base.errors import WrongCall
from jobtrack.resources.cards import Card

_NO_CARD = ("", "-1", "NoDevFiles")
# The first that is set counts.
_OF_HIP = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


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
