"""The end of a reap: writes each run's verdict and its history entry, and drops the runs that are clean."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate

from jobtrack import ci
from jobtrack.base import clock, log, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.history import writing
from jobtrack.ledger import files, log_files, records, updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Reaped, Spared
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux.mark import short
from jobtrack.linux.place import Visibility
from jobtrack.reap import build_report, choose
from jobtrack.reap.driver import TakenRuns
from jobtrack.reap.interface import Request
from jobtrack.report import hangs, logs
from jobtrack.results import (
    OF_PROCESSES,
    UNSETTLED,
    Caller,
    Evidence,
    Item,
    ItemKind,
    Outcome,
    Report,
    Whereabouts,
)
from jobtrack.rules.selection import Policy
from jobtrack.rules.verdict import Coverage, verdict
from jobtrack.table import OF_OTHER_HOSTS

_MOST_ITEMS_KEPT, _MOST_FRAMES_KEPT = 2000, 10_000
_REPORT_FILE = "jobtrack-report.txt"


def verdicts(request: Request, taken: TakenRuns, report: Report) -> dict[Run, Reaped]:
    items_of = grouped(report.items, lambda item: item.run)
    return {run: _reaped(run, items_of.get(run.id, []), report, request, taken.ledger) for run in taken.runs}


def write_result(verdicts: Mapping[Run, Reaped], report: Report, request: Request, ledger: Ledger) -> None:
    done = _write_down(verdicts, report, request, ledger)
    for run, reaped in verdicts.items():
        fate = "leaves" if run in done else "stays in"
        log.trace(f"run {short(run.id)} is {'clean' if reaped.clean else 'not clean'}, and {fate} the state directory")
    writing.add(list(verdicts), report, request.policy, ledger, request.deadline)
    drop(done, report, ledger, request.deadline)
    for run, reaped in verdicts.items():
        if run.origin is Origin.PID_FILE and reaped.remaining and run.uid == request.view.uid:
            updates.begin_in_state(ledger, choose.with_journal(run, reaped, ledger.directories), request.deadline)


def write_stacks(report: Report, taken: TakenRuns, deadline: Deadline) -> tuple[str, ...]:
    """Adds each run's stacks to that run's output directory, which need not be this reap's. Returns the files."""
    outputs = {run.id: updates.output_of(run, taken.ledger) for run in taken.runs if run.uid == os.geteuid()}
    written = []
    for output, found in grouped(report.whereabouts, lambda one: outputs.get(one.run)).items():
        heading = f"# run {short(found[0].run)}, {log_files.time_stamp()}"
        lines = "".join(f"{text.inert(line)}\n" for line in (heading, *hangs.in_full(found)))
        path = output and os.path.join(output, hangs.FILE)
        if path and not updates.failure_of(partial(files.append, path, lines), deadline):
            written.append(path)
    return tuple(written)


def write_report(report: Report, taken: TakenRuns, request: Request) -> None:
    """For the job's artifacts. It is added to the file, since an earlier report there may be of another run."""
    output = taken.ledger.directories.output
    own = [
        run for run in taken.runs if run.in_output and run.uid == os.geteuid() and updates.output_of(run, taken.ledger)
    ]
    is_news = any(not run.finished or report.has(Outcome.ENDED) for run in own)
    if output and is_news and not request.policy.is_sent:
        lines = f"# jobtrack {request.policy.caller}, {log_files.time_stamp()}\n{logs.for_a_file(report)}\n"
        updates.failure_of(partial(files.append, os.path.join(output, _REPORT_FILE), lines), request.deadline)


def drop(runs: Sequence[Run], report: Report, ledger: Ledger, deadline: Deadline) -> None:
    """The one way in which a run leaves the state directory. Those that the verdict does not call clean stay."""
    clean = {run.id for run in runs}.intersection(report.clean)
    updates.retire(ledger, clean, deadline, outlived=_outlived(ledger.with_nested(runs), report.items))


def _write_down(verdicts: Mapping[Run, Reaped], report: Report, request: Request, ledger: Ledger) -> list[Run]:
    """Returns the runs that the state directory no longer needs."""
    with_earlier = {earlier.run for earlier in report.earlier}
    # A record by `reap` also says that the earlier reports have been shown.
    shown = with_earlier if request.policy.shows_earlier else set()
    news = [(run, reaped) for run, reaped in verdicts.items() if _is_news(reaped, run) or run.id in shown]
    in_output = updates.add_to_output(ledger, news, request.deadline)

    with_items = with_earlier | {run.id for run, reaped in news if reaped.items or reaped.whereabouts}
    for_the_jobs_reap = with_items | {run.id for run in verdicts if _is_beside_another_stage(run, ledger)}
    unread = for_the_jobs_reap if request.policy.unattended else set()
    clean = (run for run, reaped in verdicts.items() if reaped.clean)
    done = dict.fromkeys(run for run in clean if run.id not in unread or _is_found_without_state(run, in_output))
    kept = [(run, reaped) for run, reaped in news if run not in done]
    written = in_output | updates.add_to_state(ledger, kept, request.deadline)

    for run, reaped in kept:
        is_own = run.is_recorded and run.uid == request.view.uid
        if is_own and run.id not in written and (reaped.items or reaped.remaining):
            log.warn(f"cannot write down what was found of run {short(run.id)}, so a later reap may not show it")
    return list(done)


