"""Tells whether a fixture still holds a process or a job that a test started through it, as with a factory."""

import gc
import re
import types
from collections.abc import Sequence
from typing import cast

_MOST_OBJECTS = 20_000
_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType)


def numbers_in(value: object) -> set[str]:
    """The whole numbers that can be reached from a fixture's value: among them the PID of each Popen it keeps.

    It runs none of the objects' own code. A chance match only puts the check off until the fixture ends.
    """
    numbers: set[str] = set()
    queue, seen = [value], {id(value)}
    for current in queue:
        kind = type(current)
        if kind is int and 0 < current < 1 << 32:  # type: ignore[operator]
            numbers.add(str(current))
        elif kind in (str, bytes):  # Such as what sbatch printed.
            numbers.update(re.findall(r"\d+", repr(current[:80])))  # type: ignore[index]
        else:
            for member in _members_of(current):
                if id(member) not in seen and len(queue) < _MOST_OBJECTS:
                    seen.add(id(member))
                    queue.append(member)
    return numbers


def _members_of(value: object) -> Sequence[object]:
    kind = type(value)
    if issubclass(kind, _NOT_ENTERED) or str(kind.__module__).startswith(("_pytest", "pluggy", "logging")):
        return ()
    if kind is types.FunctionType:  # Its globals would lead to everything.
        return cast(types.FunctionType, value).__closure__ or ()
    return gc.get_referents(value)
