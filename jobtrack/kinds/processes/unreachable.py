"""Whether a listed daemon can still be of use to anyone. One that cannot is the run's."""

from collections.abc import Collection, Sequence

from jobtrack.kinds.processes.ownership import Claim
from jobtrack.linux import mark, multiplexers, open_files, procfs, programs
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.sockets import Sockets


def is_unreachable(daemon: Claim, work: Sequence[Claim], files: OpenFiles, sockets: Sockets) -> bool:
    """`work` is its subtree."""
    if not all(_is_for_its_own_run(claim, daemon) for claim in work):
        return False
    held = files.sockets if files.devices is not None else _hidden_sockets(daemon, sockets)
    # With ControlMaster=auto, a master's clients have the same arguments as the master.
    is_ssh_client = daemon.process.name == "ssh" and sockets.is_only_a_client(held)
    return is_ssh_client or sockets.is_cut_off(daemon.process.pid, held)


def _is_for_its_own_run(work: Claim, daemon: Claim) -> bool:
    """All that it starts has the run's mark, for whomever. Only a server's first window is surely its starter's."""
    if mark.read(work.process.pid) not in ((mark.NONE, ""), (mark.RUN, daemon.trace.run.id)):
        return False
    if work.process.parent != daemon.process.pid or not programs.may_start_commands(daemon.process.name):
        return True
    return multiplexers.is_first_window(daemon.process.name, work.details.environ)


def _hidden_sockets(daemon: Claim, sockets: Sockets) -> Collection[int]:
    """ssh-agent lets nobody see its descriptors. Its socket is the one in its arguments, or one that no other has."""
    if programs.may_start_commands(daemon.process.name):
        return ()
    of_user = [found for found in sockets.unix.values() if found.uid == daemon.details.uid]
    if named := [found.inode for found in of_user if found.path and found.path in daemon.details.argv]:
        return named
    seen_held = {socket for process in procfs.everyone() for socket in open_files.of(process).sockets}
    listening = (found.inode for found in sockets.tcp if found.uid == daemon.details.uid)
    return {*(found.inode for found in of_user), *listening} - seen_held
