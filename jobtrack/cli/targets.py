"""What one call of `reap` is to end."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.reap.choose import Choice
from jobtrack.results import Report

if TYPE_CHECKING:
    from jobtrack.ledger.state_dirs import StateDir


class Targets(NamedTuple):
    # What this process reaps itself.
    choice: Choice
    # For root: the IDs of the runs that are reaped as their users.
    of_users: "Mapping[StateDir, Sequence[str]] | None" = None
    # Adds what can be said only afterwards.
    complete: Callable[[Report], Report] = lambda report: report

    def reap_as_users(self, options: Options, deadline: Deadline) -> Report:
        if not self.of_users:
            return Report()
        from jobtrack.supervise import as_user

        tasks = {place: as_user.Task(options, runs=tuple(runs)) for place, runs in self.of_users.items()}
        return as_user.carry_out(tasks, deadline)
