"""What can be seen of a run from this process: whether its place is in sight, and whether it is over."""

import enum
import os

from jobtrack.base import ci, text
from jobtrack.ledger.run import Run
from jobtrack.linux import place, procfs
from jobtrack.linux.place import Sight
from jobtrack.linux.procfs import Identity
from jobtrack.results import Item, ItemKind, LeftBecause, Outcome, RunSummary


class RunState(enum.Enum):
    RUNNING = "running"
    ABANDONED = "abandoned"
    FINISHED = "finished"
    UNSEEN = "unseen"

    @property
    def may_be_alive(self) -> bool:
        return self in (RunState.RUNNING, RunState.UNSEEN)


class Viewpoint:
    def __init__(self) -> None:
        self.here = place.here()
        self.ci = ci.job_of(os.environ)
        self.uid = os.geteuid()

    def in_this_job(self, run: Run) -> bool:
        return ci.same_job(run.ci, self.ci)

    def may_act_on(self, run: Run) -> bool:
        return self.uid in (0, run.uid)

    def sight(self, run: Run) -> Sight:
        return place.sight(run.place, self.here, same_ci_job=self.in_this_job(run))

    def needs_a_visit(self, run: Run) -> bool:
        """Its processes cannot be seen from here, but a step in the Slurm job that it ran in may reach them."""
        ran_in_a_job = bool(run.root and run.opened.slurm_job)
        return ran_in_a_job and self.sight(run) in (Sight.REMOTE, Sight.HIDDEN)

    def root_lives(self, run: Run) -> bool:
        return self.sight(run) is Sight.HERE and procfs.living(run.root) is not None

    def state(self, run: Run) -> RunState:
        sight = self.sight(run)
        if run.finished and not self.root_lives(run):
            return RunState.FINISHED
        if run.is_unidentified:
            return RunState.UNSEEN
        if not run.root and not run.ci:
            return RunState.ABANDONED
        if sight.over and run.place.boot:
            return RunState.ABANDONED
        # With neither a shell nor a root, nothing tells whether the CI job is still going.
        witness = run.opened.shell or run.root
        if sight is not Sight.HERE or not witness:
            return RunState.UNSEEN
        return RunState.RUNNING if procfs.living(witness) else RunState.ABANDONED

    def summary(self, run: Run, left: LeftBecause | None = None) -> RunSummary:
        pid = run.root.pid if run.root else None
        return RunSummary(run.id, self.state(run).value, run.place.host, run.ci, pid, left)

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
            name=text.masked(run.opened.name),
            detail=detail,
        )

    def _fate_of_absent(self, root: Identity, run: Run, found_inside: bool) -> tuple[Outcome, str]:
        sight = self.sight(run)
        if sight is Sight.HIDDEN and found_inside:
            sight = Sight.INSIDE
        if sight is Sight.HERE:
            return _fate_of_local(root)
        if sight.over:
            return Outcome.GONE, sight.value
        if sight is Sight.INSIDE and run.opened.marked:
            return Outcome.GONE, f"{sight.value}, and was looked for by its mark"
        if run.processes_gone:
            return Outcome.GONE, f"confirmed on {run.place.host}"
        where = f"on {run.place.host}" if sight is Sight.REMOTE else "inside that container"
        return Outcome.UNKNOWN, f"not checked: {sight.value}. Reap {where}"


def _fate_of_local(root: Identity) -> tuple[Outcome, str]:
    now = procfs.process(root.pid)
    if now and now.identity != root:
        return Outcome.NOT_OURS, "the PID now belongs to a newer process"
    if now and not now.dead:
        return Outcome.NOT_OURS, "it is never signalled"
    return Outcome.GONE, ""
