"""What can be seen of a run from this process: whether its place is in sight, and whether it is over."""

import enum
import os

from jobtrack import ci
from jobtrack.ledger.run import Run
from jobtrack.processes import place, procfs
from jobtrack.processes.place import Sight
from jobtrack.report.model import RunSummary


class State(enum.Enum):
    RUNNING = "running"
    ABANDONED = "abandoned"
    FINISHED = "finished"
    UNSEEN = "unseen"

    @property
    def may_be_alive(self) -> bool:
        return self in (State.RUNNING, State.UNSEEN)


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

    def root_lives(self, run: Run) -> bool:
        return self.sight(run) is Sight.HERE and procfs.living(run.root) is not None

    def state(self, run: Run) -> State:
        sight = self.sight(run)
        if run.finished and not self.root_lives(run):
            return State.FINISHED
        if run.is_unidentified:
            return State.UNSEEN
        if not run.root and not run.ci:
            return State.ABANDONED
        if sight.over and run.place.boot:
            return State.ABANDONED
        # With neither a shell nor a root, nothing tells whether the CI job is still going.
        if sight is not Sight.HERE or not (witness := run.opened.shell or run.root):
            return State.UNSEEN
        return State.RUNNING if procfs.living(witness) else State.ABANDONED

    def summary(self, run: Run, left: str = "") -> RunSummary:
        return RunSummary(run.id, self.state(run).value, run.place.host, run.ci, run.root and run.root.pid, left)
