"""Stands in for sbatch, srun or salloc: `python -I -S stand_in.py FOLDER NAME ARGUMENT...`.

    the caller -> this process -> the keeper, in a session of its own -> the real command

The keeper writes its session ID down before the command starts, and the job ID as soon as sbatch prints it. It outlives
a kill of the caller's group, and the session ID finds the job when even the keeper is killed or sbatch times out.

This runs for every submission, so it imports only modules that load at once: no json, re, typing or signal.
"""

import _signal  # type: ignore[import-not-found]
import errno
import os
import select
import sys
import time

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

from jobtrack.ledger import files
from jobtrack.linux import label
from jobtrack.record import real_command
from jobtrack.record.real_command import Command
from jobtrack.record.stand_in_ledger import Target, line, targets_before
from jobtrack.record.wrapper_sessions import WrapperSessions
from jobtrack.slurm import config

_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "CONT")
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _PASSED_ON]
_INITIAL_NAMESPACE = "pid:[4026531836]"
# How long an sbatch whose caller was killed may go on, to learn its job's ID.
_IN_FLIGHT_TIMEOUT = 10.0


def main(own_folder: str, name: str, arguments: list[str]) -> int:
    folders = real_command.folders_from(own_folder)
    found = real_command.candidates(name, folders)
    real_command.restore_signals()
    _occupy_closed_streams()
    command = Command(found, [name, *arguments])
    if name == "srun" and config.own_job():  # A step in an allocation that is already there.
        command.replace_this_process()
    ledger = Ledger(targets_before(command.path, folders))
    if not command.is_sbatch and os.isatty(0) and "--no-shell" not in arguments:  # It needs the terminal's session.
        ledger.session(os.getsid(0), "shared", command.argv)
        command.replace_this_process()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # Ignored, it would take the exit code.
    lifeline, caller_end = os.pipe()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
    if (keeper := _fork_or_become(command, mask)) == 0:
        os.close(caller_end)
        os._exit(_end_as(_keep(command, ledger, lifeline, mask)))
    _pass_signals_to(keeper, mask)
    return _end_as(os.waitpid(keeper, 0)[1])


