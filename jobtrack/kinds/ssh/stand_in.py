"""Stands in for ssh.

For a host that matches, it writes the host down, puts the mark before the remote command, and becomes the real ssh.
A command that submits Slurm jobs runs under a keeper instead, which hears their IDs.
"""

import fcntl
import math
import os
import select
from collections.abc import Callable

from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import run_command
from jobtrack.kinds.slurm.login_stand_in import capture_submission
from jobtrack.kinds.ssh import calls, patterns
from jobtrack.kinds.ssh.calls import SshCall
from jobtrack.kinds.ssh.record import NO_JOBS, PATTERNS, HostUse, store_route
from jobtrack.kinds.ssh.remote_command import RemoteCommand, marking_prefix
from jobtrack.kinds.ssh.route import FAR_PATH, Route
from jobtrack.ledger import files
from jobtrack.linux import label, title
from jobtrack.record.stand_in import RealCommand, Target, add_for_all, owns, warn
from jobtrack.results import ItemKind

# As `ssh -G` prints them. With one of these, the input is not a script that only a shell sees.
_OTHER_USES = (b"remotecommand ", b"requesttty force", b"stdinnull yes", b"sessiontype none", b"sessiontype subsystem")
_PAGE = 4096


def follow(command: RealCommand, targets: list[Target]) -> None:
    call = SshCall(command.argv[1:])
    targets = [target for target in targets if _follows(target, call)]
    try:
        if targets:
            _follow(call, command, targets)
    except Exception as error:  # The call goes ahead, whatever fails here.
        warn(f"this call of ssh is not followed: {error}")


def _follows(target: Target, call: SshCall) -> bool:
    listed = files.text_of(target.journal.file(PATTERNS)).split()
    return call.starts_a_shell and patterns.match(listed, call.user, call.host)


def _follow(call: SshCall, command: RealCommand, targets: list[Target]) -> None:
    """Records the call and changes `command.argv`. For a call that submits jobs, it also runs that and exits."""
    remote = RemoteCommand(call.remote_command)
    capturing = [one for one in targets if remote.submissions and not os.path.exists(one.journal.file(NO_JOBS))]
    needs_mark = remote.may_leave_processes or remote.sources_a_file
    if not needs_mark and not capturing:
        return
    if not calls.is_host_name(call.host):
        raise ValueError(f"{call.host[:60]!r} is not a host name")
    route = _route(call, command, remote)
    for target in targets:
        store_route(route, target.journal.directories, target.journal.run_id)
    marking = marking_prefix(targets[0].journal.run_id, label.for_a_record()[0])
    if not call.remote_command:
        _follow_without_command(call, command, marking, route, targets)
        return
    before = ["exec"] if remote.needs_exec else []
    if needs_mark:
        _record_host(route, targets, HostUse(only_sourced=not remote.may_leave_processes))
        before.insert(0, marking)
    command.argv = [command.argv[0], *call.head, *before, *call.command]
    if capturing:
        os._exit(capture_submission(command, len(call.head) + 1, remote, route, capturing))


def _route(call: SshCall, command: RealCommand, remote: RemoteCommand) -> Route:
    """Where sbatch is called by its path, squeue is not on PATH either."""
    route = Route.of_call(call, command.path)
    if folders := [os.path.dirname(words[0]) for words in remote.submissions if words[0].startswith("/")]:
        route.environ[FAR_PATH] = ":".join((route.environ.get(FAR_PATH, ""), *folders))
    return route


def _follow_without_command(
    call: SshCall, command: RealCommand, marking: str, route: Route, targets: list[Target]
) -> None:
    """As in `ssh HOST <<EOF`. The shell there reads its script from standard input, so the mark is its first line."""

    def first_line() -> bytes:
        if _is_read_by_a_shell(command):
            return f"{marking}\n".encode()
        _record_host(route, targets, HostUse(unmarked=True))
        return b""

    may_be_a_script = os.path.exists("/proc/self/fd/0") and not os.isatty(0) and not call.has("nf")
    _record_host(route, targets, HostUse(unmarked=not may_be_a_script))
    if may_be_a_script:
        _begin_with(first_line)


def _record_host(route: Route, targets: list[Target], data: HostUse) -> None:
    add_for_all(targets, owns(ItemKind.HOST, route.id, data))


def _is_read_by_a_shell(command: RealCommand) -> bool:
    """And only by that: a terminal at the far end would show the line."""
    try:
        configuration = run_command([command.path, "-G", *command.argv[1:]], Deadline(math.inf), env=command.environ())
    except OSError:  # The input is passed on all the same.
        return False
    settings = configuration.output.splitlines()
    return bool(settings) and not any(setting.startswith(_OTHER_USES) for setting in settings)


def _begin_with(first_line: Callable[[], bytes]) -> None:
    """From now on, standard input is this line and then what it was. A child sees to that while ssh logs in."""
    reader, writer = os.pipe()
    # With room for one page, the pipe is writable again only when ssh has taken the line.
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PAGE)
    if os.fork() == 0:
        try:
            title.show_as("ssh input")
            os.close(reader)
            null = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):
                os.dup2(null, stream)
            os.write(writer, first_line())
            _pass_input_on(writer)
        finally:
            os._exit(0)
    os.dup2(reader, 0)
    os.close(reader)
    os.close(writer)


def _pass_input_on(writer: int) -> None:
    """It reads nothing before ssh does, and nothing once ssh is gone."""
    select.select([], [writer], [])
    poller = select.poll()
    poller.register(0, select.POLLIN)
    poller.register(writer, 0)
    while writer not in dict(poller.poll()) and (data := os.read(0, _PAGE)):
        os.write(writer, data)
