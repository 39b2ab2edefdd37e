"""What `who` says of one process or job, the ledgers that it rests on, and what a person can do about it."""

import functools
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jobtrack.base import settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import by_first
from jobtrack.base.settings import Options
from jobtrack.kinds.slurm import ids
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.state_dirs import FoundStateDirs, StateDir
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import users
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Identity
from jobtrack.reap.interface import Request, Scene
from jobtrack.report import logs, words
from jobtrack.results import CiJob, Evidence, Item, ItemKind, Outcome, Result, RunState, RunSummary
from jobtrack.rules import selection
from jobtrack.rules.selection import Selection

LOOK_TIMEOUT = 20.0
_MOST_COMMANDS = 10
# Beside a Slurm job's own state, "running" would be taken for that.
_STATES: dict[str, str] = {RunState.RUNNING: "live", RunState.UNSEEN: "may be live"}


class Owner(NamedTuple):
    """A run that a ledger knows."""

    summary: RunSummary
    uid: int
    # Where root has found it. None for the ledger at hand.
    state_dir: StateDir | None
    # What `rules/selection.py` says of reaping it for the sake of a port or a GPU.
    selection: Selection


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
    # A Slurm job's.
    directory: str = ""
    uid: int = -1
    process: Identity | None = None
    owner: Owner | None = None
    # It has a card open, as monitors and the driver's own daemons do, and the driver lists no memory for it.
    is_idle: bool = False

    @property
    def goes_with_run(self) -> bool:
        """A reap of its run would end it."""
        return self.item.outcome is Outcome.PLANNED

    @property
    def is_abandoned(self) -> bool:
        return self.owner is not None and self.goes_with_run and self.owner.selection is selection.TAKE

    @property
    def is_in_the_way(self) -> bool:
        """Else it takes no room on the card, or is only an entry in the driver's list."""
        return self.is_abandoned or not (self.is_idle or self.item.kind == ItemKind.GPU)

    @property
    def is_in_reach(self) -> bool:
        return os.geteuid() in (0, self.owner.uid if self.owner and self.goes_with_run else self.uid)

    def of_run(self, owner: Owner, found: Item) -> "Holder":
        """`found` is what a dry run says of it."""
        run = owner.summary
        detail = run.state if found.outcome is Outcome.PLANNED else found.detail
        item = self.item._replace(
            outcome=found.outcome, evidence=found.evidence, run=run.id, test=found.test, detail=detail
        )
        return self._replace(item=item, ci=run.ci, owner=owner)

    def with_outcome(self, outcome: Outcome, detail: str) -> "Holder":
        return self._replace(item=self.item._replace(outcome=outcome, detail=detail))

    def of_unknown_run(self, run: str, evidence: Evidence) -> "Holder":
        detail = _only_they_can_read(self.uid) or "no record of that run is found here"
        return self._replace(item=self.item._replace(evidence=evidence, run=run)).with_outcome(Outcome.UNKNOWN, detail)


def _only_they_can_read(uid: int) -> str:
    """Of a user's thing. Empty if this process is that user's or root's."""
    readers = f"{users.name_of(uid)} and root" if uid else "root"
    return "" if os.geteuid() in (0, uid) else f"only {readers} can read its records"


class HoldersFound(NamedTuple):
    holders: Sequence[Holder]
    # What could not be looked at.
    problems: Sequence[str] = ()

    @property
    def result(self) -> Result:
        if self.problems:
            return Result.UNKNOWN
        return Result.REMAINS if self.holders else Result.CLEAN


def rows_of(found: Sequence[Holder]) -> Iterator[list[str]]:
    return map(_cells_of, found, words.without_repeats(holder.item.test for holder in found))


def _cells_of(holder: Holder, test: str) -> list[str]:
    item = holder.item
    container = holder.container and f"in container {holder.container_name or holder.container[:12]}"
    job = (holder.ci.url or holder.ci.title) if holder.ci else ""
    cells = (
        item.id,
        "; ".join(filter(None, (words.gpus(item.gpus), *(f"port {port}" for port in item.ports)))),
        "" if holder.age is None else text.age(holder.age),
        holder.user,
        "orphaned" if holder.orphaned else "",
        text.columns(logs.shown_command(item.command, item.full_command), container),
        text.columns(
            _run_of(item),
            _STATES.get(item.detail, item.detail or "untracked"),
            holder.directory and f"in {holder.directory}",
            job,
            test and f"from {test}",
        ),
    )
    return [text.inert(cell) for cell in cells]


