"""A reap: read, find, ask to stop, force, confirm, report."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.base.thread import Task
from jobtrack.kinds.processes import ending
from jobtrack.kinds.processes import items as outcomes
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.held import Held
from jobtrack.kinds.processes.ownership import DESCENDANT, Claim, Exemptions, RunIndex, Verdict
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Guarded, Job, Members, Seen, Session, Spared
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import procfs, signals
from jobtrack.linux.lock import turn
from jobtrack.linux.mark import short
from jobtrack.linux.place import Sight
from jobtrack.reap import build_report, write_result
from jobtrack.reap.choose import Choice
from jobtrack.results import Caller, Item, ItemKind, Outcome, Report

if TYPE_CHECKING:
    from jobtrack.kinds.slurm_jobs.jobs import Jobs

# Every step keeps to the deadline, except one that the kernel blocks. That one is left behind this much later.
_OVERTIME = 2.0
_MOST_TURNS = 64
_GUARD_SECONDS = 5.0
_OUT_OF_SIGHT = (Sight.REMOTE, Sight.HIDDEN)


def reap(
    choice: Choice,
    options: Options,
    deadline: Deadline,
    caller: Caller = Caller.REAP,
    deliver: Callable[[Report], object] = lambda report: None,
) -> Report:
    """`deliver` gets the report before the last step, which may end this process: cancelling its own Slurm job."""
    reaping = Reaping(choice, options, deadline, caller, this_host_only=caller.this_host_only)
    report = Task(reaping.phases).result(Deadline(deadline.left + _OVERTIME)) or reaping.unfinished()
    if not options.dry_run:
        write_result.write_result(
            caller, choice.view, deadline, reaping.ledger, reaping.runs, reaping.items, report.earlier
        )
    deliver(report)
    if reaping.jobs and not reaping.jobs.cancel_own_job():
        failed = Item(ItemKind.JOB, os.environ["SLURM_JOB_ID"], Outcome.UNKNOWN, "recorded")
        return report._replace(items=(*report.items, failed))
    return report


class Reaping:
    def __init__(self, choice: Choice, options: Options, deadline: Deadline, by: str, *, this_host_only: bool) -> None:
        self.ledger, self.view, self.runs = choice.ledger, choice.view, list(choice.taken)
        self.options, self.deadline = options, deadline
        self.jobs: Jobs | None = None
        self._by, self._this_host_only = by, this_host_only
        self._takes_latecomers = choice.whole_directory
        self._base = build_report.of_choice(choice, dry_run=options.dry_run)
        self.items: Sequence[Item] = ()
        # Waiting ends a little early, to leave time for the GPUs and the ledger.
        self._waiting = deadline.within(deadline.left - min(1.0, deadline.left / 10))
        self._resources = Held(deadline)
        self._survey = Finder(Exemptions(), self._on_found, dry_run=options.dry_run)
        self._stuck_since: float | None = None
        self._visited: dict[str, list[Item]] = {}

    def phases(self) -> Report:
        self._find()
        # A Slurm that is down does not hold up the processes here.
        first_jobs = Task(self._cancel_recorded_jobs)
        visits = Task(self._visit_nodes)
        if self._holds_an_allocation():
            visits.result(self._waiting)
        self._end_processes(taking_turns=True)
        self._note_live_sessions()
        visits.result(self._waiting)
        first_jobs.result(Deadline(self.deadline.left + _OVERTIME))
        self._see_jobs_out()
        if self._stuck_since is not None:
            ending.confirm(self._survey, self._waiting)
        if self._by == "reap" and not self.options.dry_run:
            self._hear_from_guards()
        return self._report()

    def _find(self) -> None:
        sights = [(run, self.view.sight(run)) for run in self.runs]
        here = [run for run, sight in sights if sight is Sight.HERE]
        self._survey.seek(
            RunIndex(here, [run for run, sight in sights if sight.searchable and sight is not Sight.HERE])
        )
        known = [*self.ledger.runs.values(), *self.runs]
        spared = [(run.uid, one) for run in known for one in run.all(Spared)]
        allocations: set[tuple[int, str]] = set()
        if any(one.job for _, one in spared):
            from jobtrack.kinds.slurm_jobs import recorded

            allocations = recorded.spared_allocations(known)
        self._survey.rules = self._survey.rules._replace(
            shared_daemons=self.options.shared_daemons,
            spared={(uid, one.process) for uid, one in spared if one.process},
            spared_jobs=allocations,
        )

    def _on_found(self, claims: Sequence[Claim]) -> None:
        self._resources.note(claims)
        # Only its parent ties a descendant to the run. The next reap needs more, if this one is killed half way.
        loose = [claim for claim in claims if claim.trace.evidence == DESCENDANT and claim.verdict is Verdict.OWNED]
        if loose and not self.options.dry_run:
            runs = {claim.trace.run.key: claim.trace.run for claim in loose if not claim.trace.job}.values()
            members = {run: tuple(one.process.identity for one in loose if one.trace.run is run) for run in runs}
            updates.add(
                self.ledger, [(run, Members(clock.now(), some)) for run, some in members.items()], self.deadline
            )

    def _end_processes(self, *, taking_turns: bool = False) -> None:
        if self.options.dry_run:
            self._survey.targets(Deadline(0))
            return
        with ExitStack() as turns:
            patience = self._grace()
            for run_id in sorted(run.id for run in self._survey.sought.runs if taking_turns)[:_MOST_TURNS]:
                turns.enter_context(turn(f"reap/{run_id}", patience))
            targets = self._survey.targets(self._waiting)
            targets = ending.ask_to_stop(self._survey, targets, self._grace())
            forced = clock.monotonic()
            if ending.force(self._survey, targets, self._waiting) or not self._survey.certain:
                self._stuck_since = self._stuck_since or forced

    def _grace(self) -> Deadline:
        """From now, and short enough to leave time for the force."""
        return Deadline(min(self.options.grace, self._waiting.left - min(2.0, self._waiting.left / 2)))

    def _holds_an_allocation(self) -> bool:
        """Ending an srun or a salloc here gives its nodes back, and with them the only way to visit them."""
        if not any(run.opened.slurm_job and self.view.sight(run) in _OUT_OF_SIGHT for run in self.runs):
            return False
        return any(claim.process.name in ("srun", "salloc") for claim in self._survey.look())

    def _note_live_sessions(self) -> None:
        """While a process of a session lived, its ID cannot have been anyone else's."""
        alive = {(claim.trace.run.family, claim.process.session) for claim in self._survey.claims.values()}
        seen = Seen(clock.now(), procfs.now(), session_only=True)
        for index, run in enumerate(self.runs):
            if any(one.kind == "run" and (run.family, one.sid) in alive for one in run.all(Session)):
                self.runs[index] = run.plus([seen])
                if not self.options.dry_run:
                    updates.add_to_state(self.ledger, [(run, seen)], self.deadline)

    def _slurm(self) -> "Jobs":
        if self.jobs is None:
            from jobtrack.kinds.slurm_jobs.jobs import Jobs

            self.jobs = Jobs(self.options, self._waiting)
        return self.jobs

    def _cancel_recorded_jobs(self) -> None:
        if not self._this_host_only and any(run.all(Job) for run in self.runs):
            # A run that is inside one of the jobs gets its teardown, and its node a visit, before that job goes.
            self._slurm().round(self.ledger, list(self.runs), hold={run.opened.slurm_job for run in self.runs})

    def _visit_nodes(self) -> None:
        out_of_sight = (run for run in self.runs if run.root and self.view.sight(run) in _OUT_OF_SIGHT)
        spared = self._survey.rules.spared_jobs
        due = [run for run in out_of_sight if run.id not in self._visited and not run.processes_gone]
        for run in due:
            if run.root and run.opened.parent and (run.uid, run.opened.slurm_job) in spared:
                item = self.view.absent_root(run)
                self._visited[run.id] = [item._replace(outcome=Outcome.SPARED, detail="its Slurm job is spared")]
        due = [run for run in due if run.opened.slurm_job and run.uid == self.view.uid and run.id not in self._visited]
        if due and not self._this_host_only:
            from jobtrack.kinds import remote

            self._visited |= remote.visit(due, self.ledger, self.view, self.options, self._waiting)

    def _see_jobs_out(self) -> None:
        """Until no job is left in the queue, and none that has left it wrote a new one into the ledger."""
        looks_left = 2 if self._survey.signalled else 1  # An sbatch that was killed in flight may land late.
        for _ in self._waiting.polls(0.02, 1.0):
            grew = self._read_again()
            followed = self._followed()
            runs = [] if self._this_host_only else self.runs
            if followed or any(run.submissions for run in runs):
                self._slurm().round(self.ledger, runs, by_session=True, followed=followed)
            if not (grew or (self.jobs and self.jobs.called_slurm)):
                return
            fates = self.jobs.followed if self.jobs else {}
            released = {job for job, fate in fates.items() if fate is Outcome.GONE}
            self._survey.rules = self._survey.rules._replace(released_jobs=released)
            self._end_processes()
            looks_left -= 1 if any(run.all(Session) for run in runs) else looks_left
            busy = looks_left > 0 or (self.jobs and self.jobs.waiting) or self._followed() - followed
            if self.options.dry_run or not (busy or self._read_again()):
                return

    def _hear_from_guards(self) -> None:
        """A guard that was reaping at the same time may have done most of it, and is about to write down what."""
        over = [run for run in self.runs if self.view.sight(run) is Sight.HERE and not self.view.root_lives(run)]
        if guards := [record.guard for run in over for record in run.all(Guarded)]:
            signals.wait_for_all(guards, self._waiting.within(_GUARD_SECONDS))
            if self._read_again():
                self._end_processes()
                self._see_jobs_out()
            self._base = self._base._replace(earlier=build_report.earlier_reaps(self.runs, dry_run=False))

    def _followed(self) -> set[tuple[int, str]]:
        claims = self._survey.present.values()
        return {(claim.trace.run.uid, claim.trace.job) for claim in claims if claim.verdict is Verdict.FOLLOWS_JOB}

    def _read_again(self) -> bool:
        """Whether the ledger names more than it did."""
        ledger = self.ledger.again(self._waiting)
        if ledger is self.ledger:
            return False
        before = len(self.runs), sum(run.submissions for run in self.runs)
        self.ledger, self.runs = ledger, ledger.with_nested([*self.runs, *self._late_runs(ledger)])
        self._find()
        self._visit_nodes()
        return before != (len(self.runs), sum(run.submissions for run in self.runs))

    def _late_runs(self, ledger: Ledger) -> list[Run]:
        """The rootless run and the bare lines that a submitter added while it was being ended."""
        if not self._takes_latecomers:
            return []
        fresh = (run for key, run in ledger.runs.items() if key not in self.ledger.runs and self.view.may_act_on(run))
        return [run for run in fresh if not run.root and (self.view.in_this_job(run) or (run.in_output and not run.ci))]

    def _report(self) -> Report:
        survey, dry_run = self._survey, self.options.dry_run
        waited = clock.monotonic() - (self._stuck_since or clock.monotonic())
        followed = self.jobs.followed if self.jobs else {}
        describer = outcomes.Describer(survey, self.ledger, followed, self.view.here.host, dry_run=dry_run)
        processes = self._resources.with_ports(
            {
                identity: describer.item(claim, self._resources.gpus_of(identity), waited)
                for identity, claim in survey.claims.items()
            }
        )
        items = [*(self.jobs.items.values() if self.jobs else ()), *self._absent_roots(), *processes.values()]
        items += [item for found in self._visited.values() for item in found]
        items += self._resources.release(processes, survey.sought.runs, dry_run=dry_run)
        items += self._resources.untracked_holders(survey)
        if not survey.certain:
            outcome, detail = Outcome.PLANNED if dry_run else Outcome.REMAINS, "a process keeps forking and exiting"
            items += [
                Item(ItemKind.PROCESS, "?", outcome, "marked", run.id, detail=detail) for run in survey.sought.runs
            ]
        weak = self._base.partly_traced or any(outcomes.weak_evidence(run) for run in survey.sought.runs)
        return self._with(items)._replace(notes=tuple(outcomes.notes(survey.sought.runs, survey)), partly_traced=weak)

    def _absent_roots(self) -> list[Item]:
        rooted = (run for run in self.runs if run.root and run.origin is not Origin.SLURM_JOB)
        unmet = (run for run in rooted if run.id not in self._visited)
        in_view = {claim.trace.run.key for claim in self._survey.claims.values()}
        return [
            self.view.absent_root(run, found_inside=run.key in in_view)
            for run in unmet
            if run.root not in self._survey.claims or self.view.sight(run) is not Sight.HERE
        ]

    def unfinished(self) -> Report:
        detail = "the reap was blocked in the kernel past its deadline"
        return self._with(
            [
                Item(ItemKind.PROCESS, short(run.id), Outcome.UNKNOWN, "ledger", run.id, detail=detail)
                for run in self.runs
            ]
        )

    def _with(self, items: Sequence[Item]) -> Report:
        listed = {summary.id for summary in self._base.runs if not summary.left}
        runs = (*self._base.runs, *(self.view.summary(run) for run in self.runs if run.id not in listed))
        late = [problem.as_item() for problem in self.ledger.problems if not problem.run]
        late = [item for item in late if item not in self._base.items]
        late = late if self.ledger.snapshot.output.hung or self.ledger.snapshot.state.hung else []
        self.items = items
        retry = build_report.retry_command(self.runs, self.ledger, items)
        return self._base._replace(runs=runs, items=(*items, *self._base.items, *late), retry=retry)
