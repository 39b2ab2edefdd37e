"""Why a process is left: it is in this reap's pipeline, another run claims it, or nothing ties it to the run."""

import os
from collections.abc import Collection, Iterable, Mapping

from jobtrack import ci
from jobtrack.kinds.processes.ownership import MARKED_ELSEWHERE, OF_ANOTHER_RUN, Trace
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, procfs
from jobtrack.linux.open_files import pipe_at
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import SeenProcess
from jobtrack.rules.permission import Objection


def own_pipeline(candidates: Collection[Process]) -> set[int]:
    """Those that read this process's output, or feed it. An orphan that merely writes to the same log is neither."""
    reaper = procfs.process(os.getpid())
    assert reaper
    feed = pipe_at(reaper, 0)
    found = {one.pid for one in candidates if feed and one.parent == reaper.parent and pipe_at(one, 1) == feed}
    inputs = {process: pipe for process in candidates if (pipe := pipe_at(process, 0))}
    outputs = {pipe_at(reaper, 1), pipe_at(reaper, 2)}
    while readers := [one for one, pipe in inputs.items() if pipe in outputs and one.pid not in found]:
        found.update(reader.pid for reader in readers)
        outputs = {pipe_at(reader, 1) for reader in readers}
    return found


def claims_on(
    foreign: Iterable[tuple[SeenProcess, Trace]], everyone: Mapping[int, SeenProcess], ledger: Ledger
) -> dict[Identity, Objection]:
    """`foreign` name a run that is not being reaped."""
    claimed = {}
    for seen, trace in foreign:
        if objection := _claim(seen, trace.run, ledger):
            claimed[seen.process.identity] = objection
            if seen.tag == mark.ANCHOR and (wrapper := everyone.get(seen.process.parent)):
                claimed[wrapper.process.identity] = objection  # Ending its `jobtrack run` would cancel that run.
    return claimed


def _claim(seen: SeenProcess, own: Run, ledger: Ledger) -> Objection | None:
    if mark.same_family(seen.run, own.id) or mark.same_family(seen.run, mark.read(0)[1]):
        return None
    if other := ledger.named(seen.run):
        return OF_ANOTHER_RUN if ledger.lives.is_live_neighbour(other, own) else None
    own_job = own.ci if own.is_recorded else ledger.view.ci
    return None if ci.same_job(ci.job_of_process(seen.process), own_job) else MARKED_ELSEWHERE


def why_not_the_runs(seen: SeenProcess) -> str:
    """For --verbose."""
    if seen.marked == mark.NO_RUN:
        return "it is jobtrack's own, or was spared outside any run"
    if seen.run:
        return f"it belongs to run {mark.short(seen.run)}"
    return "it has no mark and no JOBTRACK_RUN, and its parent is not the run's"
