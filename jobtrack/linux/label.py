"""The label: which test and fixture a process was started under. It names; it never proves ownership.

It is kept in the soft RLIMIT_RTTIME, where a value of a hundred thousand years limits nothing, and in a variable, which
crosses into Slurm jobs.

    bits 61-38  the PID of the pytest process     bits 37-14  the test     bits 13-0  the fixture

Without the plugin there is only pytest's own variable. What is recorded then gets a hash of the test's name as a label.
"""

import os
import resource

from jobtrack.base import text
from jobtrack.base.codec import digest
from jobtrack.linux.mark import set_soft_limit, soft_limit

VARIABLE = "JOBTRACK_LABEL"
TEST_VARIABLE = "PYTEST_CURRENT_TEST"
_TAG = 1 << 62
# No PID has this bit.
_HASHED = 1 << 61
_LONGEST_NAME = 300
_FIXTURE_BITS, _TEST_BITS = 14, 24
_FIXTURE_MASK = (1 << _FIXTURE_BITS) - 1
_TEST_MASK = (1 << _TEST_BITS) - 1 << _FIXTURE_BITS


def make(pid: int, test: int = 0, fixture: int = 0) -> int:
    """A number too large for its field counts as none."""
    test, fixture = (0 if test >> _TEST_BITS else test), (0 if fixture >> _FIXTURE_BITS else fixture)
    return (pid << _TEST_BITS | test) << _FIXTURE_BITS | fixture


def maker(label: int) -> int:
    """The pytest process that hands this label on. In that process itself it tells only what is running now."""
    return label >> _TEST_BITS + _FIXTURE_BITS


def is_of_a_test(label: int) -> bool:
    """Whether the plugin has made it for a whole test, or for the time between tests."""
    return not label & (_HASHED | _FIXTURE_MASK)


def test_part(label: int) -> int:
    return label & ~_FIXTURE_MASK


def fixture_part(label: int) -> int:
    return label & ~_TEST_MASK


def read(pid: int, variable: str = "") -> int:
    soft = soft_limit(pid, resource.RLIMIT_RTTIME, b"Max realtime timeout")
    if soft >> 62 == 1:
        return soft - _TAG
    return from_text(variable)


def from_text(digits: str) -> int:
    """0 for anything that is no label."""
    return int(digits) if digits.isdecimal() and len(digits) < 20 else 0


def own() -> int:
    return read(0, os.environ.get(VARIABLE, ""))


def for_a_record() -> tuple[int, str]:
    """The label of what this process records now, and the name that the journal still needs for it, if any."""
    if (given := own()) or not (name := test_in(os.environ.get(TEST_VARIABLE, ""))):
        return given, ""
    return test_part(_HASHED | digest(name) % _HASHED), name


def test_in(variable: str) -> str:
    """pytest's variable reads "test_a.py::test_b (call)"."""
    return public_name(variable.rpartition(" (")[0] or variable)


def public_name(name: str) -> str:
    """A test's parameters may hold anything."""
    if "[" not in name and len(name) <= _LONGEST_NAME:
        return name
    return text.shortened(text.without_secrets(name), _LONGEST_NAME)


def value(label: int) -> int:
    return _TAG | label


def write(pid: int, label: int) -> bool:
    return set_soft_limit(pid, resource.RLIMIT_RTTIME, value(label))
