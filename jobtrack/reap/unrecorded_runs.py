"""Runs that have no journal: a bare pytest.pid, a PID or a mark that the user names, and a job's leftovers."""

from jobtrack.base import clock
from jobtrack.base.errors import WrongCall
from jobtrack.ledger import files, run_ids
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Opened, Reaped
from jobtrack.ledger.run import Condition, Origin, Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.snapshot import File
from jobtrack.linux import callers, mark, procfs, programs, scan
from jobtrack.linux.procfs import Identity
from jobtrack.results import Evidence, Item, ItemKind, Outcome


def from_pid_file(pid: int, file: File, ledger: Ledger, view: Viewpoint) -> Run | Item:
    """A run when the PID can only be the one that was written down, else the reason why not."""

    def refusal(outcome: Outcome, detail: str) -> Item:
        item = Item(kind=ItemKind.PROCESS, id=str(pid), outcome=outcome, evidence=Evidence.PID_FILE)
        return item._replace(run=files.PID_FILE, host=view.here.host, detail=detail)

    if not (found := procfs.with_user(pid)):
        return refusal(Outcome.GONE, "its children could not be traced")
    process, uid = found
    if uid != file.uid:
        return refusal(Outcome.NOT_OURS, "it is not a process of the file's owner")
    grain = 1.0 if file.changed.is_integer() else 0.02  # Some file systems keep whole seconds.
    if procfs.wall_time(process.start) > file.changed + grain:
        return refusal(Outcome.NOT_OURS, "the PID now belongs to a newer process")
    if not programs.is_python(procfs.argv(process), procfs.link(f"/proc/{pid}/exe")):
        return refusal(Outcome.NOT_OURS, "it is not a Python process")
    opened = Opened(file.changed, view.here, process.identity, process.name, ci=callers.ci_job_of(process))
    run = Run(files.PID_FILE, file.uid, [opened], origin=Origin.PID_FILE, in_output=True)
    its_run = scan.look_at(process).run
    other = ledger.named(its_run) if its_run and not mark.same_family(its_run, mark.read(0)[1]) else None
    if other and view.is_rival(other, run):
        return refusal(Outcome.NOT_OURS, f"it belongs to run {mark.short(other.id)}, which is still going")
    return run


def with_journal(run: Run, reaped: Reaped, directories: Directories) -> Run:
    """A bare pytest.pid's run of which something remains. Once its root is dead, only a journal leads there."""
    assert run.root
    run_id = run_ids.of_root(run.place, run.root, "")
    opened = run.opened._replace(output=directories.output or "")
    reaped = reaped._replace(remaining=tuple(item._replace(run=run_id) for item in reaped.remaining))
    return Run(run_id, run.uid, [opened, *(record for record in run.records if record != run.opened), reaped])


def from_named_pid(pid: int, view: Viewpoint) -> Run:
    if not (found := procfs.with_user(pid)):
        raise WrongCall(f"there is no process {pid}")
    process, uid = found
    if pid in procfs.own_lineage():
        raise WrongCall(f"process {pid} is one that this command runs under")
    if view.uid not in (0, uid):
        raise WrongCall(f"process {pid} belongs to another user")
    return Run(f"pid {pid}", uid, [Opened(clock.now(), view.here, process.identity)], origin=Origin.NAMED_PID)


def from_marks(view: Viewpoint) -> list[Run]:
    """Every run that a living process names. It counts as the user's who has its oldest process."""
    found: dict[str, Run] = {}
    for process in sorted(procfs.everyone(), key=lambda process: process.start):
        seen = scan.look_at(process)
        is_first = seen.run and seen.tag in (mark.NONE, mark.RUN) and seen.run not in found
        if is_first and (status := procfs.status(process.pid)):
            opened = Opened(clock.now(), view.here, ci=callers.ci_job_of(process), marked=True)
            found[seen.run] = Run(seen.run, status.uid, [opened], condition=Condition(has_lost_records=True))
    return list(found.values())


def from_slurm_job(job: str, view: Viewpoint) -> Run:
    """Its root stands for the job, and is older than any process."""
    opened = Opened(clock.now(), view.here, Identity(0, 0), slurm_job=job)
    return Run(f"job {job}", view.uid, [opened], origin=Origin.SLURM_JOB)
