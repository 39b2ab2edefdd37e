"""Threads that never keep the program from exiting.

A leak may have used up the user's limit on processes, which counts threads too. The work is then done in line.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, Queue
from typing import Generic, TypeVar

from jobtrack.base.clock import Deadline

T = TypeVar("T")
K = TypeVar("K")


def start(work: Callable[[], object]) -> None:
    try:
        threading.Thread(target=work, daemon=True).start()
    except RuntimeError:
        work()


class Task(Generic[T]):
    """Work that starts at once, and has a result."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._value: T | None = None
        self._error: Exception | None = None
        self._done = threading.Event()
        start(self._run)

    def _run(self) -> None:
        try:
            self._value = self._work()
        except Exception as error:  # Raised again by result().
            self._error = error
        self._done.set()

    def result(self, deadline: Deadline) -> T | None:
        """None when time ran out."""
        self._done.wait(deadline.left)
        if self._error:
            raise self._error
        return self._value


def for_each(work: Callable[[K], T], inputs: Sequence[K], at_once: int, deadline: Deadline) -> dict[K, T]:
    """The results that were there by the deadline."""
    waiting, results = deque(inputs), {}

    def work_through() -> None:
        while not deadline.over:
            try:
                one = waiting.popleft()
            except IndexError:
                return
            results[one] = work(one)

    for task in [Task(work_through) for _ in inputs[:at_once]]:
        task.result(deadline)
    return dict(results)


class Mailbox:
    """Lets other threads have work done by the thread that made it, which thus needs no locks."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()
        # Not a SimpleQueue: in Python 3.10 its get() can wait for ever when the timeout is zero.
        self._queue: Queue[Callable[[], object]] = Queue()

    def post(self, work: Callable[[], object]) -> None:
        self._queue.put(work)

    def post_and_wait(self, work: Callable[[], object]) -> None:
        if threading.get_ident() == self._owner:
            work()
            return
        done = threading.Event()
        self.post(work)
        self.post(done.set)
        done.wait()

    def do_next(self, deadline: Deadline) -> bool:
        """For the owner. False when nothing came in time."""
        try:
            work = self._queue.get(timeout=deadline.left)
        except Empty:
            return False
        work()
        return True
