"""Spares a reap from reading the age of every process, with a fingerprint of those that are older than the run.

The fingerprint has a hash for each of a few ranges of PIDs, over the PIDs in use and the inodes of their /proc entries.
A new process gets a new inode, also under an old PID. So where a range still has its hash, it has the same processes.

The PID counter cannot show that. A fork that a cgroup refuses takes a PID but is counted nowhere, so the counter can go
all the way round unnoticed. A checkpoint tool picks its own PIDs.
"""

import math
from bisect import bisect_left, bisect_right

from jobtrack.base.digest import digest
from jobtrack.linux import procfs
from jobtrack.linux.procfs import Inodes

_MOST_RANGES = 32
_FEWEST_IN_A_RANGE = 16
# The kernel lists this when it could not make the entry.
_NO_INODE = 1


def processes(before: int | None = None) -> Inodes:
    """Those that started before that tick, or before now. Empty on a failure, which only costs the reap time."""
    try:
        listed = procfs.inodes()
        if before is None:
            return listed
        return {pid: inode for pid, inode in listed.items() if _started_before(pid, before)}
    except OSError:
        return {}


def _started_before(pid: int, ticks: int) -> bool:
    stat = procfs.stat(pid)
    return bool(stat) and procfs.start_in(stat) < ticks


def fingerprint(older: Inodes) -> str:
    """As in "1-412:9f4ed602c995504a 413-977:73f2cca94b07db21"."""
    pids = sorted(pid for pid, inode in older.items() if inode > _NO_INODE)
    size = max(_FEWEST_IN_A_RANGE, math.ceil(len(pids) / _MOST_RANGES))
    return " ".join(_of_range(pids[start : start + size], older) for start in range(0, len(pids), size))


def _of_range(pids: list[int], inodes: Inodes) -> str:
    return f"{pids[0]}-{pids[-1]}:{digest(pids, [inodes[pid] for pid in pids]):x}"


def recognized(recorded: str, listed: Inodes) -> Inodes:
    """Those of the listed processes that a fingerprint proves to be older. A damaged one proves nothing."""
    pids = sorted(listed)
    unchanged: list[int] = []
    for part in recorded.split()[:_MOST_RANGES]:
        try:
            first, last = map(int, part.partition(":")[0].split("-"))
        except ValueError:
            continue
        in_range = pids[bisect_left(pids, first) : bisect_right(pids, last)]
        if in_range and _of_range(in_range, listed) == part:
            unchanged += in_range
    return {pid: listed[pid] for pid in unchanged}
