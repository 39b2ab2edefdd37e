"""Adds to the report of `reap --port` or `reap --gpu` what still holds that port or GPU."""

from collections.abc import Sequence

from jobtrack.explain.holders import Answer, Holder, Standing, is_in_reach, standing_of
from jobtrack.explain.who import Resource
from jobtrack.ledger.journal import Directories
from jobtrack.linux import callers, place
from jobtrack.results import UNSETTLED, Item, ItemKind, LeftBecause, Outcome, Problem, Report, RunState, RunSummary


def complete(
    resource: Resource,
    directories: Directories,
    before: Answer,
    taken: Sequence[Holder],
    undecided: Sequence[Holder],
    report: Report,
) -> Report:
    """A supervisor may have started a new holder at once, so the result rests on another look."""
    now = resource.holders(directories) if taken and not report.dry_run else before
    processes = (item for item in report.items if item.kind == ItemKind.PROCESS)
    told = {item.id for item in processes if item.outcome in UNSETTLED} | {holder.id for holder in undecided}
    left_runs = {holder.run for holder in undecided if holder.goes_with_run}
    staying = [holder for holder in now.holders if holder.id not in told and holder.run not in left_runs]
    if report.dry_run:
        staying = [holder for holder in staying if holder not in taken]
    items = [_still_holding(holder, resource) for holder in staying]
    items += [Problem(resource.name, problem).as_item() for problem in now.problems]
    runs = tuple(dict.fromkeys(map(_not_taken, undecided)))
    report = report.joined_with(Report(runs=runs, items=tuple(items)))
    if undecided:
        return report._replace(conclusion=f"Something still holds {resource.name}. To end that too, add --yes")
    return report if report.items or report.runs else report._replace(conclusion=resource.if_free)


def _still_holding(holder: Holder, resource: Resource) -> Item:
    standing = standing_of(holder)
    if standing is Standing.IDLE:
        outcome, detail = Outcome.UNTRACKED, "left: it has the card open, and holds no memory there"
    elif standing is Standing.NO_PROCESS:
        outcome, detail = Outcome.UNKNOWN, f"pid {holder.id}: {holder.detail}"
    elif not is_in_reach(holder):
        outcome, detail = Outcome.UNKNOWN, f"it is user {holder.user}'s: sudo jobtrack reap {resource.flag}"
    else:
        outcome, detail = Outcome.REMAINS, f"it holds {resource.name} now: jobtrack who {resource.flag}"
    return Item(
        kind=holder.kind,
        id=holder.gpus[0].gpu if standing is Standing.NO_PROCESS else holder.id,
        outcome=outcome,
        evidence=holder.evidence,
        command=holder.command,
        full_command=holder.full_command,
        detail=detail,
        gpus=holder.gpus,
        ports=holder.ports,
    )


def _not_taken(holder: Holder) -> RunSummary:
    if holder.owner and holder.goes_with_run:
        return holder.owner.summary._replace(left=LeftBecause.NEEDS_CHOICE)
    state, host = state_without_ledger(holder), place.hostname()
    return RunSummary(f"pid {holder.id}", state, host, holder.ci, int(holder.id), LeftBecause.NEEDS_CHOICE, holder.user)


def state_without_ledger(holder: Holder) -> RunState:
    """An orphan no longer shows whether its job goes on."""
    has_lost_its_job = holder.ci and not callers.job_shell(holder.ci, int(holder.id))
    return RunState.UNSEEN if has_lost_its_job else RunState.RUNNING
