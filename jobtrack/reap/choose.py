"""Which runs a reap takes."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from jobtrack import ci
from jobtrack.base import clock
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.ledger import files, updates
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job, Opened, Reaped, Record
from jobtrack.ledger.run import Condition, Origin, Run, id_of_root
from jobtrack.ledger.snapshot import File
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux import mark, procfs, programs, scan
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Identity
from jobtrack.results import Evidence, Item, ItemKind, LeftBecause, Life, Outcome, unchecked
from jobtrack.rules import selection
from jobtrack.rules.selection import Candidate

if TYPE_CHECKING:
    from jobtrack.record.handover import Handover


_SHORTEST_PREFIX = 4


class Choice(NamedTuple):
    ledger: Ledger
    taken: Sequence[Run] = ()
    left: Sequence[tuple[Run, LeftBecause]] = ()
    problems: Sequence[Item] = ()
    # About lines of the plain files that are not acted on.
    items: Sequence[Item] = ()
    # The process in a bare pytest.pid is gone, and with it the only way to its children.
    partly_traced: bool = False
    # Nothing else is alive in the directory, so what turns up there during the reap is these runs' doing.
    whole_directory: bool = False

    @property
    def view(self) -> Viewpoint:
        return self.ledger.view

    @property
    def undecided(self) -> list[Run]:
        """The runs that a yes would take."""
        return [run for run, reason in self.left if reason is LeftBecause.NEEDS_CHOICE]

    def with_problems(self, more: Iterable[Item]) -> "Choice":
        return self._replace(problems=list(dict.fromkeys((*self.problems, *more))))


def exactly(ledger: Ledger, runs: Iterable[Run]) -> Choice:
    """These runs and their nested ones."""
    view, family = ledger.view, ledger.with_nested(runs)
    ids = {run.id for run in family}
    problems = [problem for problem in ledger.problems if _concerns(problem, ids)]
    of_others = (run for run in family if not view.may_act_on(run) and not run.finished)
    problems += (
        unchecked(short(run.id), "its records are another user's: reap as that user", run.id) for run in of_others
    )
    return Choice(ledger, taken=[run for run in family if view.may_act_on(run)], problems=problems)


def _concerns(problem: Item, run_ids: set[str]) -> bool:
    if problem.run:
        return problem.run in run_ids
    return problem.kind != ItemKind.JOB  # The lines of jobs.txt go with the directory, not with any run.


def handed_over(handover: "Handover", deadline: Deadline, known: Sequence[Record] = ()) -> Choice:
    """`known` is what the caller has seen for itself. It is written down for a later reap, too."""
    job = handover.runs[0].opened.ci
    own_job = job if ci.same_job(job, ci.own_job()) else None
    view = Viewpoint(own_runs=[handed.id for handed in handover.runs], job=own_job)
    runs = [Run(handed.id, view.uid, [handed.opened, *known]) for handed in handover.runs]
    ledger = Ledger.read(handover.directories, deadline, view)
    updates.add(ledger, [(run, record) for run in runs for record in known], deadline)
    return exactly(ledger, runs)


def by_id(ledger: Ledger, prefix: str) -> Choice:
    _require_directory(ledger)
    found = with_prefix(ledger.runs.values(), prefix)
    may_be_unreadable = any(not problem.run for problem in ledger.problems)
    if not found and not may_be_unreadable:
        return _by_mark(ledger, prefix)
    own = [run for run in found if run.uid == ledger.view.uid]
    return exactly(ledger, own or found)


def with_prefix(runs: Iterable[Run], typed: str) -> list[Run]:
    """They all have one ID, which several users' files may use."""
    prefix = typed.strip().lower()
    found = [run for run in runs if len(prefix) >= _SHORTEST_PREFIX and run.id.startswith(prefix)]
    if len({run.id for run in found}) > 1:
        raise WrongCall(f"{prefix!r} begins several IDs: {', '.join(run.id for run in found)}")
    return found


def _by_mark(ledger: Ledger, prefix: str) -> Choice:
    """`who` also names a run whose ledger is gone. Its processes still say whose they are."""

    found = with_prefix(from_marks(ledger.view), prefix)
    if not found:
        raise WrongCall(f"no run has the ID {prefix.strip()!r}: it may be finished. `jobtrack status` lists the runs")
    if not any(map(ledger.view.may_act_on, found)):
        raise WrongCall(f"run {short(found[0].id)} is another user's: reap as that user, or as root")
    return exactly(ledger, found)


