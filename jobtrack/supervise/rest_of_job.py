"""What a CI job still does when its script is over. It may use what the script has left running."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from jobtrack import ci
from jobtrack.base import clock, settings
from jobtrack.base.clock import Deadline
from jobtrack.ci.system import AfterScript
from jobtrack.ledger.living import LivingProcesses
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, open_files, procfs, programs, signals
from jobtrack.linux.open_files import log_of
from jobtrack.linux.procfs import Identity, Moment, Process
from jobtrack.linux.scan import Scanner
from jobtrack.linux.signals import EarlierSignal, lock
from jobtrack.record.handover import Handover
from jobtrack.results import RunEnd

_PAUSE = 0.5
# A signal to a group reaches its members one after the other.
_SIGNAL_LAG = 0.1
# After its SIGKILL, GitLab's runner waits 10 s more for the log.
_TIME_TO_GIVE_UP = 20.0
# A process that has lost its parent, and all below it.
_Tree = list[Process]


def wait_for(
    run: Run, handover: Handover, cancel: EarlierSignal, *, outlived_shell: bool
) -> tuple[RunEnd, EarlierSignal]:
    """For a hook's guard, once the job's shell has died. Returns how the job has ended, and when it was cancelled.

    Under `su` a cancel ends only that shell. `outlived_shell` says that the script lived at that moment.
    """
    if not (script := ci.system_of(run.ci).after_script):
        return RunEnd.UNKNOWN, cancel
    if handover.sentinel:
        signals.wait_for_any([handover.sentinel], Deadline(_SIGNAL_LAG))
    if not outlived_shell and not _is_cancelled(handover):
        with background_lock(run):
            _wait_for_background(run, handover, script.job_timeout)
        cancel = EarlierSignal.noticed_now() if _is_cancelled(handover) else cancel
    if _is_cancelled(handover):
        ending = RunEnd.CANCELLED
        _wait_for_cancelled_group(run, handover, cancel.sent, script)
    elif outlived_shell:
        ending = RunEnd.CANCELLED
    else:
        ending = RunEnd.EXITED if handover.sentinel else RunEnd.UNKNOWN
    return ci.ending_of_job(_wait_for_later_steps(run, script), otherwise=ending), cancel


def wait_if_interrupted(run: Run, handover: Handover) -> RunEnd:
    """For a backstop, once its shell has died. If the job was interrupted, it returns when all of the job is over."""
    script, was_killed = ci.system_of(run.ci).after_script, procfs.living(handover.command) is not None
    has_hung = script is not None and not _wait_for_the_log(run, handover, script, was_killed=was_killed)
    is_cancelled = handover.sentinel and signals.wait_for_any([handover.sentinel], Deadline(_SIGNAL_LAG))
    if not (was_killed or has_hung or is_cancelled):
        return RunEnd.EXITED
    signals.wait_for_all(filter(None, [run.opened.shell]), Deadline(math.inf))
    return ci.ending_of_job(_wait_for_later_steps(run, script) if script else {}, otherwise=RunEnd.CANCELLED)


def _wait_for_the_log(run: Run, handover: Handover, script: AfterScript, *, was_killed: bool) -> bool:
    """As the runner does. False if something still writes to it at the job's timeout, or long after a cancel."""
    scanner = Scanner(handover.watch[0].start)
    limit = Deadline(run.opened.times_out - clock.now() if run.opened.times_out else math.inf)
    while writers := [one for one, *_ in scanner.scan().processes.values() if log_of(one).intersection(handover.log)]:
        if limit.over:
            return False
        if was_killed or _is_cancelled(handover):
            limit = limit.within(script.kill_after_cancel + _TIME_TO_GIVE_UP)
        signals.wait_for_any([writers[0].identity], limit.within(_PAUSE))
    return True


def _is_cancelled(handover: Handover) -> bool:
    return handover.sentinel is not None and not procfs.living(handover.sentinel)


def background_lock(run: Run) -> AbstractContextManager[bool]:
    """The guard has it while it waits. That tells the next job that this one is not over."""
    return lock(f"background/{run.id}", Deadline(2 * _PAUSE))


def _wait_for_background(run: Run, handover: Handover, job_timeout: float) -> None:
    """For the commands that the script has left in the background with the job's log open.

    The runner waits for them, so a job may rely on that for an upload. But it would wait for a server for ever.
    So this ends when they are over or idle, or only servers have been left for the grace, or a cancel comes.
    """
    log, grace, sentinel = set(handover.log), handover.options.grace, handover.sentinel
    scanner, longest_rest = Scanner(run.began), max(grace, settings.IDLE_WAIT.read())
    timeout = Deadline(max(grace, run.opened.times_out - clock.now()) if run.opened.times_out else job_timeout)
    for_servers, for_the_idle = Deadline(grace), Deadline(longest_rest)
    work_before: dict[Identity, tuple[bytes, ...]] = {}
    while commands := _behind(log, _commands_of(run, scanner)):
        awaited = [process for command in commands if not _is_a_server(command) for process in command]
        if awaited:
            for_servers = Deadline(grace)
        work = {process.identity: procfs.work_done(process.pid) for process in awaited}
        if work != work_before:
            for_the_idle, work_before = Deadline(longest_rest), work
        if timeout.over or (for_the_idle if awaited else for_servers).over:
            return
        signals.wait_for_any([commands[0][0].identity, *filter(None, [sentinel])], Deadline(_PAUSE))
        if sentinel and not procfs.living(sentinel):
            return


