"""Other runs' claims on processes for which a reap has only weak evidence: a pytest.pid, or a parent."""

from collections.abc import Iterable, Mapping

from jobtrack.base import ci
from jobtrack.kinds.processes.ownership import Trace, Verdict
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import callers, mark
from jobtrack.linux.procfs import Identity
from jobtrack.linux.scan import SeenProcess
from jobtrack.results import Evidence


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
    return None if ci.same_job(callers.ci_job_of(seen.process), own_job) else Verdict.MARKED_ELSEWHERE
