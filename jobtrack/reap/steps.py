"""A reap, step by step."""

from collections.abc import Callable

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.interface import Request
from jobtrack.kinds.table import KINDS
from jobtrack.linux import mark, signals
from jobtrack.linux.place import Sight
from jobtrack.linux.procfs import Identity
from jobtrack.linux.signals import EarlierSignal
from jobtrack.reap import anchors, build_report, narration
from jobtrack.reap.choose import Choice
from jobtrack.reap.driver import Driver
from jobtrack.reap.taken_runs import TakenRuns
from jobtrack.reap.write_result import write_result
from jobtrack.results import Caller, Report

_GUARD_TIMEOUT = 5.0


def reap(
    choice: Choice,
    options: Options,
    deadline: Deadline,
    caller: Caller = Caller.REAP,
    deliver: Callable[[Report], object] = lambda report: None,
    earlier_signal: Callable[[], EarlierSignal | None] = lambda: None,
) -> Report:
    """`deliver` gets the report before the last step, which may end this process, as when it runs in a run's job."""
    request = Request(caller, options, choice.view, deadline, earlier_signal)
    taken = TakenRuns(choice, request)
    report = build_report.of_choice(choice, dry_run=options.dry_run)
    _leave_own_run(taken)

    driver = Driver(KINDS, request, taken)
    driver.end_until_settled()  # A dry run only looks.
    if guards := _guards_at_work(request, taken):
        signals.wait_for_all(guards, driver.waiting.within(_GUARD_TIMEOUT))
        driver.end_until_settled()
    findings = driver.confirm()

    report = report._replace(broke_off=driver.has_failed_kind)
    report = build_report.with_findings(report, findings, taken, request)
    narration.tell_results(report.items)
    if not options.dry_run:
        for run in write_result(request, taken, report):
            anchors.dismiss(run, request.view)
    deliver(report)
    failures = driver.end_last_things()
    return report._replace(items=(*report.items, *failures))


def _leave_own_run(taken: TakenRuns) -> None:
    """A reaper inside one of the runs takes its mark off, for the sake of its helpers and against a second reaper."""
    tag, own_run = mark.read(0)
    if tag == mark.RUN and any(run.id in (own_run, mark.outermost(own_run)) for run in taken.runs):
        mark.write(0, mark.SPARED, mark.NO_RUN)


def _guards_at_work(request: Request, taken: TakenRuns) -> list[Identity]:
    """A guard that was reaping at the same time may have done most of it, and is about to write down what."""
    if request.caller is not Caller.REAP or request.options.dry_run:
        return []
    view = request.view
    over = [run for run in taken.runs if view.sight(run) is Sight.HERE and not view.root_lives(run)]
    # A hook's guard waits for the after_script that this reap may be in.
    return [guard for run in over if not run.opened.hooked for guard in run.guards]
