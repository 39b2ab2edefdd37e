"""Asks which of the things that a test has `Owns` records of are still there, such as containers and paths."""

from collections.abc import Iterator, Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.base.log import warn
from jobtrack.kinds.interface import State, Thing
from jobtrack.kinds.table import CONTAINERS, KINDS, LOGIN_JOBS, SSH_HOSTS, Row
from jobtrack.ledger.records import Keeps, Owns, Spared
from jobtrack.pytest_support import looking
from jobtrack.record.runs import Recorded
from jobtrack.results import Outcome

_LOOK_TIMEOUT = 20.0
# `docker stop` returns before the engine has removed a container that was started with --rm.
# Likewise, `ssh HOST kill` returns before the process is gone.
_TIME_TO_VANISH = 0.5
_NOUNS = {SSH_HOSTS: "processes on ssh hosts", LOGIN_JOBS: "jobs behind login hosts"}


class OwnedThings:
    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self._failed_kinds: set[str] = set()

    def still_there(self, due: Sequence[Owns], keeps: Sequence[Keeps | Spared]) -> Iterator[Thing]:
        """A kind may fail only once."""
        for row in KINDS:
            records = [record for record in due if record.kind in row.reads]
            if records and row.name not in self._failed_kinds:
                yield from self._lasting(row, records, keeps)

    def _lasting(self, row: Row, records: Sequence[Owns], keeps: Sequence[Keeps | Spared]) -> list[Thing]:
        if not (found := self._live(row, records, keeps)) or row.name not in (CONTAINERS, SSH_HOSTS):
            return found
        for _ in Deadline(_TIME_TO_VANISH).polls(_TIME_TO_VANISH / 2, _TIME_TO_VANISH):
            if not (found := self._live(row, records, keeps)):
                break
        return found

    def _live(self, row: Row, records: Sequence[Owns], keeps: Sequence[Keeps | Spared]) -> list[Thing]:
        things = looking.look(row, self._recorded, [*records, *keeps], _LOOK_TIMEOUT)
        if unknown := next((thing.item for thing in things if thing.item.outcome is Outcome.UNKNOWN), None):
            self._failed_kinds.add(row.name)
            warn(
                f"leaked {_NOUNS.get(row.name, row.name)} are not looked for in the rest of this run: {unknown.detail}"
            )
        # An engine also lists what other tests have made.
        labels = {record.label for record in records}
        return [thing for thing in things if thing.state is State.LIVE and thing.handle.label in labels]
