"""Marks what a root has started before it was recorded. Being its child is weak evidence, and other claims win."""

import os

from jobtrack.base import ci, clock
from jobtrack.ledger.records import Members
from jobtrack.linux import callers, mark, procfs
from jobtrack.linux.procfs import Identity, Process

_MARKING_PASSES = 5


def take(root: Process, run_id: str, enclosing: str, job: ci.CiJob | None) -> Members | None:
    """Again and again while they fork. Returns those that took no mark, and the runs that go with this one."""
    seen: set[Identity] = set()
    unmarked, adopted = [], set()
    for _ in range(_MARKING_PASSES):
        changed = False
        for child in _without_others(procfs.descendants(root.pid), (run_id, enclosing), job):
            if child.identity in seen or child.dead:
                continue
            seen.add(child.identity)
            tag, carried = mark.read(child.pid)
            if tag == mark.RUN and carried not in (run_id, enclosing):
                adopted.add(carried)
            elif tag in (mark.NONE, mark.RUN) and carried != run_id and child.pid != os.getpid():
                changed = True
                if procfs.living(child.identity) and not mark.write(child.pid, mark.RUN, run_id):
                    unmarked.append(child.identity)
        if not changed:
            break
    return Members(clock.now(), tuple(unmarked), tuple(sorted(adopted))) if unmarked or adopted else None


def _without_others(tree: list[Process], own_runs: tuple[str, str], job: ci.CiJob | None) -> list[Process]:
    """Leaves out the subtrees that are another CI job's or another run's, with the `jobtrack run` above such a run."""
    others = {process.pid for process in tree if process.pid != os.getpid() and _is_anothers(process, own_runs, job)}
    others |= {process.parent for process in tree if process.pid in others and mark.read(process.pid)[0] == mark.ANCHOR}
    others &= {process.pid for process in tree}
    for process in tree:  # Parents come first.
        if process.parent in others:
            others.add(process.pid)
    return [process for process in tree if process.pid not in others]


def _is_anothers(process: Process, own_runs: tuple[str, str], job: ci.CiJob | None) -> bool:
    """A run of the same CI job is no other's: it is adopted."""
    tag, carried = mark.read(process.pid)
    if tag in (mark.RUN, mark.ANCHOR) and not any(mark.same_family(carried, own) for own in own_runs):
        return not ci.same_job(callers.ci_job_of(process), job)
    return tag == mark.NONE and ci.different_jobs(ci.job_of(procfs.environ(process)), job)
