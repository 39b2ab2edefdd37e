"""The processes without which a spared daemon cannot work, though they are not below it."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from jobtrack.kinds.processes.ownership import Claim, Verdict
from jobtrack.linux import open_files, procfs, programs
from jobtrack.linux.procfs import Process
from jobtrack.linux.sockets import Sockets


def fed_by(daemon: Claim, held: Collection[int], candidates: Sequence[Claim], sockets: Sockets) -> Iterator[Claim]:
    """Those whose input it writes: ssh's ProxyJump, which answers, or the `tee` behind a shared daemon's log."""
    pipes = open_files.pipe_ends(daemon.process)
    peers = {f"socket:[{peer}]" for peer in sockets.peers_of(held)}
    is_shared = daemon.verdict in (Verdict.SHARED, Verdict.IN_USE)
    logs = {_target(daemon.process, 1), _target(daemon.process, 2)} if is_shared else set()
    for helper in candidates:
        its_input = _target(helper.process, 0)
        is_fed = (its_input, True) in pipes
        if its_input in peers or (is_fed and (its_input in logs or _answers(helper.process, pipes))):
            yield helper


def wrappers_of(daemon: Claim, claims: Mapping[int, Claim]) -> Iterator[Claim]:
    """Those above it that do nothing but wait for it. They would pass a signal on."""
    while (parent := claims.get(daemon.process.parent)) and _is_wrapper(parent):
        if any(other.process.parent == parent.process.pid and other is not daemon for other in claims.values()):
            return
        yield parent
        daemon = parent


def _is_wrapper(claim: Claim) -> bool:
    return programs.is_shell(claim.details.argv) or programs.is_wrapper(claim.details.argv)


def _target(process: Process, fd: int) -> str:
    return procfs.link(f"/proc/{process.pid}/fd/{fd}")


def _answers(helper: Process, daemons_pipes: Collection[tuple[str, bool]]) -> bool:
    """Whether it writes to a pipe that the daemon only reads."""
    written = (pipe for pipe, writes in open_files.pipe_ends(helper) if writes)
    return any((pipe, False) in daemons_pipes and (pipe, True) not in daemons_pipes for pipe in written)
