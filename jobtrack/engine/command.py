"""Runs docker or podman against one engine, whatever this process's own variables say."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from jobtrack.base import helper_process, log, settings, text
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.engine.address import PODMAN_VARIABLES, Address
from jobtrack.engine.client import EngineError
from jobtrack.linux import search_path

NO_ANSWER = "no answer in time"
LONGEST_COMPLAINT = 300
_EXIT_TIMEOUT = 0.2


class Reply(NamedTuple):
    code: int
    output: bytes
    # What to tell the user if it failed.
    complaint: str


def is_installed(program: str) -> bool:
    return search_path.which(program) is not None


def start(address: Address, words: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
    dropped = (settings.RUN_VARIABLE, *(PODMAN_VARIABLES if address.is_podman else ()))
    environ = {
        name: value for name, value in os.environ.items() if name not in dropped and not name.startswith("DOCKER_")
    }
    environ |= address.variables | {"PATH": search_path.without_stand_ins()}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    try:
        return helper_process.start_command([*address.argv, *words], env=environ, cwd="/", **streams)
    except OSError as error:
        raise EngineError(f"cannot run {address.program}: {cause(error)}") from None


def finish(process: "subprocess.Popen[bytes]", deadline: Deadline) -> Reply:
    try:
        with log.timed_command(cast(Sequence[str], process.args)):
            output, errors = process.communicate(timeout=deadline.timeout)
    except subprocess.TimeoutExpired:
        abandon(process)
        raise EngineError(NO_ANSWER) from None
    return Reply(process.returncode, output, text.last_words(errors) or f"exit {process.returncode}")


def abandon(process: "subprocess.Popen[bytes]") -> None:
    """With its group, which holds docker's ssh. The wait is short: it may be in state D."""
    if process.returncode is None:  # Until it is collected, the group's ID cannot be anyone else's.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_EXIT_TIMEOUT)
    for pipe in filter(None, (process.stdout, process.stderr)):
        pipe.close()


@contextlib.contextmanager
def understood() -> Iterator[None]:
    """For taking an answer apart."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EngineError("its answer is not that of a container engine") from None
