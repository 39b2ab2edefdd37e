"""Notes what a run holds on each GPU before it is ended, and confirms afterwards that this came back.

Other runs may share the card, so the test is that the run's entries have left the driver's list.
That list is joined with the processes that hold device files. This only ever names: no signal rests on it.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.ledger.run import Run
from jobtrack.linux import open_files, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.resources import amd, nvml
from jobtrack.resources.cards import IDLE_MEMORY, Card, Reading
from jobtrack.results import DEAD, Evidence, GpuUse, Item, ItemKind, Outcome

_RELEASE_TIMEOUT = 5.0
_SHORTEST_ANSWER_TIMEOUT = 0.5
_MOST_PIDS_SHOWN = 8
_COUNTED = (*DEAD, Outcome.PLANNED, Outcome.REMAINS)

# The device files of each process. None where they cannot be seen.
Devices = Mapping[Identity, frozenset[str] | None]


class Share(NamedTuple):
    """A process's part of one card."""

    gpu: str
    memory: int | None = None
    # The entries in the driver's list that are this process's, or with `certain` off may be.
    entries: frozenset[int] = frozenset()
    certain: bool = True
    error: str = ""

    @property
    def use(self) -> GpuUse:
        return GpuUse(self.gpu, self.memory)


def read_cards(seconds: float) -> Reading:
    """Beside NVIDIA's cards, AMD's get no numbers: those would clash."""
    has_nvidia = open_files.has_nvidia()
    reading = nvml.read(seconds) if has_nvidia else Reading()
    of_amd = amd.read(seconds, numbered=not has_nvidia) if open_files.has_amd() else ()
    return reading._replace(cards=(*reading.cards, *of_amd))


def strays(reading: Reading) -> set[int]:
    """Listed PIDs that name no holder here: a dead parent's, or the host's number for a process of this container."""
    listed = {pid: procfs.process(pid) for card in reading.cards for pid in card.clients}
    holding = (one for one in listed.values() if one and not one.dead and may_hold_a_card(open_files.of(one).devices))
    return listed.keys() - {process.pid for process in holding}


def may_hold_a_card(devices: frozenset[str] | None) -> bool:
    return open_files.has_gpu() if devices is None else bool(devices)


def shares(
    pid: int, devices: frozenset[str] | None, reading: Reading, stray_pids: Collection[int], forebears: Collection[int]
) -> list[Share]:
    """`forebears` are the PIDs of processes known to have come before this one."""
    if not may_hold_a_card(devices):
        return []
    files = {name for name in devices or () if re.fullmatch(r"nvidia\d+|dri/.*", name)}
    healthy = [card for card in reading.cards if not card.error]
    silent = [_unmeasured(file, reading) for file in sorted(files - {card.device for card in healthy})]
    unread = [share for share in silent if share.error]
    if listed := [card for card in healthy if pid in card.clients]:
        return [Share(card.name, card.clients[pid], frozenset({pid})) for card in listed] + unread
    if reading.error and not files:
        return [Share("?", error=reading.error)]
    # CUDA and ROCm open every card that they can see, so an open file alone says little about which is in use.
    if not (opened := [card for card in healthy if card.device in files]):
        return silent
    pinned = [share for card in opened if (share := _pinned(card, stray_pids, forebears))]
    return (pinned or [Share(card.name) for card in opened]) + unread


def _unmeasured(file: str, reading: Reading) -> Share:
    """Without an error, no driver answers for it, or this process is fenced off, as in a Slurm step with no GPU."""
    if failed := next((card for card in reading.cards if card.device == file), None):
        return Share(failed.name, error=failed.error)
    error = reading.error or next((card.error for card in reading.cards if card.error), "")
    return Share(file.removeprefix("dri/"), error=error if file.startswith("nvidia") else "")


def _pinned(card: Card, stray_pids: Collection[int], forebears: Collection[int]) -> Share | None:
    entries = frozenset(pid for pid in card.clients if pid in stray_pids)
    if inherited := frozenset(pid for pid in entries if pid in forebears):
        return Share(card.name, card.memory_of(inherited), inherited)
    return Share(card.name, None, entries, certain=False) if entries else None


class _GpuHolder(NamedTuple):
    pid: int
    share: Share
    process: Item


class CardHolders:
    """The processes of one run that held one card."""

    def __init__(self, run: str, gpu: str, members: Sequence[_GpuHolder]) -> None:
        self.run = run
        self.gpu = gpu
        self.members = members
        self.pids = [one.pid for one in members]
        self.are_dead = all(one.process.outcome in DEAD for one in members)
        self.error = next((one.share.error for one in members if one.share.error), "")
        self.certain_entries = {entry for one in members if one.share.certain for entry in one.share.entries}
        self.entries = self.entries_of(*_COUNTED)

    def entries_of(self, *outcomes: Outcome) -> set[int]:
        """The entries in the driver's list that may belong to the holders with these outcomes."""
        return {entry for one in self.members if one.process.outcome in outcomes for entry in one.share.entries}

    def card_in(self, reading: Reading) -> Card | None:
        return next((card for card in reading.cards if card.name == self.gpu), None)

    def freed_in(self, reading: Reading) -> set[int]:
        """The entries that are seen to be off the list."""
        card = self.card_in(reading)
        return self.entries - set(card.clients) if card and not card.error else set()


