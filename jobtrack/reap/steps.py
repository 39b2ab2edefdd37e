"""A reap, step by step."""

from collections.abc import Callable, Sequence

from jobtrack.base import clock
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.history import writing
from jobtrack.ledger import updates
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import OBSERVER, Reaped
from jobtrack.ledger.run import Run
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import mark, procfs, signals
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity
from jobtrack.linux.signals import EarlierSignal
from jobtrack.reap import build_report, choose, hangs, write_result
from jobtrack.reap.choose import Choice
from jobtrack.reap.driver import Driver, TakenRuns
from jobtrack.reap.interface import Request
from jobtrack.reap.lane import tell_results
from jobtrack.results import ALARMING, Item, ItemKind, Life, Named, Outcome, Report, Whereabouts
from jobtrack.rules import selection
from jobtrack.rules.selection import Policy
from jobtrack.table import KINDS, NODES

_GUARD_TIMEOUT = 5.0
_NO_NEWS = (Outcome.GONE, Outcome.NOT_OURS, Outcome.UNTRACKED)


def reap(
    choice: Choice,
    options: Options,
    deadline: Deadline,
    policy: Policy = selection.REAP,
    deliver: Callable[[Report], object] = lambda report: None,
    earlier_signal: Callable[[], EarlierSignal | None] = lambda: None,
    located: Sequence[Whereabouts] | None = None,
) -> Report:
    """`deliver` gets the report before the last step, which may end this process, as when it runs in a run's job.

    `located` are the whereabouts, if the caller has noted them already: `run` does so before it passes a signal on.
    """
    # Other hosts are asked for their stacks before the first signal here, and not again when they are reaped.
    request = Request(policy, options._replace(no_stacks=True), choice.view, deadline, earlier_signal)
    taken = TakenRuns(choice, request)
    report = build_report.of_choice(choice, dry_run=options.dry_run)
    _leave_own_run(taken)
    if located is None:
        located = hangs.before_ending(choice, options, policy)

    driver = Driver(KINDS, request, taken)
    driver.end_until_settled()  # A dry run only looks.
    if guards := _guards_at_work(request, taken):
        signals.wait_for_all(guards, driver.waiting.within(_GUARD_TIMEOUT))
        driver.end_until_settled()
    findings = driver.confirm()

    report = build_report.with_findings(report, findings, taken, request)._replace(whereabouts=hangs.latest(located))
    tell_results(report.items)
    verdicts = write_result.verdicts(request, taken, report)
    report = report._replace(clean=tuple(run.id for run, reaped in verdicts.items() if reaped.clean))
    if not options.dry_run:
        write_result.write_result(verdicts, report, request, taken.ledger)
        report = report._replace(stack_files=write_result.write_stacks(report, taken, deadline))
        write_result.write_report(report, taken, request)
        for run in (run for run, reaped in verdicts.items() if reaped.processes_gone):
            _dismiss_anchor(run, request.view)
    deliver(report)
    failures = driver.end_last_things()
    return report._replace(items=(*report.items, *failures))


def reap_leaks(choice: Choice, named: Sequence[Named], options: Options, deadline: Deadline) -> list[Item]:
    """Ends some things of a run that goes on. Returns what has become of them, and of what they have held."""
    policy = selection.BETWEEN_TESTS._replace(only=tuple(named))
    request = Request(policy, options, choice.view, deadline)
    kinds = {ItemKind.PROCESS, *(one.kind for one in named)}
    if ItemKind.PATH in kinds:  # A deferred command may need it.
        kinds.add(ItemKind.COMMAND)
    rows = [row for row in KINDS if row.name != NODES and kinds.intersection((row.item_kind, *row.words))]
    driver = Driver(rows, request, TakenRuns(choice, request))
    driver.end_until_settled()
    return [item for item in driver.confirm().items if not _is_trouble_of_another_test(item, policy)]


def _is_trouble_of_another_test(item: Item, policy: Policy) -> bool:
    """Not so an engine or a queue that could not be searched, or an ended client. Each of those may hide the leak."""
    is_one_known_thing = item.is_one_thing and item.kind != ItemKind.ENGINE and not item.is_lost_trail
    return item.outcome in ALARMING and is_one_known_thing and policy.excludes(item)


