"""Carries the mark where ssh has no command, as in `ssh HOST <<EOF`: as the first line of its input."""

import fcntl
import os
import select
import subprocess
from collections.abc import Callable

from jobtrack.linux import title
from jobtrack.record.real_command import Command
from jobtrack.ssh.calls import Call

# As `ssh -G` prints them. With one of these, the input is not a script that only a shell sees.
_OTHER_USES = (b"remotecommand ", b"requesttty force", b"stdinnull yes", b"sessiontype none", b"sessiontype subsystem")
_PAGE = 4096


def may_be_a_script(call: Call) -> bool:
    return os.path.exists("/proc/self/fd/0") and not os.isatty(0) and not call.has("nf")


def is_read_by_a_shell(command: Command) -> bool:
    """And only by that: a terminal at the far end would show the line."""
    settings = _configuration(command).splitlines()
    return bool(settings) and not any(setting.startswith(_OTHER_USES) for setting in settings)


def _configuration(command: Command) -> bytes:
    argv = [command.path, "-G", *command.argv[1:]]
    try:
        return subprocess.run(argv, env=command.environ(), stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:  # The input is passed on all the same.
        return b""


def begin_with(first_line: Callable[[], bytes]) -> None:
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
