"""What can be seen of a run from this process: whether its place is in sight, and what has become of its root."""

import os
from collections.abc import Collection
from functools import cached_property

from jobtrack import ci
from jobtrack.base import clock, settings, text
from jobtrack.ledger.run import Run
from jobtrack.linux import place, procfs
from jobtrack.linux.mark import short
from jobtrack.linux.place import Place, Visibility
from jobtrack.linux.procfs import Identity
from jobtrack.results import CiJob, Item, ItemKind, Outcome, unchecked


class Viewpoint:
    def __init__(
        self, *, older_than: float | None = None, own_runs: Collection[str] = (), job: CiJob | None = None
    ) -> None:
        """`own_runs` are those that this process has recorded itself, or was started to guard.

        `job` is for a guard, which is no longer below the processes that show its job.
        """
        self.here = place.here()
        self.ci = job or ci.own_job()
        self.uid = os.geteuid()
        self._booted = procfs.wall_time(0)
        self._older_than = older_than
        self._own_runs = own_runs

    @cached_property
    def older_than(self) -> float:
        return settings.OLDER_THAN.read() if self._older_than is None else self._older_than

    def has_timed_out(self, run: Run) -> bool:
        """A project can overwrite the variables. A run that began after the timeout shows that they were wrong."""
        skew = settings.CLOCK_SKEW.read()
        return run.opened.time - skew < run.opened.times_out < clock.now() - skew

    def in_this_job(self, run: Run) -> bool:
        return ci.same_job(run.ci, self.ci)

    def speaks_for(self, run: Run) -> bool:
        """Where no job is known, as under an unknown CI system, the output directory stands for the job."""
        is_own_directory = run.in_output and not run.ci and not self.ci
        return self.in_this_job(run) or run.id in self._own_runs or is_own_directory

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

    def sees_host_of(self, run: Run) -> bool:
        return self.here.sees_whole_host and run.place.host == self.here.host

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

    def unplaced(self, run: Run) -> Item | None:
        """For a run without a root, of which no process was found. Its journal may not say where to look."""
        if not run.condition.has_lost_records or run.processes_gone:
            return None
        visibility = self.visibility(run)
        if visibility.in_view or visibility.over or (not run.place.namespace and self.sees_host_of(run)):
            return None
        detail = f"its journal has lost its start, and no process here has its mark. Reap on {run.place.host} itself"
        return unchecked(short(run.id), f"{detail}, or delete the journal", run.id)


def _fate_of_local(root: Identity) -> tuple[Outcome, str]:
    now = procfs.process(root.pid)
    if now and now.identity != root:
        return Outcome.NOT_OURS, "the PID now belongs to a newer process"
    if now and not now.dead:
        return Outcome.NOT_OURS, "it is never signalled"
    return Outcome.GONE, ""
