"""Stands in for ssh.

For a host that matches, it writes the host down, puts the mark before the remote command, and becomes the real ssh.
A command that submits Slurm jobs runs under a keeper instead, which hears their IDs.
"""

import os

from jobtrack.ledger import files
from jobtrack.record import ssh_submission
from jobtrack.record.real_command import Command
from jobtrack.record.stand_in_ledger import Target, add_or_note_loss, own_label, owns_line, warn
from jobtrack.ssh import calls, patterns, prefixes
from jobtrack.ssh.calls import Call
from jobtrack.ssh.remote_command import RemoteCommand
from jobtrack.ssh.route import FAR_PATH, Route


def record(command: Command, targets: list[Target]) -> None:
    call = Call(command.argv[1:])
    targets = [target for target in targets if _follows(target, call)]
    try:
        if targets:
            _follow(call, command, targets)
    except Exception as error:  # The call goes ahead, whatever fails here.
        warn(f"this call of ssh is not followed: {error}")


def _follows(target: Target, call: Call) -> bool:
    listed = files.text_of(os.path.join(target.files, files.SSH_PATTERNS)).split()
    return call.starts_a_shell and patterns.match(listed, call.user, call.host)


def _follow(call: Call, command: Command, targets: list[Target]) -> None:
    """Records the call and changes `command.argv`. For a call that submits jobs, it also runs that and exits."""
    remote = RemoteCommand(call.remote_command)
    capturing = [target for target in targets if remote.submissions and target.captures_jobs]
    needs_mark = remote.may_leave_processes or remote.sources_a_file
    if not needs_mark and not capturing:
        return
    if not calls.is_host_name(call.host):
        raise ValueError(f"{call.host[:60]!r} is not a host name")
    route = _route(call, command, remote)
    for target in targets:
        files.write_private(files.route_file(target.files, route.id), os.fsencode(route.to_text()))
    marking = prefixes.marking(targets[0].run_id, own_label())
    if not call.remote_command:
        _follow_without_command(call, command, marking, route, targets)
        return
    before = []
    if needs_mark:
        _record_host(route, targets, {} if remote.may_leave_processes else {"only_sourced": True})
        before.append(marking)
    if remote.needs_exec:
        before.append("exec")
    command.argv = [command.argv[0], *call.head, *before, *call.command]
    if capturing:
        os._exit(ssh_submission.run(command, len(call.head) + 1, remote, route, capturing))


def _route(call: Call, command: Command, remote: RemoteCommand) -> Route:
    """Where sbatch is called by its path, squeue is not on PATH either."""
    route = Route.of_call(call, command.path)
    if folders := [os.path.dirname(words[0]) for words in remote.submissions if words[0].startswith("/")]:
        route.environ[FAR_PATH] = ":".join((route.environ.get(FAR_PATH, ""), *folders))
    return route


def _follow_without_command(call: Call, command: Command, marking: str, route: Route, targets: list[Target]) -> None:
    """The shell there reads its script from standard input."""
    from jobtrack.record import ssh_input

    def first_line() -> bytes:
        if ssh_input.is_read_by_a_shell(command):
            return f"{marking}\n".encode()
        _record_host(route, targets, {"unmarked": True})
        return b""

    if ssh_input.may_be_a_script(call):
        _record_host(route, targets, {})
        ssh_input.begin_with(first_line)
    else:
        _record_host(route, targets, {"unmarked": True})


def _record_host(route: Route, targets: list[Target], data: dict[str, object]) -> None:
    add_or_note_loss(targets, owns_line("host", route.id, data))
