"""What the living processes say of runs, where the ledger does not say enough. Most reaps never need to ask."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from jobtrack.base import ci, opt_out, settings
from jobtrack.ledger import run_ids
from jobtrack.ledger.records import Opened
from jobtrack.linux import callers, mark, place, procfs, programs
from jobtrack.linux.procfs import Process


class Witnesses:
    """One listing of the processes, taken when it is first needed."""

    @cached_property
    def _by_run(self) -> dict[str, list[Process]]:
        """By the run in their mark. Those without one are under the empty ID."""
        found = defaultdict(list)
        for process in procfs.everyone():
            found[mark.read(process.pid)[1]].append(process)
        return found

    @cached_property
    def start_ticks(self) -> frozenset[int]:
        """They are the same in every PID namespace, so they tell whether a container's process still lives."""
        return frozenset(process.start for processes in self._by_run.values() for process in processes)

    @cached_property
    def _jobs_outside_runs(self) -> set[tuple[ci.CiJob | None, str]]:
        """Each with its stage."""
        environs = ((process, procfs.environ(process)) for process in self._by_run.get("", ()))
        at_work = (environ for process, environ in environs if ci.job_of(environ) and not _lingers(process, environ))
        return {(ci.job_of(environ), ci.stage_of(environ)) for environ in at_work}

    @cached_property
    def jobs_in_after_script(self) -> set[tuple[str, str, str]]:
        """Their keys."""
        environs = (procfs.environ(process) for processes in self._by_run.values() for process in processes)
        jobs = (ci.job_of(environ) for environ in environs if ci.is_after_script(environ))
        return {job.key for job in jobs if job}

    def carriers_of(self, run_id: str) -> list[Process]:
        return self._by_run.get(run_id, [])

    def show_at_work(self, job: ci.CiJob | None, stage: str | None = None) -> bool:
        """Whether a process that belongs to no run has the variables of the job, or of one of its stages."""
        return any(
            ci.same_build(job, seen) and stage in (None, its_stage) for seen, its_stage in self._jobs_outside_runs
        )

    def opening_of(self, run_id: str, known: Opened) -> Opened:
        """Fills in what a journal lacks. The ID is a hash over the root, so it shows which process that is, if any."""
        if not (carriers := self.carriers_of(run_id)):
            return known
        here = place.here()
        root = next((process for process in carriers if run_ids.is_root(run_id, here, process.identity)), None)
        jobs = (callers.ci_job_of(process) for process in ([root] if root else carriers))
        job = known.ci or next(filter(None, jobs), None)
        anchors = (process.identity for process in carriers if mark.read(process.pid)[0] == mark.ANCHOR)
        known = known._replace(anchor=next(anchors, None))
        if root:
            shell = callers.job_shell(job, root.pid) if job else None
            found = known._replace(place=here, ci=job, marked=True, root=root.identity, name=root.name)
            return found._replace(shell=shell.identity) if shell else found
        # `marked` without a root says that the root was looked for, and is gone.
        if here.init_start and all(map(_shows_whole_run, carriers)):
            return known._replace(place=here, ci=job, marked=True)
        return known._replace(ci=job, marked=False)


def _lingers(process: Process, environ: Mapping[str, str]) -> bool:
    """It is meant to outlive its step, so it does not show that one is going. A running step may have opted out."""
    argv = procfs.argv(process)
    is_service = opt_out.is_kept_by_jenkins(environ) and not _is_below_step_wrapper(process)
    is_daemon = programs.is_shared_daemon(process.name, argv, settings.shared_daemons())
    return opt_out.is_step_wrapper(environ) or is_service or is_daemon


def _is_below_step_wrapper(process: Process) -> bool:
    return any(opt_out.is_step_wrapper(procfs.environ(ancestor)) for ancestor in procfs.ancestors(process.pid))


def _shows_whole_run(carrier: Process) -> bool:
    """Not when the run reaches into another PID namespace, where its root may have another PID or be out of sight."""
    namespace = procfs.link(f"/proc/{carrier.pid}/ns/pid")
    return carrier.pid != 1 and namespace in ("", procfs.link("/proc/self/ns/pid"))
