"""A lock between the processes of one host.

It is a name among the abstract Unix sockets: it needs no file system, and the kernel frees it when its holder dies.
Correctness never rests on it, and nobody waits for one beyond their grace.
"""

import errno
from _socket import AF_UNIX, SOCK_NONBLOCK, SOCK_STREAM, socket  # `socket` builds enums for 4 ms on import.
from collections.abc import Iterator
from contextlib import closing, contextmanager

from jobtrack.base.clock import Deadline


@contextmanager
def lock(name: str, deadline: Deadline) -> Iterator[bool]:
    """False when someone else still has the lock at the deadline."""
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
