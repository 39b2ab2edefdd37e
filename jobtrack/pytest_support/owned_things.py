"""Asks which of the containers, paths and deferred commands that a test has recorded are still there."""

from collections.abc import Iterator, Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.base.log import warn
from jobtrack.kinds.interface import State, Thing
from jobtrack.kinds.table import CONTAINERS, KINDS, Row
from jobtrack.ledger.records import Keeps, Owns
from jobtrack.pytest_support import looking
from jobtrack.record.runs import Recorded
from jobtrack.results import Outcome

_LOOK_TIMEOUT = 20.0
# `docker stop` returns before the engine has removed a container that was started with --rm.
_TIME_TO_VANISH = 0.5


class OwnedThings:
    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self._failed_kinds: set[str] = set()

    def still_there(self, due: Sequence[Owns], keeps: Sequence[Keeps]) -> Iterator[Thing]:
        """A kind may fail only once."""
        for row in KINDS:
            records = [record for record in due if record.kind in row.reads]
            if records and row.name not in self._failed_kinds:
                yield from self._lasting(row, records, keeps)

    def _lasting(self, row: Row, records: Sequence[Owns], keeps: Sequence[Keeps]) -> list[Thing]:
        if not (found := self._live(row, records, keeps)) or row.name != CONTAINERS:
            return found
        for _ in Deadline(_TIME_TO_VANISH).polls(_TIME_TO_VANISH / 2, _TIME_TO_VANISH):
            if not (found := self._live(row, records, keeps)):
                break
        return found

    def _live(self, row: Row, records: Sequence[Owns], keeps: Sequence[Keeps]) -> list[Thing]:
        things = looking.look(row, self._recorded, [*records, *keeps], _LOOK_TIMEOUT)
        if unknown := next((thing.item for thing in things if thing.item.outcome is Outcome.UNKNOWN), None):
            self._failed_kinds.add(row.name)
            warn(f"leaked {row.name} are not looked for in the rest of this run: {unknown.detail}")
        # An engine also lists what other tests have made.
        labels = {record.label for record in records}
        return [thing for thing in things if thing.state is State.LIVE and thing.handle.label in labels]
