"""`jobtrack run`: records a command before it starts, and reaps it when it ends or is cancelled."""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from jobtrack.base import clock, hung, settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.log import never_raising, warn
from jobtrack.base.settings import Options
from jobtrack.ledger.records import RUN_SESSION, Ended, Seen, Session, Superseded
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, procfs, programs, signals, title
from jobtrack.linux.mark import short
from jobtrack.linux.procfs import Identity
from jobtrack.linux.signals import CANCELS, EarlierSignal
from jobtrack.record import capture, runs, start_guard
from jobtrack.record.directories import usable_directories
from jobtrack.record.runs import Recorded
from jobtrack.results import Caller, ItemKind, Problem, Report, RunEnd
from jobtrack.supervise import filters
from jobtrack.supervise.held_child import HeldChild
from jobtrack.supervise.inbox import Inbox
from jobtrack.supervise.job_shell import ShellWatch
from jobtrack.supervise.relay import Relay

_LAST_WORDS_TIMEOUT = 1.0


class RunOptions(NamedTuple):
    supersede: str = ""
    capture: bool = True
    watch_shell: bool = True
    containers: bool = False
    tmp: bool = False
    ssh: Sequence[str] = ()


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
    relay = Relay()
    child = HeldChild(command, relay.connect_command, inbox.callers_mask)
    relay.start()
    started = _start(child, output, options, asked)
    if started and asked.supersede and _gives_way(started.recorded, options, show):
        child.send(signal.SIGTERM)
    watch = _watch_shell(started, inbox) if started and asked.watch_shell else None
    child.release(started.variables if started else {})

    cancel = inbox.wait_for(child)

    def deliver(report: Report) -> None:
        _while_the_log_is_read(relay, partial(show, report), inbox, options, cancelled=cancel is not None)

    if started:
        if cancel is None and not child.has_left_nothing():
            with never_raising("wait for the command's filters"):
                filters.wait_for(relay, Deadline(options.grace), inbox.has_a_cancel)
        with never_raising("clean up"):
            _clean_up(started, child, cancel, options, deliver, inbox)
    elif cancel:
        child.send(cancel)
    code = child.collect(Deadline(0 if started else options.grace))
    if not relay.finishing:
        _while_the_log_is_read(relay, lambda: None, inbox, options, cancelled=cancel is not None)
    if watch:
        watch.close()
    _exit_with(code, on_terminal=not child.own_session)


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


def _start(child: HeldChild, output: str | None, options: Options, asked: RunOptions) -> Started | None:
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
        own = procfs.process(os.getpid())
        guard = start_guard.start_guard(recorded, options, watch_shell=asked.watch_shell, wrapper=own and own.identity)
        started = started._replace(guard=guard)
        if not asked.capture:
            variables[settings.NO_CAPTURE.variable] = "1"
        set_up = partial(_with_capture, started, child, options, asked)
        started = hung.give_up_in_time("capture what the command starts", set_up) or started
    return started


def _with_capture(started: Started, child: HeldChild, options: Options, asked: RunOptions) -> Started:
    recorded, variables = started.recorded, dict(started.variables)
    folder = capture.install(
        recorded.journal, recorded.opened, slurm=asked.capture, containers=asked.containers, ssh=asked.ssh
    )
    if folder:
        variables["PATH"] = capture.first_on_path(folder)
    if asked.tmp:
        variables |= _own_tmpdir(recorded)
    session = _record_session(recorded, child, options) if asked.capture and capture.can_submit() else None
    return started._replace(variables=variables, session=session)


def _own_tmpdir(recorded: Recorded) -> dict[str, str]:
    with never_raising("give the command a TMPDIR of its own"):
        from jobtrack.record import paths

        if path := paths.own_tmpdir(recorded.journal):
            return {"TMPDIR": path}
    return {}


