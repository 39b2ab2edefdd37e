"""Whether the cards and the ports that a job needs are free, and who has them if not."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.clock import Deadline
from jobtrack.explain import who
from jobtrack.explain.holders import Holder
from jobtrack.ledger.directories import Directories
from jobtrack.resources import gpu_watch, visible
from jobtrack.resources.cards import Card

ALL = "all"


class Need(NamedTuple):
    """One card or port, as one look has found it."""

    name: str
    is_taken: bool = False
    holders: Sequence[Holder] = ()
    # That it has a holder which is out of sight.
    unseen: str = ""
    # Why it is not known whether it is free.
    problem: str = ""


def look_at(
    gpus: Sequence[str], ports: Sequence[int], max_used: int | None, directories: Directories, deadline: Deadline
) -> list[Need]:
    """`gpus` are numbers, or ALL."""
    found = _cards(gpus, max_used, directories, deadline) if gpus else []
    for port in dict.fromkeys(ports):
        holders, unseen = who.about_port(port, directories)
        found.append(Need(f"port {port}", bool(holders or unseen), holders, "".join(unseen)))
    return found


def _cards(gpus: Sequence[str], max_used: int | None, directories: Directories, deadline: Deadline) -> list[Need]:
    reading = gpu_watch.read_cards(deadline.left)
    if reading.error or not reading.cards:
        return [Need("the GPUs", problem=reading.error or "no GPU is in sight")]
    numbered = [card for gpu in gpus if gpu != ALL for card in who.cards_numbered(int(gpu), reading)]
    of_job = visible.cards_of_job(reading.cards, os.environ) if ALL in gpus else ()
    holders = who.about_cards(reading, directories)
    return [_card(card, holders, max_used) for card in reading.cards if card in (*numbered, *of_job)]


def _card(card: Card, holders: Sequence[Holder], max_used: int | None) -> Need:
    its_holders = [holder for holder in holders if any(use.gpu == card.name for use in holder.item.gpus)]
    is_taken = card.is_taken(max_used)
    in_use = f" ({text.size(card.used)} in use)" if is_taken and card.used else ""
    return Need(f"GPU {card.name}{in_use}", is_taken, its_holders, card.unseen, who.blind_spot(card))
