"""The signals that come to `run`. It acts on a cancel, and passes the others on to its command."""

import math
import os
import signal
import threading
from collections.abc import Callable
from functools import partial

from jobtrack.base import thread
from jobtrack.base.clock import Deadline
from jobtrack.linux import procfs, signals
from jobtrack.linux.procfs import Identity
from jobtrack.linux.search_path import on_terminal
from jobtrack.linux.signals import CANCELS
from jobtrack.record.guards import start_sentinel
from jobtrack.supervise.anchor import ALL_WERE_SIGNALLED, AnchoredCommand

# `run`'s threads send these to its main thread.
_SHELL_DIED, _WORK_DONE = signal.SIGRTMIN, signal.SIGRTMIN + 1
TIME_IS_UP, SILENCE = signal.SIGRTMIN + 3, signal.SIGRTMIN + 4
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# A terminal sends these to its whole foreground group.
_FROM_A_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)
_SENT_BY_THE_KERNEL = 0x80  # SI_KERNEL


class Inbox:
    """Blocks the signals, so that each waits until it is asked for."""

    def __init__(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # One that the caller ignores, as under nohup, cancels nothing.
        self.cancels = [signum for signum in CANCELS if signal.getsignal(signum) is not signal.SIG_IGN]
        self._heard = signal.valid_signals() - (_JOB_CONTROL if on_terminal() else set())
        self.callers_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._heard)
        self._main_thread = threading.get_ident()
        self._anchor_was_signalled = False

    def watch(self, shell: Identity) -> Identity | None:
        """The death of the job's shell is a cancel, and so is one of its process group. Returns any sentinel.

        From GitLab Runner 19.1 the shell traps SIGTERM, and waits for its command. If that is `timeout`, which makes a
        process group of its own, nothing of the run is signalled. So a sentinel stays in the shell's group.
        """
        sentinel = start_sentinel(shell.pid, self.cancels, os.pipe()[0]) if _has_left_group_of(shell) else None
        watched = [shell, sentinel] if sentinel else [shell]
        self.tell_after(partial(signals.wait_for_any, watched, Deadline(math.inf)), _SHELL_DIED)
        return sentinel

    def tell_after(self, wait: Callable[[], object], signum: int) -> None:
        """Waits in a thread, and then sends the signal to the main thread."""
        threading.Thread(target=self._do_and_tell, args=(wait, signum), daemon=True).start()

    def _do_and_tell(self, work: Callable[[], object], signum: int) -> None:
        work()
        signal.pthread_kill(self._main_thread, signum)

    def wait_for(self, child: AnchoredCommand) -> int | None:
        """The signal that cancelled the run or that stands for a time limit, or None when the command ended."""
        while not child.ended:
            info = signal.sigwaitinfo(self._heard)
            is_typed = info.si_code == _SENT_BY_THE_KERNEL and info.si_signo in _FROM_A_TERMINAL
            if is_typed and not child.own_session:
                continue  # The command got it too, and may be a debugger that lives on.
            if cancel := self._cancel_in(info):
                return cancel
            if info.si_signo in (TIME_IS_UP, SILENCE) and info.si_pid == os.getpid() and not child.ended:
                return info.si_signo
            if info.si_signo == ALL_WERE_SIGNALLED and child.anchor and info.si_pid == child.anchor.pid:
                self._anchor_was_signalled = True
            elif info.si_signo != signal.SIGCHLD and info.si_pid != os.getpid():  # Its own is a SIGPIPE of the relay.
                child.send(info.si_signo)
        return None

    def _cancel_in(self, info: signal.struct_siginfo) -> int | None:
        if info.si_signo == _SHELL_DIED and info.si_pid == os.getpid():
            return signal.SIGTERM
        return info.si_signo if info.si_signo in self.cancels else None

    def has_a_cancel(self) -> bool:
        return not signal.sigpending().isdisjoint({*self.cancels, _SHELL_DIED})

    def all_were_signalled(self) -> bool:
        return self._anchor_was_signalled or ALL_WERE_SIGNALLED in signal.sigpending()

    def wait_for_work(self, work: Callable[[], object], after_a_cancel: float, *, cancelled: bool) -> None:
        """Does it in a thread. That may take any time, but after a cancel only so many seconds."""
        thread.start(partial(self._do_and_tell, work, _WORK_DONE))
        deadline = Deadline(after_a_cancel if cancelled else math.inf)
        while not deadline.over:
            if info := signal.sigtimedwait(self._heard, deadline.timeout):
                if info.si_signo == _WORK_DONE and info.si_pid == os.getpid():
                    return
                if self._cancel_in(info):
                    deadline = deadline.within(after_a_cancel)


def _has_left_group_of(shell: Identity) -> bool:
    """Only a group that the shell leads is the job's. Any other is the runner's."""
    process = procfs.living(shell)
    return process is not None and process.group == shell.pid and process.group != os.getpgrp()