def by_rules(
    ledger: Ledger,
    *,
    everything: bool = False,
    confirmed: Sequence[Run] = (),
    can_ask: bool = False,
    for_status: bool = False,
) -> Choice:
    """`confirmed` are undecided runs that the user has said yes to."""
    view = ledger.view
    _require_directory(ledger)
    runs = [run for run in ledger.runs.values() if run.in_output or run.uid == view.uid or view.in_this_job(run)]
    if view.ci and not for_status:
        runs = [run for run in runs if not run.opened.hooked or _is_for_the_jobs_reap(run, runs, view)]
    refusals = []
    if ledger.pid_file:
        found = from_pid_file(*ledger.pid_file, ledger)
        if isinstance(found, Run):
            runs.append(found)
        else:
            refusals.append(found)
    agreed = runs if everything else confirmed
    choice = _Chooser(ledger, runs, agreed, can_ask).apply()
    of_jobs_file = [problem for problem in ledger.problems if problem.kind == ItemKind.JOB]
    choice = choice.with_problems([*of_jobs_file, *ledger.problems_of_unidentified(view.uid)])
    root_is_gone = any(refusal.outcome is Outcome.GONE for refusal in refusals)
    return choice._replace(items=[*refusals, *choice.items], partly_traced=root_is_gone)


def _is_for_the_jobs_reap(hooked: Run, runs: Sequence[Run], view: Viewpoint) -> bool:
    """The runner's hook must not change what a project's own reap does, so its run is mostly left to its guard.

    But a project that records nothing itself, and reaps after its script, can only mean this run.
    """
    if not view.in_this_job(hooked) or hooked.opened.observed or view.root_lives(hooked):
        return False
    return not hooked.adopted and all(run.opened.hooked for run in runs if view.in_this_job(run))


class _Chooser:
    """Gathers the facts for `rules/selection.py`."""

    def __init__(self, ledger: Ledger, runs: Sequence[Run], agreed: Sequence[Run], can_ask: bool) -> None:
        self._ledger, self._view, self._lives = ledger, ledger.view, ledger.lives
        self._can_ask = can_ask
        self._has_directory = ledger.directories.output is not None
        self._agreed = {run.key for run in agreed}
        self._found = [run for run in runs if run.in_output or not self._has_directory or self._view.in_this_job(run)]
        self._nested = {inner.key for run in runs for inner in _nested_beside(run, ledger)}
        self._others = [run for run in self._found if run.key not in self._nested and not self._lives.is_own(run)]
        self._alive = list(filter(self._lives.is_protected, self._others))
        # A line of the plain files may be theirs.
        self._other_jobs = [run for run in self._alive if run.ci and run.in_output and run.key not in self._agreed]

    def apply(self) -> Choice:
        reasons = {run: selection.for_reap(self._facts(run)) for run in self._found}
        choice = exactly(self._ledger, [run for run, reason in reasons.items() if reason is selection.TAKE])
        taken = {run.key for run in self._ledger.with_nested(choice.taken)}
        left, items = [], []
        for run, reason in reasons.items():
            if reason is LeftBecause.MAY_BE_ANOTHERS:
                items += _left_to_other_job(run, self._other_jobs[0])
            elif reason and run.key not in taken and not self._lives.is_finished(run):
                left.append((run, reason))
            if reason is LeftBecause.UNSEEN and (problem := self._view.unplaced(run)):
                items.append(problem)
        return choice._replace(left=left, items=items, whole_directory=all(run.key in taken for run in self._alive))

    def _facts(self, run: Run) -> Candidate:
        view, is_finished = self._view, self._lives.is_finished(run)
        own_mark = mark.read(0)[1]
        is_anyones = run.has_no_root and not run.ci
        return Candidate(
            life=Life.OVER if is_finished else self._lives.of(run),
            is_finished=is_finished,
            is_agreed=run.key in self._agreed,
            in_this_job=view.in_this_job(run),
            other_stage=self._lives.of_other_stage(run) if view.in_this_job(run) else None,
            is_nested=run.key in self._nested,
            names_a_job=run.ci is not None,
            is_foreign=view.ci is not None and run.is_recorded and not self._may_be_this_jobs(run),
            is_bare=not run.is_recorded,
            is_anyones=is_anyones,
            has_lost_start=run.has_processes and not run.root and run.opened.marked,
            is_unplaced=not run.place.namespace and not run.things_recorded and view.unplaced(run) is not None,
            holds_the_reap=own_mark == run.id,
            is_kin=mark.same_family(own_mark, run.id),
            is_alone=self._is_alone(run),
            # The process in a bare pytest.pid can itself be the other job's. By hand that is a choice like any other.
            other_job_is_there=any(view.ci or other is not run for other in self._other_jobs),
            live_run_stays=is_anyones and self._live_run_stays,
            reap_is_in_ci=view.ci is not None,
            reap_has_directory=self._has_directory,
            reap_can_ask=self._can_ask,
        )

    @cached_property
    def _live_run_stays(self) -> bool:
        return any(selection.for_reap(self._facts(run)) is not selection.TAKE for run in self._alive)

    def _may_be_this_jobs(self, run: Run) -> bool:
        """For a run that does not name this job. A journal without its start may be that of a job with no other."""
        if run.ci or run.is_unidentified or not self._view.may_act_on(run):
            return False
        has_lost_its_job = run.condition.has_lost_records and not run.opened.marked
        return run.in_output or (has_lost_its_job and not any(map(self._view.in_this_job, self._found)))

    def _is_alone(self, run: Run) -> bool:
        """Two jobs of an unknown CI system may share a directory. The one that is over must not reap the other."""
        if self._alive != [run] or not (run.root or run.is_unidentified):
            return False
        others = (other for other in self._others if other is not run and other.root)
        return all(other.finished and other.records[-1].time < run.opened.time for other in others)


