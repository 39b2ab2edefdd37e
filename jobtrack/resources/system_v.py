"""Removes the System V segments that a run's dead processes have made, and names the others of its time."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.ledger.run import Run
from jobtrack.linux import libc, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.resources.shm import UNUSED, was_going
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.rules.permission import Finding, Ground, Objection, Permit

_IPC_RMID = 0
# A segment's time is rounded down to whole seconds, from a clock that lags.
_GRAIN = 1 + clock.FILE_TIME_LAG
# In a segment's mode: it has been removed, and goes when its last user lets go.
_SHM_DEST = 0o1000


class Segment(NamedTuple):
    id: int
    size: int
    # PIDs, which are 0 for a process of another namespace.
    maker: int
    last_user: int
    attached: int
    uid: int
    # When it was made, unless its owner or its mode has been changed since.
    made: int

    def item(self, run: Run, outcome: Outcome, evidence: Evidence, detail: str = "") -> Item:
        return Item(ItemKind.SHM, f"SysV {self.id}", outcome, evidence, run.id, detail=detail, memory=self.size)

    def is_from_the_time_of(self, run: Run) -> bool:
        return run.root is not None and self.uid == run.uid and was_going(run, self.made, _GRAIN)


def segments() -> Iterator[Segment]:
    """Those of this IPC namespace."""
    for fields in map(bytes.split, procfs.read("/proc/sysvipc/shm").splitlines()[1:]):
        if not int(fields[2], 8) & _SHM_DEST:
            yield Segment(*(int(fields[column]) for column in (1, 3, 4, 5, 6, 9, 13)))


def made_by(makers: Mapping[Identity, Run]) -> dict[int, Run]:
    """By their IDs. The makers must be alive: only then is it sure that nobody else has had their PIDs since."""
    same_pid = ((one, maker, run) for one in segments() for maker, run in makers.items() if one.maker == maker.pid)
    return {
        segment.id: run
        for segment, maker, run in same_pid
        if segment.uid == run.uid and procfs.wall_time(maker.start) < segment.made + _GRAIN
    }


def made_by_dead_roots(runs: Iterable[Run]) -> dict[int, Run]:
    """Those that a root has made between its start and its end, where someone has seen that."""
    ended = {run.root.pid: run for run in runs if run.root and run.root_ended and run.root not in run.spared_processes}
    return {one.id: run for one in segments() if (run := ended.get(one.maker)) and one.is_from_the_time_of(run)}


def findings(run_of: Mapping[int, Run], doomed: Collection[int]) -> Iterator[Finding]:
    """`doomed` are the processes that a dry run would end."""
    for segment in (one for one in segments() if one.id in run_of):
        item = segment.item(run_of[segment.id], Outcome.REMAINS, Evidence.MADE)
        finding = Finding(item, tries=1, may_vanish=True, handle=segment)
        if procfs.with_user(segment.last_user) and segment.last_user not in doomed:
            finding = finding.but(Objection(Ground.KEPT, f"kept: pid {segment.last_user} has used it"))
        elif segment.attached and segment.maker not in doomed:
            finding = finding.but(Objection(Ground.KEPT, "kept: another process has it attached"))
        yield finding


def unused_newcomers(runs: Collection[Run], looked_at: Collection[str]) -> list[Item]:
    """Those that appeared during a run, and whose maker had exited before the reap."""
    unused = (one for one in segments() if one.maker and not one.attached and not procfs.with_user(one.maker))
    run_of = {one: run for one in unused for run in runs if not run.finished and one.is_from_the_time_of(run)}
    items = (
        one.item(run, Outcome.UNTRACKED, Evidence.NONE, f"{UNUSED}. ipcrm -m {one.id}") for one, run in run_of.items()
    )
    return [item for item in items if item.id not in looked_at]


def remove(permit: Permit) -> str:
    """Returns what stood in the way, if anything did. The kernel does not give its ID to another segment soon."""
    import ctypes

    has_failed = libc.load().shmctl(permit.finding.handle.id, _IPC_RMID, None)
    return f"cannot be removed: {os.strerror(ctypes.get_errno())}" if has_failed else ""
