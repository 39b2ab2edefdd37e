"""Gathers what `rules/liveness.py` needs to know of the runs of one ledger. Every command gets its answers here."""

from functools import cache, cached_property
from typing import TYPE_CHECKING

from jobtrack import ci
from jobtrack.base import clock
from jobtrack.base.groups import grouped
from jobtrack.ledger.living import LivingProcesses
from jobtrack.ledger.run import Run
from jobtrack.linux import procfs, programs, users
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity
from jobtrack.results import LeftBecause, Life, RunSummary
from jobtrack.rules import liveness
from jobtrack.rules.liveness import Sightings, Stage

if TYPE_CHECKING:
    from jobtrack.ledger.reader import Ledger


class Lives:
    """The answer for a run is found once."""

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self._view = ledger.view
        self._living = ledger.living
        self.of = cache(self._life_of)

    def summary(self, run: Run, left: LeftBecause | None = None) -> RunSummary:
        pid = run.root.pid if run.root else None
        summary = RunSummary(run.id, self.of(run), run.place.host, run.ci, pid, left, users.name_of(run.uid))
        return summary._replace(is_finished=self.is_finished(run))

    def is_finished(self, run: Run) -> bool:
        return run.finished and not self._view.root_lives(run)

    def is_own(self, run: Run) -> bool:
        return self._view.in_this_job(run) and not self.of_other_stage(run)

    def is_protected(self, run: Run) -> bool:
        """For a run that this reap has not taken."""
        return not self.is_finished(run) and liveness.is_protected(self.of(run), is_own_job=self.is_own(run))

    def is_live_neighbour(self, other: Run, own: Run) -> bool:
        """The runs of one family, or of one CI job, do not compete."""
        is_same_job = self._view.in_this_job(other) or (own.is_recorded and ci.same_job(other.ci, own.ci))
        return other.family != own.family and not is_same_job and self.is_protected(other)

    def has_guard(self, run: Run) -> bool:
        """A hook's guard waits for the rest of the job. Any other reaps at once."""
        hooked = (outer for outer in self._ledger.lineage(run) if outer.opened.hooked)
        here = (outer for outer in hooked if self._view.visibility(outer) is Visibility.HERE)
        return any(procfs.living(guard) for outer in here for guard in outer.guards)

    def _life_of(self, run: Run) -> Life:
        seen = self._at_a_glance(run)
        if liveness.liveness(seen) is Life.RUNNING or run.is_unidentified:
            return liveness.liveness(seen)
        guard_waits = self.has_guard(run)
        return liveness.liveness(
            seen._replace(
                guard_waits=guard_waits,
                job_is_at_work=not guard_waits and self.job_is_at_work(run),
                outer_lives=self._outer_lives(run),
                place_is_over=self._view.visibility(run).over,
                has_only_records=run.has_no_root and not run.ci,
                would_show=self._would_show(run),
                is_quiet=self._is_quiet(run),
            )
        )

    def _at_a_glance(self, run: Run) -> Sightings:
        """The rest takes a look at all processes."""
        return Sightings(
            shell_lives=self._lives(run.opened.shell, run),
            root_lives=self._lives(run.root, run),
            has_stages=bool(ci.system_of(run.ci).stage),
        )

    def _lives(self, process: Identity | None, run: Run) -> bool | None:
        visibility = self._view.visibility(run)
        if not process or not visibility.in_view:
            return None
        if visibility is Visibility.HERE:
            return procfs.living(process) is not None
        return process.start in self._living.start_ticks or not self._view.here.init_start  # hidepid may hide it.

    def _outer_lives(self, run: Run) -> frozenset[Life]:
        """Only older ones count, so that no two journals can each name the other."""
        around = (outer for outer in self._ledger.lineage(run) if outer.opened.time < run.opened.time)
        lives = {outer: self.of(outer) for outer in around if not self.is_finished(outer)}
        given_up = {outer for outer in lives if lives[outer] is Life.UNKNOWN and self._view.has_timed_out(outer)}
        return frozenset(lives[outer] for outer in lives.keys() - given_up)

    def _is_quiet(self, run: Run) -> bool:
        return run.last_record <= clock.now() - self._view.older_than

    def _would_show(self, run: Run) -> bool:
        if self._view.visibility(run).in_view:
            # Without a root, `marked` says that it was looked for. One that is postponed has had its reap.
            return bool(ci.system_of(run.ci).stage) or run.opened.marked or run.is_postponed
        is_blank = not (run.root or run.place.namespace or run.things_recorded)
        return is_blank and self._view.sees_host_of(run) and not self._living.carriers_of(run.id)

    def job_is_at_work(self, run: Run) -> bool:
        system, shell, is_in_view = ci.system_of(run.ci), run.opened.shell, self._view.visibility(run).in_view
        if not run.ci or (shell and is_in_view and not system.after_script):  # That process spans all of its steps.
            return False
        if ci.same_build(run.ci, self._view.ci) or self._has_running_mate(run):
            return True
        if not is_in_view:
            return False
        return _shows_work(self._living, run) or self._may_go_on(run)

    def _has_running_mate(self, run: Run) -> bool:
        """Without a shell of its own, a mate may be only what the job has left."""
        mates = (other for other in self._running.get(run.ci and run.ci.key, ()) if ci.same_job(other.ci, run.ci))
        return any(mate.opened.shell or not (run.opened.shell or mate.opened.parent) for mate in mates)

    @cached_property
    def _running(self) -> dict[object, list[Run]]:
        of_jobs = (run for run in self._ledger.runs.values() if run.ci)
        running = (run for run in of_jobs if liveness.liveness(self._at_a_glance(run)) is Life.RUNNING)
        return grouped(running, lambda run: run.ci and run.ci.key)

    def _may_go_on(self, run: Run) -> bool:
        """The runner may be about to start the job's next shell, or that may not show yet whose it is."""
        script, shell = ci.system_of(run.ci).after_script, run.opened.shell
        if run.latest_reaps or self._view.has_timed_out(run):
            return False
        if not script or not shell:  # No sweep takes such a run before it is quiet.
            return self._is_quiet(run) and _shows_work(self._living.a_moment_later, run)
        if self._living.has(shell):  # It has ended only since the listing.
            return True
        later = self._living.a_moment_later
        nameless = (step for group, step in later.nameless_steps.items() if group not in self._living.groups_with_a_job)
        earliest = max(shell.start, procfs.now() - script.timeout({}) * procfs.TICKS)
        recorded = {other.opened.shell for other in self._ledger.runs.values() if ci.different_jobs(other.ci, run.ci)}
        may_be_its = (step.start >= earliest and step.identity not in recorded for step in nameless)
        return _shows_work(later, run) or any(may_be_its)

    def of_other_stage(self, run: Run) -> Life | None:
        """For a run of this job. Stages that run side by side can have one executor, and then count as one job."""
        opened, own_stage = run.opened, ci.stage_of(ci.own_environ())
        if not opened.step:
            return None
        visibility = self._view.visibility(run)
        step = procfs.living(opened.step) if visibility is Visibility.HERE else None
        stages_at_work = {ci.stage_of(procfs.environ(process)) for process in self._living.at_work_for(run.ci)}
        of_this_job = (other.opened for other in self._ledger.runs.values() if self._view.in_this_job(other))
        own_output = self._ledger.directories.output or ""
        return liveness.of_other_stage(
            Stage(
                has_other_name=opened.stage != own_stage,
                has_other_directory=opened.output != own_output,
                is_over=visibility.over or run.finished,
                is_in_sight=visibility is Visibility.HERE,
                step_goes_on=step is not None and step.pid not in procfs.own_lineage(),
                step_is_a_shell=step is not None and programs.is_shell(procfs.argv(step)),
                other_is_at_work=bool(stages_at_work - {own_stage}),
                reap_has_stage=bool(own_stage),
                reap_is_last=bool(opened.stage) and own_stage == ci.system_of(run.ci).last_stage,
                reaps_stage_has_run=any(one.stage == own_stage and one.output == own_output for one in of_this_job),
            )
        )


def _shows_work(living: LivingProcesses, run: Run) -> bool:
    assert run.ci
    lacks_its_shell = ci.system_of(run.ci).spanning_process and not run.opened.shell
    return living.shows_at_work(run.ci) or bool(lacks_its_shell and living.has_a_step_of(run.ci))
