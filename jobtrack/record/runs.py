"""Records processes and jobs. Shared by JobTracker, the commands, `run` and the pytest plugin."""

import os
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from jobtrack.base import ci, clock
from jobtrack.base.errors import WrongCall
from jobtrack.ledger import run_ids
from jobtrack.ledger.journal import Directories, Journal, opening_in
from jobtrack.ledger.records import Job, Members, Opened, Spared
from jobtrack.linux import callers, label, mark, place, procfs, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.record import hooked, opening
from jobtrack.slurm import config
from jobtrack.slurm.ids import JobId


class Recorded(NamedTuple):
    journal: Journal
    opened: Opened
    written: bool

    @property
    def run_id(self) -> str:
        return self.journal.run_id


def own_process(pid: int) -> Process:
    """Raises WrongCall unless it is a process that this user may call a run's."""
    if not (found := procfs.with_user(pid)):
        raise WrongCall(f"there is no process {pid}")
    process, uid = found
    if pid == 1:
        raise WrongCall("PID 1 cannot belong to a run: everything would. If the caller has exited, name the PID")
    if uid != os.getuid():
        raise WrongCall(f"process {pid} belongs to another user")
    return process


def record_process(
    pid: int,
    directories: Directories,
    *,
    exported: bool = False,
    pytest: bool = False,
    becomes: str = "",
    key: str = "",
    anchor: Identity | None = None,
    keep_pid_file: bool = False,
) -> Recorded:
    """Makes a process the root of a run.

    `exported` says that the caller sets JOBTRACK_RUN in it, and `becomes` that it is a fresh fork about to run that.
    """
    root = callers.controller_of(own_process(pid))
    if not becomes:
        _refuse_unfit_root(own_process(root.pid))
    enclosing = opening.enclosing_run(root)
    run_id, openings = _run_id_of(root, enclosing, directories)
    if not becomes:
        _refuse_anothers_process(root, enclosing, directories)
    mark.write(root.pid, mark.RUN, run_id)
    if not (opened := next(filter(None, openings.values()), None)):
        opened = opening.of_root(root, run_id, enclosing, directories)
        opened = opened._replace(name=becomes or opened.name, exported=exported, key=key, anchor=anchor)
        opened = opened._replace(pytest=pytest or opened.pytest)
    journal = Journal(directories, run_id, lambda: opened)
    was_recorded = any(openings.values())
    lacking = [folder for folder, known in openings.items() if not known]
    written = journal.add(opened, folders=lacking) or was_recorded
    if not was_recorded and hooked.is_hook_run(enclosing, directories):
        hooked.add(directories, enclosing, [Members(clock.now(), runs=(run_id,))])
    if not was_recorded and not becomes:
        from jobtrack.record import children

        if members := children.take(root, run_id, enclosing, opened.ci):
            journal.add(members)
    pid_file_is_due = lacking or not journal.plain_pid()
    if pid_file_is_due and not keep_pid_file and not _inside_named_pytest(root, journal):
        journal.set_plain_pid(root.pid)
    return Recorded(journal, opened, written)


def _refuse_unfit_root(root: Process) -> None:
    if callers.is_interactive_shell(root):
        raise WrongCall(f"process {root.pid} is an interactive shell, and a reap would end it: name the test run's PID")
    if callers.is_ci_agent(root):
        remedy = "call record-pid from the process that starts the tests, or use `jobtrack run`"
        raise WrongCall(f"process {root.pid} is the CI agent, and a reap would end its other jobs: {remedy}")


def _refuse_anothers_process(root: Process, its_run: str, directories: Directories) -> None:
    """A PID that somebody has typed loses to the mark of another run, unless that is seen to be over."""
    if root.pid in procfs.own_lineage() or mark.same_family(its_run, opening.carried(0, os.environ)):
        return
    if not its_run:
        _refuse_parent_of_another_run(root)
        return
    known = next(filter(None, _openings(its_run, directories).values()), None)
    job = callers.ci_job()
    if ci.same_job(known.ci if known else callers.ci_job_of(root), job):
        return
    if known:
        is_same_record = known.root == root.identity and not job and not known.ci
        is_over = known.place.has_same_pids_as(place.here()) and not procfs.living(known.shell or known.root)
        if is_same_record or is_over:
            return
    raise WrongCall(f"process {root.pid} belongs to run {mark.short(its_run)}, which is not known to be over")


def _refuse_parent_of_another_run(root: Process) -> None:
    """Another job's shell has no mark, but that job's run would end with it."""
    job = callers.ci_job()
    for process in (root, *(procfs.descendants(root.pid) if job else ())):
        tag, run_id = mark.read(process.pid)
        is_another_jobs = tag == mark.RUN and ci.different_jobs(callers.ci_job_of(process), job)
        if is_another_jobs or (tag == mark.ANCHOR and process is root):
            raise WrongCall(f"run {mark.short(run_id)}, which is still going, runs under process {root.pid}")


