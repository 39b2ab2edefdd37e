"""The anchor: the parent of `run`'s command, and a subreaper, so that every orphan of the command becomes its child.

It leads a session and a group of its own, holds none of the job's files, and exits when its last child has. So whatever
is below it is the run's, with or without a mark, and its exit is the kernel's word that nothing is left.
"""

import contextlib
import marshal
import math
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from jobtrack.base import helper_process, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.kinds.processes import stacks
from jobtrack.linux import libc, mark, place, procfs, programs, signals, title
from jobtrack.linux.procfs import Identity
from jobtrack.linux.search_path import become, on_terminal, restore_signals
from jobtrack.linux.signals import CANCELS
from jobtrack.results import Stack

_SET_CHILD_SUBREAPER = 36
# The anchor sends this to `run` when it gets a SIGTERM of its own. Then Slurm or systemd is signalling every process.
ALL_WERE_SIGNALLED = signal.SIGRTMIN + 2
# `run` sends this to the anchor.
_BECOME_PY_SPY = signal.SIGRTMIN + 5
_KILL_TIMEOUT = 1.0
_ANCHOR_EXIT_TIMEOUT = 0.05
_ANCHOR_IDLE_TIMEOUT = 0.5


def _become_subreaper() -> bool:
    try:
        import ctypes
    except ImportError:  # Python was built without libffi. The command then runs without an anchor.
        return False
    on, unused = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(libc.load().prctl(_SET_CHILD_SUBREAPER, on, unused, unused, unused) == 0)


def _serve(command: int, news: int) -> NoReturn:
    """Collects children until there is none. The command's exit code is written to `news`."""
    try:
        wrapper = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        title.show_as("anchor", hide_environment=True)  # Some CI systems kill whatever has their cookie.
        os.chdir("/")
        news = helper_process.keep_only(news)
        while True:
            command = _collect(command, news, wrapper)
            info = signal.sigwaitinfo((signal.SIGCHLD, _BECOME_PY_SPY, *CANCELS))
            if info.si_signo in CANCELS and command and info.si_pid == command:  # As with `kill $PPID`.
                _tell(wrapper, info.si_signo)
            elif info.si_signo == signal.SIGTERM:
                _tell(wrapper, ALL_WERE_SIGNALLED)
            elif info.si_signo == _BECOME_PY_SPY and info.si_pid == wrapper:
                argv = stacks.sampling_command()
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
                os.execvpe(argv[0], argv, {"PATH": os.environ.get("PATH", "")})
    finally:
        os._exit(0)


def _collect(command: int, news: int, wrapper: int) -> int:
    """Returns the command's PID, or 0 once it has ended. Raises ChildProcessError when no child is left."""
    while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if ended.si_pid == command:  # Told first, so that the code is not lost if this process is killed.
            with contextlib.suppress(BrokenPipeError):
                os.write(news, bytes([_exit_code(ended)]))
            _tell(wrapper, signal.SIGCHLD)
            command = 0
        os.waitpid(ended.si_pid, 0)
    return command


def _exit_code(ended: os.waitid_result) -> int:
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status


def _tell(wrapper: int, signum: int) -> None:
    if os.getppid() == wrapper:
        with contextlib.suppress(ProcessLookupError):
            os.kill(wrapper, signum)


