"""Signals other users' processes through sudo, so that sudoers decides."""

import signal
import subprocess
from collections.abc import Sequence

from jobtrack.base import helper_process, log, text
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.linux import procfs
from jobtrack.linux.procfs import Identity

_SUDO_TIMEOUT = 10.0


def send(processes: Sequence[Identity], uid: int, signum: signal.Signals, deadline: Deadline) -> str:
    """Returns why it failed, or nothing. It asks for the rights of the processes' own user before those of root."""
    failure = ""
    for as_user in dict.fromkeys((uid, 0)):
        if not (failure := _send_as(as_user, processes, signum, deadline)):
            break
    return failure


def _send_as(uid: int, processes: Sequence[Identity], signum: signal.Signals, deadline: Deadline) -> str:
    """kill also fails when one of the processes has ended meanwhile. It is then tried on the others."""
    living = list(filter(procfs.living, processes))
    while living:
        failure = _call_kill(uid, living, signum, deadline.within(_SUDO_TIMEOUT, at_least=1))
        before, living = living, list(filter(procfs.living, living))
        if not failure or living == before:
            return failure
    return ""


def _call_kill(uid: int, processes: Sequence[Identity], signum: signal.Signals, timeout: Deadline) -> str:
    user = ["-u", f"#{uid}"] if uid else []
    argv = ["sudo", "-n", *user, "kill", f"-{signum.name.removeprefix('SIG')}", *(str(one.pid) for one in processes)]
    null = subprocess.DEVNULL
    try:
        with log.timed_command(argv):
            sudo = helper_process.start_command(argv, stdin=null, stdout=null, stderr=subprocess.PIPE, cwd="/")
            _, errors = sudo.communicate(timeout=timeout.left)
    except subprocess.TimeoutExpired:
        sudo.terminate()
        return "sudo did not answer in time"
    except OSError as error:
        return f"cannot run sudo: {cause(error)}"
    if not sudo.returncode:
        return ""
    return text.shortened(text.masked(text.last_words(errors)), 200) or f"sudo exited with {sudo.returncode}"
