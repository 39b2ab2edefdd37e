"""Which runs a reap takes."""

from collections.abc import Iterable, Sequence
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
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.snapshot import File
from jobtrack.linux import mark, procfs, programs, scan
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Identity
from jobtrack.results import Evidence, Item, ItemKind, LeftBecause, Outcome, Problem, RunState

if TYPE_CHECKING:
    from jobtrack.record.handover import Handover


_SHORTEST_PREFIX = 4


class Choice(NamedTuple):
    ledger: Ledger
    view: Viewpoint
    taken: Sequence[Run] = ()
    left: Sequence[tuple[Run, LeftBecause]] = ()
    problems: Sequence[Problem] = ()
    # About lines of the plain files that are not acted on.
    items: Sequence[Item] = ()
    # The process in a bare pytest.pid is gone, and with it the only way to its children.
    partly_traced: bool = False
    # Nothing else is alive in the directory, so what turns up there during the reap is these runs' doing.
    whole_directory: bool = False

    @property
    def undecided(self) -> list[Run]:
        """The runs that a yes would take."""
        return [run for run, reason in self.left if reason is LeftBecause.NEEDS_CHOICE]

    def with_problems(self, more: Iterable[Problem]) -> "Choice":
        return self._replace(problems=list(dict.fromkeys((*self.problems, *more))))


def exactly(ledger: Ledger, view: Viewpoint, runs: Iterable[Run]) -> Choice:
    """These runs and their nested ones."""
    family = ledger.with_nested(runs)
    ids = {run.id for run in family}
    problems = [problem for problem in ledger.problems if _concerns(problem, ids)]
    for run in family:
        if not view.may_act_on(run) and not run.finished:
            problems.append(Problem(short(run.id), "its records are another user's: reap as that user", run.id))
    return Choice(ledger, view, taken=[run for run in family if view.may_act_on(run)], problems=problems)


def _concerns(problem: Problem, run_ids: set[str]) -> bool:
    if problem.run:
        return problem.run in run_ids
    return problem.kind != ItemKind.JOB  # The lines of jobs.txt go with the directory, not with any run.


def handed_over(handover: "Handover", deadline: Deadline, known: Sequence[Record] = ()) -> Choice:
    """`known` is what the caller has seen for itself. It is written down for a later reap, too."""

    view = Viewpoint(own_runs=[handed.id for handed in handover.runs])
    runs = [Run(handed.id, view.uid, [handed.opened, *known]) for handed in handover.runs]
    ledger = Ledger.read(handover.directories, deadline)
    updates.add(ledger, [(run, record) for run in runs for record in known], deadline)
    return exactly(ledger, view, runs)


def by_id(ledger: Ledger, view: Viewpoint, prefix: str) -> Choice:
    _require_directory(ledger, view)
    found = with_prefix(ledger.runs.values(), prefix)
    may_be_unreadable = any(not problem.run for problem in ledger.problems)
    if not found and not may_be_unreadable:
        return _by_mark(ledger, view, prefix)
    own = [run for run in found if run.uid == view.uid]
    return exactly(ledger, view, own or found)


def with_prefix(runs: Iterable[Run], typed: str) -> list[Run]:
    """They all have one ID, which several users' files may use."""
    prefix = typed.strip().lower()
    found = [run for run in runs if len(prefix) >= _SHORTEST_PREFIX and run.id.startswith(prefix)]
    if len({run.id for run in found}) > 1:
        raise WrongCall(f"{prefix!r} begins several IDs: {', '.join(run.id for run in found)}")
    return found


def _by_mark(ledger: Ledger, view: Viewpoint, prefix: str) -> Choice:
    """`who` also names a run whose ledger is gone. Its processes still say whose they are."""

    found = with_prefix(from_marks(view), prefix)
    if not found:
        raise WrongCall(f"no run has the ID {prefix.strip()!r}: it may be finished. `jobtrack status` lists the runs")
    if not any(map(view.may_act_on, found)):
        raise WrongCall(f"run {short(found[0].id)} is another user's: reap as that user, or as root")
    return exactly(ledger, view, found)