class AnchoredCommand:
    """The process of `run`'s command. It is kept from starting until it has been recorded and marked.

    Off a terminal it gets a new session and a new process group, and leads neither. A leader could not call `setsid`.

    This process is a subreaper too. So the command becomes its child if the anchor is killed, and no exit code is lost.
    """

    def __init__(self, command: Sequence[str], connect_output: Callable[[], None], mask: Iterable[int]) -> None:
        self.name = text.title(os.path.basename(command[0]))[: programs.NAME_LENGTH] or "?"
        self._code: int | None = None
        gate, self._gate = os.pipe()
        self._news, news = os.pipe()
        is_prepared, prepared = os.pipe()
        can_anchor = _become_subreaper()
        self.own_session = can_anchor and not on_terminal()
        self._child = helper_process.fork()
        if self._child == 0:
            try:
                if can_anchor:
                    self._fork_from_anchor(news)
                connect_output()
                restore_signals()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                os.close(self._gate)
                os.write(prepared, b"%d" % os.getpid())
                os.close(prepared)
                _become_when_released(command, gate)
            finally:
                os._exit(126)
        for fd in (gate, news, prepared):
            os.close(fd)
        # The anchor closes its end when it is ready too.
        self.pid = int(helper_process.read_to_end(is_prepared, Deadline(math.inf)) or self._child)
        os.close(is_prepared)
        self.session = self._child if self.own_session else None
        self.identity = procfs.identity_of(self.pid)
        self.anchor = procfs.identity_of(self._child) if self._child != self.pid else None

    def _fork_from_anchor(self, news: int) -> None:
        """Returns in the command's process. Where there is no room for another process, that is this one."""
        _become_subreaper()
        if self.own_session:
            os.setsid()
        try:
            command = helper_process.fork()
        except OSError:
            return
        if not command:
            return
        if self.own_session:
            _move_to_new_group(command)
        else:  # From inside a terminal's session it would keep the job's process group from counting as orphaned.
            os.setsid()
        _serve(command, news)

    def release(self, variables: dict[str, str]) -> None:
        with contextlib.suppress(BrokenPipeError), open(self._gate, "wb") as gate:
            gate.write(marshal.dumps(variables))

    def send(self, signum: int) -> None:
        with contextlib.suppress(PermissionError):  # It has become another user.
            if self.identity:
                signals.send(self.identity, signum)

    @property
    def ended(self) -> bool:
        """A SIGCHLD comes whenever this may have changed."""
        if self._code is None:
            self._collect_children()
        if self._code is None and Deadline(0).readable(self._news) and (news := os.read(self._news, 1)):
            self._code = news[0]
        return self._code is not None

    @property
    def code(self) -> int | None:
        return self._code if self.ended else None

    def _collect_children(self) -> None:
        """Orphans too, such as a guard. As long as it is a zombie, it seems to live."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
                if ended.si_pid == self.pid:
                    self._code = _exit_code(ended)

    def wait_for_idle_anchor(self) -> None:
        """On a busy host the anchor may have a signal, and still be waiting for the CPU to tell `run` of it."""
        for _ in Deadline(_ANCHOR_IDLE_TIMEOUT).polls(0.001, 0.01):
            process = procfs.living(self.anchor)
            if not process or process.state != "R":
                return

    def read_stacks(self, deadline: Deadline) -> dict[int, tuple[Stack, ...]]:
        """Replaces the anchor with py-spy, since Yama lets an ancestor read all that is below it.

        The anchor is gone afterwards. So this is only for the moment before a reap that can do without it.
        """
        if not self.anchor or _is_needed_as_evidence(self.anchor):
            return {}
        samples = libc.file_in_memory(stacks.SAMPLES)
        signals.send(self.anchor, _BECOME_PY_SPY)
        # On SIGINT it stops sampling, and writes what it has.
        for signum, patience in ((signal.SIGINT, deadline.left * 2 / 3), (signal.SIGKILL, math.inf)):
            if not signals.wait_for_any([self.anchor], deadline.within(patience)):
                signals.send(self.anchor, signum)
        try:
            return stacks.in_samples(procfs.read(f"/proc/self/fd/{samples}"))
        except ValueError:  # It was refused too, or has not finished.
            return {}

    def has_left_nothing(self) -> bool:
        return self.anchor is not None and signals.wait_for_any([self.anchor], Deadline(_ANCHOR_EXIT_TIMEOUT))

    def collect(self, timeout: Deadline) -> int:
        if not self.ended and self.identity and not signals.wait_for_any([self.identity], timeout):
            self.send(signal.SIGKILL)
        for _ in Deadline(_KILL_TIMEOUT).polls(0.001, 0.05):
            if self.ended:
                break
        if self.has_left_nothing():
            self._collect_children()  # Only so does the command's CPU time reach `time`.
        return 128 + signal.SIGKILL if self._code is None else self._code


def _is_needed_as_evidence(anchor: Identity) -> bool:
    """Only the anchor vouches for a process that has lost its mark or changed its user, or that hidepid hides."""
    below = [(mark.read(one.pid)[0], procfs.status(one.pid)) for one in procfs.descendants(anchor.pid)]
    has_changed = any(status and (not tag or status.uid != os.getuid()) for tag, status in below)
    return has_changed or not place.here().init_start


def _move_to_new_group(pid: int) -> None:
    """Out of the anchor's, which a `kill -KILL 0` must not reach. A child that exits at once lends its PID."""
    with contextlib.suppress(OSError):
        if (leader := helper_process.fork()) == 0:
            os._exit(0)
        os.setpgid(leader, leader)
        os.setpgid(pid, leader)


def _become_when_released(command: Sequence[str], gate: int) -> None:
    if variables := helper_process.read_to_end(gate, Deadline(math.inf)):
        environ = procfs.own_environ() | marshal.loads(variables)
        environ = {name: value for name, value in environ.items() if name not in settings.OF_ONE_RUN}
        become(command[0], command, environ, "jobtrack: ")
