"""A reap: the three kinds, in a fixed order."""

from collections.abc import Callable

from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.base.settings import Options
from jobtrack.base.thread import Task
from jobtrack.kinds.interface import Findings, Look, Request, Scene
from jobtrack.kinds.table import KINDS, PROCESSES, REMOTE, SLURM_JOBS
from jobtrack.ledger.records import Guarded
from jobtrack.linux import mark, signals
from jobtrack.linux.place import Sight
from jobtrack.reap import build_report
from jobtrack.reap.choose import Choice
from jobtrack.reap.taken_runs import TakenRuns
from jobtrack.reap.write_result import write_result
from jobtrack.results import Caller, Outcome, Report

_GUARD_TIMEOUT = 5.0


def reap(
    choice: Choice,
    options: Options,
    deadline: Deadline,
    caller: Caller = Caller.REAP,
    deliver: Callable[[Report], object] = lambda report: None,
) -> Report:
    """`deliver` gets the report before the last step, which may end this process: cancelling its own Slurm job."""
    request = Request(caller, options, choice.view, deadline)
    before = build_report.of_choice(choice, dry_run=options.dry_run)
    taken = TakenRuns(choice, request)
    _leave_own_run(taken)
    reaping = Reaping(request, taken)
    reaping.phases()
    if _waited_for_guards(request, taken):
        reaping.see_jobs_out()
    findings = reaping.confirm()
    report = build_report.of_reap(before, taken, request.view, findings)
    if not options.dry_run:
        write_result(request, taken, findings.items, report.earlier)
    deliver(report)
    if (own := [thing for thing in reaping.looks[SLURM_JOBS].things if thing.last]) and not options.dry_run:
        try:
            reaping.kinds[SLURM_JOBS].end(own, deadline)
        except Exception as error:
            warn(cause(error))
            return report._replace(items=(*report.items, own[0].item._replace(outcome=Outcome.UNKNOWN)))
    return report


def _leave_own_run(taken: TakenRuns) -> None:
    """A reaper inside one of the runs takes its mark off, for the sake of its helpers and against a second reaper."""
    tag, own_run = mark.read(0)
    if tag == mark.RUN and any(run.id in (own_run, mark.outermost(own_run)) for run in taken.runs):
        mark.write(0, mark.SPARED, mark.NO_RUN)


def _waited_for_guards(request: Request, taken: TakenRuns) -> bool:
    """A guard that was reaping at the same time may have done most of it, and is about to write down what."""
    if request.caller is not Caller.REAP or request.options.dry_run:
        return False
    view = request.view
    over = [run for run in taken.runs if view.sight(run) is Sight.HERE and not view.root_lives(run)]
    guards = [record.guard for run in over for record in run.all(Guarded)]
    signals.wait_for_all(guards, request.deadline.within(min(_GUARD_TIMEOUT, request.deadline.left / 2)))
    return bool(guards)


class Reaping:
    def __init__(self, request: Request, taken: TakenRuns) -> None:
        self.kinds = {row.name: row.load().open_kind(request) for row in KINDS}
        self.looks = dict.fromkeys(self.kinds, Look())
        self._request, self._taken = request, taken
        self._in_turn = {REMOTE, PROCESSES}
        self._have_ended: set[str] = set()
        self._waiting = request.deadline.within(request.deadline.left - min(1.0, request.deadline.left / 10))

    def _scene(self) -> Scene:
        runs, ledger = self._taken.runs, self._taken.ledger
        return Scene(runs, ledger, dict(self.looks), set(self._in_turn), set(self._have_ended), self._taken.record)

    def _turn(self, name: str) -> bool:
        """Looks and ends until nothing may be ended now."""
        may_end = not self._request.options.dry_run
        while name != REMOTE or not self._request.caller.this_host_only:
            scene = self._scene()
            self.looks[name] = self.kinds[name].look(scene, self._waiting)
            if not (may_end and (due := list(filter(scene.may_end_now, self.looks[name].things)))):
                break
            may_end = not self._waiting.over
            self._have_ended.add(name)
            self.kinds[name].end(due, self._waiting)
        return True

    def phases(self) -> None:
        first_jobs, visits = Task(lambda: self._turn(SLURM_JOBS)), Task(lambda: self._turn(REMOTE))
        self._turn(PROCESSES)
        visits.result(self._request.deadline)
        self._in_turn.remove(REMOTE)
        self._turn(PROCESSES)
        first_jobs.result(Deadline(self._request.deadline.left + 2))
        self._in_turn.remove(PROCESSES)
        self.see_jobs_out()

    def see_jobs_out(self) -> None:
        self._taken.read_again(self._waiting)
        for _ in self._waiting.polls(0.02, 1.0):
            size = [run.submissions for run in self._taken.runs]
            for name in (REMOTE, PROCESSES, SLURM_JOBS, PROCESSES):
                self._turn(name)
            self._taken.read_again(self._waiting)
            again = any(look.again for look in self.looks.values()) and not self._request.options.dry_run
            if not again and size == [run.submissions for run in self._taken.runs]:
                return

    def confirm(self) -> Findings:
        names = [name for name in reversed(self.kinds) if name != REMOTE or self.looks[REMOTE].things]
        found = [self.kinds[name].confirm(self._scene(), self._waiting) for name in names]
        items, notes = [item for one in found for item in one.items], [note for one in found for note in one.notes]
        return Findings(items, notes, any(one.partly_traced for one in found))
