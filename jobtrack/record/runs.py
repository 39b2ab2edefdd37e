"""Records processes and jobs. Shared by JobTracker, the commands, `run` and the pytest plugin."""

import os
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from jobtrack.base import ci, clock, settings
from jobtrack.base.errors import WrongCall
from jobtrack.ledger.journal import Directories, Journal
from jobtrack.ledger.records import Job, Members, Opened, Spared
from jobtrack.linux import callers, label, mark, place, procfs, programs
from jobtrack.linux.procfs import Process
from jobtrack.slurm import config
from jobtrack.slurm.ids import JobId

_MARKING_PASSES = 5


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
    keep_pid_file: bool = False,
) -> Recorded:
    """Makes a process the root of a run.

    `exported` says that the caller sets JOBTRACK_RUN in it, and `becomes` that it is a fresh fork about to run that.
    """
    root = callers.controller_of(own_process(pid))
    if callers.is_interactive_shell(own_process(root.pid)):
        raise WrongCall(f"process {pid} is an interactive shell, and a reap would end it: name the test run's PID")
    now, here = clock.now(), place.here()
    environ = os.environ if root.pid == os.getpid() else procfs.environ(root)
    enclosing = _enclosing_run(root, environ)
    run_id, openings = _run_id_of(root, here, enclosing, directories)
    marked = mark.write(root.pid, mark.RUN, run_id)
    job = ci.job_of(os.environ) or ci.job_of(environ)
    opened = next(filter(None, openings.values()), None) or Opened(
        now,
        here,
        root.identity,
        name=becomes or root.name,
        parent=_parent_of(run_id, enclosing),
        ci=job,
        shell=_shell_of(job),
        output=directories.output or "",
        marked=marked,
        exported=exported,
        pytest=pytest or programs.is_pytest(procfs.argv(root)),
        session=root.session,
        slurm_job=environ.get("SLURM_JOB_ID", ""),
        slurm_alias=config.job_alias(environ),
        node=environ.get("SLURMD_NODENAME", ""),
        key=key,
    )
    journal = Journal(directories, run_id, lambda: opened)
    was_recorded = any(openings.values())
    lacking = [folder for folder, opening in openings.items() if not opening]
    written = journal.add(opened, folders=lacking) or was_recorded
    if not was_recorded and not becomes and (members := _take_children(root, run_id, enclosing)):
        journal.add(members)
    pid_file_is_due = lacking or not journal.plain_pid()
    if pid_file_is_due and not keep_pid_file and not _inside_named_pytest(root, journal):
        journal.set_plain_pid(root.pid)
    return Recorded(journal, opened, written)


def _parent_of(run_id: str, enclosing: str) -> str:
    outermost = mark.outermost(run_id)
    if outermost == run_id:
        return ""
    # A root that was recorded before carries its own mark, which names only the outermost run around it.
    return outermost if enclosing == run_id else enclosing


def _shell_of(job: ci.CiJob | None) -> procfs.Identity | None:
    shell = callers.job_shell(job) if job else None
    return shell.identity if shell else None


def _digest(*parts: object) -> int:
    from _blake2 import blake2b  # hashlib loads OpenSSL first, which takes longer than all the recording.

    return int.from_bytes(blake2b(repr(parts).encode(errors="replace"), digest_size=8).digest(), "big")


def _run_id_of(
    root: Process, here: place.Place, enclosing: str, directories: Directories
) -> tuple[str, dict[str, Opened | None]]:
    """The run's ID, and the opening that each copy of its journal already has.

    The ID is a hash over the random boot ID and the root, so all who record one process at once agree without a lock.
    """
    for attempt in count():
        randomness = _digest(tuple(here), root.pid, root.start, attempt)
        run_id = mark.new_id(randomness)
        if enclosing and mark.outermost(enclosing) != run_id:
            run_id = mark.new_id(randomness, enclosing)
        journal = Journal(directories, run_id, lambda: Opened(clock.now(), here))
        known = {folder: journal.opening_in(folder) for folder in directories.journals}
        if all(opening.root == root.identity for opening in known.values() if opening):
            return run_id, known
    raise AssertionError


def _carried(pid: int, environ: Mapping[str, str]) -> str:
    """The run that a process belongs to by its mark or, without one, by its variable."""
    tag, run_id = mark.read(pid)
    if tag:
        return run_id if tag == mark.RUN else ""
    named = environ.get(settings.RUN_VARIABLE, "")
    return named if mark.is_run_id(named) else ""


def _enclosing_run(root: Process, environ: Mapping[str, str]) -> str:
    if run_id := _carried(root.pid, environ):
        # Every window of a tmux server carries the mark of the run that happened to start the server.
        daemons = settings.shared_daemons()
        for ancestor in procfs.ancestors(root.pid):
            shared = programs.is_shared_daemon(ancestor.name, procfs.argv(ancestor), daemons)
            if shared and _carried(ancestor.pid, procfs.environ(ancestor)) == run_id:
                return ""
    return run_id


def _take_children(root: Process, run_id: str, enclosing: str) -> Members | None:
    """Marks what the root started before it was recorded, again and again while that forks."""
    seen: set[procfs.Identity] = set()
    unmarked, adopted = [], set()
    for _ in range(_MARKING_PASSES):
        changed = False
        for child in procfs.descendants(root.pid):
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
    """Of the run that this process belongs to, else of a rootless run of this CI job or directory."""
    run_id = _carried(0, os.environ)
    if not run_id:
        job = ci.job_of(os.environ)
        owner = job.key if job else directories.output or place.hostname()
        run_id = mark.new_id(_digest(owner, os.geteuid()))

    def header() -> Opened:
        job = ci.job_of(os.environ)
        return Opened(clock.now(), place.here(), ci=job, shell=_shell_of(job), output=directories.output or "")

    return Journal(directories, run_id, header)


def record_jobs(job_ids: Sequence[JobId], directories: Directories) -> bool:
    journal = current_journal(directories)
    now, usual, scope = clock.now(), config.submit_cluster(), label.own()
    written = journal.add(*(Job(now, str(job.local), job.cluster or usual, scope) for job in job_ids))
    journal.add_plain_jobs([config.plain_id(str(job.local), job.cluster) for job in job_ids])
    return written


def spare_jobs(job_ids: Sequence[JobId], directories: Directories) -> bool:
    return current_journal(directories).add(*map(sparing, job_ids))


def sparing(job: JobId) -> Spared:
    return Spared(clock.now(), job=str(job._replace(cluster=job.cluster or config.submit_cluster())))


def spare_process(pid: int, directories: Directories) -> bool:
    """Takes a process and its subtree out of its run."""
    process = own_process(pid)
    journal = current_journal(directories)
    owner = _carried(pid, procfs.environ(process)) or mark.read(pid)[1]
    if owner and owner != journal.run_id:
        journal = Journal(directories, owner, lambda: Opened(clock.now(), place.here()))
    owner = owner or mark.NO_RUN
    is_marked = mark.write(pid, mark.SPARED, owner)
    tree = [process, *procfs.descendants(pid)]
    for member in tree[1:]:
        if procfs.living(member.identity):
            mark.write(member.pid, mark.SPARED, owner)
    return journal.add(*(Spared(clock.now(), member.identity) for member in tree)) or is_marked
