"""Runs a command that submits Slurm jobs, and hears what it prints.

    the caller -> the stand-in -> the keeper -> the real command

The keeper outlives a kill of the caller's group, and gives a submission that is under way the time to name its job.
"""

import errno
import math
import os
import select
import signal
import time
from collections.abc import Iterable

from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import exit_of
from jobtrack.linux import title
from jobtrack.record.stand_in import RealCommand

_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "CONT")
_SIGNALS = [getattr(signal, f"SIG{name}") for name in _PASSED_ON]
# How long an sbatch whose caller was killed may go on, to learn its job's ID.
_IN_FLIGHT_TIMEOUT = 10.0


class Listener:
    """What a stand-in does in the keeper."""

    # Whether the command's output goes through `heard`, and whether it is going to name a job.
    reads_output = names_its_job = True
    # Whether the command may exit, and leave the rest of its work to a child.
    may_detach = False
    has_job = False
    # Whether to close the command's output once nobody reads on.
    may_stop_reading = False
    # When `look_around` is next due, on the monotonic clock.
    next_look: float | None = None

    def begin(self) -> None:
        """Before the command starts."""

    def heard(self, data: bytes) -> bytes:
        """Returns what to pass on. It gets no bytes at the end of the output."""
        return data

    def look_around(self) -> None:
        pass

    def ended(self, *, has_succeeded: bool) -> None:
        pass


def run(command: RealCommand, listener: Listener) -> int:
    """Ends as the command does."""
    title.show_as("keeper")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would take the exit code.
    lifeline, caller_end = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    if (keeper := _fork_or_become(command, mask)) == 0:
        os.close(caller_end)
        os._exit(_end_as(_keep(command, listener, lifeline, mask)))
    _pass_signals_to(keeper, mask)
    return _end_as(os.waitpid(keeper, 0)[1])


def occupy_closed_streams() -> None:
    """Else a pipe would get the number of one. They are closed again for the command."""
    while (fd := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(fd)


def _fork_or_become(command: RealCommand, mask: Iterable[int]) -> int:
    """At the user's limit on processes the command still runs, as it would have."""
    try:
        return os.fork()
    except OSError:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        command.argv = command.argv_without_keeper or command.argv
        command.replace_this_process()


def _keep(command: RealCommand, listener: Listener, lifeline: int, mask: Iterable[int]) -> int:
    """Returns the command's wait status."""
    listener.begin()
    output, command_end = os.pipe()
    if (child := _fork_or_become(command, mask)) == 0:
        if listener.reads_output:
            os.dup2(command_end, 1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        command.replace_this_process()
    os.close(command_end)
    ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    _pass_signals_to(child, mask)
    output_goes_on = _follow(child, listener, output, lifeline, ended)
    status = os.waitpid(child, 0)[1]
    if output_goes_on and listener.may_detach:
        _follow_in_the_background(listener, output)
    else:
        listener.ended(has_succeeded=status == 0)
    return status


def _follow(child: int, listener: Listener, output: int, lifeline: int, ended: int) -> bool:
    """Passes the command's output on until it exits. Returns whether something still has that output open.

    `lifeline` closes when the caller is killed, and `ended` can be read after a SIGCHLD.
    """
    watched, give_up = [ended, lifeline, output], None
    while True:
        # Once it has exited, only what is already in the pipe is its own output.
        done = exit_of(child)
        ready, _, _ = select.select(watched, [], [], 0 if done else _time_until(give_up, listener.next_look))
        if output in ready:
            data = os.read(output, 1 << 16)
            is_read = _pass_output_on(listener.heard(data))
            if not data or (not is_read and listener.may_stop_reading):
                watched.remove(output)
                os.close(output)
            elif not is_read and listener.has_job:
                os.kill(child, signal.SIGTERM)
        elif done:
            return output in watched
        listener.look_around()
        if ended in ready:
            os.read(ended, 1 << 10)
        if lifeline in ready:  # The caller was killed. SIGTERM makes srun and salloc release their allocation.
            watched.remove(lifeline)
            give_up = time.monotonic() + (_IN_FLIGHT_TIMEOUT if listener.names_its_job else 0)
        if give_up is not None and (listener.has_job or time.monotonic() >= give_up):
            os.kill(child, signal.SIGTERM)
            give_up = None


def _follow_in_the_background(listener: Listener, output: int) -> None:
    try:
        if os.fork():
            return
    except OSError:  # Then the caller has to wait for the rest.
        _follow_to_the_end(listener, output)
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _follow_to_the_end(listener, output)
        os._exit(0)


def _follow_to_the_end(listener: Listener, output: int) -> None:
    while True:
        data = os.read(output, 1 << 16)
        if not _pass_output_on(listener.heard(data)) or not data:
            return


def _time_until(*moments: float | None) -> float | None:
    """The first of them."""
    waits = [max(0.0, moment - time.monotonic()) for moment in moments if moment is not None]
    return min(waits, default=None)


def _pass_output_on(data: bytes) -> bool:
    """False when the reader is gone. sbatch takes no notice of a log that is full or closed."""
    try:
        Deadline(math.inf).write(1, data)
    except OSError as error:
        return error.errno != errno.EPIPE
    return True


def _pass_signals_to(child: int, mask: Iterable[int]) -> None:
    def pass_on(signum: int, _frame: object) -> None:
        try:
            # Only while it is an uncollected child is the PID certain to be its own.
            exit_of(child)
        except ChildProcessError:
            return
        os.kill(child, signum)

    for signum in _SIGNALS:
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end_as(status: int) -> int:
    """Dies of the same signal, or returns the same exit code."""
    if os.WIFSIGNALED(status):
        if (signum := os.WTERMSIG(status)) != signal.SIGKILL:
            signal.signal(signum, signal.SIG_DFL)
        os.kill(os.getpid(), signum)
        return 128 + signum
    return os.WEXITSTATUS(status)
