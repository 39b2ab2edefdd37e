"""`reap --port` and `reap --gpu`. Holding either proves nothing, so only an abandoned run is taken without a yes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import click

from jobtrack.base import text
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.cli import questions
from jobtrack.cli.targets import Targets
from jobtrack.explain.holders import Answer, Holder, Standing, is_in_reach, standing_of
from jobtrack.explain.who import Resource
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import callers, place, procfs
from jobtrack.linux.mark import short
from jobtrack.reap import choose, unrecorded_runs
from jobtrack.report import words
from jobtrack.results import UNSETTLED, Item, ItemKind, LeftBecause, Outcome, Problem, Report, RunState, RunSummary


def of(port: int | None, gpu: int | None, directories: Directories, options: Options, *, yes: bool) -> Targets:
    resource = Resource(port, gpu)
    view, answer = Viewpoint(), resource.holders(directories)
    in_reach = [holder for holder in answer.holders if is_in_reach(holder)]
    taken = [holder for holder in in_reach if standing_of(holder) is Standing.ABANDONED_RUN]
    undecided = [holder for holder in in_reach if standing_of(holder) in (Standing.LIVE_RUN, Standing.LONE)]
    if undecided:
        questions.tell(described(undecided))
        may_ask = questions.can_ask() and not view.ci and not options.dry_run
        if yes or (may_ask and click.confirm("End these, each with its whole run or its tree?", err=True)):
            taken, undecided = [*taken, *undecided], []
    targets = _targets(taken, Ledger.read(directories, Deadline(options.deadline)), view)
    return targets._replace(complete=partial(_complete, resource, directories, answer, taken, undecided))


def described(holders: Sequence[Holder]) -> Iterator[str]:
    for holder in holders:
        held = (words.gpus(holder.gpus), *(f"port {port}" for port in holder.ports))
        yield text.columns(f"pid {holder.id}", holder.command, *held, holder.test and f"from {holder.test}")
        if holder.owner:
            remark = "" if holder.goes_with_run else f"its reap leaves this process: {holder.detail}"
            yield "  " + text.columns(questions.about_run(holder.owner.summary), remark)
        else:
            title = f"run {short(holder.run)}, whose ledger is not in reach" if holder.run else "not tracked"
            yield "  " + text.columns(title, questions.whose(holder.user, holder.ci, _state_without_ledger(holder)))


def _state_without_ledger(holder: Holder) -> RunState:
    """An orphan no longer shows whether its job goes on."""
    has_lost_its_job = holder.ci and not callers.job_shell(holder.ci, int(holder.id))
    return RunState.UNSEEN if has_lost_its_job else RunState.RUNNING


def _targets(holders: Sequence[Holder], ledger: Ledger, view: Viewpoint) -> Targets:
    own: list[Run] = []
    of_users = defaultdict(list)
    for holder in holders:
        owner = holder.owner if holder.goes_with_run else None
        if owner and owner.state_dir and view.uid == 0:
            of_users[owner.state_dir].append(holder.run)
        elif owner:
            own += filter(None, [ledger.runs.get((owner.uid, holder.run))])
        elif procfs.living(holder.process):  # Its PID may have been reused while the question stood.
            own.append(unrecorded_runs.from_named_pid(int(holder.id), view))
    return Targets(choose.exactly(ledger, view, own), of_users)


def _complete(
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
        detail=detail,
        gpus=holder.gpus,
        ports=holder.ports,
    )


def _not_taken(holder: Holder) -> RunSummary:
    if holder.owner and holder.goes_with_run:
        return holder.owner.summary._replace(left=LeftBecause.NEEDS_CHOICE)
    state, host = _state_without_ledger(holder), place.hostname()
    return RunSummary(f"pid {holder.id}", state, host, holder.ci, int(holder.id), LeftBecause.NEEDS_CHOICE, holder.user)
