"""What `who` says of one process or job, the ledgers that it rests on, and what a person can do about it."""

import enum
import functools
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.base.settings import Options
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import users
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Identity
from jobtrack.reap.interface import Request, Scene
from jobtrack.results import CiJob, Evidence, Item, ItemKind, Outcome, Result, RunSummary
from jobtrack.rules import selection

LOOK_TIMEOUT = 20.0
_MOST_COMMANDS = 10


class Owner(NamedTuple):
    """A run that a ledger knows."""

    summary: RunSummary
    uid: int
    # Where root has found it. None for the ledger at hand.
    state_dir: StateDir | None
    # Nobody has a use for its things any more.
    is_abandoned: bool


class Holder(NamedTuple):
    """A process or a job, with what `who` says of it beyond a report's line."""

    item: Item
    user: str = ""
    age: float | None = None
    orphaned: bool | None = None
    ci: CiJob | None = None
    # The ID and the name of the container that it runs in.
    container: str = ""
    container_name: str = ""
    uid: int = -1
    process: Identity | None = None
    owner: Owner | None = None
    # A reap of that run would end it.
    goes_with_run: bool = False
    # It has a card open, as monitors and the driver's own daemons do, and the driver lists no memory for it.
    is_idle: bool = False

    def of_run(self, owner: Owner, found: Item, why_left: str) -> "Holder":
        """`found` is what a dry run says of it. `why_left` is empty if a reap of the run would end it."""
        run = owner.summary
        item = self.item._replace(
            outcome=found.outcome, evidence=found.evidence, run=run.id, test=found.test, detail=why_left or run.state
        )
        return self._replace(item=item, ci=run.ci, owner=owner, goes_with_run=not why_left)

    def of_unknown_run(self, run: str, evidence: Evidence) -> "Holder":
        return self._replace(
            item=self.item._replace(outcome=Outcome.UNKNOWN, evidence=evidence, run=run, detail="no ledger in reach")
        )


class HoldersFound(NamedTuple):
    holders: Sequence[Holder]
    # What could not be looked at.
    problems: Sequence[str] = ()

    @property
    def result(self) -> Result:
        if self.problems:
            return Result.UNKNOWN
        return Result.REMAINS if self.holders else Result.CLEAN


class HolderState(enum.Enum):
    """Decides how a holder can be ended. The first is the safest to end."""

    ABANDONED_RUN = enum.auto()
    LIVE_RUN = enum.auto()
    # No run's reap would end it.
    LONE = enum.auto()
    # It takes no room on the card.
    IDLE = enum.auto()
    # It is an entry in the driver's list, and no process.
    NO_PROCESS = enum.auto()


def state_of(holder: Holder) -> HolderState:
    if holder.item.kind == ItemKind.GPU:
        return HolderState.NO_PROCESS
    if holder.owner and holder.goes_with_run and holder.owner.is_abandoned:
        return HolderState.ABANDONED_RUN
    if holder.is_idle:
        return HolderState.IDLE
    return HolderState.LIVE_RUN if holder.goes_with_run else HolderState.LONE


def is_in_reach(holder: Holder) -> bool:
    uid = holder.owner.uid if holder.owner and holder.goes_with_run else holder.uid
    return os.geteuid() in (0, uid)


class Step(NamedTuple):
    command: str
    remark: str


def next_steps(holders: Sequence[Holder], flag: str = "") -> list[Step]:
    """The safest first. `flag` is the one that was asked with, such as "--port 80". `reap` has it too."""
    to_end = [holder for holder in holders if state_of(holder) not in (HolderState.NO_PROCESS, HolderState.IDLE)]
    to_end = [holder for holder in to_end if not holder.process or holder.process.pid != 1]  # No reap takes PID 1.
    to_end.sort(key=lambda holder: state_of(holder).value)
    by_command = grouped((_step(holder, flag) for holder in to_end), lambda step: step.command)
    return [steps[0] for steps in by_command.values()][:_MOST_COMMANDS]


def _step(holder: Holder, flag: str) -> Step:
    item, state = holder.item, state_of(holder)
    sudo = "" if is_in_reach(holder) else "sudo "
    by_run = f"{sudo}jobtrack reap --run {short(item.run)}"
    if state is HolderState.ABANDONED_RUN:
        return Step(by_run, "the run is abandoned")
    if item.kind == ItemKind.JOB and state is HolderState.LIVE_RUN:
        return Step(by_run, "only if you are sure: the run is not seen to be over, and this does not ask")
    if item.kind == ItemKind.JOB:
        return Step(f"{sudo}scancel {item.id}", "only if you are sure: no reap will cancel it")
    if sudo and item.run and not holder.owner:
        return Step(f"sudo jobtrack who {flag or item.id}", "only root can read that user's ledger")
    remark = "asks first: the run is not seen to be over" if state is HolderState.LIVE_RUN else "asks first"
    return Step(f"{sudo}jobtrack reap {flag or f'--pid {item.id}'}", remark)


class Ledgers:
    """Those in which `who` looks for some users' runs. Of two that know a run, the later one counts."""

    def __init__(self, uids: Collection[int], directories: Directories) -> None:
        self.view = Viewpoint()
        at_hand = Ledger.read(directories, Deadline(LOOK_TIMEOUT))
        self._of_users = _read_as_their_users(uids, directories) if self.view.uid == 0 else {}
        readable = _readable(set(uids) - {self.view.uid}) if self.view.uid != 0 else []
        self.scenes = [Scene(list(ledger.runs.values()), ledger) for ledger in (*readable, at_hand, *self._of_users)]
        self.owner = functools.cache(self._owner)  # A run may have many holders, and this goes through all runs.

    def request(self) -> Request:
        options = Options(dry_run=True, shared_daemons=settings.shared_daemons())
        return Request(selection.CHOSEN, options, self.view, Deadline(LOOK_TIMEOUT))

    def _owner(self, run: Run) -> Owner:
        ledger = next(scene.ledger for scene in self.scenes[::-1] if run.key in scene.ledger.runs)
        summary = ledger.lives.summary(run)
        is_observed = any(outer.opened.observed for outer in ledger.lineage(run))
        is_abandoned = selection.for_holder(summary.life, is_observed=is_observed) is selection.TAKE
        return Owner(summary, run.uid, self._of_users.get(ledger), is_abandoned)


def _read_as_their_users(uids: Collection[int], directories: Directories) -> dict[Ledger, StateDir]:
    found = state_dirs.find(Deadline(LOOK_TIMEOUT), only=set(uids)).state_dirs
    others = (one for one in found if one.user.uid or one.path != os.path.realpath(directories.state))
    return {one.read(Deadline(LOOK_TIMEOUT)): one for one in others}


def _readable(uids: Collection[int]) -> list[Ledger]:
    homes = filter(None, (users.with_id(uid).home for uid in sorted(uids)))
    return [Ledger.read(Directories(None, settings.state_dir_under(home)), Deadline(LOOK_TIMEOUT)) for home in homes]
