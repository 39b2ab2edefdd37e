"""Which runs a reap takes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job, Reaped, Record
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.run_state import State, Viewpoint
from jobtrack.results import Earlier, Item, Kind, Outcome, Report, short

if TYPE_CHECKING:
    from jobtrack.ledger.handover import Errand

UNATTENDED = ("guard", "run", "epilog")
_SHORTEST_PREFIX = 4


class Choice(NamedTuple):
    ledger: Ledger
    view: Viewpoint
    taken: Sequence[Run] = ()
    # With the reason. Those that are `undecided` are among them, and a yes would take them.
    left: Sequence[tuple[Run, str]] = ()
    undecided: Sequence[Run] = ()
    items: Sequence[Item] = ()
    # Nothing else is alive in the directory, so what turns up there during the reap is these runs' doing.
    whole_directory: bool = False

    def report(self, *, dry_run: bool = False) -> Report:
        """All that can be said before anything is looked for."""
        runs = [*map(self.view.summary, self.taken), *(self.view.summary(run, why) for run, why in self.left)]
        earlier = tuple(one for run in self.taken for one in _earlier(run, only_unshown=not dry_run))
        return Report(tuple(runs), tuple(self.items), (), earlier, dry_run, bool(self.undecided))


def _earlier(run: Run, *, only_unshown: bool) -> list[Earlier]:
    found: list[Earlier] = []
    for reaped in run.all(Reaped):
        if reaped.by in UNATTENDED and reaped.items:
            found.append(Earlier(run.id, reaped.by, reaped.time, reaped.items))
        elif reaped.by == "reap" and only_unshown:
            found.clear()
    return found


def exactly(ledger: Ledger, view: Viewpoint, runs: Iterable[Run]) -> Choice:
    """These runs and their nested ones."""
    taken = ledger.with_nested(runs)
    ids = {run.id for run in taken}
    problems = [item for item in ledger.problems if item.run in ids or not (item.run or item.kind is Kind.JOB)]
    refused = [run for run in taken if not view.may_act_on(run) and not run.finished]
    detail = "its records are another user's: reap as that user"
    problems += [Item(Kind.PROCESS, short(run.id), Outcome.UNKNOWN, "ledger", run.id, detail=detail) for run in refused]
    return Choice(ledger, view, list(filter(view.may_act_on, taken)), items=problems)


def handed_over(errand: "Errand", deadline: Deadline, known: Sequence[Record] = ()) -> Choice:
    """`known` is what the caller has seen for itself. It is written down for a later reap, too."""
    from jobtrack.ledger import updates

    view = Viewpoint()
    runs = [Run(subject.run, view.uid, [subject.opened, *known]) for subject in errand.subjects]
    ledger = Ledger.read(errand.directories, deadline)
    updates.add(ledger, [(run, record) for run in runs for record in known], deadline)
    return exactly(ledger, view, runs)


def by_id(ledger: Ledger, view: Viewpoint, prefix: str) -> Choice:
    _require_directory(ledger, view)
    prefix = prefix.strip().lower()
    found = [run for run in ledger.runs.values() if len(prefix) >= _SHORTEST_PREFIX and run.id.startswith(prefix)]
    if not found and not any(not item.run for item in ledger.problems):
        raise WrongCall(f"no run has the ID {prefix!r}: it may be finished. `jobtrack status` lists the runs")
    if len({run.id for run in found}) > 1:
        raise WrongCall(f"{prefix!r} begins several IDs: {', '.join(run.id for run in found)}")
    return exactly(ledger, view, [run for run in found if run.uid == view.uid] or found)


def choose(ledger: Ledger, view: Viewpoint, *, everything: bool = False, confirmed: Sequence[Run] = ()) -> Choice:
    """`confirmed` are undecided runs that the user has said yes to."""
    _require_directory(ledger, view)
    has_directory = ledger.directories.output is not None
    runs = [run for run in ledger.runs.values() if run.in_output or run.uid == view.uid]
    items = [item for item in ledger.problems if not item.run and item.kind is Kind.JOB]
    if ledger.pid_file:
        from jobtrack.reap import unrecorded_runs

        found = unrecorded_runs.from_pid_file(*ledger.pid_file, view)
        runs, items = ([*runs, found], items) if isinstance(found, Run) else (runs, [*items, found])
    states = {run.key: view.state(run) for run in runs}
    nested = {inner.key for run in runs for inner in ledger.with_nested([run])[1:] if run.in_output == inner.in_output}
    agreed = {run.key for run in confirmed}

    taken, undecided, left = [], [], []
    in_play = [run for run in runs if run.in_output or not has_directory or view.in_this_job(run)]
    alive = [
        run for run in in_play if states[run.key].may_be_alive and run.key not in nested and not view.in_this_job(run)
    ]
    rivals = [run for run in alive if run.ci and run.in_output and run.key not in agreed and not everything]
    for run in in_play:
        if everything or view.in_this_job(run) or run.key in agreed:
            taken.append(run)
        elif run.key in nested or (view.ci and (run.ci or not run.in_output) and run.origin is Origin.JOURNAL):
            left.append((run, "another CI job's" if view.ci and run.ci else "not this job's"))
        elif run.origin is not Origin.JOURNAL and rivals and (view.ci or rivals != [run]):
            items += _left_to_rival(run, rivals[0])
        elif states[run.key] is State.FINISHED or (has_directory and _needs_no_yes(run, alive)):
            taken.append(run)
        else:
            undecided.append(run)

    chosen = exactly(ledger, view, taken)
    kept = {run.key for run in ledger.with_nested(taken)}
    undecided = [run for run in undecided if run.key not in kept]
    left = [(run, why) for run, why in left if run.key not in kept and states[run.key] is not State.FINISHED]
    left += [(run, "needs a choice") for run in undecided]
    items += [item for item in ledger.problems_of_unidentified(view.uid) if item not in chosen.items]
    alone = all(run.key in kept for run in alive)
    return chosen._replace(left=left, undecided=undecided, items=[*chosen.items, *items], whole_directory=alone)


def _needs_no_yes(run: Run, alive: Sequence[Run]) -> bool:
    if run.origin is Origin.JOBS_FILE:  # Its lines may be any of the live runs'.
        return len(alive) <= 1
    return run not in alive or (len(alive) == 1 and not run.ci)


def _left_to_rival(run: Run, rival: Run) -> list[Item]:
    assert rival.ci
    detail = f"left: no journal says whose it is, and {rival.ci.title} is alive in this directory"
    named = [(Kind.PROCESS, str(run.root.pid))] if run.root else [(Kind.JOB, job.id) for job in run.all(Job)]
    return [Item(kind, name, Outcome.UNKNOWN, run.origin.value, run.id, detail=detail) for kind, name in named]


def _require_directory(ledger: Ledger, view: Viewpoint) -> None:
    """In CI the job may have ended before it made the directory. By hand it is a typing error."""
    output = ledger.directories.output
    known = any(run.in_output for run in ledger.runs.values())
    if output and not ledger.snapshot.output.exists and not view.ci and not known:
        raise WrongCall(f"the directory {output} does not exist")
