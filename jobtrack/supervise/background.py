"""The commands that a GitLab job's script has left in the background with the job's log open.

The runner waits for them, so a job may rely on that for an upload. But it would wait for a server for ever.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

from jobtrack.base import clock, settings
from jobtrack.base.deadline import Deadline
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, open_files, procfs, signals
from jobtrack.linux.lock import lock
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import Scanner

_PAUSE = 0.5
# GitLab's default, for a job that does not show its own.
_JOB_TIMEOUT = 3600.0
# A process that has lost its parent, and all below it.
Command = list[Process]


def log_of(pid: int) -> set[str]:
    """The pipes that it writes its output to. The runner goes on only when those of the job have no writer left."""
    targets = (procfs.link(f"/proc/{pid}/fd/{fd}") for fd in (1, 2))
    return {target for target in targets if target.startswith("pipe:")}


def lock_of(run: Run) -> AbstractContextManager[bool]:
    """The guard has it while it waits. That tells the next job that this one is not over."""
    return lock(f"background/{run.id}", Deadline(2 * _PAUSE))


def wait_for(run: Run, log: set[str], grace: float, sentinel: Identity | None) -> None:
    """Until they are over or idle, or only servers have been left for the grace, or a cancel ends the sentinel."""
    scanner, longest_rest = Scanner(run.began), max(grace, settings.IDLE_WAIT.read())
    timeout = Deadline(max(grace, run.opened.times_out - clock.now()) if run.opened.times_out else _JOB_TIMEOUT)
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


def _commands_of(run: Run, scanner: Scanner) -> list[Command]:
    marked = [seen.process for seen in scanner.scan().processes.values() if mark.same_family(seen.run, run.id)]
    # A scanner remembers a process as it first saw it, with the parent of that time.
    processes = {found.pid: found for process in marked if (found := procfs.living(process.identity))}
    commands = defaultdict(list)
    for process in processes.values():
        top = process
        while top.parent in processes:
            top = processes[top.parent]
        commands[top.pid].append(process)
    return list(commands.values())


def _behind(log: set[str], commands: Sequence[Command]) -> list[Command]:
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


def _writers_to(pipes: set[str], commands: Sequence[Command]) -> list[Command]:
    return [command for command in commands if any(log_of(process.pid) & pipes for process in command)]


def _is_a_server(command: Command) -> bool:
    """It holds a GPU or listens on a port. What is spared stays in any case, and is not waited for either."""
    if mark.read(command[0].pid)[0] in mark.LEFT_ALONE:
        return True
    held = [open_files.of(process) for process in command]
    sockets = {socket for files in held for socket in files.sockets}
    return any(files.devices for files in held) or bool(sockets and open_files.listening_ports(sockets))
