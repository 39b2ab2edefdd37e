"""The tests and fixtures that a run's labels stand for.

A run can have millions of them, and a reap asks for a few. As objects they would take several times the memory, so they
are kept as lines of text, in buckets that are short enough to search.
"""

from collections import defaultdict

from jobtrack.ledger.records import Scope
from jobtrack.linux.label import is_of_a_test, maker

# A prime, since the low bits of most labels are zero.
_BUCKETS = 32749


class LabelNames:
    """It keeps the newest record of each label."""

    def __init__(self) -> None:
        # The time of the newest record of all.
        self.latest = 0.0
        # Each record is a newline, "LABEL TIME NAME" and a tab. The name is escaped, so it has neither.
        self._buckets: dict[int, bytearray] = defaultdict(bytearray)
        # By the PID of each pytest process. One that has finished its tests has named an empty one.
        self._last_tests: dict[int, Scope] = {}

    @property
    def running_tests(self) -> tuple[str, ...]:
        """Those that have begun and not ended."""
        return tuple(dict.fromkeys(scope.name for scope in self._last_tests.values() if scope.name))

    def add(self, scope: Scope) -> None:
        time, label, name = scope
        if time > self.latest:
            self.latest = time
        if is_of_a_test(label) and time >= self._last_tests.get(maker(label), scope).time:
            self._last_tests[maker(label)] = scope
        bucket = self._buckets[label % _BUCKETS]
        beginning = b"\n%d " % label
        entry = b"%s%r %s\t" % (beginning, time, name.encode("unicode_escape"))
        if beginning not in bucket:
            bucket += entry
        elif entry not in bucket:
            known = _entry_in(bucket, beginning)
            if float(known.split()[1]) <= time:
                bucket[:] = bucket.replace(known, entry)

    def name_of(self, label: int) -> str:
        """Empty if no record has that label."""
        bucket = self._buckets.get(label % _BUCKETS, b"")
        beginning = b"\n%d " % label
        if beginning not in bucket:
            return ""
        _, _, name = _entry_in(bytes(bucket), beginning).split(b" ", 2)
        return name.removesuffix(b"\t").decode("unicode_escape")


def _entry_in(bucket: bytes | bytearray, beginning: bytes) -> bytes | bytearray:
    start = bucket.index(beginning)
    return bucket[start : bucket.index(b"\t", start) + 1]
