"""Which runs a sweep takes, and why it passes over the others."""

from functools import cached_property
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import clock
from jobtrack.base.settings import Options
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.reap import choose
from jobtrack.reap.choose import Choice
from jobtrack.results import Caller, ItemKind, LeftBecause, RunState
from jobtrack.table import LOGIN


class Reach(NamedTuple):
    """How far a sweep goes."""

    older_than: float
    include_recent: bool = False
    by_hand_too: bool = False
    # It leaves a run that a sweep has failed at within `older_than`. Else every job would wait for one stuck worker.
    backs_off: bool = False


class SweepRules:
    def __init__(self, ledger: Ledger, options: Options, reach: Reach) -> None:
        self.ledger = ledger
        self.view = Viewpoint(older_than=reach.older_than)
        self.cutoff = clock.now() - reach.older_than
        self._reach = reach
        self._skew = options.clock_skew
        self._own = [run for run in ledger.runs.values() if run.uid == self.view.uid]
        self._states = {run.key: self.view.state(run) for run in self._own}
        self._reasons = {run: self._reason_to_leave(run) for run in self._own}

    def choice(self) -> Choice:
        choice = choose.exactly(self.ledger, self.view, self.left_because(None))
        taken = {run.key for run in choice.taken}
        unfinished = (run for run in self._own if run.key not in taken and not run.finished)
        left = [(run, reason) for run in unfinished if (reason := self._reasons[run])]
        return choice._replace(left=left).with_problems(self.ledger.problems_of_unidentified(self.view.uid))

    def left_because(self, reason: LeftBecause | None) -> list[Run]:
        return [run for run in self._own if self._reasons[run] is reason]

    def finished_elsewhere(self) -> list[Run]:
        return [run for run in self._own if self._is_elsewhere(run) and run.finished and run.last_record <= self.cutoff]

    def guarded_with_processes(self) -> list[Run]:
        """The runs that their guard is about to reap, and of which a process may still hold a GPU or a port."""
        guarded = (run for run in self.left_because(LeftBecause.GUARDED) if not run.opened.observed)
        return [run for run in guarded if run.opened.hooked and self._has_processes(run)]

    def to_observe(self) -> list[Run]:
        """Those whose guard was killed, and those that may have come to hold nothing. A job does not wait for Slurm."""
        observed = self.left_because(LeftBecause.OBSERVED)
        if not self._reach.backs_off:
            return observed
        return [
            run for run in observed if not run.was_observed or not (run.things_recorded or self._has_processes(run))
        ]

    def _has_processes(self, run: Run) -> bool:
        return any(self.ledger.living.carriers_of(inner.id) for inner in self.ledger.with_nested([run]))

    def _reason_to_leave(self, run: Run) -> LeftBecause | None:
        if self._reach.backs_off and self._has_just_failed_at(run):
            return LeftBecause.TOO_RECENT
        if self._states[run.key] is RunState.UNSEEN or self._is_elsewhere(run):
            return self._reason_to_leave_unseen(run)
        if self._may_go_on(run):
            return LeftBecause.STILL_GOING
        if any(map(self.view.is_left_to_its_guard, self.ledger.lineage(run))):
            return LeftBecause.GUARDED
        if self._is_recent(run) and not (self._reach.include_recent and self._job_has_ended(run)):
            return LeftBecause.TOO_RECENT
        if run.opened.observed:
            return LeftBecause.OBSERVED
        if not (run.ci or self._reach.by_hand_too or run.finished or run.is_postponed):
            return LeftBecause.RECORDED_BY_HAND
        return None

    def _reason_to_leave_unseen(self, run: Run) -> LeftBecause | None:
        """Its host may be gone for good. Once its job has timed out, any host can cancel its Slurm jobs."""
        if not _may_have_jobs_left(run) or not ci.system_of(run.ci).timeout_of:
            return LeftBecause.OTHER_HOST if self._is_elsewhere(run) else LeftBecause.UNSEEN
        if run.opened.observed:
            return LeftBecause.OBSERVED_UNSEEN
        if not run.opened.times_out:
            return LeftBecause.NO_TIMEOUT if self._is_elsewhere(run) else LeftBecause.UNSEEN
        if not self._has_timed_out(run):
            return LeftBecause.NOT_TIMED_OUT
        if self._may_go_on(run):
            return LeftBecause.STILL_GOING
        return LeftBecause.TOO_RECENT if self._is_recent(run) and not self._reach.include_recent else None

    def _has_just_failed_at(self, run: Run) -> bool:
        reaps = (reaped for inner in self.ledger.with_nested([run]) for reaped in inner.latest_reaps)
        failed = (reaped for reaped in reaps if not reaped.clean and not reaped.postponed)
        return any(reaped.by == Caller.SWEEP and reaped.time > self.cutoff for reaped in failed)

    def _is_elsewhere(self, run: Run) -> bool:
        return run.place.host != self.view.here.host

    def _has_timed_out(self, run: Run) -> bool:
        """A project can overwrite the variables. A run that began after the timeout shows that they were wrong."""
        return run.opened.time - self._skew < run.opened.times_out < clock.now() - self._skew

    def _is_recent(self, run: Run) -> bool:
        return any(inner.last_record > self.cutoff for inner in self.ledger.with_nested([run]))

    def _may_go_on(self, run: Run) -> bool:
        return any(map(self._may_be_alive, self.ledger.lineage(run))) or bool(run.ci and run.ci.key in self._jobs_going)

    def _may_be_alive(self, run: Run) -> bool:
        state = self._states[run.key]
        return state is RunState.RUNNING or (state is RunState.UNSEEN and not self._has_timed_out(run))

    @cached_property
    def _jobs_going(self) -> set[tuple[str, str, str]]:
        """The job of a finished run may still be going, and is yet to be shown what was ended."""
        running = [run for run in self._own if self.view.state_of_owner(run) is RunState.RUNNING]
        # What one of its Slurm jobs has recorded on this node goes on whether or not the CI job does.
        jobs = [run.ci for run in running if run.opened.shell or not self._has_timed_out(run)]
        return {job.key for job in (*jobs, self.view.ci) if job}

    def _job_has_ended(self, run: Run) -> bool:
        """Whether its CI job had one process from start to end, which is gone.

        Without such a process, as on Jenkins, a job that is between two steps looks the same as one that has ended.
        """
        is_over = self._states[run.key] is RunState.ABANDONED or (run.opened.hooked and run.finished)
        return bool(run.opened.shell and run.ci) and is_over and not self.view.is_in_after_script(run)


def _may_have_jobs_left(run: Run) -> bool:
    """Its processes stay unknown, so nothing else would keep every sweep from taking it again."""
    if run.finished:
        return False
    if any(not run.is_released(owns) for kind in (ItemKind.JOB, LOGIN) for owns in run.owned(kind)):
        return True
    all_seen_gone = (one.jobs_seen and not one.open_jobs and one.covers >= run.submissions for one in run.latest_reaps)
    return run.may_have_jobs and not any(all_seen_gone)
