"""The tests and fixtures that a run's labels stand for."""

from jobtrack.ledger.records import Scope
from jobtrack.linux.label import is_of_a_test, maker


class LabelNames:
    """It keeps the newest record of each label."""

    def __init__(self) -> None:
        # The time of the newest record of all.
        self.latest = 0.0
        self._newest: dict[int, Scope] = {}
        # By the PID of each pytest process. One that has finished its tests has named an empty one.
        self._last_tests: dict[int, Scope] = {}

    @property
    def running_tests(self) -> tuple[str, ...]:
        """Those that have begun and not ended."""
        return tuple(dict.fromkeys(scope.name for scope in self._last_tests.values() if scope.name))

    def add(self, scope: Scope) -> None:
        time, label, _ = scope
        self.latest = max(self.latest, time)
        if is_of_a_test(label) and time >= self._last_tests.get(maker(label), scope).time:
            self._last_tests[maker(label)] = scope
        if time >= self._newest.get(label, scope).time:
            self._newest[label] = scope

    def name_of(self, label: int) -> str:
        """Empty if no record has that label."""
        return self._newest[label].name if label in self._newest else ""