def _record_session(recorded: Recorded, child: HeldChild, options: Options) -> Session | None:
    if child.session:
        return capture.record_session(recorded.journal, child.session, RUN_SESSION)
    if not recorded.opened.ci:
        return None
    from jobtrack.supervise import ci_terminal

    return ci_terminal.record_session(recorded, options)


def _gives_way(recorded: Recorded, options: Options, show: Callable[[Report], object]) -> bool:
    from jobtrack.supervise.supersede import supersede

    with never_raising("end the earlier run"):
        result = supersede(recorded, options)
        if isinstance(result, Run):
            warn(f"superseded by run {short(result.id)}")
            return True
        show(result)
    return False


def _watch_shell(started: Started, inbox: Inbox) -> ShellWatch | None:
    if shell := started.recorded.opened.shell:
        with never_raising("watch the job's shell"):
            return ShellWatch(shell, inbox.cancels, inbox.tell_that_the_shell_died)
    return None


def _clean_up(
    started: Started,
    child: HeldChild,
    cancel: int | None,
    options: Options,
    deliver: Callable[[Report], object],
    inbox: Inbox,
) -> None:
    noticed = EarlierSignal.noticed_now()
    ended = Ended(clock.now(), _how_it_ended(cancel, child))
    passed_on = _pass_on(cancel, child, options)

    from jobtrack.reap import choose
    from jobtrack.reap.steps import reap

    def earlier_signal() -> EarlierSignal | None:
        """The reap asks after its scan. Whoever signals every process may come to `run` well before the others."""
        if cancel and inbox.all_were_signalled(child):
            return noticed._replace(to_all=True)
        return noticed if cancel and not child.own_session else passed_on

    seen, deadline = Seen(clock.now(), procfs.now(), ended=child.ended), Deadline(options.deadline)
    choice = choose.handed_over(start_guard.handover_for(started.recorded, options), deadline, [seen, ended])
    if started.session:
        choice = choice._replace(taken=[choice.taken[0].plus([started.session]), *choice.taken[1:]])
        choice = choice.with_problems(_problems_if_erased(started.recorded))
    superseded = choice.taken[0].all(Superseded)
    successor = superseded[0].by if superseded else ""
    report = reap(
        choice,
        options,
        deadline,
        Caller.RUN,
        lambda one: deliver(one._replace(superseded_by=successor)),
        earlier_signal,
    )
    # The guard has all its code loaded, so it may succeed where this reap broke off.
    if started.guard and not report.broke_off:
        for guard in {started.guard, *choice.taken[0].guards}:
            signals.send(guard, signal.SIGKILL)


def _how_it_ended(cancel: int | None, child: HeldChild) -> RunEnd:
    """A command that has crashed has ended by itself."""
    if cancel:
        return RunEnd.CANCELLED
    was_killed = child.code in [128 + signum for signum in (*CANCELS, signal.SIGKILL)]
    return RunEnd.KILLED if was_killed else RunEnd.EXITED


def _problems_if_erased(recorded: Recorded) -> list[Problem]:
    directories = recorded.journal.directories
    if not recorded.written or hung.find(directories.journals) or any(map(os.path.isdir, directories.journals)):
        return []
    detail = "it was erased during the run, so the Slurm jobs, containers and paths that it named may be left"
    return [Problem(directories.state, detail, recorded.run_id, ItemKind.JOB)]


def _pass_on(cancel: int | None, child: HeldChild, options: Options) -> EarlierSignal | None:
    """Only SIGINT and SIGHUP, and not to a pytest. The reap itself sends SIGTERM, or SIGINT to a pytest."""
    root = procfs.living(child.identity)
    if cancel not in (signal.SIGINT, signal.SIGHUP) or not root or programs.is_pytest(procfs.argv(root)):
        return None
    sent = EarlierSignal(procfs.moment(), root.identity)
    child.send(cancel)
    signals.wait_for_any([root.identity], Deadline(min(options.grace / 2, 1)))
    return sent