def _nested_beside(run: Run, ledger: Ledger) -> list[Run]:
    """The runs that are nested in this one and have their journal in the same directory."""
    return [inner for inner in ledger.with_nested([run])[1:] if inner.in_output == run.in_output]


def _left_to_other_job(run: Run, other: Run) -> list[Item]:
    assert other.ci
    detail = f"left: no journal says whose it is, and {other.ci.title} is alive in this directory"
    kind = ItemKind.PROCESS if run.root else ItemKind.JOB
    ids = [str(run.root.pid)] if run.root else [job.id for job in run.all(Job)]
    return [
        Item(kind=kind, id=thing, outcome=Outcome.UNKNOWN, evidence=run.evidence, run=run.id, detail=detail)
        for thing in ids
    ]


def _require_directory(ledger: Ledger) -> None:
    """In CI the job may have ended before it made the directory. By hand it is a typing error."""
    output = ledger.directories.output
    known = any(run.in_output for run in ledger.runs.values())
    if output and not ledger.snapshot.output.exists and not ledger.view.ci and not known:
        raise WrongCall(f"the directory {output} does not exist")


# Runs that have no journal: a bare pytest.pid, a PID or a mark that the user names, and a job's leftovers.


def from_pid_file(pid: int, file: File, ledger: Ledger) -> Run | Item:
    """A run when the PID can only be the one that was written down, else the reason why not."""
    view = ledger.view

    def refusal(outcome: Outcome, detail: str) -> Item:
        item = Item(kind=ItemKind.PROCESS, id=str(pid), outcome=outcome, evidence=Evidence.PID_FILE)
        return item._replace(run=files.PID_FILE, host=view.here.host, detail=detail)

    if not (found := procfs.with_user(pid)):
        return refusal(Outcome.GONE, "its children could not be traced")
    process, uid = found
    if uid != file.uid:
        return refusal(Outcome.NOT_OURS, "it is not a process of the file's owner")
    grain = 1.0 if file.changed.is_integer() else 0.02  # Some file systems keep whole seconds.
    if procfs.wall_time(process.start) > file.changed + grain:
        return refusal(Outcome.NOT_OURS, "the PID now belongs to a newer process")
    if not programs.is_python(procfs.argv(process), procfs.link(f"/proc/{pid}/exe")):
        return refusal(Outcome.NOT_OURS, "it is not a Python process")
    opened = Opened(file.changed, view.here, process.identity, process.name, ci=ci.job_of_process(process))
    run = Run(files.PID_FILE, file.uid, [opened], origin=Origin.PID_FILE, in_output=True)
    its_run = scan.look_at(process).run
    other = ledger.named(its_run) if its_run and not mark.same_family(its_run, mark.read(0)[1]) else None
    if other and ledger.lives.is_live_neighbour(other, run):
        return refusal(Outcome.NOT_OURS, f"it belongs to run {mark.short(other.id)}, which is still going")
    return run


def with_journal(run: Run, reaped: Reaped, directories: Directories) -> Run:
    """A bare pytest.pid's run of which something remains. Once its root is dead, only a journal leads there."""
    assert run.root
    run_id = id_of_root(run.place, run.root, "")
    opened = run.opened._replace(output=directories.output or "")
    reaped = reaped._replace(remaining=tuple(item._replace(run=run_id) for item in reaped.remaining))
    return Run(run_id, run.uid, [opened, *(record for record in run.records if record != run.opened), reaped])


def from_named_pid(pid: int, view: Viewpoint) -> Run:
    if not (found := procfs.with_user(pid)):
        raise WrongCall(f"there is no process {pid}")
    process, uid = found
    if pid in procfs.own_lineage():
        raise WrongCall(f"process {pid} is one that this command runs under")
    if view.uid not in (0, uid):
        raise WrongCall(f"process {pid} belongs to another user")
    return Run(f"pid {pid}", uid, [Opened(clock.now(), view.here, process.identity)], origin=Origin.NAMED_PID)


def from_marks(view: Viewpoint) -> list[Run]:
    """Every run that a living process names. It counts as the user's who has its oldest process."""
    found: dict[str, Run] = {}
    for process in sorted(procfs.everyone(), key=lambda process: process.start):
        seen = scan.look_at(process)
        is_first = seen.run and seen.tag in (mark.NONE, mark.RUN) and seen.run not in found
        if is_first and (status := procfs.status(process.pid)):
            opened = Opened(clock.now(), view.here, ci=ci.job_of_process(process), marked=True)
            found[seen.run] = Run(seen.run, status.uid, [opened], condition=Condition(has_lost_records=True))
    return list(found.values())


def from_slurm_job(job: str, view: Viewpoint) -> Run:
    """Its root stands for the job, and is older than any process."""
    opened = Opened(clock.now(), view.here, Identity(0, 0), slurm_job=job)
    return Run(f"job {job}", view.uid, [opened], origin=Origin.SLURM_JOB)
