"""Notes where a run's processes and Slurm jobs are, before a reap's first signal destroys that evidence.

It is one look by the kinds, all at once. Like any look it ends nothing, and a failure only leaves a gap.
"""

from collections.abc import Sequence

from jobtrack import ci
from jobtrack.base import thread
from jobtrack.base.clock import Deadline
from jobtrack.base.log import never_raising
from jobtrack.base.settings import Options
from jobtrack.ledger.run import Run
from jobtrack.linux import procfs
from jobtrack.reap import build_report
from jobtrack.reap.choose import Choice
from jobtrack.reap.interface import FromAbove, Locating, Request, Scene
from jobtrack.reap.lane import plan
from jobtrack.results import ItemKind, RunEnd, Whereabouts
from jobtrack.rules.selection import CHOSEN, Policy
from jobtrack.table import KINDS, ROWS

_SHARE_OF_GRACE, _LONGEST_DELAY = 0.25, 3.0
# The most that `status --stacks` and a visit may take. A reap goes on sooner, and takes a late answer if one comes.
LONGEST_LOOK = 10.0
_LOCATED = (ItemKind.PROCESS, ItemKind.HOST, ItemKind.JOB)


def before_ending(
    choice: Choice, options: Options, policy: Policy, from_above: FromAbove | None = None
) -> list[Whereabouts]:
    if options.dry_run or options.no_stacks:
        return []
    cut_short = {
        run.key for run in choice.ledger.with_nested(run for run in choice.taken if _is_cut_short(run, choice))
    }
    seconds = min(min(options.grace, options.deadline) * _SHARE_OF_GRACE, _LONGEST_DELAY)
    runs = [run for run in choice.taken if run.key in cut_short and not run.finished]
    return locate(choice._replace(taken=runs), options, policy, seconds, from_above) if runs and seconds else []


def for_status(choice: Choice, options: Options, seconds: float) -> list[Whereabouts]:
    visible = [run for run in choice.taken if choice.view.speaks_for(run) or not ci.is_in_ci()]
    return locate(choice._replace(taken=visible), options, CHOSEN, seconds)


def _is_cut_short(run: Run, choice: Choice) -> bool:
    """It also is if a test never finished, as after pytest-timeout, or if this reap ends it while it is going."""
    ending = build_report.ending_of(run, choice.taken, choice.ledger)
    if ending in (RunEnd.CANCELLED, RunEnd.TIMED_OUT, RunEnd.KILLED) or run.running_tests:
        return True
    is_going = choice.view.root_lives(run) and run.root is not None and run.root.pid not in procfs.own_lineage()
    return is_going and run.is_recorded and ending is RunEnd.UNKNOWN


def locate(
    choice: Choice, options: Options, policy: Policy, seconds: float, from_above: FromAbove | None = None
) -> list[Whereabouts]:
    """The list may still grow, when a host answers late. Of two entries for one thing, the later says more."""
    found: list[Whereabouts] = []
    limit, view = Deadline(seconds), choice.view
    # The kinds need a moment to stop what they have started.
    locating = Locating(seconds, Deadline(seconds * 0.9), found.extend, from_above)

    def look(name: str) -> None:
        row = ROWS[name]
        deadline = locating.deadline if row.item_kind == ItemKind.JOB else Deadline(min(LONGEST_LOOK, options.deadline))
        request = Request(policy, options._replace(dry_run=True), view, deadline, locating=locating)
        with never_raising("note where the run hangs"):
            plan(row, Scene(choice.taken, choice.ledger), request)

    rows = (row for row in KINDS if row.item_kind in _LOCATED and not (row.leaves_this_host and policy.this_host_only))
    concerned = [row.name for row in rows if any(row.concerns(run, view) for run in choice.taken)]
    thread.for_each(look, concerned, len(concerned), limit)
    return found


def latest(found: Sequence[Whereabouts]) -> tuple[Whereabouts, ...]:
    return tuple({(one.host, one.kind, one.id): one for one in list(found)}.values())
