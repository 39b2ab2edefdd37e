"""Finds the paths that do not answer, as on a dead file server, so that a job never waits for jobtrack's use of one.

What is found is kept in a variable. All that records inside the job inherits it, and keeps away without another wait.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper
from jobtrack.base.log import warn
from jobtrack.base.settings import HUNG_VARIABLE
from jobtrack.base.thread import Task

T = TypeVar("T")
_TIME_FOR_ALL, _TIME_FOR_EACH, _TIME_FOR_WORK = 1.0, 2.0, 4.0


def variables() -> dict[str, str]:
    """For the job to inherit."""
    return {name: paths for name, paths in os.environ.items() if name == HUNG_VARIABLE}


def is_known(path: str) -> bool:
    return bool(path) and f":{path}:" in f":{os.environ.get(HUNG_VARIABLE, '')}:"


def find(paths: Iterable[str]) -> list[str]:
    """Those that were not known to hang, and now are."""
    unknown = [path for path in dict.fromkeys(paths) if path and not is_known(path)]
    if not unknown or not Helper(partial(_ask_servers, unknown)).result_or(Deadline(_TIME_FOR_ALL), if_failed=str):
        return []
    helpers = {path: Helper(partial(_ask_servers, [path])) for path in unknown}
    deadline = Deadline(_TIME_FOR_EACH)
    if found := [path for path, helper in helpers.items() if helper.result_or(deadline, if_failed=str)]:
        os.environ[HUNG_VARIABLE] = ":".join(filter(None, (os.environ.get(HUNG_VARIABLE), *found)))
    return found


def _ask_servers(paths: list[str]) -> None:
    """`stat` may be answered from a cache, and `statvfs` is not. A missing folder would be made in the one above it."""
    for path in paths:
        while path != os.path.dirname(path) and not os.path.exists(path):
            path = os.path.dirname(path)
        with contextlib.suppress(OSError):
            os.statvfs(path)


def give_up_in_time(action: str, work: Callable[[], T]) -> T | None:
    """For work that may follow a link or a setting to anywhere. None, with a warning, if it hangs."""
    if done := Task(lambda: [work()]).result(Deadline(_TIME_FOR_WORK)):  # In a list, since the work may return None.
        return done[0]
    warn(f"cannot {action}: a file that this needs does not answer")
    return None
