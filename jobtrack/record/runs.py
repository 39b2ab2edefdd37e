"""Begins runs, and spares processes. Shared by JobTracker, the commands, `run` and the pytest plugin."""

import functools
import os
from collections.abc import Iterator
from itertools import chain, count
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import clock, hung, settings
from jobtrack.base.errors import WrongCall
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories, state_dir
from jobtrack.ledger.journal import Journal, opening_in
from jobtrack.ledger.records import Members, Opened, Spared
from jobtrack.ledger.run import id_of_root, id_without_root
from jobtrack.linux import label, mark, place, procfs, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.record import hooked, opening
from jobtrack.results import ItemKind

# Engines give a container's age in whole seconds.
_AGE_GRAIN = 1.0


class Recorded(NamedTuple):
    journal: Journal
    opened: Opened
    written: bool
    # Else its root had been recorded before.
    is_new: bool = True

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
    root = opening.controller_of(own_process(pid))
    inherited = opening.enclosing_run(root)
    if not becomes:
        _refuse_unfit_root(own_process(root.pid))
        _refuse_anothers_process(root, inherited, directories)
    enclosing = opening.unless_of_another_job(inherited, directories)
    run_id, openings = _run_id_of(root, enclosing, directories)
    mark.write(root.pid, mark.RUN, run_id)
    if not (opened := next(filter(None, openings.values()), None)):
        opened = opening.of_root(root, run_id, enclosing, directories)
        opened = opened._replace(name=becomes or opened.name, exported=exported, key=key, anchor=anchor)
        opened = opened._replace(pytest=pytest or opened.pytest)
    journal = Journal(directories, run_id, opened)
    was_recorded = any(openings.values())
    lacking = [folder for folder, known in openings.items() if not known]
    written = journal.add(opened, folders=lacking) or was_recorded
    if not was_recorded and hooked.is_hook_run(enclosing, directories):
        hooked.add_to_hook_run(directories, enclosing, [Members(clock.now(), runs=(run_id,))])
    if not was_recorded and not becomes and (members := opening.mark_children(root, run_id, inherited, opened.ci)):
        journal.add(members)
    pid_file_is_due = lacking or not journal.plain_pid()
    if pid_file_is_due and not keep_pid_file and not _inside_named_pytest(root, journal):
        journal.set_plain_pid(root.pid)
    return Recorded(journal, opened, written, is_new=not was_recorded)


def _refuse_unfit_root(root: Process) -> None:
    if programs.is_interactive_shell(root):
        raise WrongCall(f"process {root.pid} is an interactive shell, and a reap would end it: name the test run's PID")
    if ci.is_agent(root):
        remedy = "call record-pid from the process that starts the tests, or use `jobtrack run`"
        raise WrongCall(f"process {root.pid} is the CI agent, and a reap would end its other jobs: {remedy}")


def _refuse_anothers_process(root: Process, its_run: str, directories: Directories) -> None:
    """A PID that somebody has typed loses to the mark of another run, unless that is seen to be over."""
    if root.pid in procfs.own_lineage() or mark.same_family(its_run, opening.carried(0, os.environ)):
        return
    if not its_run:
        _refuse_parent_of_another_run(root)
        return
    known = opening.first_opening(its_run, directories)
    job = ci.own_job()
    if ci.same_job(known.ci if known else ci.job_of_process(root), job):
        return
    if known:
        is_same_record = known.root == root.identity and not job and not known.ci
        is_over = known.place.has_same_pids_as(place.here()) and not procfs.living(known.shell or known.root)
        if is_same_record or is_over:
            return
    raise WrongCall(f"process {root.pid} belongs to run {mark.short(its_run)}, which is not known to be over")


def _refuse_parent_of_another_run(root: Process) -> None:
    """Another job's shell has no mark, but that job's run would end with it."""
    job = ci.own_job()
    for process in (root, *(procfs.descendants(root.pid) if job else ())):
        tag, run_id = mark.read(process.pid)
        is_another_jobs = tag == mark.RUN and ci.different_jobs(ci.job_of_process(process), job)
        if is_another_jobs or (tag == mark.ANCHOR and process is root):
            raise WrongCall(f"run {mark.short(run_id)}, which is still going, runs under process {root.pid}")


def _run_id_of(root: Process, enclosing: str, directories: Directories) -> tuple[str, dict[str, Opened | None]]:
    """The run's ID, and the opening that each copy of its journal already has."""
    for attempt in count():
        run_id = id_of_root(place.here(), root.identity, enclosing, attempt)
        known = {folder: opening_in(folder, run_id) for folder in directories.journals}
        if all(opened.root == root.identity for opened in known.values() if opened):
            break
    return run_id, known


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
    """Of the run that this process belongs to, else of this CI job's or directory's run without a root.

    It is never that of the runner's hook. What a project records stays its own, for its own reap.
    """
    run_id = opening.carried(0, os.environ)
    if not run_id or hooked.is_hook_run(run_id, directories):
        stage = ci.stage_of(ci.own_environ())
        run_id = id_without_root(ci.own_job(), directories.output or "", place.hostname(), os.geteuid(), stage)
    elif not settings.STATE_DIR.text:
        directories = next(_with_journal_of(run_id, directories), directories)
    return Journal(directories, run_id, lambda: opening.of_joiner(run_id, directories))


def _with_journal_of(run_id: str, directories: Directories) -> Iterator[Directories]:
    """A test may have changed HOME. The run's older processes still show the one that they were started with."""
    lineage = chain(filter(None, [procfs.process(os.getpid())]), procfs.ancestors(os.getpid()))
    earlier = (state_dir(procfs.environ(one)) for one in lineage if mark.read(one.pid) == (mark.RUN, run_id))
    for state in chain([directories.state], earlier):
        candidate = directories._replace(state=state)
        if not hung.is_known(state) and os.path.exists(f"{candidate.state_journals}/{files.journal_name(run_id)}"):
            yield candidate


def _worker_of(run_id: str, pid: int) -> Process | None:
    """The process, if it is below this run. It may have become another user."""
    is_below = any(mark.same_family(mark.read(ancestor.pid)[1], run_id) for ancestor in procfs.ancestors(pid))
    found = procfs.with_user(pid) if is_below else None
    return found[0] if found else None


def spare_process(pid: int, directories: Directories) -> bool:
    """Takes a process and its subtree out of its run."""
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
    spares = [Spared(clock.now(), ItemKind.PROCESS, process=member.identity) for member in tree]
    return hooked.add_spares(journal, spares, owner) or is_marked


def is_older_than_the_job(birth: float, journal: Journal) -> bool:
    """An empty variable or a name that was taken can lead to a neighbour's thing. A birth of 0 is not known."""
    return 0 < birth < _start_of_the_job(journal.directories, journal.run_id) - _AGE_GRAIN


@functools.lru_cache(maxsize=1)
def _start_of_the_job(directories: Directories, run_id: str) -> float:
    """0 when it is not known. This reads the whole journal, so a process that records many things asks only once."""
    opened = opening.first_opening(run_id, directories)
    if not opened or opened.place != place.here():
        return 0
    first = opened.shell or opened.root
    return procfs.wall_time(first.start) if first else 0