def lines_of(found: Sequence[Holder]) -> Iterator[list[str]]:
    """Those of each holder, in place of a table's row."""
    for holder, cells in zip(found, rows_of(found), strict=True):
        yield text.folded(f"{'job' if holder.item.kind == ItemKind.JOB else 'pid'} {text.columns(*cells)}")


def _run_of(item: Item) -> str:
    return item.run and text.columns(f"run {short(item.run)}", words.evidence(item.kind, item.evidence))


def next_steps(holders: Sequence[Holder], flag: str) -> list[tuple[str, str]]:
    """Commands with a remark each, the safest first. `flag` is the one that was asked with, such as "--port 80"."""
    to_end = [holder for holder in holders if holder.is_in_the_way]
    to_end = [holder for holder in to_end if not holder.process or holder.process.pid != 1]  # No reap takes PID 1.
    to_end.sort(
        key=lambda holder: (
            not holder.is_abandoned,
            holder.item.outcome is not Outcome.UNKNOWN,
            not holder.goes_with_run,
        )
    )
    remarks = by_first(_step(holder, flag) for holder in to_end)
    return [(command, its[0]) for command, its in remarks.items()][:_MOST_COMMANDS]


def _step(holder: Holder, flag: str) -> tuple[str, str]:
    item, sudo = holder.item, "" if holder.is_in_reach else "sudo "
    by_run = f"{sudo}jobtrack reap --run {short(item.run)}"
    if holder.is_abandoned:
        return by_run, "the run is abandoned"
    if item.kind == ItemKind.JOB and holder.goes_with_run:
        return by_run, "only if you are sure: the run may still be needed, and this does not ask"
    question = f"--job {shlex.quote(item.id)}" if item.kind == ItemKind.JOB else flag or item.id
    if item.outcome is Outcome.UNKNOWN and not holder.owner and sudo:
        return f"sudo jobtrack who {question}", "root can tell whose it is"
    if item.kind != ItemKind.JOB:
        return f"{sudo}jobtrack reap {flag or f'--pid {item.id}'}", "asks first"
    if item.outcome is Outcome.UNKNOWN:
        return f"scontrol show job {ids.number_in(item.id)}", "it shows where the job came from"
    is_spared = item.outcome is Outcome.SPARED
    why = "a run has spared it" if is_spared else "it may be spared, or recorded on another runner or in another home"
    return f"{sudo}scancel {shlex.quote(item.id)}", f"only if you are sure: {why}"


def state_dirs_for_root(only: Collection[int] | None = None) -> FoundStateDirs:
    """Nobody else can read those of other users."""
    return state_dirs.find(Deadline(LOOK_TIMEOUT), only=only) if os.geteuid() == 0 else FoundStateDirs([], [])


class Ledgers:
    """The one at hand, and for root those of some users. Of two that know a run, the later one counts."""

    def __init__(self, uids: Collection[int], directories: Directories) -> None:
        self.view = Viewpoint()
        at_hand = Ledger.read(directories, Deadline(LOOK_TIMEOUT))
        search = state_dirs_for_root(only=set(uids))
        others = (one for one in search.state_dirs if one.user.uid or one.path != os.path.realpath(directories.state))
        self._of_users = {one.read(Deadline(LOOK_TIMEOUT)): one for one in others}
        self._unsearched = search.problems
        self.scenes = [Scene(list(ledger.runs.values()), ledger) for ledger in (at_hand, *self._of_users)]
        self.owner = functools.cache(self._owner)  # A run may have many holders, and this goes through all runs.

    def request(self) -> Request:
        options = Options(dry_run=True, shared_daemons=settings.shared_daemons())
        return Request(selection.CHOSEN, options, self.view, Deadline(LOOK_TIMEOUT))

    def _owner(self, run: Run) -> Owner:
        ledger = next(scene.ledger for scene in self.scenes[::-1] if run.key in scene.ledger.runs)
        summary = ledger.lives.summary(run)
        is_observed = any(outer.opened.observed for outer in ledger.lineage(run))
        its_selection = selection.for_holder(summary.life, is_observed=is_observed)
        return Owner(summary, run.uid, self._of_users.get(ledger), its_selection)

    def why_unread(self, uid: int) -> str:
        """Why a record of this user's may have been missed. Empty if all was read."""
        of_others = {ledger for ledger, place in self._of_users.items() if place.user.uid != uid}
        unread = (one for scene in self.scenes if scene.ledger not in of_others for one in scene.ledger.problems)
        return _only_they_can_read(uid) or next((f"{one.id} {one.detail}" for one in (*self._unsearched, *unread)), "")
