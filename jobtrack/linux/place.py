"""Where a PID means something: one PID namespace of one boot of one host."""

import enum
import os
from collections.abc import Mapping
from typing import NamedTuple

from jobtrack.base.codec import digest
from jobtrack.linux import procfs

INITIAL_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_MACHINE_ID_LENGTH = 32


class Place(NamedTuple):
    host: str
    boot: str = ""
    namespace: int = 0
    # A new namespace takes a dead one's inode number at once, so the start of its PID 1 is part of its name.
    init_start: int = 0
    # A hash of the machine ID, which stays the same over a reboot. Host names repeat.
    machine: int = 0

    @property
    def sees_whole_host(self) -> bool:
        return self.namespace == INITIAL_NAMESPACE

    def has_same_pids_as(self, other: "Place") -> bool:
        """The machine ID adds nothing to the boot ID here, and 0.1.0 did not record it."""
        return self._replace(machine=0) == other._replace(machine=0)


class Visibility(enum.Enum):
    """What can be known, from here, of the processes of a place."""

    HERE = "here"
    REBOOTED = "the host has been rebooted since"
    REPLACED = "its container has been restarted since"
    # The same CI job goes on in a newer container. That is what a restart looks like, but it is no proof of one.
    PROBABLY_REPLACED = "its job has gone on in a newer container"
    INSIDE = "it is in a PID namespace inside this one"
    HIDDEN = "it is in a PID namespace that cannot be seen from here"
    NO_BOOT_ID = "without a boot ID it is not known whether that is this host"
    OTHER_BOOT = "it is on another host of this name, or from before a reboot that cannot be proved"
    REMOTE = "it is on another host"

    @property
    def over(self) -> bool:
        """It is proved that no process is left there."""
        return self in (Visibility.REBOOTED, Visibility.REPLACED)

    @property
    def in_view(self) -> bool:
        """A scan here lists all processes of that place."""
        return self in (Visibility.HERE, Visibility.INSIDE)

    @property
    def searchable(self) -> bool:
        """Marks and start ticks hold across PID namespaces, though PIDs do not."""
        return self not in (Visibility.REBOOTED, Visibility.OTHER_BOOT, Visibility.REMOTE)


def hostname() -> str:
    return os.uname().nodename


def boot_id() -> str:
    return procfs.read("/proc/sys/kernel/random/boot_id").decode().strip()


def _own_namespace() -> int:
    return int(procfs.link("/proc/self/ns/pid").strip("pid:[]") or 0)


def is_in_a_namespace() -> bool:
    return _own_namespace() != INITIAL_NAMESPACE


def here() -> Place:
    if procfs.link("/proc/self") != str(os.getpid()):
        raise OSError("/proc is not mounted for this PID namespace, so its PIDs name other processes")
    init = procfs.process(1)  # Hidden under hidepid.
    return Place(hostname(), boot_id(), _own_namespace(), init.start if init else 0, _machine())


def _machine() -> int:
    """The ID itself is confidential, and ledgers become public artifacts. 0 where there is none."""
    machine_id = procfs.read("/etc/machine-id").strip()
    return digest("jobtrack", machine_id) if len(machine_id) == _MACHINE_ID_LENGTH else 0


def slurm_components(environ: Mapping[str, str]) -> tuple[str, ...]:
    """For a process in a heterogeneous Slurm job, the own ID of each component. Its SLURM_JOB_ID is the leader's."""
    found: list[str] = []
    # An srun that makes its own allocation sets only the older name, PACK.
    while job := environ.get(f"SLURM_JOB_ID_PACK_GROUP_{len(found)}"):
        found.append(job)
    # Any job that was submitted from there inherits the variables too.
    return tuple(found) if environ.get("SLURM_JOB_ID") in found else ()


def visibility(there: Place, viewer: Place, *, is_own: bool, booted_since: bool) -> Visibility:
    """`is_own`: the viewer belongs to the same run or CI job. `booted_since`: this boot began after its last record."""
    if there.host != viewer.host:
        return Visibility.REMOTE
    same_machine = there.machine != 0 and there.machine == viewer.machine
    boots_known = bool(there.boot and viewer.boot)
    if boots_known and there.boot != viewer.boot:
        return Visibility.REBOOTED if same_machine and booted_since else Visibility.OTHER_BOOT
    if not boots_known and not is_own and (booted_since or not same_machine):
        return Visibility.NO_BOOT_ID
    return _visibility_within_boot(there, viewer, is_own)


def _visibility_within_boot(there: Place, viewer: Place, is_own: bool) -> Visibility:
    if there.namespace == viewer.namespace:
        init_known = there.init_start and viewer.init_start
        return Visibility.REPLACED if init_known and there.init_start != viewer.init_start else Visibility.HERE
    if viewer.sees_whole_host:
        return Visibility.INSIDE
    is_newer_container = not there.sees_whole_host and viewer.init_start > there.init_start
    return Visibility.PROBABLY_REPLACED if is_own and is_newer_container else Visibility.HIDDEN


def slurm_alias(environ: Mapping[str, str]) -> str:
    """The ID that a user knows an array task by, which SLURM_JOB_ID is not."""
    array = environ.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{environ.get('SLURM_ARRAY_TASK_ID', '')}" if array else ""
