"""What can be seen of a run from this process: whether its place is in sight, and whether it is over."""

import os
from collections.abc import Collection, Mapping
from functools import cached_property

from jobtrack import ci
from jobtrack.base import clock, settings, text
from jobtrack.base.groups import grouped
from jobtrack.ledger.records import Opened
from jobtrack.ledger.run import Run, is_root_of
from jobtrack.linux import mark, place, procfs, programs, users
from jobtrack.linux.mark import short
from jobtrack.linux.place import Place, Visibility
from jobtrack.linux.procfs import Identity, Process
from jobtrack.results import CiJob, Item, ItemKind, LeftBecause, Outcome, Problem, RunState, RunSummary


class Viewpoint:
    def __init__(self, *, older_than: float | None = None, own_runs: Collection[str] = ()) -> None:
        """`own_runs` are those that this process has recorded itself, or was started to guard."""
        self.here = place.here()
        self.ci = ci.own_job()
        self.uid = os.geteuid()
        self._stage = ci.stage_of(ci.own_environ())
        self._booted = procfs.wall_time(0)
        self._older_than = older_than
        self._own_runs = own_runs
        self._living = LivingProcesses()

    def in_this_job(self, run: Run) -> bool:
        return ci.same_job(run.ci, self.ci)

    def may_act_on(self, run: Run) -> bool:
        return self.uid in (0, run.uid)

    def visibility(self, run: Run) -> Visibility:
        return self.visibility_of(run.place, run)

    def visibility_of(self, there: Place, run: Run) -> Visibility:
        """Of a place where the run has recorded something."""
        is_own = bool(there.namespace) and (run.id in self._own_runs or self.in_this_job(run))
        return place.visibility(there, self.here, is_own=is_own, booted_since=self._booted > run.last_record)

    def needs_a_visit(self, run: Run) -> bool:
        """Its processes cannot be seen from here, but a step in the Slurm job that it ran in may reach them."""
        ran_in_a_job = bool(run.root and run.opened.slurm_job)
        return ran_in_a_job and self.visibility(run) in (Visibility.REMOTE, Visibility.HIDDEN)

    def root_lives(self, run: Run) -> bool:
        return self.visibility(run) is Visibility.HERE and procfs.living(run.root) is not None

    def state(self, run: Run) -> RunState:
        if run.finished and not self.root_lives(run):
            return RunState.FINISHED
        return self.state_of_owner(run)

    def state_of_owner(self, run: Run) -> RunState:
        """Of its CI job, else of its root, whatever has been reaped. Only what is seen makes a run abandoned."""
        visibility = self.visibility(run)
        if run.is_unidentified:
            return RunState.UNSEEN
        if visibility.over or (run.has_no_root and not run.ci) or self._is_empty_everywhere(run):
            return RunState.ABANDONED
        if not visibility.in_view:
            return RunState.UNSEEN
        if run.opened.shell:
            return RunState.RUNNING if self._lives(run.opened.shell, visibility) else RunState.ABANDONED
        if run.root and self._lives(run.root, visibility):
            return RunState.RUNNING
        return self._state_without_shell_or_root(run)

    def is_in_after_script(self, run: Run) -> bool:
        """GitLab starts it once the job's shell is gone. It may use what the script left, and reports the leaks."""
        return run.ci is not None and run.ci.key in self._living.jobs_in_after_script

    def is_left_to_its_guard(self, run: Run) -> bool:
        """A hook's guard waits for the rest of the job. Only it knows whether more of the job is to come."""
        return run.opened.hooked and self.visibility(run) is Visibility.HERE and any(map(procfs.living, run.guards))

    def awaits_own_reap(self, run: Run) -> bool:
        """Whether it is the run of another job, whose script is over and whose after_script is yet to reap it."""
        is_open = self.state(run) is RunState.ABANDONED and not run.is_postponed
        return is_open and not self.in_this_job(run) and self.is_in_after_script(run)

    def _lives(self, process: Identity, visibility: Visibility) -> bool:
        if visibility is Visibility.HERE:
            return procfs.living(process) is not None
        return process.start in self._living.start_ticks or not self.here.init_start  # hidepid may hide it.

    def _state_without_shell_or_root(self, run: Run) -> RunState:
        """No shell is known to span its job, and no root is seen."""
        # A run that has had its reap, and only waits for a sweep, counts as one whose root is gone.
        root_is_gone = run.root is not None or run.opened.marked or run.is_postponed
        has_stages = bool(ci.system_of(run.ci).stage)
        if not root_is_gone and not has_stages:
            return RunState.UNSEEN
        if run.root and not has_stages:
            return RunState.ABANDONED
        # No process spans a job with stages, and a journal that lost its start no longer names the shell.
        if run.ci and (ci.same_build(run.ci, self.ci) or self._living.show_at_work(run.ci)):
            return RunState.RUNNING
        return RunState.ABANDONED if self._has_been_quiet(run) else RunState.UNSEEN

    def _has_been_quiet(self, run: Run) -> bool:
        older_than = settings.OLDER_THAN.read() if self._older_than is None else self._older_than
        return run.last_record <= clock.now() - older_than

    def _is_empty_everywhere(self, run: Run) -> bool:
        """Its journal names nothing, and no process of the whole host has its mark."""
        if run.root or run.place.namespace or run.things_recorded or not self._sees_host_of(run):
            return False
        return self._has_been_quiet(run) and not self._living.carriers_of(run.id)

    def _sees_host_of(self, run: Run) -> bool:
        return self.here.sees_whole_host and run.place.host == self.here.host

    def has_better_claim(self, other: Run, own: Run) -> bool:
        """Whether the other run's claim on a thing wins over weak evidence for this one."""
        is_same_job = self.in_this_job(other) or (own.is_recorded and ci.same_job(other.ci, own.ci))
        return other.family != own.family and not is_same_job and self.state(other).may_be_alive

    def state_of_other_stage(self, run: Run, output: str | None) -> RunState | None:
        """Stages that run side by side can have one executor, and then count as one job.

        None unless the run may be such a stage's, and that stage may still be going.
        """
        opened, own_stage = run.opened, self._stage
        if not opened.step or (opened.stage and own_stage == ci.system_of(run.ci).last_stage):
            return None
        visibility, is_other_stage = self.visibility(run), opened.stage != own_stage
        if visibility is not Visibility.HERE:
            may_go_on = not visibility.over and not run.finished
            return RunState.UNSEEN if own_stage and is_other_stage and may_go_on else None
        if is_other_stage and self._living.show_at_work(run.ci, opened.stage):
            return RunState.RUNNING
        step = procfs.living(opened.step)
        if not step or step.pid in procfs.own_lineage():
            return None
        # The cells of a matrix have the same stages. But two steps at a time are always side by side.
        is_other_cell = bool(own_stage) and programs.is_shell(procfs.argv(step))
        return RunState.RUNNING if is_other_stage or is_other_cell or opened.output != (output or "") else None

    def summary(self, run: Run, left: LeftBecause | None = None) -> RunSummary:
        pid = run.root.pid if run.root else None
        state = self.state(run)
        if state is RunState.ABANDONED and not self.in_this_job(run) and self.is_left_to_its_guard(run):
            state = RunState.RUNNING
        return RunSummary(run.id, state, run.place.host, run.ci, pid, left, users.name_of(run.uid))

    def absent_root(self, run: Run, *, found_inside: bool = False) -> Item:
        """For a root that no scan saw under its own PID. `found_inside` says that one saw some process of the run."""
        assert run.root
        outcome, detail = self._fate_of_absent(run.root, run, found_inside)
        return Item(
            kind=ItemKind.PROCESS,
            id=str(run.root.pid),
            outcome=outcome,
            evidence=run.evidence,
            run=run.id,
            host=run.place.host,
            name=text.title(run.opened.name),
            detail=detail,
        )

    def _fate_of_absent(self, root: Identity, run: Run, found_inside: bool) -> tuple[Outcome, str]:
        visibility = self.visibility(run)
        if visibility in (Visibility.HIDDEN, Visibility.PROBABLY_REPLACED, Visibility.NO_BOOT_ID) and found_inside:
            visibility = Visibility.INSIDE
        if visibility is Visibility.HERE:
            return _fate_of_local(root)
        if visibility.over:
            return Outcome.GONE, visibility.value
        if visibility is Visibility.PROBABLY_REPLACED:
            return Outcome.GONE, Visibility.REPLACED.value
        if visibility is Visibility.INSIDE and run.opened.marked:
            return Outcome.GONE, f"{visibility.value}, and was looked for by its mark"
        if run.processes_gone:
            return Outcome.GONE, f"confirmed on {run.place.host}"
        is_in_container = visibility in (Visibility.HIDDEN, Visibility.INSIDE) and not run.place.sees_whole_host
        where = "inside that container" if is_in_container else f"on {run.place.host}"
        return Outcome.UNKNOWN, f"not checked: {visibility.value}. Reap {where}"

    def unplaced(self, run: Run) -> Problem | None:
        """For a run without a root, of which no process was found. Its journal may not say where to look."""
        if not run.condition.has_lost_records or run.processes_gone:
            return None
        visibility = self.visibility(run)
        if visibility.in_view or visibility.over or (not run.place.namespace and self._sees_host_of(run)):
            return None
        detail = f"its journal has lost its start, and no process here has its mark. Reap on {run.place.host} itself"
        return Problem(short(run.id), f"{detail}, or delete the journal", run.id)