class GpuWatch:
    def __init__(self, deadline: Deadline, *, is_patient: bool = False) -> None:
        """If it `is_patient`, it waits until the deadline for the memory that is certainly the run's."""
        self._is_patient = is_patient
        self.shares: dict[Identity, list[Share]] = {}
        self._deadline = deadline
        self._failed: Reading | None = None
        self._before: dict[str, Card] = {}
        # What was noted in a hurry, without NVML's answer.
        self._unanswered: dict[Identity, frozenset[str] | None] = {}
        self._their_forebears: set[int] = set()

    def _read(self, seconds: float | None = None) -> Reading:
        """Unless it is in a hurry, it waits for a third of the time that is left.

        After one failure NVML is left alone: each hung call would leave a child behind.
        """
        reading = self._failed or read_cards(seconds or max(self._deadline.left / 3, _SHORTEST_ANSWER_TIMEOUT))
        if reading.error and not (seconds and reading.timed_out):
            self._failed = reading
        return reading

    def note(self, devices: Devices, forebears: Collection[int] = ()) -> None:
        self._attribute(devices, forebears, self._read() if any(map(may_hold_a_card, devices.values())) else Reading())

    def note_in_a_hurry(self, devices: Devices, forebears: Collection[int], seconds: float) -> None:
        """For processes whose signal is waiting. If NVML takes longer than this, it is left for `catch_up`."""
        reading = Reading()
        if any(map(may_hold_a_card, devices.values())):
            reading = nvml.NO_ANSWER if self._unanswered or seconds <= 0 else self._read(seconds)
        if reading.timed_out:
            self._unanswered.update(devices)
            self._their_forebears.update(forebears)
        self._attribute(devices, forebears, reading)

    def catch_up(self) -> None:
        """Once nothing waits any more. It is too late to see what the dead held, but not whether it came back."""
        self.shares = {identity: shares for identity, shares in self.shares.items() if identity not in self._unanswered}
        self.note(self._unanswered, self._their_forebears)
        self._unanswered = {}

    def _attribute(self, devices: Devices, forebears: Collection[int], reading: Reading) -> None:
        for card in reading.cards:
            first = self._before.get(card.name, card)
            self._before[card.name] = first._replace(
                clients={**card.clients, **first.clients}, mps_clients=card.mps_clients | first.mps_clients
            )
        stray_pids = strays(reading)
        for identity, names in devices.items():
            if found := shares(identity.pid, names, reading, stray_pids, forebears):
                self.shares[identity] = found

    def uses_of(self, identity: Identity) -> tuple[GpuUse, ...]:
        return tuple(share.use for share in self.shares.get(identity, ()))

    def items(self, processes: Mapping[Identity, Item], runs: Iterable[Run]) -> list[Item]:
        """One for each run and card. `processes` says what became of each holder.

        Of these `runs`, it also covers the memory that an earlier reap could not confirm free.
        """
        counted = [
            _GpuHolder(identity.pid, share, processes[identity])
            for identity, shares in self.shares.items()
            if identity in processes and processes[identity].outcome in _COUNTED
            for share in shares
        ]
        by_card = grouped(counted, lambda one: (one.process.run, one.share.gpu))
        groups = [CardHolders(run, gpu, by_card[run, gpu]) for run, gpu in sorted(by_card)]
        after = self._wait_for([holders for holders in groups if holders.are_dead])
        any_freed = any(holders.freed_in(after) for holders in groups)
        items = [self._item(holders, after, any_freed) for holders in groups]
        unanswered = (run for run in runs if run.unfreed and all(item.run != run.id for item in items))
        return items + [item for run in unanswered for item in self._look_again(run.id, run.unfreed)]

    def _look_again(self, run: str, pids: Sequence[int]) -> list[Item]:
        """The holders are dead, so only the driver can tell."""
        reading = self._read()
        item = Item(
            kind=ItemKind.GPU, id="?", outcome=Outcome.UNKNOWN, evidence=Evidence.NVML, run=run, pids=tuple(pids)
        )
        unchecked = item._replace(worth_retrying=True)
        if reading.error:
            return [unchecked._replace(detail=f"memory unknown: {reading.error}")]
        dead = strays(reading).intersection(pids)
        unread = [
            unchecked._replace(id=card.name, detail=f"memory unknown: {card.error}")
            for card in reading.cards
            if card.error
        ]
        pinned = [_still_listed(item, card, listed) for card in reading.cards if (listed := dead & card.clients.keys())]
        return unread + pinned

    def _wait_for(self, groups: Sequence[CardHolders]) -> Reading:
        """The driver offers no event. NVIDIA's frees the memory as the process dies, so the first look mostly does."""
        after, timeout = Reading(), self._deadline.within(_RELEASE_TIMEOUT)
        if any(holders.entries for holders in groups):
            for _ in (self._deadline if self._is_patient else timeout).polls(0.02, 0.5):
                after = self._read()
                all_certain_freed = all(holders.certain_entries <= holders.freed_in(after) for holders in groups)
                is_freeing = any(_is_freeing(self._before.get(one.gpu), one.card_in(after)) for one in groups)
                any_freed = any(holders.freed_in(after) for holders in groups)
                if after.error or (all_certain_freed and not is_freeing and (any_freed or timeout.over)):
                    break
        return after

    def _item(self, holders: CardHolders, after: Reading, any_freed: bool) -> Item:
        before, freed = self._before.get(holders.gpu), holders.freed_in(after)
        outcome, detail = _fate(holders, before, after, any_freed)
        item = Item(
            kind=ItemKind.GPU,
            id=holders.gpu,
            outcome=outcome,
            evidence=Evidence.NVML if holders.certain_entries else Evidence.DEVICE_FILE,
            run=holders.run,
            detail=detail,
            memory=before.memory_of(holders.certain_entries | freed) if before else None,
        )
        card, listed = holders.card_in(after), holders.certain_entries - freed
        if holders.are_dead and not holders.error and card and not card.error and listed:
            item = _still_listed(item, card, listed)
        if item.outcome in (Outcome.REMAINS, Outcome.UNKNOWN):
            pids = tuple(sorted({*holders.certain_entries, *holders.pids}))
            item = item._replace(pids=pids, worth_retrying=item.outcome is Outcome.UNKNOWN)
        if before and (warning := _mps_warning(holders, before, after)):
            item = item._replace(detail=". ".join(filter(None, (item.detail, warning))), has_warning=True)
        return item


