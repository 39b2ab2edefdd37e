"""`jobtrack run`: records a command before it starts, and reaps it when it ends or is cancelled."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from jobtrack import ci
from jobtrack.base import clock, hung, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.log import never_raising, warn
from jobtrack.base.settings import Options
from jobtrack.kinds.processes import stacks
from jobtrack.kinds.slurm.record import record_session
from jobtrack.ledger import updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import RUN_SESSION, Ended, Seen, Session, Superseded
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, procfs, programs, signals, title
from jobtrack.linux.mark import short
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Identity
from jobtrack.linux.signals import CANCELS, EarlierSignal
from jobtrack.reap import choose, hangs
from jobtrack.reap.steps import reap
from jobtrack.record import capture, runs
from jobtrack.record.capture import Following, usable_directories
from jobtrack.record.guards import start_guard
from jobtrack.record.handover import handover_for
from jobtrack.record.runs import Recorded
from jobtrack.results import Item, ItemKind, Report, RunEnd, unchecked
from jobtrack.rules import selection
from jobtrack.supervise.anchor import AnchoredCommand
from jobtrack.supervise.inbox import SILENCE, TIME_IS_UP, Inbox
from jobtrack.supervise.relay import Relay, wait_for_filters

_LAST_WORDS_TIMEOUT = 1.0
_TIMED_OUT = 124  # As with timeout(1).
_ENDINGS_BY_CODE: dict[int | None, RunEnd] = {
    _TIMED_OUT: RunEnd.TIMED_OUT,
    **{128 + signum: RunEnd.KILLED for signum in (*CANCELS, signal.SIGKILL)},
}


class RunOptions(NamedTuple):
    following: Following
    supersede: str = ""
    watch_shell: bool = True
    # In seconds. 0 is no limit.
    timeout: float = 0
    idle_timeout: float = 0


class Started(NamedTuple):
    recorded: Recorded
    variables: dict[str, str]
    guard: Identity | None = None
    # Kept here too, in case the ledger is erased or cannot be written.
    session: Session | None = None


def run(
    command: Sequence[str],
    output: str | None,
    options: Options,
    asked: RunOptions,
    show: Callable[[Report], object],
) -> NoReturn:
    """Exits as the command did, whatever became of the clean-up."""
    title.show_as("run")
    inbox = Inbox()
    relay = Relay(is_watched=bool(asked.idle_timeout))
    child = AnchoredCommand(command, relay.connect_command, inbox.callers_mask)
    relay.start()
    started = _start(child, output, options, asked)
    if started and asked.supersede:
        with never_raising("end the earlier run"):
            _supersede(started.recorded, child, options, show)
    sentinel = None
    if started and asked.watch_shell and (shell := started.recorded.opened.shell):
        with never_raising("watch the job's shell"):
            sentinel = inbox.watch(shell)
    # What waits in Python's buffer would count as silence.
    unbuffered = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1")} if asked.idle_timeout else {}
    child.release(unbuffered | (started.variables if started else {}))
    with never_raising("set the time limits"):
        if asked.timeout:
            inbox.tell_after(partial(time.sleep, asked.timeout), TIME_IS_UP)
        if asked.idle_timeout:
            inbox.tell_after(partial(relay.wait_for_silence, asked.idle_timeout), SILENCE)

    cancel = inbox.wait_for(child)
    limit, code_at_limit = _limit_reached(cancel, asked, child) if cancel in (TIME_IS_UP, SILENCE) else ("", 0)

    def deliver(report: Report) -> None:
        _while_the_log_is_read(relay, partial(show, report), inbox, options, cancelled=cancel is not None)

    if started:
        if cancel is None and not child.has_left_nothing():
            with never_raising("wait for the command's filters"):
                wait_for_filters(relay, Deadline(options.grace), inbox.has_a_cancel)
        with never_raising("clean up"):
            _clean_up(started, child, cancel, limit, options, deliver, inbox)
    elif cancel:
        child.send(signal.SIGTERM if limit else cancel)
    code = child.collect(Deadline(0 if started else options.grace))
    if not relay.finishing:
        last_words = partial(warn, f"timed out: {limit}") if limit else lambda: None
        _while_the_log_is_read(relay, last_words, inbox, options, cancelled=cancel is not None)
    if sentinel:
        signals.dismiss(sentinel)
    _exit_with(code_at_limit if limit else code, on_terminal=not child.own_session)


def _limit_reached(which: int, asked: RunOptions, child: AnchoredCommand) -> tuple[str, int]:
    """In words, and the exit code for it."""
    words = {
        TIME_IS_UP: f"the run had reached its limit of {asked.timeout:.10g} s",
        SILENCE: f"nothing was printed for {asked.idle_timeout:.10g} s",
    }[which]
    if (result := stacks.result_of_pytest(procfs.living(child.identity))) is None:
        return words, _TIMED_OUT
    return f"{words}. pytest had given its result, exit {result}, and hung", result


def _exit_with(code: int, *, on_terminal: bool) -> NoReturn:
    if on_terminal and code == 128 + signal.SIGINT:
        # A shell script stops at Ctrl-C only if its command died of it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
    os._exit(code)  # Python's own exit would wait for a thread that a stalled log blocks.


def _while_the_log_is_read(
    relay: Relay, last_words: Callable[[], object], inbox: Inbox, options: Options, *, cancelled: bool
) -> None:
    """Passes on the rest of the output. A slow reader is waited for, but after a cancel only for the grace."""

    def write() -> None:
        with never_raising("report"):
            relay.finish()
            last_words()

    inbox.wait_for_work(write, max(options.grace, _LAST_WORDS_TIMEOUT), cancelled=cancelled)


def _start(child: AnchoredCommand, output: str | None, options: Options, asked: RunOptions) -> Started | None:
    """The command runs whatever fails here."""
    started = None
    with never_raising("record the command"):
        directories = usable_directories(output)
        recorded = runs.record_process(
            child.pid,
            directories,
            exported=True,
            becomes=child.name,
            key=asked.supersede,
            anchor=child.anchor,
        )
        if child.anchor:
            mark.write(child.anchor.pid, mark.ANCHOR, recorded.run_id)
        variables = {settings.RUN_VARIABLE: recorded.run_id} | hung.variables()
        if directories.output and directories.output != settings.output_dir():
            variables[settings.OUTPUT_DIR.variable] = directories.output
        started = Started(recorded, variables)
        guard = start_guard(recorded, options, watch_shell=asked.watch_shell, wrapper=procfs.identity_of(os.getpid()))
        started = started._replace(guard=guard)
        if not asked.following.captures:
            variables[settings.NO_CAPTURE.variable] = "1"
        set_up = partial(_with_capture, started, child, options, asked.following)
        started = hung.give_up_in_time("capture what the command starts", set_up) or started
    return started


def _with_capture(started: Started, child: AnchoredCommand, options: Options, asked: Following) -> Started:
    variables = started.variables | capture.set_up(started.recorded, asked).as_variables()
    session = _record_session(started.recorded, child, options) if asked.captures else None
    return started._replace(variables=variables, session=session)


def _record_session(recorded: Recorded, child: AnchoredCommand, options: Options) -> Session | None:
    if child.session:
        return record_session(recorded.journal, child.session, RUN_SESSION)
    if not recorded.opened.ci:
        return None
    from jobtrack.kinds.slurm.sessions import record_terminal_session

    return record_terminal_session(recorded, options)


def _clean_up(
    started: Started,
    child: AnchoredCommand,
    cancel: int | None,
    limit: str,
    options: Options,
    deliver: Callable[[Report], object],
    inbox: Inbox,
) -> None:
    noticed = EarlierSignal.noticed_now()
    ended = Ended(clock.now(), RunEnd.TIMED_OUT if limit else _how_it_ended(cancel, child), limit)
    handover, located = handover_for(started.recorded, options), None
    if ended.how != RunEnd.EXITED:
        glance = choose.handed_over(handover, Deadline(0))  # The reap itself waits longer for a ledger that hangs.
        cut_short = glance._replace(taken=[run.plus([ended]) for run in glance.taken])
        located = hangs.before_ending(cut_short, options, selection.RUN, child.read_stacks)
    passed_on = _pass_on(cancel, child, options)

    def earlier_signal() -> EarlierSignal | None:
        """The reap asks after its scan. Whoever signals every process may come to `run` well before the others."""
        if not cancel or limit:
            return None
        child.wait_for_idle_anchor()
        if inbox.all_were_signalled():
            return noticed._replace(to_all=True)
        return passed_on if child.own_session else noticed

    seen, deadline = Seen(clock.now(), procfs.now(), ended=child.ended), Deadline(options.deadline)
    choice = choose.handed_over(handover, deadline, [seen, ended])
    if started.session:
        choice = choice._replace(taken=[choice.taken[0].plus([started.session]), *choice.taken[1:]])
        choice = choice.with_problems(_problems_if_erased(started.recorded))
    superseded = choice.taken[0].all(Superseded)
    successor = superseded[0].by if superseded else ""
    report = reap(
        choice,
        options,
        deadline,
        selection.RUN,
        lambda one: deliver(one._replace(superseded_by=successor)),
        earlier_signal,
        located,
    )
    # The guard has all its code loaded, so it may succeed where this reap broke off.
    if started.guard and not report.broke_off:
        for guard in {started.guard, *choice.taken[0].guards}:
            signals.dismiss(guard)


def _how_it_ended(cancel: int | None, child: AnchoredCommand) -> RunEnd:
    """A command that has crashed has ended by itself."""
    return RunEnd.CANCELLED if cancel else _ENDINGS_BY_CODE.get(child.code, RunEnd.EXITED)


def _problems_if_erased(recorded: Recorded) -> list[Item]:
    directories = recorded.journal.directories
    if not recorded.written or hung.find(directories.journals) or any(map(os.path.isdir, directories.journals)):
        return []
    detail = "it was erased during the run, so the Slurm jobs, containers and paths that it named may be left"
    return [unchecked(directories.state, detail, recorded.run_id, ItemKind.JOB)]


def _pass_on(cancel: int | None, child: AnchoredCommand, options: Options) -> EarlierSignal | None:
    """Only SIGINT and SIGHUP, and not to a pytest. The reap itself sends SIGTERM, or SIGINT to a pytest."""
    root = procfs.living(child.identity)
    if cancel not in (signal.SIGINT, signal.SIGHUP) or not root or programs.is_pytest(procfs.argv(root)):
        return None
    sent = EarlierSignal(procfs.moment(), root.identity)
    child.send(cancel)
    signals.wait_for_any([root.identity], Deadline(min(options.grace / 2, 1)))
    return sent


def _supersede(own: Recorded, child: AnchoredCommand, options: Options, show: Callable[[Report], object]) -> None:
    """Ends this user's earlier runs with the same key, project, job name and host, or gives way to a later one.

    Each run is recorded before it reads the ledger, so of two that start together at least one sees the other.
    Whichever does, the earlier one ends.
    """
    deadline = Deadline(options.deadline)
    ledger = Ledger.read(own.journal.directories, deadline)
    view = ledger.view
    this = Run(own.run_id, view.uid, [own.opened])
    enclosing = {run.id for run in ledger.lineage(this)}
    others = [run for run in ledger.runs.values() if run.root and run.id not in enclosing and not run.finished]
    in_slot = [run for run in others if _slot(run) == _slot(this) and not _are_side_by_side(run, this)]
    later = [run for run in in_slot if view.visibility(run) is Visibility.HERE and _birth(run) > _birth(this)]
    if winner := next(filter(view.root_lives, later), None):
        warn(f"superseded by run {short(winner.id)}")
        child.send(signal.SIGTERM)
    elif earlier := [run for run in in_slot if run not in later]:
        updates.add(ledger, [(run, Superseded(clock.now(), own.run_id)) for run in earlier], deadline)
        show(reap(choose.exactly(ledger, earlier), options, deadline))


def _slot(run: Run) -> tuple[object, ...]:
    """What two runs must have in common for one to replace the other."""
    project = run.ci and (run.ci.provider, run.ci.server, run.ci.project)
    return run.uid, run.place.host, run.opened.key, project, run.opened.job_name


def _are_side_by_side(one: Run, other: Run) -> bool:
    """On GitHub and Jenkins the jobs of a matrix have one name, and the link of their pipeline."""
    if not one.ci or not other.ci or not one.ci.url:
        return False
    return one.ci.url == other.ci.url and not ci.same_job(one.ci, other.ci)


def _birth(run: Run) -> tuple[int, int]:
    assert run.root
    return run.root.start, run.root.pid
