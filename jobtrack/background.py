"""A thread with a result, which never keeps the program from exiting."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from jobtrack.deadline import Deadline

T = TypeVar("T")


class Task(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._value: T | None = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:  # Raised again by result().
            self._error = error

    def result(self, deadline: Deadline) -> T | None:
        """None when time ran out."""
        self._thread.join(deadline.left)
        if self._error:
            raise self._error
        return self._value