def _run_id_of(root: Process, enclosing: str, directories: Directories) -> tuple[str, dict[str, Opened | None]]:
    """The run's ID, and the opening that each copy of its journal already has."""
    here = place.here()
    for attempt in count():
        run_id = run_ids.of_root(here, root.identity, enclosing, attempt)
        known = _openings(run_id, directories)
        if all(opened.root == root.identity for opened in known.values() if opened):
            return run_id, known
    raise AssertionError


def _openings(run_id: str, directories: Directories) -> dict[str, Opened | None]:
    return {folder: opening_in(folder, run_id) for folder in directories.journals}


def _journal_of(run_id: str, directories: Directories) -> Journal:
    return Journal(directories, run_id, lambda: opening.of_joiner(run_id, directories))


def _inside_named_pytest(root: Process, journal: Journal) -> bool:
    """A pytest that a test starts does not take pytest.pid from the one that runs the test."""
    named = journal.plain_pid().strip()
    ancestors = procfs.ancestors(root.pid) if named else ()
    return any(b"%d" % ancestor.pid == named and programs.is_pytest(procfs.argv(ancestor)) for ancestor in ancestors)


def adopt_process(pid: int, directories: Directories) -> None:
    """Makes a process, which may be older than this run, a run of its own that goes with this one."""
    if pid in procfs.own_lineage():
        raise WrongCall(f"process {pid} is this one, or one that it runs under")
    adopted = record_process(pid, directories, keep_pid_file=True)
    label.write(pid, label.own())
    current_journal(directories).add(Members(clock.now(), runs=(adopted.run_id,)))


def current_journal(directories: Directories) -> Journal:
    """Of the run that this process belongs to, else of a rootless run of this CI job or directory.

    It is never that of the runner's hook. What a project records stays its own, for its own reap.
    """
    run_id = opening.carried(0, os.environ)
    if not run_id or hooked.is_hook_run(run_id, directories):
        environ, output = callers.ci_environ(), directories.output or ""
        run_id = run_ids.rootless(ci.job_of(environ), output, place.hostname(), os.geteuid(), ci.stage_of(environ))
    return _journal_of(run_id, directories)


def record_jobs(job_ids: Sequence[JobId], directories: Directories, via: str = "") -> bool:
    """`via` is the login host through which they are reached, if any."""
    journal = current_journal(directories)
    if via:
        from jobtrack.record import login_jobs

        return login_jobs.record_jobs(job_ids, via, journal)
    now, usual, scope = clock.now(), config.submit_cluster(), label.for_a_record()[0]
    written = journal.add(*(Job(now, str(job.local), job.cluster or usual, scope) for job in job_ids))
    if not written:
        journal.note_loss()
    journal.add_plain_jobs(_plain_ids(job_ids))
    return written


def spare_jobs(job_ids: Sequence[JobId], directories: Directories) -> bool:
    from jobtrack.record import spares

    journal = current_journal(directories)
    written = spares.add(journal, list(map(sparing, job_ids)))
    journal.add_plain_spares(_plain_ids(job_ids))
    return written


def _plain_ids(job_ids: Sequence[JobId]) -> list[str]:
    return [config.plain_id(str(job.local), job.cluster) for job in job_ids]


def sparing(job: JobId) -> Spared:
    return Spared(clock.now(), job=str(job._replace(cluster=job.cluster or config.submit_cluster())))


def _worker_of(run_id: str, pid: int) -> Process | None:
    """The process, if it is below this run. It may have become another user."""
    is_below = any(mark.same_family(mark.read(ancestor.pid)[1], run_id) for ancestor in procfs.ancestors(pid))
    found = procfs.with_user(pid) if is_below else None
    return found[0] if found else None


def spare_process(pid: int, directories: Directories) -> bool:
    """Takes a process and its subtree out of its run."""
    from jobtrack.record import spares

    journal = current_journal(directories)
    process = _worker_of(opening.carried(0, os.environ) or journal.run_id, pid) or own_process(pid)
    owner = opening.carried(pid, procfs.environ(process)) or mark.read(pid)[1]
    if owner and owner != journal.run_id and not hooked.is_hook_run(owner, directories):
        journal = Journal(directories, owner, lambda: Opened(clock.now(), place.here(), marked=bool(mark.read(pid)[0])))
    owner = owner or mark.NO_RUN
    is_marked = mark.write(pid, mark.SPARED, owner)
    # A shell replaces itself with its last command. What the whole job has started before is not that command's.
    was_the_jobs_shell = pid == os.getpid() and hooked.is_hook_run(owner, directories)
    tree = [process] if was_the_jobs_shell else [process, *procfs.descendants(pid)]
    for member in tree[1:]:
        if procfs.living(member.identity):
            mark.write(member.pid, mark.SPARED, owner)
    return spares.add(journal, [Spared(clock.now(), member.identity) for member in tree], owner) or is_marked
