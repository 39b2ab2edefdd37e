"""The end of a reap: writes its outcome down, and drops the runs that are clean from the state directory."""

from collections.abc import Sequence

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped, Spared
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.reap.choose import UNATTENDED
from jobtrack.results import LEFT_BEHIND, UNSETTLED, Item, Kind, Outcome, Report, short

_MOST_ITEMS_KEPT = 2000


def close(
    report: Report,
    runs: Sequence[Run],
    ledger: Ledger,
    view: Viewpoint,
    deadline: Deadline,
    *,
    by: str,
    this_host_only: bool,
) -> None:
    items: dict[str, list[Item]] = {run.id: [] for run in runs}
    for item in report.items:
        # A torn line has been reported now, and no later reap could make more of it.
        if item.evidence != "ledger" or item.id == short(item.run):
            items.get(item.run, []).append(item)
    entries = [
        (run, _verdict(run, items[run.id], by, root_lives=view.root_lives(run), jobs_skipped=this_host_only))
        for run in runs
    ]
    shown = {earlier.run for earlier in report.earlier if by == "reap"}
    news = [(run, reaped) for run, reaped in entries if not run.finished or reaped.items or run.id in shown]
    in_output = updates.add_to_output(ledger, news, deadline)
    # A guard's report is kept until someone has seen it.
    done = {run.id for run, one in entries if one.clean and (run.id in in_output or by != "guard" or not one.items)}
    updates.add_to_state(ledger, [entry for entry in news if entry[0].id not in done], deadline)
    staying = {item.run for item in report.items if item.outcome in (Outcome.SPARED, Outcome.UNTRACKED)}
    families = {run.family for run in runs if run.id in staying or run.all(Spared)}
    updates.retire(ledger, done, deadline, outlived={run.id for run in runs if run.family in families})


def _verdict(run: Run, items: Sequence[Item], by: str, *, root_lives: bool, jobs_skipped: bool) -> Reaped:
    unsettled = {item.kind for item in items if item.outcome in UNSETTLED}
    processes_gone = not (unsettled - {Kind.JOB} or root_lives or run.has_newer_lines)
    clean = processes_gone and not unsettled and not (jobs_skipped and run.submissions)
    unfreed = tuple(sorted({pid for item in items for pid in item.pids}))
    verdict = Reaped(clock.now(), by, processes_gone, clean, run.submissions, unfreed=unfreed)
    if by not in (*UNATTENDED, "visit"):
        return verdict
    notable = [item for item in items if item.outcome in (*LEFT_BEHIND, Outcome.UNKNOWN, Outcome.UNTRACKED)]
    notable.sort(key=lambda item: item.outcome not in UNSETTLED)
    # Without their command lines: no masking is good enough for a public artifact.
    return verdict._replace(items=tuple(item._replace(command="") for item in notable[:_MOST_ITEMS_KEPT]))
