"""What the living processes say of runs and CI jobs, where the ledger does not say enough."""

import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property

from jobtrack import ci
from jobtrack.base.groups import grouped
from jobtrack.ledger.records import Opened
from jobtrack.ledger.run import is_root_of
from jobtrack.linux import mark, place, procfs, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.results import CiJob

# A runner takes milliseconds from the end of one shell of a job to the start of the next.
BETWEEN_TWO_STEPS = 0.25


class LivingProcesses:
    """They are listed once, when that is first needed."""

    def __init__(self, listed: Iterable[Process] | None = None) -> None:
        self._listed = listed
        # How long `a_moment_later` waits, in seconds.
        self.moment = BETWEEN_TWO_STEPS
        # Whether any process is at work for a job. While one is, the job's orphans count as its processes too.
        self.shows_at_work = cache(lambda job: any(self.at_work_for(job)))

    @cached_property
    def _processes(self) -> list[Process]:
        return list(procfs.everyone() if self._listed is None else self._listed)

    @cached_property
    def a_moment_later(self) -> "LivingProcesses":
        time.sleep(self.moment)
        return LivingProcesses()

    def has(self, process: Identity) -> bool:
        return any(one.identity == process for one in self._processes)

    @cached_property
    def _by_run(self) -> dict[str, list[Process]]:
        return grouped(self._processes, lambda process: mark.read(process.pid)[1])

    def carriers_of(self, run_id: str) -> list[Process]:
        return self._by_run.get(run_id, [])

    @cached_property
    def start_ticks(self) -> frozenset[int]:
        """They are the same in every PID namespace, so they tell whether a container's process still lives."""
        return frozenset(process.start for process in self._processes)

    @cached_property
    def jobs(self) -> dict[Process, CiJob]:
        """The job that each names in its own variables."""
        return {one: job for one in self._processes if (job := ci.job_of(procfs.environ(one), one.pid))}

    def at_work_for(self, job: CiJob | None) -> Iterator[Process]:
        """Those that show the job, or another stage of its build, to be going. An orphan shows nothing."""
        return (process for process, its in self.jobs.items() if ci.same_build(job, its) and is_at_work(process, its))

    def jobs_in_scripts(self) -> set[CiJob]:
        """Those for which a runner would have called its hook by now. In a container that leaves no trace here."""
        spanned = {one: job for one, job in self.jobs.items() if ci.system_of(job).spanning_process}
        at_work = {one: job for one, job in spanned.items() if _is_in_this_namespace(one) and is_at_work(one, job)}
        fetching = {job for one, job in at_work.items() if one.name.startswith(ci.system_of(job).fetchers)}
        return set(at_work.values()) - fetching

    def has_a_step_of(self, job: CiJob) -> bool:
        """For a job whose spanning process was not found, as under GitLab's SSH executor or in GitHub's container."""
        outside_runs = (one for one, its in self.jobs.items() if ci.same_job(job, its) and not mark.read(one.pid)[1])
        return any(not ci.is_detached(ci.outermost_in_job(job, one)) for one in outside_runs)

    @cached_property
    def nameless_steps(self) -> dict[int, Process]:
        """By their process groups: the shells that look like a runner's, and do not show whose they are.

        One shows no variables during its login, between two commands, and under `sudo` or `env -i`.
        """
        shells = [one for one in self._processes if ci.looks_like_a_step(one)]
        return {shell.group: shell for shell in shells if shell.group not in self.groups_with_a_job}

    @cached_property
    def groups_with_a_job(self) -> set[int]:
        return {process.group for process in self.jobs}

    def opening_of(self, run_id: str, known: Opened) -> Opened:
        """Fills in what a journal lacks. The ID is a hash over the root, so it shows which process that is, if any."""
        if not (carriers := self.carriers_of(run_id)):
            return known
        here = place.here()
        root = next((process for process in carriers if is_root_of(run_id, here, process.identity)), None)
        jobs = (ci.job_of_process(process) for process in ([root] if root else carriers))
        job = known.ci or next(filter(None, jobs), None)
        anchors = (process.identity for process in carriers if mark.read(process.pid)[0] == mark.ANCHOR)
        known = known._replace(anchor=next(anchors, None))
        # A root with no arguments is exiting. It has lost its variables too, and would seem to be outside CI.
        if root and procfs.argv(root):
            shell = ci.job_shell(job, root.pid) if job else None
            found = known._replace(place=here, ci=job, marked=True, root=root.identity, name=root.name)
            return found._replace(shell=shell.identity) if shell else found
        # `marked` without a root says that the root was looked for, and is gone.
        if here.init_start and known.place.host == here.host and all(map(_is_in_this_namespace, carriers)):
            return known._replace(place=here, ci=job, marked=True)
        return known._replace(ci=job, marked=False)


def is_at_work(process: Process, job: CiJob) -> bool:
    """For a process with the job's variables. Where no process spans a job, it has to be outside any run."""
    if ci.system_of(job).spanning_process:
        return ci.step_of(job, process) is not None
    return not mark.read(process.pid)[1] and not _lingers(process, procfs.environ(process))


def _lingers(process: Process, environ: Mapping[str, str]) -> bool:
    """It is meant to outlive its step, so it does not show that one is going. A running step may have opted out."""
    is_service = any(system.is_service(environ) for system in ci.SYSTEMS) and not _is_below_step_wrapper(process)
    return ci.is_step_wrapper(environ) or is_service or programs.is_listed_daemon(process)


def _is_below_step_wrapper(process: Process) -> bool:
    return any(ci.is_step_wrapper(procfs.environ(ancestor)) for ancestor in procfs.ancestors(process.pid))


def _is_in_this_namespace(process: Process) -> bool:
    """A PID 1 does not count. In another PID namespace, a run's root may have another PID or be out of sight."""
    namespace = procfs.link(f"/proc/{process.pid}/ns/pid")
    return process.pid != 1 and namespace in ("", procfs.link("/proc/self/ns/pid"))