def by_rules(
    ledger: Ledger,
    view: Viewpoint,
    *,
    everything: bool = False,
    confirmed: Sequence[Run] = (),
    can_ask: bool = False,
    for_status: bool = False,
) -> Choice:
    """The rules are in docs/manual-cleanup.md. `confirmed` are undecided runs that the user has said yes to."""
    _require_directory(ledger, view)
    runs = [run for run in ledger.runs.values() if run.in_output or run.uid == view.uid]
    if view.ci and not for_status:
        runs = [run for run in runs if not run.opened.hooked or _is_for_the_jobs_reap(run, runs, view)]
    refusals = []
    if ledger.pid_file:
        found = from_pid_file(*ledger.pid_file, ledger, view)
        if isinstance(found, Run):
            runs.append(found)
        else:
            refusals.append(found)
    agreed = runs if everything else confirmed
    choice = _Chooser(ledger, view, runs, agreed, can_ask).apply()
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
    def __init__(
        self, ledger: Ledger, view: Viewpoint, runs: Sequence[Run], agreed: Sequence[Run], can_ask: bool
    ) -> None:
        self._ledger = ledger
        self._view = view
        self._can_ask = can_ask
        self._has_directory = ledger.directories.output is not None
        self._agreed = {run.key for run in agreed}
        self._candidates = [run for run in runs if run.in_output or not self._has_directory or view.in_this_job(run)]
        self._states = {run.key: view.state(run) for run in self._candidates}
        of_this_job = filter(view.in_this_job, self._candidates)
        self._other_stages = {run.key: view.state_of_other_stage(run, ledger.directories.output) for run in of_this_job}
        self._nested = {inner.key for run in runs for inner in _nested_beside(run, ledger)}
        self._alive = [run for run in self._candidates if self._is_someone_elses_live_run(run)]
        # Other CI jobs that are alive in the directory. A line of the plain files may be theirs.
        self._other_jobs = [run for run in self._alive if run.ci and run.in_output and run.key not in self._agreed]

    def _is_someone_elses_live_run(self, run: Run) -> bool:
        return self._states[run.key].may_be_alive and run.key not in self._nested and not self._is_own(run)

    def _is_own(self, run: Run) -> bool:
        return self._view.in_this_job(run) and not self._other_stages[run.key]

    def apply(self) -> Choice:
        taken, foreign, undecided = [], [], []
        items: list[Item] = []
        for run in self._candidates:
            if self._is_own(run) or run.key in self._agreed:
                taken.append(run)
            elif reason := self._why_foreign(run):
                foreign.append((run, reason))
            elif self._may_be_another_jobs(run):
                items += _left_to_other_job(run, self._other_jobs[0])
            elif problem := self._why_unplaced(run):
                foreign.append((run, LeftBecause.UNSEEN))
                items.append(problem.as_item())
            elif self._needs_no_yes(run):
                taken.append(run)
            else:
                undecided.append((run, LeftBecause.NEEDS_CHOICE))
        with_nested = {run.key for run in self._ledger.with_nested(taken)}
        unfinished = [(run, reason) for run, reason in foreign if self._states[run.key] is not RunState.FINISHED]
        return exactly(self._ledger, self._view, taken)._replace(
            left=[(run, reason) for run, reason in (*unfinished, *undecided) if run.key not in with_nested],
            items=items,
            whole_directory=all(run.key in with_nested for run in self._alive),
        )

    def _why_foreign(self, run: Run) -> LeftBecause | None:
        """A nested run is left too, unless the run around it is taken."""
        if other_stage := self._other_stages.get(run.key):
            return LeftBecause.STILL_GOING if other_stage is RunState.RUNNING else LeftBecause.NEEDS_CHOICE
        if run.key in self._nested or (self._view.ci and run.is_recorded and not self._may_be_this_jobs(run)):
            return LeftBecause.OTHER_CI_JOB if self._view.ci and run.ci else LeftBecause.NOT_THIS_JOB
        return None

    def _may_be_this_jobs(self, run: Run) -> bool:
        """For a run that does not name this job. A journal without its start may be that of a job with no other."""
        if run.ci or run.is_unidentified or not self._view.may_act_on(run):
            return False
        has_own_run = any(map(self._view.in_this_job, self._candidates))
        return run.in_output or (run.condition.has_lost_records and not run.opened.marked and not has_own_run)

    def _may_be_another_jobs(self, run: Run) -> bool:
        if run.is_recorded or not self._other_jobs:
            return False
        # The process in a bare pytest.pid can itself be the other job's. By hand that is a choice like any other.
        return bool(self._view.ci) or self._other_jobs != [run]

    def _why_unplaced(self, run: Run) -> Problem | None:
        """No yes could help with a run of which neither a record nor a process is left."""
        is_blank = not run.place.namespace and not run.things_recorded and self._states[run.key].may_be_alive
        return self._view.unplaced(run) if is_blank else None

    def _needs_no_yes(self, run: Run) -> bool:
        if self._states[run.key] is RunState.FINISHED:
            return True
        if not self._has_directory:
            return False
        if run.origin is Origin.JOBS_FILE:  # Its lines may be any of the live runs'.
            return all(map(self._may_end_unasked, self._alive))
        if self._view.ci and run.has_processes and not run.root and run.opened.marked:
            return False  # Its first record is lost, and with it the name of any CI job that still needs it.
        return run not in self._alive or self._may_end_unasked(run)

    def _may_end_unasked(self, live: Run) -> bool:
        """Only the one live run of a directory, if no CI job has started it."""
        if len(self._alive) > 1 or live.ci or not (live.root or live.is_unidentified):
            return False
        if self._view.ci:  # A bare pytest.pid goes with the directory. A journal would name this job.
            return not live.is_recorded
        return not self._can_ask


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


def _require_directory(ledger: Ledger, view: Viewpoint) -> None:
    """In CI the job may have ended before it made the directory. By hand it is a typing error."""
    output = ledger.directories.output
    known = any(run.in_output for run in ledger.runs.values())
    if output and not ledger.snapshot.output.exists and not view.ci and not known:
        raise WrongCall(f"the directory {output} does not exist")


# Runs that have no journal: a bare pytest.pid, a PID or a mark that the user names, and a job's leftovers.


def from_pid_file(pid: int, file: File, ledger: Ledger, view: Viewpoint) -> Run | Item:
    """A run when the PID can only be the one that was written down, else the reason why not."""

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
    if other and view.has_better_claim(other, run):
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
