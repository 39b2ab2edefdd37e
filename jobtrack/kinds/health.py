"""The result of one of `doctor`'s checks."""

from collections.abc import Callable
from typing import NamedTuple

from jobtrack.results import Word


class Status(Word):
    """From the best to the worst."""

    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


class Health(NamedTuple):
    status: Status
    detail: str
    remedy: str = ""


Check = Callable[[], Health]
