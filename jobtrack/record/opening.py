"""Makes the first record of a run: who it is, where it is, and whose."""

import os
from collections.abc import Mapping

from jobtrack import ci
from jobtrack.base import clock, settings, text
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import opening_in
from jobtrack.ledger.records import Members, Opened
from jobtrack.ledger.run import is_root_of
from jobtrack.linux import mark, place, procfs, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.results import CiJob

_LONGEST_NAME = 200
_MARKING_PASSES = 5


def _environ_of(process: Process) -> Mapping[str, str]:
    return os.environ if process.pid == os.getpid() else procfs.environ(process)


def carried(pid: int, environ: Mapping[str, str]) -> str:
    """The run that a process belongs to by its mark or, without one, by its variable."""
    tag, run_id = mark.read(pid)
    if tag:
        return run_id if tag == mark.RUN else ""
    named = environ.get(settings.RUN_VARIABLE, "")
    return named if mark.is_run_id(named) else ""


def enclosing_run(root: Process) -> str:
    if run_id := carried(root.pid, _environ_of(root)):
        # Every window of a tmux server carries the mark of the run that happened to start the server.
        for ancestor in procfs.ancestors(root.pid):
            if programs.is_listed_daemon(ancestor) and carried(ancestor.pid, procfs.environ(ancestor)) == run_id:
                return ""
    return run_id


def unless_of_another_job(run_id: str, directories: Directories) -> str:
    """A CI job is no part of the run that happened to start its runner."""
    known = first_opening(run_id, directories) if run_id and ci.own_job() else None
    return "" if known and known.root and not ci.same_build(known.ci, ci.own_job()) else run_id


def first_opening(run_id: str, directories: Directories) -> Opened | None:
    return next(filter(None, (opening_in(folder, run_id) for folder in directories.journals)), None)


def of_root(root: Process, run_id: str, enclosing: str, directories: Directories) -> Opened:
    environ = _environ_of(root)
    job = ci.own_job() or ci.job_of_process(root)
    parent = procfs.process(root.parent)
    return _without_root(root.pid, run_id, job, directories)._replace(
        root=root.identity,
        name=text.title(root.name),
        parent=_parent_of(run_id, enclosing),
        pytest=programs.is_pytest(procfs.argv(root)),
        session=root.session,
        slurm_job=environ.get("SLURM_JOB_ID", ""),
        slurm_alias=place.slurm_alias(environ),
        slurm_components=place.slurm_components(environ),
        node=environ.get("SLURMD_NODENAME", ""),
        anchor=parent.identity if parent and mark.read(parent.pid) == (mark.ANCHOR, run_id) else None,
        cookies=ci.cookies(job, {**ci.own_environ(), **environ}),
        servers=tuple(programs.servers_in(environ).values()),
    )


def of_joiner(run_id: str, directories: Directories) -> Opened:
    """For a journal that has no first record yet. If the root's own write has failed, this makes up for it."""
    here = place.here()
    for process in filter(None, (procfs.process(os.getpid()), *procfs.ancestors(os.getpid()))):
        if is_root_of(run_id, here, process.identity):
            return of_root(process, run_id, run_id, directories)
    return _without_root(os.getpid(), run_id, ci.own_job(), directories)


def _without_root(pid: int, run_id: str, job: CiJob | None, directories: Directories) -> Opened:
    """What any process of the run can tell."""
    environ, system = ci.own_environ(), ci.system_of(ci.own_job())
    shell = ci.job_shell(job, os.getpid()) if job else None
    process = procfs.process(pid)
    return Opened(
        clock.now(),
        place.here(),
        ci=job,
        shell=shell.identity if shell else None,
        output=directories.output or "",
        marked=mark.read(pid) == (mark.RUN, run_id),
        stage=ci.stage_of(environ),
        step=ci.outermost_in_job(job, process).identity if job and process and ci.system_of(job).stage else None,
        copy=directories.copy,
        script_times_out=ci.end_of_script_time(shell),
        branch=next(filter(None, map(environ.get, system.branch)), "")[:_LONGEST_NAME],
        job_name=text.without_secrets(environ.get(system.job_name, "")[:_LONGEST_NAME]),
        times_out=system.timeout_of(environ) if system.timeout_of else 0,
    )


def _parent_of(run_id: str, enclosing: str) -> str:
    outermost = mark.outermost(run_id)
    if outermost == run_id:
        return ""
    # A root that was recorded before carries its own mark, which names only the outermost run around it.
    return outermost if enclosing == run_id else enclosing


def caller() -> Process | None:
    """The parent, or the pytest behind it when only wrappers stand in between."""
    for ancestor in procfs.ancestors(os.getpid()):
        argv = procfs.argv(ancestor)
        if programs.is_pytest(argv) or programs.is_xdist_worker(argv):
            return ancestor
        if not programs.is_wrapper(argv):
            break
    return procfs.process(os.getppid())


def controller_of(process: Process) -> Process:
    """The xdist controller of a worker. Any other process stands for itself."""
    if programs.is_xdist_worker(procfs.argv(process)) and (parent := procfs.process(process.parent)):
        argv = procfs.argv(parent)
        # The parent of a worker on another host is sshd or a shell.
        if programs.is_python(argv, procfs.link(f"/proc/{parent.pid}/exe")):
            return parent
    return process


def mark_children(root: Process, run_id: str, enclosing: str, job: CiJob | None) -> Members | None:
    """Marks what a root has started before it was recorded, again and again while they fork.

    Being its child is weak evidence, and other claims win. Returns those that took no mark, and the runs that go with
    this one.
    """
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


def _without_others(tree: list[Process], own_runs: tuple[str, str], job: CiJob | None) -> list[Process]:
    """Leaves out the subtrees that are another CI job's or another run's, with the `jobtrack run` above such a run."""
    others = {process.pid for process in tree if process.pid != os.getpid() and _is_anothers(process, own_runs, job)}
    others |= {process.parent for process in tree if process.pid in others and mark.read(process.pid)[0] == mark.ANCHOR}
    others &= {process.pid for process in tree}
    for process in tree:  # Parents come first.
        if process.parent in others:
            others.add(process.pid)
    return [process for process in tree if process.pid not in others]


def _is_anothers(process: Process, own_runs: tuple[str, str], job: CiJob | None) -> bool:
    """A run of the same CI job is no other's: it is adopted."""
    tag, carried = mark.read(process.pid)
    if tag in (mark.RUN, mark.ANCHOR) and not any(mark.same_family(carried, own) for own in own_runs):
        return not ci.same_job(ci.job_of_process(process), job)
    return tag == mark.NONE and ci.different_jobs(ci.job_of(procfs.environ(process), process.pid), job)
