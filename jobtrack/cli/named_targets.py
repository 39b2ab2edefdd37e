"""Turns `reap --run` and `reap --pid` into what is to be ended, and asks where that needs a yes."""

import sys

import click

from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.settings import Options
from jobtrack.cli import questions
from jobtrack.cli.targets import Targets
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.snapshot import Snapshot
from jobtrack.reap import choose, unrecorded_runs
from jobtrack.reap.choose import Choice
from jobtrack.report import logs


def of_run(prefix: str, directories: Directories, deadline: Deadline) -> Targets:
    """Root also looks in every user's ledger, unless the run is its own or in the output directory."""
    ledger, view = Ledger.read(directories, deadline), Viewpoint()
    at_hand = choose.with_prefix(ledger.runs.values(), prefix)
    if view.uid != 0 or any(run.uid == 0 or run.in_output for run in at_hand):
        return Targets(choose.by_id(ledger, view, prefix))
    from jobtrack.ledger import state_dirs

    search = state_dirs.find(deadline)
    ledgers = {place: place.read(deadline) for place in search.state_dirs}
    places = {run: place for place, its_ledger in ledgers.items() for run in its_ledger.runs.values()}
    if found := choose.with_prefix(places, prefix):
        return Targets(Choice(ledger, view), {places[run]: [run.id] for run in found})
    unread = [problem for one in ledgers.values() for problem in one.problems if not problem.run]
    try:
        return Targets(choose.by_id(ledger, view, prefix))
    except WrongCall:
        if not (problems := [*search.problems, *unread]):
            raise
        return Targets(Choice(ledger, view, problems=problems))


def of_pid(pid: int, directories: Directories, options: Options, *, yes: bool) -> Targets:
    """Without a yes it shows the plan, and asks."""
    view = Viewpoint()
    choice = Choice(Ledger(directories, Snapshot()), view, [unrecorded_runs.from_named_pid(pid, view)])
    if yes or options.dry_run:
        return Targets(choice)
    from jobtrack.cli import holder_targets
    from jobtrack.explain import who
    from jobtrack.reap.steps import reap

    logs.show(reap(choice, options._replace(dry_run=True), Deadline(options.deadline)), sys.stderr)
    questions.tell(holder_targets.described(who.about_process(pid, directories).holders))
    if not questions.can_ask():
        raise WrongCall("nothing was ended: --pid needs a yes on a terminal, or --yes")
    if not click.confirm("End these processes?", err=True):
        raise WrongCall("nothing was ended")
    return Targets(choice)
