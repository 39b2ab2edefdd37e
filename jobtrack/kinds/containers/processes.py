"""Which container a process runs in, and which processes podman starts beside a container."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from jobtrack.linux import procfs
from jobtrack.linux.procfs import Process

# Under systemd and without it. podman's conmon is beside its container, in libpod-conmon-ID.
_CGROUP = rb"(?:docker[-/]|libpod-)([0-9a-f]{64})"


def id_by_cgroup(pid: int) -> str:
    """Of containers inside each other, the innermost. Empty outside any."""
    found = re.findall(_CGROUP, procfs.read(f"/proc/{pid}/cgroup"))
    return found[-1].decode() if found else ""


class Monitor(NamedTuple):
    """What podman's conmon says of the container that it is the parent of."""

    container: str
    # The podman that it calls when the container has ended, and that call's options.
    podman: str
    words: tuple[str, ...]


def monitor_of(process: Process) -> Monitor | None:
    """None also for the conmon of a `podman exec`: its container may be anyone's."""
    if process.name != "conmon":
        return None
    argv = os.fsdecode(procfs.read_memory(process, "cmdline")).split("\0")
    following = dict(reversed(list(pairwise(argv))))
    container, podman = following.get("-c", ""), following.get("--exit-command", "")
    if not re.fullmatch("[0-9a-f]{64}", container) or not podman or "--exec-process-spec" in argv:
        return None
    return Monitor(container, podman, tuple(word for flag, word in pairwise(argv) if flag == "--exit-command-arg"))


def is_podman_helper(name: str, argv: Sequence[str]) -> bool:
    """It serves a container, or all of a user's containers, and podman ends it when it is no longer needed."""
    if name in ("aardvark-dns", "rootlessport", "podman pause"):
        return True
    if name == "catatonit":  # With -P it only keeps rootless podman's user namespace alive.
        return tuple(argv[1:]) == ("-P",)
    if name.startswith(("slirp4netns", "pasta")):
        return any(re.search("/netns/(rootless-)?netns-|/rootless-netns", word) for word in argv)
    return name == "fuse-overlayfs" and re.search("/overlay/[0-9a-f]{64}/merged$", "".join(argv[-1:])) is not None
