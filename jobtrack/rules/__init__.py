"""All of jobtrack's decisions. Nothing here reads a file, a process or the clock: the callers bring the facts.

liveness     Is a run over?
selection    Which runs does a reap or a sweep take?
permission   May this thing be ended?
verdict      Is it clean, and may the journal go?

Each is a table of cases, in which the first case that applies counts. docs/rules.md shows the same tables.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

F = TypeVar("F")
A = TypeVar("A")
# The case in words, whether it applies to some facts, and the answer.
Case = tuple[str, Callable[[F], object], A]


def answer(cases: Iterable[Case[F, A]], facts: F) -> A:
    """The last case of a table applies to any facts."""
    return next(its_answer for _, applies, its_answer in cases if applies(facts))
