"""Finds a CI job's runs whose journal its reap cannot find: after a changed or read-only home, a full disk or sudo.

Their processes have a mark, and mostly the job's variables.
"""

import os
from collections.abc import Collection, Iterator, Sequence

from jobtrack import ci
from jobtrack.base import settings
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.base.settings import Options
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Opened
from jobtrack.ledger.run import Condition, Run
from jobtrack.linux import mark, procfs
from jobtrack.linux.procfs import Process
from jobtrack.reap.choose import Choice
from jobtrack.reap.steps import look_at
from jobtrack.record import opening
from jobtrack.results import UNSETTLED, CiJob, Evidence, ItemKind, Outcome
from jobtrack.rules import selection

_NO_RECORD = "its run may be this job's, but no record of it is in reach"


def added_to(choice: Choice, options: Options, deadline: Deadline) -> Choice:
    """Adds the runs that are proved to be this job's, and reports as unknown those that may be."""
    ledger, view = choice.ledger, choice.view
    if not view.ci:
        return choice
    # A journal that names neither a root nor a job, as a full disk leaves one, counts as no record.
    nameless = {run.id for run, _ in choice.left if run.has_processes and not run.root and not run.ci}
    proved, doubtful = [], {}
    for run_id, carriers in _marks_of_its_time(view.ci, ledger, nameless, options, deadline):
        jobs = list(filter(None, map(ci.job_of_process, carriers)))
        if any(ci.different_jobs(job, view.ci) for job in jobs):
            continue
        is_of_this_stage = ci.stage_of(procfs.environ(carriers[0])) == ci.stage_of(ci.own_environ())
        if jobs and is_of_this_stage and not mark.same_family(run_id, mark.read(0)[1]):
            proved.append(_as_run(run_id, carriers[0], ledger))
        elif (jobs or ci.is_detached(carriers[0])) and (remedy := _remedy(run_id, carriers[0])):
            doubtful[_as_run(run_id, carriers[0], ledger)] = f"left: {_NO_RECORD}. If it is this job's: {remedy}"
    # A mark may be only on what an earlier reap has left on purpose, such as podman's helpers. That needs no report.
    report = look_at([*proved, *doubtful], ledger, options, deadline, selection.REAP._replace(this_host_only=True))
    held = grouped((item for item in report.items if item.outcome in UNSETTLED), lambda item: item.run)
    doubts = [
        item._replace(outcome=Outcome.UNKNOWN, evidence=Evidence.NONE, detail=detail)
        for run, detail in doubtful.items()
        for item in held.get(run.id, ())
        if item.kind == ItemKind.PROCESS and item.is_one_thing
    ]
    taken = [run for run in proved if run.id in held]
    left = [(run, reason) for run, reason in choice.left if run.id not in held]
    return choice._replace(taken=[*choice.taken, *taken], left=left, items=[*choice.items, *doubts])


def _marks_of_its_time(
    job: CiJob, ledger: Ledger, nameless: Collection[str], options: Options, deadline: Deadline
) -> Iterator[tuple[str, Sequence[Process]]]:
    """Each run that has no record, with its processes, the oldest first. The runner's hook reaps its own."""
    marks = {pid: opening.carried(pid, {}) for pid in procfs.pids()}
    unknown = (pid for pid, run_id in marks.items() if run_id in nameless or (run_id and not ledger.named(run_id)))
    living = (process for process in map(procfs.process, unknown) if process and not process.dead)
    for run_id, carriers in grouped(sorted(living, key=lambda one: one.start), lambda one: marks[one.pid]).items():
        is_the_hooks = any(procfs.environ(one).get(settings.HOOK_VARIABLE) == run_id for one in carriers)
        may_be_this_jobs = not is_the_hooks and procfs.wall_time(carriers[0].start) >= _start_of(job, options)
        # A neighbour may have been recorded since the ledger was read.
        if may_be_this_jobs and (run_id in nameless or not ledger.again(deadline).named(run_id)):
            yield run_id, carriers


def _start_of(job: CiJob, options: Options) -> float:
    """The earliest time at which the job may have started. The shell of an after_script is younger than that."""
    system = ci.system_of(job)
    spanning = None if system.after_script else ci.job_shell(job, os.getpid())
    return procfs.wall_time(spanning.start) if spanning else system.start_of(ci.own_environ()) - options.clock_skew


def _as_run(run_id: str, oldest: Process, ledger: Ledger) -> Run:
    view = ledger.view
    cookies = ci.cookies(view.ci, ci.own_environ())
    opened = Opened(procfs.wall_time(oldest.start), view.here, ci=view.ci, marked=True, cookies=cookies)
    return Run(run_id, view.uid, [opened], condition=Condition(has_lost_records=True))


def _remedy(run_id: str, oldest: Process) -> str:
    """Empty unless it is this user's or root's. Other users have CI jobs, whose variables cannot be read."""
    status, words = procfs.status(oldest.pid), f"reap --run {mark.short(run_id)}"
    # sudo has a PATH of its own, which lacks a virtual environment.
    by_user = {0: f"sudo $(command -v jobtrack) {words}", os.geteuid(): f"jobtrack {words}"}
    return by_user.get(status.uid, "") if status else ""
