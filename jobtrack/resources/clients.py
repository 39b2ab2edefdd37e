"""The connections that other live runs and CI jobs have to this host's servers, whether or not they use jobtrack."""

from collections.abc import Collection, Sequence

from jobtrack import ci
from jobtrack.base.groups import by_first
from jobtrack.ledger.living import is_at_work
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, open_files, procfs, scan
from jobtrack.linux.procfs import Process
from jobtrack.linux.sockets import Sockets
from jobtrack.results import CiJob


def ports_in_use(ledger: Ledger, taken: Sequence[Run]) -> set[int]:
    """By the clients' ends alone, since the server's end of a container's port is in another network namespace."""
    sockets = Sockets()
    of_neighbours = sockets_of_neighbours(ledger, taken, sockets)
    connected = (one for one in sockets.tcp if one.state == open_files.ESTABLISHED and one.inode in of_neighbours)
    return {one.remote_port for one in connected if one.stays_on_this_host}


def sockets_of_neighbours(ledger: Ledger, taken: Sequence[Run], sockets: Sockets) -> dict[int, int]:
    """Those of the other live runs and CI jobs, each with when that run or job began, in ticks."""
    found: dict[int, int] = {}
    neighbours = ((_neighbour_of(process, ledger, taken), process) for process in procfs.everyone())
    for processes in by_first(pair for pair in neighbours if pair[0]).values():
        began = min(process.start for process in processes)
        for process in processes:
            found |= dict.fromkeys(_sockets_of(process, taken, sockets), began)
    return found


def _neighbour_of(process: Process, ledger: Ledger, taken: Sequence[Run]) -> str:
    """Names the other live run or CI job that it works for, if any. A run whose ledger is not in reach may be alive."""
    seen = scan.look_at(process)
    if seen.run and seen.tag in (mark.NONE, mark.RUN):
        if any(_is_related(seen.run, run) for run in taken):
            return ""
        known = ledger.named(seen.run)
        return seen.run if not known or ledger.lives.is_protected(known) else ""
    if job := ci.job_of_process(process):
        counts = is_another_job(job, taken, ledger) and (is_at_work(process, job) or ledger.living.shows_at_work(job))
        return job.title if counts else ""
    step = next(filter(ci.looks_like_a_step, (process, *procfs.ancestors(process.pid))), None)
    if not step or step.pid in procfs.own_lineage() or any(step.identity == run.opened.shell for run in taken):
        return ""
    return f"the job of shell {step.pid}"


def is_another_job(job: CiJob, runs: Sequence[Run], ledger: Ledger) -> bool:
    """A run that has come over ssh does not know its job, and one that names none may be the reaper's."""
    return not any(run.opened.visited or ci.same_build(job, run.ci or ledger.view.ci) for run in runs)


def _sockets_of(process: Process, taken: Sequence[Run], sockets: Sockets) -> Collection[int]:
    """Another user's descriptors cannot be seen, so any socket of that user may be this process's."""
    files, status = open_files.of(process), procfs.status(process.pid)
    is_hidden = files.devices is None and status and all(status.uid != run.uid for run in taken)
    return sockets.of_user(status.uid) if is_hidden and status else files.sockets


def _is_related(run_id: str, taken: Run) -> bool:
    """It goes with the taken run, or is around it. A run may be connected to a nested one, and still want it ended."""
    return taken.id in (run_id, mark.outermost(run_id)) or run_id in (taken.opened.parent, taken.family)