def _occupy_closed_streams() -> None:
    """Else a pipe would get the number of one. They are closed again for the command."""
    while (fd := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(fd)


def _fork_or_become(command: Command, mask: set[int]) -> int:
    """At the user's limit on processes the command still runs, as it would have."""
    try:
        return os.fork()
    except OSError:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        command.replace_this_process()
        raise


class Ledger:
    def __init__(self, targets: list[Target]) -> None:
        self._targets = targets
        self._since = time.time()
        self._sessions: list[int] = []

    def session(self, sid: int, kind: str, argv: list[str]) -> None:
        """Each counts from the start of the call."""
        self._sessions.append(sid)
        try:
            directory = "" if os.readlink("/proc/self/ns/pid") == _INITIAL_NAMESPACE else os.getcwd()
        except OSError:
            directory = "/"
        fields = {"host": os.uname().nodename, "sid": sid, "kind": kind, "directory": directory, "label": label.own()}
        clusters = {config.submit_cluster(), *_clusters_in(argv)}
        self._write("".join(line("session", self._since, fields | {"cluster": cluster}) for cluster in clusters))

    def submitted(self, number: str, cluster: str) -> None:
        usual = config.submit_cluster()
        call = {"sid": os.getpid(), "since": self._since, "last_pid": _last_pid(), "label": label.own()}
        job = line("job", time.time(), {"id": number, "cluster": cluster or usual, **call})
        self._write(job + self._ending(job=True), config.plain_id(number, cluster))

    def succeeded(self) -> None:
        self._write(self._ending(job=False))

    def _ending(self, *, job: bool) -> str:
        fields = {"since": self._since, "job": job}
        return "".join(line("session_end", time.time(), {"sid": sid, **fields}) for sid in self._sessions)

    def _write(self, lines: str, plain: str = "") -> None:
        for target in self._targets:
            if not target.add(lines) and plain:
                target.note_loss()
        for path in {target.plain_files for target in self._targets if plain}:
            try:
                files.append(os.path.join(path, files.JOBS_FILE), f"{plain}\n")
            except OSError:
                continue


def _last_pid() -> int:
    return int(files.text_of("/proc/loadavg").rpartition(" ")[2] or 0)


def _clusters_in(argv: list[str]) -> list[str]:
    """Those named with -M, before the user's own script or program and its arguments begin."""
    named = config.named_clusters()
    for index, word in enumerate(argv[1:]):
        previous = argv[index]
        if previous in ("-M", "--cluster", "--clusters"):
            named = word
        elif word.startswith(("-M", "--cluster=", "--clusters=")):
            named = word[2:] if word.startswith("-M") else word.partition("=")[2]
        elif not word.startswith("-") and (not previous.startswith("-") or "=" in previous):
            break
    return [cluster for cluster in named.split(",") if cluster]


def _keep(command: Command, ledger: Ledger, lifeline: int, mask: set[int]) -> int:
    """Returns the command's wait status."""
    os.setsid()
    ledger.session(os.getpid(), "submit", command.argv)
    output, command_end = os.pipe()
    if (child := _fork_or_become(command, mask)) == 0:
        if command.is_sbatch:
            os.dup2(command_end, 1)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        command.replace_this_process()
    os.close(command_end)
    ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(wake)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.signal(_signal.SIGPIPE, _signal.SIG_IGN)
    _pass_signals_to(child, mask)
    recorded = _follow(child, command, ledger, output, lifeline, ended)
    status = os.waitpid(child, 0)[1]
    if status == 0 and not recorded:
        ledger.succeeded()
    return status


def _follow(child: int, command: Command, ledger: Ledger, output: int, lifeline: int, ended: int) -> bool:
    """Passes the command's output on until it exits. Returns whether a job ID in it was recorded.

    `lifeline` closes when the caller is killed, and `ended` can be read after a SIGCHLD.
    """
    watched, text, recorded = [ended, lifeline, output], b"", False
    wrapper = WrapperSessions() if command.is_sbatch and command.may_be_a_wrapper else None
    give_up = None
    while True:
        # Once it has exited, only what is already in the pipe is its own output.
        done = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        timeout = _time_until(give_up, wrapper.next_look if wrapper else None)
        ready, _, _ = select.select(watched, [], [], 0 if done else timeout)
        if output in ready:
            if not (data := os.read(output, 1 << 16)):
                watched.remove(output)
            text = (text + data)[-4096:]
            if not recorded and (job := _job_in(text, command.argv)):
                ledger.submitted(*job)
                recorded = True
                wrapper = None  # With the ID, no session is needed to find the job.
            if not _pass_output_on(data) and recorded:
                os.kill(child, _signal.SIGTERM)
        elif done:
            return recorded
        if wrapper:
            for sid in wrapper.new_ones():
                ledger.session(sid, "submit", command.argv)
        if ended in ready:
            os.read(ended, 1 << 10)
        if lifeline in ready:  # The caller was killed. SIGTERM makes srun and salloc release their allocation.
            watched.remove(lifeline)
            give_up = time.monotonic() + (_IN_FLIGHT_TIMEOUT if command.is_sbatch else 0)
        if give_up is not None and (recorded or time.monotonic() >= give_up):
            os.kill(child, _signal.SIGTERM)
            give_up = None


def _time_until(*moments: float | None) -> float | None:
    """The first of them."""
    waits = [max(0.0, moment - time.monotonic()) for moment in moments if moment is not None]
    return min(waits, default=None)


def _job_in(output: bytes, argv: list[str]) -> tuple[str, str] | None:
    """The number and the cluster. A bare number counts only when it was asked for: wrappers print others."""
    parsable = any(word.startswith("--pars") for word in argv)
    for text in output.decode("ascii", "replace").split("\n")[:-1]:
        words = text.split()
        if words[:3] == ["Submitted", "batch", "job"] and words[4:6] in ([], ["on", "cluster"]):
            number, cluster = "".join(words[3:4]), "".join(words[6:7])
        elif parsable and len(words) == 1:
            number, _, cluster = words[0].partition(";")
        else:
            continue
        if number.isdigit():
            return number, cluster
    return None


def _pass_output_on(data: bytes) -> bool:
    """False when the reader is gone. sbatch takes no notice of a log that is full or closed."""
    try:
        while data:
            try:
                data = data[os.write(1, data) :]
            except BlockingIOError:
                select.select([], [1], [])
    except OSError as error:
        return error.errno != errno.EPIPE
    return True


def _pass_signals_to(child: int, mask: set[int]) -> None:
    def pass_on(signum: int, _frame: object) -> None:
        try:
            # Only while it is an uncollected child is the PID certain to be its own.
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        os.kill(child, signum)

    for signum in _SIGNALS:
        if _signal.getsignal(signum) != _signal.SIG_IGN:
            _signal.signal(signum, pass_on)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _end_as(status: int) -> int:
    """Dies of the same signal, or returns the same exit code."""
    if os.WIFSIGNALED(status):
        if (signum := os.WTERMSIG(status)) != _signal.SIGKILL:
            _signal.signal(signum, _signal.SIG_DFL)
        os.kill(os.getpid(), signum)
        return 128 + signum
    return os.WEXITSTATUS(status)


if __name__ == "__main__":
    os._exit(main(sys.argv[1], sys.argv[2], sys.argv[3:]))
