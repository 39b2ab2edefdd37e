"""Where a PID means something: one PID namespace of one boot of one host."""

import enum
import os
from typing import NamedTuple

from jobtrack.linux import procfs

_INITIAL_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO


class Place(NamedTuple):
    host: str
    boot: str = ""
    namespace: int = 0
    # A new namespace takes a dead one's inode number at once, so the start of its PID 1 is part of its name.
    init_start: int = 0

    @property
    def sees_whole_host(self) -> bool:
        return self.namespace == _INITIAL_NAMESPACE


class Sight(enum.Enum):
    """What can be known, from here, of the processes of a place."""

    HERE = "here"
    REBOOTED = "the host has been rebooted since"
    REPLACED = "its container has been restarted since"
    INSIDE = "it is in a PID namespace inside this one"
    HIDDEN = "it is in a PID namespace that cannot be seen from here"
    REMOTE = "it is on another host"

    @property
    def over(self) -> bool:
        return self in (Sight.REBOOTED, Sight.REPLACED)

    @property
    def searchable(self) -> bool:
        """Marks and start ticks hold across PID namespaces, though PIDs do not."""
        return self not in (Sight.REBOOTED, Sight.REMOTE)


def hostname() -> str:
    return os.uname().nodename


def here() -> Place:
    if procfs.link("/proc/self") != str(os.getpid()):
        raise OSError("/proc is not mounted for this PID namespace, so its PIDs name other processes")
    init = procfs.process(1)  # Hidden under hidepid.
    boot = procfs.read("/proc/sys/kernel/random/boot_id", whole=False).decode().strip()
    namespace = procfs.link("/proc/self/ns/pid").strip("pid:[]")
    return Place(hostname(), boot, int(namespace or 0), init.start if init else 0)


def sight(there: Place, viewer: Place, *, same_ci_job: bool) -> Sight:
    if there.host != viewer.host:
        return Sight.REMOTE
    if there.boot != viewer.boot:
        return Sight.REBOOTED
    if there.namespace == viewer.namespace:
        init_known = there.init_start and viewer.init_start
        return Sight.REPLACED if init_known and there.init_start != viewer.init_start else Sight.HERE
    if viewer.sees_whole_host:
        return Sight.INSIDE
    return Sight.REPLACED if same_ci_job and viewer.init_start > there.init_start else Sight.HIDDEN
