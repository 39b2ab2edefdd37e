"""Notes what a run holds on each GPU before it is ended, and confirms afterwards that this came back.

Other runs may share the card, so the test is that the run's entries have left the driver's list.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from jobtrack.base import text
from jobtrack.base.deadline import Deadline
from jobtrack.gpu import attribution, nvml
from jobtrack.gpu.attribution import Share
from jobtrack.gpu.nvml import Card, Reading
from jobtrack.linux.procfs import Identity
from jobtrack.results import Item, ItemKind, Outcome

_RELEASE_SECONDS = 5.0
Holders = Sequence[tuple[Identity, Share]]


class GpuWatch:
    def __init__(self, deadline: Deadline) -> None:
        self.shares: dict[Identity, list[Share]] = {}
        self._deadline = deadline
        self._failed: Reading | None = None
        self._before: dict[str, Card] = {}

    def _read(self) -> Reading:
        """After one failure NVML is left alone: each hung call would leave a child behind."""
        reading = self._failed or nvml.read(self._deadline)
        if reading.error:
            self._failed = reading
        return reading

    def note(self, held: Mapping[Identity, frozenset[str] | None], forebears: Collection[int] = ()) -> None:
        reading = self._read() if any(map(attribution.needs_nvml, held.values())) else Reading()
        for card in reading.cards:
            first = self._before.get(card.name, card)
            self._before[card.name] = first._replace(clients=card.clients | first.clients)
        unplaced = attribution.strays(reading)
        for identity, names in held.items():
            if shares := attribution.shares(identity.pid, names, reading, unplaced, forebears):
                self.shares[identity] = shares

    def items(self, outcomes: Mapping[Identity, tuple[str, Outcome]]) -> list[Item]:
        """One for each run and card. `outcomes` has the run and the fate of each process."""
        groups: dict[tuple[str, str], list[tuple[Identity, Share]]] = defaultdict(list)
        for identity, shares in self.shares.items():
            if identity in outcomes and outcomes[identity][1] in _COUNTED:
                for share in shares:
                    groups[outcomes[identity][0], share.gpu].append((identity, share))
        fates = {key: {outcomes[identity][1] for identity, _ in holders} for key, holders in groups.items()}
        after = self._wait_for([holders for key, holders in groups.items() if fates[key] <= _DEAD])
        some_left = any(self._left(holders, after) for holders in groups.values())
        found = []
        for (run, gpu), holders in sorted(groups.items()):
            item = self._item(run, holders, fates[run, gpu], after, some_left)
            pids = {*_entries(holders, certain=True), *(identity.pid for identity, _ in holders)}
            unconfirmed = item.outcome in (Outcome.REMAINS, Outcome.UNKNOWN)
            found.append(item._replace(pids=tuple(sorted(pids))) if unconfirmed else item)
        return found

    def look_again(self, run: str, pids: Sequence[int]) -> list[Item]:
        """For memory that an earlier reap could not confirm free. Its holders are dead, so only NVML can tell."""
        reading = self._read()
        item = Item(ItemKind.GPU, "?", Outcome.UNKNOWN, "NVML", run, pids=tuple(pids))
        if reading.error:
            return [item._replace(detail=f"memory unknown: {reading.error}")]
        dead = attribution.strays(reading).intersection(pids)
        found = [
            item._replace(id=card.name, detail=f"memory unknown: {card.error}") for card in reading.cards if card.error
        ]
        return found + [
            _still_listed(item, card, still) for card in reading.cards if (still := dead.intersection(card.clients))
        ]

    def _wait_for(self, groups: Sequence[Holders]) -> Reading:
        """The driver offers no event. It frees the memory as the process dies, so the first look mostly does."""
        after = Reading()
        if any(_entries(holders) for holders in groups):
            for _ in self._deadline.within(_RELEASE_SECONDS).polls(0.02, 0.5):
                after = self._read()
                sure = [_entries(holders, certain=True) <= self._left(holders, after) for holders in groups]
                if after.error or (all(sure) and any(self._left(holders, after) for holders in groups)):
                    break
        return after

    def _left(self, holders: Holders, after: Reading) -> frozenset[int]:
        """The entries that are seen to be off the list."""
        card = _card_of(holders, after)
        return _entries(holders) - set(card.clients) if card and not card.error else frozenset()

    def _item(self, run: str, holders: Holders, fates: set[Outcome], after: Reading, some_left: bool) -> Item:
        gpu, before = holders[0][1].gpu, self._before.get(holders[0][1].gpu)
        sure, left, card = _entries(holders, certain=True), self._left(holders, after), _card_of(holders, after)
        pids = ", ".join(str(identity.pid) for identity, _ in holders[:8]) + (", ..." if len(holders) > 8 else "")
        item = Item(ItemKind.GPU, gpu, Outcome.ENDED, "NVML" if sure else "device file", run)
        item = item._replace(memory=attribution.total(before, sure | left) if before else None)
        error = next((share.error for _, share in holders if share.error), "")
        if Outcome.REMAINS in fates:
            return item._replace(outcome=Outcome.REMAINS, detail=f"its holders were not all ended: pid {pids}")
        if error:
            return item._replace(outcome=Outcome.UNKNOWN, detail=f"memory unknown: {error}")
        if not fates <= _DEAD:
            return item._replace(outcome=Outcome.PLANNED, detail=f"held by pid {pids}")
        if not _entries(holders):
            return item._replace(detail="closed; no memory was listed" if before else "closed; memory is not measured")
        if not card or card.error:
            reason = after.error or (card.error if card else "NVML no longer lists the card")
            return item._replace(outcome=Outcome.UNKNOWN, detail=f"memory unknown: {reason}")
        if still := sure - left:
            return _still_listed(item, card, still)
        if not left and not some_left:
            detail = "memory unknown: its holders are dead, but the driver lists the same PIDs, none of them local"
            return item._replace(outcome=Outcome.UNKNOWN, detail=detail)
        if not left:
            return item._replace(detail="closed; its memory was on another card")
        if before and before.used is not None and card.used is not None:
            return item._replace(detail=f"card in use: {text.size(before.used)} before, {text.size(card.used)} now")
        return item


_DEAD = {Outcome.ENDED, Outcome.GONE}
_COUNTED = {*_DEAD, Outcome.PLANNED, Outcome.REMAINS}


def _entries(holders: Holders, *, certain: bool = False) -> frozenset[int]:
    return frozenset(pid for _, share in holders if share.certain or not certain for pid in share.entries)


def _still_listed(item: Item, card: Card, pids: Collection[int]) -> Item:
    detail = f"still listed under dead pid {min(pids)}: see `jobtrack who` for what pins it"
    return item._replace(id=card.name, outcome=Outcome.REMAINS, detail=detail, memory=attribution.total(card, pids))


def _card_of(holders: Holders, reading: Reading) -> Card | None:
    return next((card for card in reading.cards if card.name == holders[0][1].gpu), None)
