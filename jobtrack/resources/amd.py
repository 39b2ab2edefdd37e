"""Reads AMD's cards from the files of the kernel's amdgpu and amdkfd drivers."""

import glob
import os

from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper
from jobtrack.linux import procfs
from jobtrack.linux.open_files import DEV
from jobtrack.resources.cards import Card

# /sys lies beside /dev.
_CLASSES = os.path.normpath(f"{DEV}../sys/class")
_KFD = f"{_CLASSES}/kfd/kfd"
# Older kernels subtract more than they have added, and show the result without a sign.
_WRAPPED = 1 << 63


def read(seconds: float, *, numbered: bool) -> list[Card]:
    """Cards that are not `numbered` go by their device files."""
    cards = Helper(_ask).result_or(Deadline(seconds), lambda failure: _by_device_files(f"amdkfd: {failure}"))
    return [card._replace(name=str(number)) for number, card in enumerate(cards)] if numbered else cards


def _ask() -> list[Card]:
    """In ROCm's order, without the cards that this process is fenced off from."""
    nodes = sorted(procfs.listing(f"{_KFD}/topology/nodes") or (), key=int)
    cards = (_card(f"{_KFD}/topology/nodes/{node}") for node in nodes)
    return list(filter(None, cards)) if nodes else _by_device_files()


def _by_device_files(error: str = "") -> list[Card]:
    files = sorted(glob.glob("dri/renderD*", root_dir=DEV))
    return [Card(os.path.basename(file), file, error=error, lists_clients=False) for file in files]


def _card(node: str) -> Card | None:
    """A CPU is a node too, and has the ID 0. The files of a card that the cgroup denies cannot be read."""
    gpu_id = _number(f"{node}/gpu_id")
    words = procfs.read(f"{node}/properties").decode().split()
    properties = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    name = f"renderD{properties.get('drm_render_minor')}"
    if not gpu_id or not os.path.exists(f"{DEV}dri/{name}"):
        return None
    uuids = (f"GPU-{properties['unique_id']:016x}",) if properties.get("unique_id") else ()
    return Card(name, f"dri/{name}", _used(f"{_CLASSES}/drm/{name}/device"), _clients(gpu_id), uuids=uuids)


def _used(device: str) -> int | None:
    """Of the whole card, so it says nothing of a partition. Without VRAM, as on an MI300A, asking can crash Linux."""
    is_whole = procfs.read(f"{device}/current_compute_partition").strip() in (b"", b"SPX", b"UNKNOWN")
    return _number(f"{device}/mem_info_vram_used") if is_whole and _number(f"{device}/mem_info_vram_total") else None


def _clients(gpu_id: int) -> dict[int, int | None]:
    """By the host's PIDs. Whatever has opened /dev/kfd has a file for every card, also where it holds nothing."""
    pids = filter(str.isdecimal, procfs.listing(f"{_KFD}/proc") or ())
    sizes = {int(pid): _number(f"{_KFD}/proc/{pid}/vram_{gpu_id}") for pid in pids}
    return {pid: size if size < _WRAPPED else None for pid, size in sizes.items() if size}


def _number(path: str) -> int | None:
    try:
        with open(path) as file:
            return int(file.read())
    except OSError:  # Also when a process's folder goes while it is read.
        return None
