"""Why a process with a run's evidence is left: it is in this reap's pipeline, or another run claims it."""

import os
from collections.abc import Collection, Iterable, Mapping

from jobtrack import ci
from jobtrack.base import log, text
from jobtrack.kinds.processes.ownership import Trace, Verdict
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import mark, procfs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import Scan, SeenProcess
from jobtrack.results import Evidence


def own_pipeline(candidates: Collection[Process]) -> set[int]:
    """Those that read this process's output, or feed it. An orphan that merely writes to the same log is neither."""
    found: set[int] = set()
    feed = _pipe(os.getpid(), 0)
    if feed:
        siblings = (process for process in candidates if process.parent == os.getppid())
        found.update(process.pid for process in siblings if _pipe(process.pid, 1) == feed)
    outputs = {_pipe(os.getpid(), 1), _pipe(os.getpid(), 2)} - {""}
    inputs = {process.pid: _pipe(process.pid, 0) for process in candidates} if outputs else {}
    while readers := {pid for pid, pipe in inputs.items() if pipe in outputs} - found:
        found |= readers
        outputs = {_pipe(pid, 1) for pid in readers} - {""}
    return found


def _pipe(pid: int, fd: int) -> str:
    target = procfs.link(f"/proc/{pid}/fd/{fd}")
    return target if target.startswith("pipe:") else ""


# Other runs' claims on processes for which a reap has only weak evidence: a pytest.pid, or a parent.


def claims_on(
    foreign: Iterable[tuple[SeenProcess, Trace]], everyone: Mapping[int, SeenProcess], ledger: Ledger, view: Viewpoint
) -> dict[Identity, Verdict]:
    """`foreign` are the processes that name a run which is not being reaped."""
    claimed = {}
    for seen, trace in foreign:
        if _is_weak(trace) and (verdict := _claim(seen, trace.run, ledger, view)):
            claimed[seen.process.identity] = verdict
            if seen.tag == mark.ANCHOR and (wrapper := everyone.get(seen.process.parent)):
                claimed[wrapper.process.identity] = verdict  # Ending its `jobtrack run` would cancel that run.
    return claimed


def _is_weak(trace: Trace) -> bool:
    return trace.evidence in (Evidence.PID_FILE, Evidence.DESCENDANT) and trace.run.origin is not Origin.NAMED_PID


def _claim(seen: SeenProcess, own: Run, ledger: Ledger, view: Viewpoint) -> Verdict | None:
    if mark.same_family(seen.run, own.id) or mark.same_family(seen.run, mark.read(0)[1]):
        return None
    if other := ledger.named(seen.run):
        return Verdict.CLAIMED_BY_RIVAL if view.is_rival(other, own) else None
    own_job = own.ci if own.is_recorded else view.ci
    return None if ci.same_job(ci.job_of_process(seen.process), own_job) else Verdict.MARKED_ELSEWHERE


# For --verbose: why a process that a scan has met is not a run's.


class PassedOver:
    def __init__(self) -> None:
        self._told: set[Identity] = set()
        self._is_first_scan = True

    def tell(self, scan: Scan, strangers: list[SeenProcess]) -> None:
        """Of each only once."""
        if self._is_first_scan:
            self._is_first_scan = False
            log.trace(f"processes: {len(scan.too_old)} are older than the run, so none of those is the run's")
        for seen in strangers:
            if seen.process.identity not in self._told:
                self._told.add(seen.process.identity)
                name = text.title(seen.process.name)
                log.trace(f"processes: pid {seen.process.pid} ({name}) is not the run's: {_reason(seen)}")


def _reason(seen: SeenProcess) -> str:
    if seen.marked == mark.NO_RUN:
        return "it is jobtrack's own, or was spared outside any run"
    if seen.run:
        return f"it belongs to run {mark.short(seen.run)}"
    return "it has no mark and no JOBTRACK_RUN, and its parent is not the run's"
