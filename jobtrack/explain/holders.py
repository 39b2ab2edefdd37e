"""What `who` says of one process or job, and what a person can do about it."""

import enum
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import users
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Identity
from jobtrack.reap.interface import Request, Scene
from jobtrack.results import Caller, CiJob, Evidence, GpuUse, Item, ItemKind, Outcome, Result, RunState, RunSummary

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
    id: str
    outcome: Outcome
    evidence: Evidence
    kind: ItemKind = ItemKind.PROCESS
    command: str = ""
    full_command: str = ""
    user: str = ""
    age: float | None = None
    orphaned: bool | None = None
    gpus: tuple[GpuUse, ...] = ()
    ports: tuple[int, ...] = ()
    run: str = ""
    ci: CiJob | None = None
    test: str = ""
    detail: str = ""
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

    def of_run(self, owner: Owner, item: Item, why_left: str) -> "Holder":
        """`item` is what a dry run says of it. `why_left` is empty if a reap of the run would end it."""
        return self._replace(
            outcome=item.outcome,
            evidence=Evidence(item.evidence),
            run=owner.summary.id,
            ci=owner.summary.ci,
            test=item.test,
            detail=why_left or owner.summary.state,
            owner=owner,
            goes_with_run=not why_left,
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


def owner_of(run: Run, ledger: Ledger, state_dir: StateDir | None, view: Viewpoint) -> Owner:
    summary = view.summary(run)
    if _is_still_needed(run, ledger, view):
        summary = summary._replace(state=RunState.RUNNING)
    is_observed = any(outer.opened.observed for outer in ledger.lineage(run))
    return Owner(summary, run.uid, state_dir, not summary.state.may_be_alive and not is_observed)


def _is_still_needed(run: Run, ledger: Ledger, view: Viewpoint) -> bool:
    """By the run around it, or by the rest of its CI job."""
    of_its_job = (other for other in ledger.runs.values() if ci.same_job(other.ci, run.ci))
    if any(view.state(other) is RunState.RUNNING for other in (*ledger.lineage(run), *of_its_job)):
        return True
    return view.is_in_after_script(run) or any(map(view.is_left_to_its_guard, ledger.lineage(run)))


def state_of(holder: Holder) -> HolderState:
    if holder.kind is ItemKind.GPU:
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
    steps = (_step(holder, flag) for holder in to_end)
    first_of_each: dict[str, Step] = {}
    for step in steps:
        first_of_each.setdefault(step.command, step)
    return list(first_of_each.values())[:_MOST_COMMANDS]


def _step(holder: Holder, flag: str) -> Step:
    standing, sudo = state_of(holder), "" if is_in_reach(holder) else "sudo "
    by_run = f"{sudo}jobtrack reap --run {short(holder.run)}"
    if standing is HolderState.ABANDONED_RUN:
        return Step(by_run, "the run is abandoned")
    if holder.kind is ItemKind.JOB and standing is HolderState.LIVE_RUN:
        return Step(by_run, "only if you are sure: the run is not seen to be over, and this does not ask")
    if holder.kind is ItemKind.JOB:
        return Step(f"{sudo}scancel {holder.id}", "only if you are sure: no reap will cancel it")
    if sudo and holder.run and not holder.owner:
        return Step(f"sudo jobtrack who {flag or holder.id}", "only root can read that user's ledger")
    command = f"{sudo}jobtrack reap {flag or f'--pid {holder.id}'}"
    if standing is HolderState.LIVE_RUN:
        return Step(command, "asks first: the run is not seen to be over")
    return Step(command, "asks first")


# The ledgers in which `who` looks for some users' runs.

LOOK_TIMEOUT = 20.0


class _Source(NamedTuple):
    scene: Scene
    state_dir: StateDir | None = None


class Ledgers:
    def __init__(self, uids: Collection[int], directories: Directories) -> None:
        self.view = Viewpoint()
        at_hand = _source(Ledger.read(directories, Deadline(LOOK_TIMEOUT)))
        # Of two that know a run, the later one counts.
        if self.view.uid == 0:
            self._sources = [at_hand, *_read_as_their_users(uids, directories)]
        else:
            self._sources = [*_readable(set(uids) - {self.view.uid}), at_hand]
        self._owners: dict[Run, Owner] = {}

    @property
    def scenes(self) -> list[Scene]:
        return [source.scene for source in self._sources]

    def request(self) -> Request:
        options = Options(dry_run=True, shared_daemons=settings.shared_daemons())
        return Request(Caller.REAP, options, self.view, Deadline(LOOK_TIMEOUT))

    def owner(self, run: Run) -> Owner:
        if run not in self._owners:
            source = next(source for source in self._sources[::-1] if run.key in source.scene.ledger.runs)
            self._owners[run] = owner_of(run, source.scene.ledger, source.state_dir, self.view)
        return self._owners[run]


def _source(ledger: Ledger, state_dir: StateDir | None = None) -> _Source:
    return _Source(Scene(list(ledger.runs.values()), ledger), state_dir)


def _read_as_their_users(uids: Collection[int], directories: Directories) -> list[_Source]:
    found = state_dirs.find(Deadline(LOOK_TIMEOUT), only=set(uids)).state_dirs
    others = (one for one in found if one.user.uid or one.path != os.path.realpath(directories.state))
    return [_source(one.read(Deadline(LOOK_TIMEOUT)), one) for one in others]


def _readable(uids: Collection[int]) -> list[_Source]:
    homes = filter(None, (users.with_id(uid).home for uid in sorted(uids)))
    places = (Directories(None, settings.state_dir_under(home)) for home in homes)
    return [_source(Ledger.read(place, Deadline(LOOK_TIMEOUT))) for place in places]