def _leave_own_run(taken: TakenRuns) -> None:
    """A reaper inside one of the runs takes its mark off, for the sake of its helpers and against a second reaper."""
    tag, own_run = mark.read(0)
    if tag == mark.RUN and any(run.id in (own_run, mark.outermost(own_run)) for run in taken.runs):
        mark.write(0, mark.SPARED, mark.NO_RUN)


def _guards_at_work(request: Request, taken: TakenRuns) -> list[Identity]:
    """A guard that was reaping at the same time may have done most of it, and is about to write down what."""
    if not request.policy.shows_earlier or request.options.dry_run:
        return []
    view = request.view
    over = [run for run in taken.runs if view.visibility(run) is Visibility.HERE and not view.root_lives(run)]
    # A hook's guard waits for the after_script that this reap may be in.
    return [guard for run in over if not run.opened.hooked for guard in run.guards]


def _dismiss_anchor(run: Run, view: Viewpoint) -> None:
    """It is evidence until the result is written down. If it still lives, all that is below it has been spared."""
    anchor = run.opened.anchor
    its_status = procfs.status(anchor.pid) if anchor and view.visibility(run) is Visibility.HERE else None
    if anchor and its_status and its_status.uid == run.uid:
        signals.dismiss(anchor)


def observe(ledger: Ledger, runs: Sequence[Run], options: Options, deadline: Deadline, policy: Policy) -> None:
    """Takes the place of a reap under `hook --observe`: writes to the history, once, what a reap would end.

    A run stays in the ledger for as long as it holds something.
    That goes for the runs nested in these too, unless the project has reaped them itself. Those are never dropped here.
    """
    if not (observed := [run for run in runs if run.key in ledger.runs]):
        return
    report = look_at(observed, ledger, options, deadline, policy)
    new = [run for run in ledger.with_nested(observed) if not run.all(Reaped)]
    writing.add(new, report, policy, ledger, deadline)
    looked = Reaped(clock.now(), OBSERVER, processes_gone=False, clean=False)
    updates.add(ledger, [(run, looked) for run in new], deadline)
    write_result.drop(wholly_clean(observed, report, ledger), report, ledger.again(deadline), deadline)


def wholly_clean(runs: Sequence[Run], report: Report, ledger: Ledger) -> list[Run]:
    """With all that are nested in them."""
    clean = set(report.clean)
    return [run for run in runs if all(inner.id in clean for inner in ledger.with_nested([run]))]


def status(directories: Directories, options: Options, deadline: Deadline, time_to_locate: float = 0) -> Report:
    """A dry run of a reap of every run. Of those that have ended outside CI and left nothing, it shows the latest."""
    choice = choose.by_rules(Ledger.read(directories, deadline), everything=True, for_status=True)
    located = hangs.for_status(choice, options, time_to_locate) if time_to_locate else None
    report = reap(choice, options._replace(dry_run=True), deadline, selection.CHOSEN, located=located)
    empty = _left_nothing_outside_ci(choice.taken, report, choice.ledger)
    hidden = {run.id for run in sorted(empty, key=lambda run: run.opened.time)[:-1]}
    finished = {run.id for run in empty}
    shown = (run._replace(is_finished=True) if run.id in finished else run for run in report.runs)
    return report._replace(
        runs=tuple(run for run in shown if run.id not in hidden),
        items=tuple(item for item in report.items if item.run not in hidden),
    )


def finished_by_themselves(runs: Sequence[Run], ledger: Ledger, options: Options, deadline: Deadline) -> list[Run]:
    """Those that have ended outside CI, and hold nothing. Taking them ends nothing, and so needs no yes."""
    over = [run for run in runs if not run.ci and ledger.lives.of(run) is Life.OVER]
    return _left_nothing_outside_ci(over, look_at(over, ledger, options, deadline, selection.REAP), ledger)


def _left_nothing_outside_ci(runs: Sequence[Run], report: Report, ledger: Ledger) -> list[Run]:
    worth_showing = {item.run for item in (*report.items, *report.earlier_items) if item.outcome not in _NO_NEWS}
    empty = (run for run in wholly_clean(runs, report, ledger) if run.id not in worth_showing)
    return [run for run in empty if run.is_recorded and not run.ci and ledger.lives.of(run) is Life.OVER]


def look_at(runs: Sequence[Run], ledger: Ledger, options: Options, deadline: Deadline, policy: Policy) -> Report:
    """A dry run for these, and for the runs that are nested in them."""
    return reap(choose.exactly(ledger, runs), options._replace(dry_run=True), deadline, policy) if runs else Report()
