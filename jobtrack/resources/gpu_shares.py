"""Joins NVML's list with the processes that hold device files. It only ever names: no signal rests on it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from jobtrack.linux import open_files, procfs
from jobtrack.resources.nvml import Card, Reading
from jobtrack.results import GpuUse


class Share(NamedTuple):
    """A process's part of one card."""

    gpu: str
    memory: int | None = None
    # The entries in NVML's list that are this process's, or with `certain` off may be.
    entries: frozenset[int] = frozenset()
    certain: bool = True
    error: str = ""

    @property
    def use(self) -> GpuUse:
        return GpuUse(self.gpu, self.memory)


def strays(reading: Reading) -> set[int]:
    """Listed PIDs that name no holder here: a dead parent's, or the host's number for a process of this container."""
    found = set()
    for pid in {pid for card in reading.cards for pid in card.clients}:
        process = procfs.process(pid)
        devices = open_files.of(process).devices if process and not process.dead else frozenset()
        if devices is not None and not needs_nvml(devices):
            found.add(pid)
    return found


def needs_nvml(devices: frozenset[str] | None) -> bool:
    return open_files.has_nvidia() if devices is None else any(name.startswith("nvidia") for name in devices)


def shares(
    pid: int,
    devices: frozenset[str] | None,
    reading: Reading,
    stray_pids: Collection[int],
    forebears: Collection[int] = (),
) -> list[Share]:
    """`forebears` are the PIDs of processes known to have come before this one."""
    found = _nvidia_shares(pid, devices, reading, stray_pids, forebears) if needs_nvml(devices) else []
    others = sorted(name for name in devices or () if not name.startswith("nvidia"))
    if len(others) > 1 and "kfd" in others:  # It is one file for all AMD cards, and the others say which.
        others.remove("kfd")
    return found + [Share(name.removeprefix("dri/")) for name in others]


def _nvidia_shares(
    pid: int, devices: frozenset[str] | None, reading: Reading, stray_pids: Collection[int], forebears: Collection[int]
) -> list[Share]:
    # The number in nvidiaN need not be the card's index.
    minors = {int(match[1]) for name in devices or () if (match := re.fullmatch(r"nvidia(\d+)", name))}
    healthy = [card for card in reading.cards if not card.error]
    error = reading.error or next((card.error for card in reading.cards if card.error), "")
    silent = sorted(minors - {card.minor for card in healthy})
    unread = [Share(_name_of(minor, reading), error=error) for minor in silent if error]
    if listed := [card for card in healthy if pid in card.clients]:
        return [Share(card.name, card.clients[pid], frozenset({pid})) for card in listed] + unread
    if reading.error and not minors:
        return [Share("?", error=reading.error)]
    # CUDA opens every card that it can see, so an open file alone says little about which is in use.
    opened = [card for card in healthy if card.minor in minors]
    if not opened and not error:  # This process is fenced off from them, as in a Slurm step that has no GPU.
        return [Share(_name_of(minor, reading)) for minor in silent]
    pinned = [share for card in opened if (share := _pinned(card, stray_pids, forebears))]
    return (pinned or [Share(card.name) for card in opened]) + unread


def _name_of(minor: int, reading: Reading) -> str:
    return next((card.name for card in reading.cards if card.minor == minor), f"nvidia{minor}")


def _pinned(card: Card, stray_pids: Collection[int], forebears: Collection[int]) -> Share | None:
    entries = frozenset(pid for pid in card.clients if pid in stray_pids)
    if inherited := frozenset(pid for pid in entries if pid in forebears):
        return Share(card.name, total(card, inherited), inherited)
    return Share(card.name, None, entries, certain=False) if entries else None


def total(card: Card, entries: Collection[int]) -> int | None:
    sizes = [size for pid in entries if (size := card.clients.get(pid)) is not None]
    return sum(sizes) if sizes else None
