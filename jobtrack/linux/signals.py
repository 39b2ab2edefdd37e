"""Signals to the processes of this host, and waits for their end or for a lock that one of them holds.

None can hit a reused PID. No descriptor is kept, so any number of processes fits any limit.
"""

import errno
import os
import signal
from _socket import AF_UNIX, SOCK_NONBLOCK, SOCK_STREAM, socket  # `socket` builds enums for 4 ms on import.
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from jobtrack.base.clock import Deadline
from jobtrack.linux import libc, procfs
from jobtrack.linux.procfs import Identity, Moment

# What a runner or a person sends to cancel a job.
CANCELS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_NO_SUCH_PROCESS = (errno.ESRCH, errno.EINVAL, errno.ENOENT)  # The last two: the number is a thread's.
_TICKS_TO_NOTICE = procfs.TICKS // 10
_EXIT_TIMEOUT = 1.0
# conda's Pythons are built without the two pidfd calls, though the kernel under them has them.
_SEND_SIGNAL, _OPEN = 424, 434  # On every architecture but MIPS, where these numbers are invalid, and Alpha.


class EarlierSignal(NamedTuple):
    """The runs' processes may have been asked to stop before the reap began, as by a cancel of their process group."""

    sent: Moment
    # The one process that it went to. None when it may have reached any.
    target: Identity | None = None
    # It seems to have gone to every process, as from Slurm or systemd.
    to_all: bool = False

    @classmethod
    def noticed_now(cls) -> "EarlierSignal":
        """Others may have got it, and acted on it, a little before this process woke up."""
        return cls(Moment(procfs.now() - _TICKS_TO_NOTICE))


@contextmanager
def pidfd(pid: int) -> Iterator[int | None]:
    """None where the kernel or a seccomp filter has no pidfds, and for a process that is gone."""
    fd = None
    try:
        fd = os.pidfd_open(pid) if hasattr(os, "pidfd_open") else libc.system_call(_OPEN, pid, 0)
    except OSError as error:
        if error.errno not in (*_NO_SUCH_PROCESS, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.ENODEV):
            raise
    try:
        yield fd
    finally:
        if fd is not None:
            os.close(fd)


def deliver(pid: int, fd: int | None, signum: int) -> None:
    if fd is not None:
        try:
            if hasattr(signal, "pidfd_send_signal"):
                signal.pidfd_send_signal(fd, signum)
            else:
                libc.system_call(_SEND_SIGNAL, fd, signum, 0, 0)
            return
        except OSError as error:
            # A seccomp filter may allow the one call and not the other. A true EPERM comes again from kill().
            if error.errno not in (errno.ENOSYS, errno.EPERM):
                raise
    os.kill(pid, signum)


def send(identity: Identity, *signums: int) -> bool:
    """False when the process is gone. Raises PermissionError when it may not be signalled."""
    sent = False
    with pidfd(identity.pid) as fd, suppress(ProcessLookupError):
        if procfs.living(identity):
            for signum in signums:
                deliver(identity.pid, fd, signum)
                sent = True
    return sent


def dismiss(helper: Identity) -> None:
    """Kills one of jobtrack's own processes. SIGKILL takes a moment, and what runs next must not meet it."""
    if send(helper, signal.SIGKILL):
        wait_for_any([helper], Deadline(_EXIT_TIMEOUT))


def wait_for_any(identities: Sequence[Identity], deadline: Deadline) -> bool:
    """False when time ran out."""
    with ExitStack() as stack:
        fds = [stack.enter_context(pidfd(identity.pid)) for identity in identities]
        if not all(map(procfs.living, identities)):
            return True
        if None not in fds:
            return bool(deadline.readable(*(fd for fd in fds if fd is not None)))
    return any(not all(map(procfs.living, identities)) for _ in deadline.polls(0.001, 0.2))


def wait_for_all(identities: Iterable[Identity], deadline: Deadline) -> bool:
    return all(wait_for_any([identity], deadline) for identity in identities)


@contextmanager
def lock(name: str, deadline: Deadline) -> Iterator[bool]:
    """False when someone else still has the lock at the deadline.

    It is a name among the abstract Unix sockets: it needs no file system, and the kernel frees it when its holder dies.
    Correctness never rests on it, and nobody waits for one beyond their grace.
    """
    address = f"\0jobtrack/{name}"
    with closing(socket(AF_UNIX, SOCK_STREAM)) as holder:
        for _ in deadline.polls(0.001, 0.1):
            if _take(holder, address):
                yield True
                return
            with closing(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK)) as waiter:
                if waiter.connect_ex(address) == 0:  # Never accepted: it becomes readable when the holder closes.
                    deadline.readable(waiter.fileno())
        yield False


def _take(holder: socket, address: str) -> bool:
    try:
        holder.bind(address)
        holder.listen(64)
    except OSError as error:
        return error.errno != errno.EADDRINUSE  # Where sockets are forbidden, everyone goes ahead.
    return True