def _is_beside_another_stage(run: Run, ledger: Ledger) -> bool:
    """Such a run stays on record. Else its stage's reap would see no run of its own, and take the other stage's."""
    others = (other for other in ledger.runs.values() if other.key != run.key and not other.finished)
    return bool(run.opened.stage) and any(ci.same_job(other.ci, run.ci) for other in others)


def _reaped(run: Run, items: Sequence[Item], report: Report, request: Request, ledger: Ledger) -> Reaped:
    """`items` are the run's."""
    policy, is_postponed = request.policy, run.id in report.postponed
    # What is open behind ssh keeps its own records unreleased.
    own_items = [item for item in items if not item.via]
    open_jobs = [item for item in own_items if item.kind == ItemKind.JOB and item.outcome in UNSETTLED]
    every_job_named = len(open_jobs) <= _MOST_ITEMS_KEPT and all(item.evidence != Evidence.LEDGER for item in open_jobs)
    was_looked_at = build_report.was_looked_at(run, own_items, request.view, broke_off=report.broke_off)
    unfreed = {pid for item in own_items for pid in item.pids}
    if not was_looked_at:
        unfreed.update(run.unfreed)
    lost_trails = [item for item in items if item.is_lost_trail]
    processes_gone, clean = verdict(items, _coverage(run, policy, ledger)._replace(is_postponed=is_postponed))
    return Reaped(
        time=clock.now(),
        by=policy.caller,
        processes_gone=processes_gone,
        clean=clean,
        covers=run.submissions,
        covers_owned=run.owned_counts,
        items=_notable(items) if policy.unattended or policy.is_sent else _stored(lost_trails),
        unfreed=tuple(sorted(unfreed)),
        number=1 + max((reaped.number for reaped in run.latest_reaps), default=0),
        looked=was_looked_at,
        remaining=_stored(
            [item for item in own_items if item.kind in OF_PROCESSES and item.outcome is Outcome.REMAINS]
        ),
        jobs_seen=run.may_have_jobs and not policy.this_host_only and every_job_named,
        open_jobs=tuple(item.id for item in open_jobs[:_MOST_ITEMS_KEPT]),
        postponed=is_postponed or (run.is_postponed and not was_looked_at),
        torn=run.condition.torn_lines,
        whereabouts=_stored_whereabouts(run, report) if policy.unattended else (),
    )


def _stored_whereabouts(run: Run, report: Report) -> tuple[Whereabouts, ...]:
    found = [one for one in report.whereabouts if one.run == run.id]
    sizes = accumulate(1 + sum(len(stack.frames) for stack in one.threads) for one in found)
    return tuple(one for one, size in zip(found, sizes, strict=True) if size <= _MOST_FRAMES_KEPT)


def _coverage(run: Run, policy: Policy, ledger: Ledger) -> Coverage:
    view = ledger.view
    owns_elsewhere = any(owns.place.host != view.here.host or owns.kind in OF_OTHER_HOSTS for owns in run.unsettled())
    has_unproved_end = run.has_processes and not run.processes_gone
    return Coverage(
        root_lives=view.root_lives(run),
        has_newer_lines=run.has_newer_lines,
        is_presumed_gone=has_unproved_end and view.visibility(run) is Visibility.PROBABLY_REPLACED,
        has_things_elsewhere=policy.this_host_only and (run.may_have_jobs or owns_elsewhere),
        has_unread_journal=ledger.may_hide_more_of(run),
    )


def _is_news(reaped: Reaped, run: Run) -> bool:
    """A run may stay for long. Every command reads its journal, so that must not grow with each sweep."""
    alike = (one for one in run.latest_reaps if one._replace(time=reaped.time, number=reaped.number) == reaped)
    # The hook's sweep backs off by the time of the last failure.
    is_known = any(one.postponed or one.time > reaped.time - settings.OLDER_THAN.default for one in alike)
    if reaped.by == Caller.SWEEP and is_known:
        return False
    return not run.finished or bool(reaped.items or reaped.remaining or reaped.postponed or reaped.torn)


def _notable(items: Sequence[Item]) -> tuple[Item, ...]:
    unsettled = [item for item in items if item.outcome in UNSETTLED]
    settled = [item for item in items if item.outcome in (Outcome.ENDED, Outcome.UNTRACKED) or item.is_left_in_place]
    return _stored(unsettled + settled)


def _stored(items: Sequence[Item]) -> tuple[Item, ...]:
    return tuple(map(records.stored_item, items[:_MOST_ITEMS_KEPT]))


def _is_found_without_state(run: Run, in_output: Collection[str]) -> bool:
    """By the reap that is to show what `run` or a guard has ended. A CI job's may have no output directory."""
    return run.ci is None and run.id in in_output


def _outlived(runs: Sequence[Run], items: Sequence[Item]) -> Collection[str]:
    """The runs in whose family something stays alive."""
    able_to_submit = (item for item in items if item.kind in (ItemKind.PROCESS, ItemKind.JOB))
    staying = {item.run for item in able_to_submit if item.outcome in (Outcome.SPARED, Outcome.UNTRACKED)}
    families = {run.family for run in runs if run.id in staying or run.all(Spared)}
    return {run.id for run in runs if run.family in families}
