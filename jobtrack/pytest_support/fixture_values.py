"""Tells whether a fixture still refers to what a test started through it, as with a factory."""

import gc
import os
import re
import types
from collections.abc import Iterator, Sequence
from typing import cast

_MOST_OBJECTS = 20_000
_LONGEST_TEXT = 4096
_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType)


def names_in(value: object) -> set[str]:
    """The whole numbers and the texts that can be reached from a fixture's value.

    Among them are the PID of each Popen that it keeps, a container's name or ID, and a path or each of its parts.
    """
    names: set[str] = set()
    for plain in _plain_values_in(value):
        if not isinstance(plain, int):
            names.add(os.fsdecode(plain[:_LONGEST_TEXT]).strip())
            names.update(re.findall(r"\d+", repr(plain[:80])))  # Such as in what sbatch printed.
        elif 0 < plain < 1 << 32:
            names.add(str(plain))
    return names


def _plain_values_in(value: object) -> Iterator[int | str | bytes]:
    """It runs none of the objects' own code. A chance match only puts the check off until the fixture ends."""
    queue, seen = [value], {id(value)}
    for current in queue:
        if type(current) in (int, str, bytes):
            yield cast(int | str | bytes, current)
            continue
        for member in _members_of(current):
            if id(member) not in seen and len(queue) < _MOST_OBJECTS:
                seen.add(id(member))
                queue.append(member)


def _members_of(value: object) -> Sequence[object]:
    kind = type(value)
    if issubclass(kind, _NOT_ENTERED) or str(kind.__module__).startswith(("_pytest", "pluggy", "logging")):
        return ()
    if kind is types.FunctionType:  # Its globals would lead to everything.
        return cast(types.FunctionType, value).__closure__ or ()
    return gc.get_referents(value)