def _fate_of_local(root: Identity) -> tuple[Outcome, str]:
    now = procfs.process(root.pid)
    if now and now.identity != root:
        return Outcome.NOT_OURS, "the PID now belongs to a newer process"
    if now and not now.dead:
        return Outcome.NOT_OURS, "it is never signalled"
    return Outcome.GONE, ""


class LivingProcesses:
    """What they say of runs, where the ledger does not say enough. They are listed once, when that is first needed."""

    @cached_property
    def _by_run(self) -> dict[str, list[Process]]:
        """By the run in their mark. Those without one are under the empty ID."""
        return grouped(procfs.everyone(), lambda process: mark.read(process.pid)[1])

    @cached_property
    def start_ticks(self) -> frozenset[int]:
        """They are the same in every PID namespace, so they tell whether a container's process still lives."""
        return frozenset(process.start for processes in self._by_run.values() for process in processes)

    @cached_property
    def _jobs_outside_runs(self) -> set[tuple[CiJob | None, str]]:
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

    def show_at_work(self, job: CiJob | None, stage: str | None = None) -> bool:
        """Whether a process that belongs to no run has the variables of the job, or of one of its stages."""
        return any(
            ci.same_build(job, seen) and stage in (None, its_stage) for seen, its_stage in self._jobs_outside_runs
        )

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
        if root:
            shell = ci.job_shell(job, root.pid) if job else None
            found = known._replace(place=here, ci=job, marked=True, root=root.identity, name=root.name)
            return found._replace(shell=shell.identity) if shell else found
        # `marked` without a root says that the root was looked for, and is gone.
        if here.init_start and all(map(_shows_whole_run, carriers)):
            return known._replace(place=here, ci=job, marked=True)
        return known._replace(ci=job, marked=False)


def _lingers(process: Process, environ: Mapping[str, str]) -> bool:
    """It is meant to outlive its step, so it does not show that one is going. A running step may have opted out."""
    is_service = any(system.is_service(environ) for system in ci.SYSTEMS) and not _is_below_step_wrapper(process)
    return ci.is_step_wrapper(environ) or is_service or programs.is_listed_daemon(process)


def _is_below_step_wrapper(process: Process) -> bool:
    return any(ci.is_step_wrapper(procfs.environ(ancestor)) for ancestor in procfs.ancestors(process.pid))


def _shows_whole_run(carrier: Process) -> bool:
    """Not when the run reaches into another PID namespace, where its root may have another PID or be out of sight."""
    namespace = procfs.link(f"/proc/{carrier.pid}/ns/pid")
    return carrier.pid != 1 and namespace in ("", procfs.link("/proc/self/ns/pid"))
