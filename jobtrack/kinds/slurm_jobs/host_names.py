"""Whether two names mean one host. Records and the queue cannot tell, so it asks the resolver."""

import functools
import socket

from jobtrack.base.deadline import Deadline
from jobtrack.base.thread import Task

_RESOLVER_TIMEOUT = 5.0


def same_host(one: str, other: str) -> bool:
    """The controller names a host after its address, which need not give the host's own name."""
    if one.lower() == other.lower() or other.lower().startswith(f"{one.lower()}."):
        return True
    return bool(_addresses(one) & _addresses(other))


@functools.cache
def _addresses(host: str) -> frozenset[str]:
    """On a thread, since the resolver takes no timeout."""
    return Task(functools.partial(_resolved, host)).result(Deadline(_RESOLVER_TIMEOUT)) or frozenset()


def _resolved(host: str) -> frozenset[str]:
    try:
        return frozenset(str(address[4][0]) for address in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return frozenset()
