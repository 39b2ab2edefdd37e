"""Runs one deferred command, in a helper that outlives the reaper. So a success is written down whoever is killed."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import exit_of, start_command
from jobtrack.kinds.commands.record import CommandFiles, Deferred, Named, named_file
from jobtrack.ledger import files
from jobtrack.linux.search_path import start_like_a_shell
from jobtrack.results import Outcome

STOP_TIMEOUT = 1.0


class CommandFate(NamedTuple):
    outcome: Outcome
    # It says nothing of the command.
    detail: str = ""
    # It was tried just now, so its output is worth showing.
    has_failed: bool = False


DONE_BEFORE = CommandFate(Outcome.GONE, "another reap has run it")


def run(stored: CommandFiles, environ: Mapping[str, str], deadline: Deadline, is_own_job: bool) -> CommandFate:
    os.setsid()
    _reset_signals()
    try:
        lock = files.open_private(stored.path, os.O_RDWR)
    except FileNotFoundError:  # Another reap has finished the run since this one looked.
        return DONE_BEFORE
    fate = _run_locked(stored, lock, environ, deadline, is_own_job)
    fcntl.flock(lock, fcntl.LOCK_UN)  # Else a daemon that the command has started would hold it for good.
    return fate


def _reset_signals() -> None:
    """`run` blocks signals and a guard ignores them. The command would inherit that."""
    for signum in signal.valid_signals():
        if signal.getsignal(signum) is signal.SIG_IGN and signum != signal.SIGPIPE:
            signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _run_locked(
    stored: CommandFiles, lock: int, environ: Mapping[str, str], deadline: Deadline, is_own_job: bool
) -> CommandFate:
    if not _take(lock, deadline):
        return CommandFate(Outcome.REMAINS, "another reap is still running it")
    if not os.fstat(lock).st_size or not (command := stored.read()):
        return DONE_BEFORE
    if reason := obstacle(command, is_own_job):
        return CommandFate(Outcome.REMAINS, reason)
    if failure := _failure_of(command, stored, lock, environ, deadline):
        return CommandFate(Outcome.REMAINS, failure, has_failed=True)
    os.ftruncate(lock, 0)
    os.fsync(lock)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(stored.output_path)
    return CommandFate(Outcome.ENDED)


def _take(lock: int, deadline: Deadline) -> bool:
    """flock has no timeout of its own."""
    for _ in deadline.polls(0.01, 0.2):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def obstacle(command: Deferred, is_own_job: bool) -> str:
    """Why it may not be run. Empty if it may."""
    if not is_own_job and (change := _change_in(command)):
        return f"refused: {change}"
    return "" if os.path.isdir(command.directory.path) else "its directory is gone"


def _change_in(command: Deferred) -> str:
    """By now the next job's checkout may be where this one's was."""
    arguments = [("a file that it names", named) for named in command.argument_files if os.path.exists(named.path)]
    for what, named in (("its directory", command.directory), ("its program", command.program), *arguments):
        if change := _change_of(named):
            return f"{what} {change}"
    return ""


def _change_of(named: Named) -> str:
    try:
        now = named_file(named.path, with_change=bool(named.changed))
    except OSError:
        return "is gone"
    is_same = named.identity.is_same_as(now.identity)
    if is_same is False or now.changed != named.changed:
        return "has been replaced"
    return "" if is_same or named.changed else "may have been replaced: its file system keeps no birth time"


def _failure_of(
    command: Deferred, stored: CommandFiles, lock: int, environ: Mapping[str, str], deadline: Deadline
) -> str:
    """Empty when it succeeded. Its output goes to a file, which a daemon that it starts keeps nobody waiting on."""
    try:
        process = _start(command, environ, _output_file(stored), lock)
    except OSError as error:
        if error.errno == errno.ENOENT and os.path.exists(command.program.path):
            return "it cannot be started: its first line names no interpreter that exists, as with CRLF line ends"
        return f"it cannot be started: {cause(error)}"
    try:
        code = process.wait(deadline.timeout)
    except subprocess.TimeoutExpired:
        _stop(process)
        return "it did not end in time: give a longer --deadline"
    if code < 0:
        return f"it died of signal {-code}"
    return f"it failed with exit {code}" if code else ""


def _output_file(stored: CommandFiles) -> int:
    try:
        return os.open(stored.output_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    except OSError:  # A full disk may be what the command is there to mend.
        return subprocess.DEVNULL


def _start(command: Deferred, environ: Mapping[str, str], output: int, lock: int) -> "subprocess.Popen[bytes]":
    """The command inherits the lock. So no reap starts a second one beside it, even if this helper is killed."""
    directory = command.directory.path
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    how = streams | {"cwd": directory, "env": {**environ, "PWD": directory}, "pass_fds": [lock]}
    return start_like_a_shell(
        lambda path, argv: start_command(argv, executable=path, **how), command.program.path, command.argv
    )


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """With its group. It is not collected until then, so the group's ID cannot be anyone else's."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGTERM)
        for _ in Deadline(STOP_TIMEOUT).polls(0.01, 0.1):
            if exit_of(process.pid):
                break
        os.killpg(process.pid, signal.SIGKILL)
