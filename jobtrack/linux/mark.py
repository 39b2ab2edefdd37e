"""The mark: a run's ID, kept in the soft RLIMIT_LOCKS, which Linux does not enforce and every child inherits.

bits 62-60  tag      RUN, one of the two ways to be spared, or ANCHOR
bits 59-20  family   shared by an outermost run and all runs nested in it
bits 19-0   nest     0 for the outermost run
"""

import resource

from jobtrack.linux import procfs

_LIMIT = 10  # RLIMIT_LOCKS, which `resource` has no name for.
NONE, RUN, SPARED, SHARED, ANCHOR = 0, 0b101, 0b110, 0b100, 0b111
LEFT_ALONE = (SPARED, SHARED)
_NEST_BITS, _FAMILY_BITS = 20, 40
_NEST_MASK = (1 << _NEST_BITS) - 1
_TAG_SHIFT = _NEST_BITS + _FAMILY_BITS
_ID_DIGITS = _TAG_SHIFT // 4
NO_RUN = "0" * _ID_DIGITS


def is_run_id(text: str) -> bool:
    return len(text) == _ID_DIGITS and not text.strip("0123456789abcdef")


def short(run_id: str) -> str:
    """Enough of an ID to type. What stands for a run without a journal, such as "jobs.txt", stays whole."""
    return run_id[:8] if is_run_id(run_id) else run_id


def _swap(bits: int) -> int:
    """Between the bits of a mark and those of its ID, whose first digits thus differ between nested runs."""
    return bits ^ (bits & _NEST_MASK) << _FAMILY_BITS


def _run_id(bits: int) -> str:
    return f"{_swap(bits):0{_ID_DIGITS}x}"


def new_id(randomness: int, parent: str = "") -> str:
    if not parent:
        return _run_id(randomness % (1 << _FAMILY_BITS) << _NEST_BITS)
    return _run_id(int(outermost(parent), 16) | 1 + randomness % _NEST_MASK)


def outermost(run_id: str) -> str:
    return _run_id(_swap(int(run_id, 16)) & ~_NEST_MASK)


def same_family(one: str, other: str) -> bool:
    return is_run_id(one) and is_run_id(other) and outermost(one) == outermost(other)


def value(tag: int, run_id: str) -> int:
    return tag << _TAG_SHIFT | _swap(int(run_id, 16))


def read(pid: int) -> tuple[int, str]:
    """The tag and the run of a process (0 for this one), or (NONE, "") when it has no mark."""
    soft = soft_limit(pid, _LIMIT, b"Max file locks")
    if soft >> _TAG_SHIFT in (RUN, SPARED, SHARED, ANCHOR):
        return soft >> _TAG_SHIFT, _run_id(soft & (1 << _TAG_SHIFT) - 1)
    return NONE, ""


def is_left_alone(pid: int) -> bool:
    return read(pid)[0] in LEFT_ALONE


def write(pid: int, tag: int, run_id: str) -> bool:
    return set_soft_limit(pid, _LIMIT, value(tag, run_id))


def soft_limit(pid: int, limit: int, title: bytes) -> int:
    """Negative, or above any mark, when it is unlimited or the process is gone."""
    try:
        return resource.prlimit(pid, limit)[0]
    except ProcessLookupError:
        return -1
    except (OSError, ValueError):  # Refused for another user and under `sg`, but anyone may read the file.
        fields = procfs.read(f"/proc/{pid or 'self'}/limits").partition(title)[2].split(None, 1)
        return int(fields[0]) if fields and fields[0].isdigit() else -1


def set_soft_limit(pid: int, limit: int, soft: int) -> bool:
    """False where it is refused: by a finite hard limit, by gVisor, or for a process with other IDs."""
    try:
        resource.prlimit(pid, limit, (soft, resource.prlimit(pid, limit)[1]))
    except (OSError, ValueError):
        return False
    return True