def _is_freeing(before: Card | None, now: Card | None) -> bool:
    """AMD's driver takes a process off its list first, and frees the memory afterwards."""
    return before is not None and now is not None and now.is_amd and now.unlisted > before.unlisted + IDLE_MEMORY


def _fate(holders: CardHolders, before: Card | None, after: Reading, any_freed: bool) -> tuple[Outcome, str]:
    """Of the memory, unless the driver still lists an entry that is certainly the holders'."""
    if any(one.process.outcome is Outcome.REMAINS for one in holders.members):
        return Outcome.REMAINS, f"its holders were not all ended: pid {_listed(holders.pids)}"
    if holders.error:
        return Outcome.UNKNOWN, f"memory unknown: {holders.error}"
    if not holders.are_dead:
        return Outcome.PLANNED, f"held by pid {_listed(holders.pids)}"
    if not holders.entries:
        is_measured = before and before.lists_clients
        return Outcome.ENDED, "closed; no memory was listed" if is_measured else "closed; memory is not measured"
    card = holders.card_in(after)
    if not card or card.error:
        reason = after.error or (card.error if card else "the driver no longer lists the card")
        return Outcome.UNKNOWN, f"memory unknown: {reason}"
    if not any_freed:
        reason = "its holders are dead, but the driver lists the same PIDs, none of them local"
        return Outcome.UNKNOWN, f"memory unknown: {reason}"
    if _is_freeing(before, card):
        return Outcome.UNKNOWN, f"memory unknown: its holders are dead, but {text.size(card.unlisted)} is still in use"
    if not holders.freed_in(after):
        return Outcome.ENDED, "closed; its memory was on another card"
    if before and before.used is not None and card.used is not None:
        return Outcome.ENDED, f"card in use: {text.size(before.used)} before, {text.size(card.used)} now"
    return Outcome.ENDED, ""


def _mps_warning(holders: CardHolders, before: Card, after: Reading) -> str:
    """Empty unless a client of CUDA's Multi-Process Service (MPS) is among the holders."""
    # In a container, only leaving the list shows which entries are theirs.
    theirs = holders.certain_entries | holders.freed_in(after)
    clients = theirs & before.mps_clients
    if ended := sorted(clients & holders.entries_of(Outcome.ENDED)):
        others = sorted((holders.card_in(after) or before).mps_clients - theirs)
        at_risk = f"its other clients (pid {_listed(others)})" if others else "its later clients"
        return (
            f"warning: a signal to an MPS client (pid {_listed(ended)}) may have left the MPS server broken, "
            f"which can hang or corrupt {at_risk}. To restart it, stop its clients, "
            "then run `echo quit | nvidia-cuda-mps-control; nvidia-cuda-mps-control -d`"
        )
    if living := sorted(clients & holders.entries_of(Outcome.PLANNED, Outcome.REMAINS)):
        return (
            f"warning: a signal to an MPS client (pid {_listed(living)}) can hang or corrupt the other clients "
            "of its server. First run `echo terminate_client SERVER_PID PID | nvidia-cuda-mps-control` for each"
        )
    return ""


def _listed(pids: Sequence[int]) -> str:
    shown = ", ".join(map(str, pids[:_MOST_PIDS_SHOWN]))
    return shown if len(pids) <= _MOST_PIDS_SHOWN else f"{shown}, ..."


def _still_listed(item: Item, card: Card, pids: Collection[int]) -> Item:
    detail = f"still listed under dead pid {min(pids)}: see `jobtrack who` for what pins it"
    return item._replace(id=card.name, outcome=Outcome.REMAINS, detail=detail, memory=card.memory_of(pids))
