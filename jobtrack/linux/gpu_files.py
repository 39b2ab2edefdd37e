"""The device files through which a process holds a GPU."""

import functools
import os

from jobtrack.base import settings


@functools.cache
def _folder() -> str:
    return settings.DEV_DIR.read().rstrip("/") + "/"


def name_of(path: str) -> str:
    """Such as nvidia0, nvidiactl, kfd or dri/renderD128. Empty for any other file."""
    name = path[len(_folder()) :] if path.startswith(_folder()) else ""
    return name if name.startswith(("nvidia", "kfd", "dri/renderD")) else ""


def is_nvidia(name: str) -> bool:
    return name.startswith("nvidia")


def minor_of(name: str) -> int | None:
    """The number in nvidiaN, which need not be the card's index."""
    digits = name.removeprefix("nvidia")
    return int(digits) if digits.isdecimal() else None


def nvidia_present() -> bool:
    return os.path.exists(_folder() + "nvidiactl")


def any_present() -> bool:
    return nvidia_present() or os.path.exists(_folder() + "kfd")
