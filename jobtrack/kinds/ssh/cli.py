"""`spare --host`, and `jobtrack visit`: the far end of a reap over ssh."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator

import click

from jobtrack.base import clock, helper_process
from jobtrack.base.clock import Deadline
from jobtrack.base.codec import digest
from jobtrack.base.errors import WrongCall
from jobtrack.cli.record import spare_thing
from jobtrack.kinds.ssh.record import host_of, route_to
from jobtrack.kinds.ssh.remote_command import marking_prefix
from jobtrack.kinds.ssh.visit import VISIT_VERSION, RecordedThere, VisitAnswer, VisitQuestion, question_in
from jobtrack.ledger import journal
from jobtrack.ledger.directories import Directories, state_dir
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job, Opened, Owns
from jobtrack.ledger.run import Run
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import mark, place, procfs
from jobtrack.linux.place import Visibility
from jobtrack.reap import choose, hangs
from jobtrack.reap.steps import reap, reap_leaks
from jobtrack.results import Evidence, Item, ItemKind, Outcome, Result
from jobtrack.rules import selection
from jobtrack.rules.verdict import result_of
from jobtrack.table import OF_OTHER_HOSTS

_NO_MARK = "commands cannot be marked there: it needs util-linux's prlimit, and no hard limit on file locks"
_MARK_TIMEOUT = 5.0


def spare(given: str, ledger: Ledger) -> str:
    """A run may spare a host before it goes there."""
    name = route_to(given).host.lower()
    owners = (
        run for kind in OF_OTHER_HOSTS for run in ledger.owners_of(kind, lambda one: host_of(one).lower() == name)
    )
    return spare_thing(ItemKind.HOST, name, list(dict.fromkeys(owners)), ledger)


@click.command("visit", hidden=True)
def visit_command() -> None:
    """The far end of a reap over ssh. It reads a question in JSON, and prints the answer."""
    try:
        question = question_in(sys.stdin.read())
    except ValueError as error:
        raise WrongCall(f"cannot read the question: {error}") from None
    sys.stdout.write(_answer(question).to_line())


def _answer(question: VisitQuestion) -> VisitAnswer:
    deadline, here = Deadline(question.options.deadline), place.here()
    if _is_the_runs_own_place(question):
        return VisitAnswer(VISIT_VERSION, here.host)
    marks = tuple(handed.id for handed in question.runs)
    state = state_dir()
    own_folder = os.path.join(state, "visits", f"{marks[0]}-{digest(here):016x}")
    directories = Directories(own_folder, state, visited=marks)
    view = Viewpoint(own_runs=marks)
    runs = [_run_here(run_id, question, directories) for run_id in marks]
    nested = [Run(handed.id, view.uid, [handed.opened]) for handed in question.nested]
    runs += [run for run in nested if view.visibility(run) is Visibility.HERE]

    choice = choose.exactly(Ledger.read(directories, deadline, view), runs)
    if question.only:
        return VisitAnswer(
            VISIT_VERSION, here.host, tuple(reap_leaks(choice, question.only, question.options, deadline))
        )
    if question.time_to_locate:
        found = hangs.locate(choice, question.options, selection.CHOSEN, question.time_to_locate)
        return VisitAnswer(VISIT_VERSION, here.host, whereabouts=hangs.latest(found))
    unknown = Item(ItemKind.HOST, place.hostname(), Outcome.UNKNOWN, Evidence.RECORDED, marks[0], detail=_NO_MARK)
    doubts = [] if _can_mark(deadline) else [unknown]
    report = reap(choice, question.options, deadline, selection.SWEEP if question.is_sweep else selection.CHOSEN)

    is_postponed = bool(report.postponed)
    if result_of(report) is Result.CLEAN and not is_postponed and not report.dry_run:
        shutil.rmtree(own_folder, ignore_errors=True)
    # By a `jobtrack run` or a guard here. What those could not end, this reap has looked at again.
    ended_earlier = [item for item in report.earlier_items if item.outcome is Outcome.ENDED]
    return VisitAnswer(
        version=VISIT_VERSION,
        host=here.host,
        items=(*ended_earlier, *report.items, *doubts),
        notes=report.notes,
        partly_traced=report.partly_traced,
        postponed=is_postponed,
        recorded=tuple(thing for run in choice.taken for thing in _recorded_here(run, view)),
    )


def _is_the_runs_own_place(question: VisitQuestion) -> bool:
    """As after `ssh localhost`. A reap of the run itself finds what has the mark, and knows what is to be left."""
    return question.uid == os.geteuid() and question.runs[0].opened.place.has_same_pids_as(place.here())


def _run_here(run_id: str, question: VisitQuestion, directories: Directories) -> Run:
    """It has no root here. Its journal keeps what a second visit needs, such as the GPU memory that is not free yet."""
    own = procfs.process(os.getpid())
    asked = procfs.wall_time(own.start) if own else clock.now()
    opened = Opened(asked - question.age, place.here(), marked=True, visited=True)
    if not question.options.dry_run and directories.output_journals:
        with contextlib.suppress(OSError):  # A full or read-only home directory must not keep the workers alive.
            os.makedirs(directories.state, 0o700, exist_ok=True)
            journal.append(directories.output_journals, run_id, [opened], opened, create_folder=True)
    return Run(run_id, os.geteuid(), [opened])


def _can_mark(deadline: Deadline) -> bool:
    """Not with the run's own mark: a visit by another route would take the probe for one of the run's processes."""
    argv = ["sh", "-c", f"{marking_prefix(mark.NO_RUN)} cat /proc/self/limits"]
    try:
        limits = helper_process.run_command(argv, deadline.within(_MARK_TIMEOUT, at_least=1)).output
    except BlockingIOError:  # The run's workers have used up the limit on processes.
        return True
    except TimeoutError:
        return False
    return b"%d" % mark.value(mark.RUN, mark.NO_RUN) in limits.split()


def _recorded_here(run: Run, view: Viewpoint) -> Iterator[RecordedThere]:
    if run.root and view.visibility(run) is Visibility.HERE:
        yield RecordedThere(run.id, ItemKind.PROCESS, str(run.root.pid))
    yield from (RecordedThere(run.id, ItemKind.JOB, job.id) for job in run.all(Job))
    yield from (RecordedThere(run.id, owns.kind, owns.id) for owns in run.all(Owns))