def _commands_of(run: Run, scanner: Scanner) -> list[_Tree]:
    # A scanner remembers a process as it first saw it, with the parent of that time.
    processes = {found.pid: found for process in _marked(run, scanner) if (found := procfs.living(process.identity))}
    commands = defaultdict(list)
    for process in processes.values():
        top = process
        while top.parent in processes:
            top = processes[top.parent]
        commands[top.pid].append(process)
    return list(commands.values())


def _behind(log: set[str], commands: Sequence[_Tree]) -> list[_Tree]:
    """Those whose output goes to the log. A filter that is still fed is left out, and what feeds it stands for it."""
    found = _writers_to(log, commands)
    sources = []
    for command in found:
        inputs = {open_files.pipe_at(process, 0) for process in command}
        feeders = [other for other in _writers_to(inputs, commands) if other is not command]
        found += [feeder for feeder in feeders if feeder not in found]
        if not feeders:
            sources.append(command)
    return sources


def _writers_to(pipes: set[str], commands: Sequence[_Tree]) -> list[_Tree]:
    return [command for command in commands if any(log_of(process) & pipes for process in command)]


def _is_a_server(command: _Tree) -> bool:
    """It holds a GPU or listens on a port. What is spared stays in any case, and is not waited for either."""
    if mark.is_left_alone(command[0].pid):
        return True
    opened = [open_files.of(process) for process in command]
    sockets = {socket for files in opened for socket in files.sockets}
    return any(files.devices for files in opened) or bool(sockets and open_files.listening_ports(sockets))


def _wait_for_cancelled_group(run: Run, handover: Handover, cancel: Moment, script: AfterScript) -> None:
    """What the cancel has reached may be cleaning up. Nothing else has a reason to stop.

    Whatever writes to the log gets the grace, such as a filter behind `exec > >(ts)`. A shell that has started a
    command since the cancel is in a trap, and gets as long as the runner gives it.
    """
    scanner, grace = Scanner(run.began), Deadline(handover.options.grace)

    def writers_among(processes: Iterable[Process]) -> list[Process]:
        return [one for one in processes if one.group == handover.group and log_of(one).intersection(handover.log)]

    while writers := writers_among(_marked(run, scanner)):
        if not signals.wait_for_all([writer.identity for writer in writers], grace):
            break
    everyone = [seen.process for seen in Scanner(run.began).scan().processes.values()]
    starters = {process.parent for process in everyone if cancel.is_before_birth_of(process)}
    in_a_trap = writers_among(process for process in everyone if process.pid in starters)
    shells = [process.identity for process in in_a_trap if programs.is_shell(procfs.argv(process))]
    signals.wait_for_all(shells, Deadline(script.kill_after_cancel))


def _marked(run: Run, scanner: Scanner) -> list[Process]:
    return [seen.process for seen in scanner.scan().processes.values() if mark.same_family(seen.run, run.id)]


def _wait_for_later_steps(run: Run, script: AfterScript) -> Mapping[str, str]:
    """Returns the environment of a command of the after_script, once that is over. Empty if none was seen."""
    scanner = Scanner(run.began)
    while found := _next_step(run, script, scanner):
        shell, environ = found
        is_last = script.is_in(environ)
        signals.wait_for_any([shell.identity], Deadline(script.timeout(environ) if is_last else script.job_timeout))
        if is_last or procfs.living(shell.identity):
            return environ
    return {}


def _next_step(run: Run, script: AfterScript, scanner: Scanner) -> tuple[Process, Mapping[str, str]] | None:
    """Its shell, and the environment of one of its commands. The runner gives no sign of one, so this polls."""
    assert run.ci
    to_begin = Deadline(settings.AFTER_SCRIPT_WAIT.read())
    of_other_jobs: set[int] = set()
    for _ in Deadline(to_begin.left + script.timeout(os.environ)).polls(0.02, 0.1):
        living = LivingProcesses(seen.process for seen in scanner.scan().processes.values())
        for process in living.at_work_for(run.ci):
            if (environ := procfs.environ(process)) and (shell := ci.step_of(run.ci, process)):
                return shell, environ
        of_other_jobs |= {process.group for process, job in living.jobs.items() if not ci.same_job(job, run.ci)}
        has_timed_out = 0 < run.opened.times_out < clock.now()  # The runner then starts no further shell.
        if to_begin.over and (has_timed_out or living.nameless_steps.keys() <= of_other_jobs):
            return None
    return None
