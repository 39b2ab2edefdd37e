"""What every kind offers to a reap, and what it is given. docs/architecture.md says how to add one."""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux.signals import EarlierSignal
from jobtrack.results import Item, Outcome
from jobtrack.rules.selection import Policy


class Request(NamedTuple):
    """What stays the same during one reap."""

    policy: Policy
    options: Options
    view: Viewpoint
    deadline: Deadline
    # A function, since the answer can change between the start of the reap and its scan.
    earlier_signal: Callable[[], EarlierSignal | None] = lambda: None


class State(enum.Enum):
    LIVE = "proved to be the run's, and yet to be ended"
    LEAVING = "on its way out, or waiting for something that is"
    SETTLED = "gone, or left as it is"


class Thing(NamedTuple):
    # What to report if the reap stopped now.
    item: Item
    state: State
    # The kinds that get their turn before this is ended. They stand earlier in the table.
    after: tuple[str, ...] = ()
    # The kind and the ID of its host, the thing that it runs in. It is ended only once that is gone.
    inside: tuple[str, str] | None = None
    # Ending it ends this reap too, so it goes after the report.
    last: bool = False
    # Whatever its own kind needs in order to end it.
    handle: Any = None
    # The files that a later reap needs in order to end it.
    needs: tuple[str, ...] = ()


class Look(NamedTuple):
    things: Sequence[Thing] = ()
    # Another look may show more, though nothing else has changed.
    again: bool = False
    # By ID, the outcome of the hosts that other kinds' things are inside. One that is surely leaving is GONE.
    hosts: Mapping[str, Outcome] = {}
    # For a host that is only a part of an item: the ID of that item.
    item_ids: Mapping[str, str] = {}


class Findings(NamedTuple):
    items: Sequence[Item] = ()
    notes: Sequence[str] = ()
    # There was less evidence than usual, so something may not have been found.
    partly_traced: bool = False
    # The IDs of runs of which something was spared only for now. They stay in the ledger for a later sweep.
    postponed: Collection[str] = ()
    # The keys of the items that other kinds have for what they cannot check from here, and that this one has checked.
    answered_for: Collection[tuple[str, str, str, str]] = ()


class Scene(NamedTuple):
    """The reap at one moment. It does not change while a kind works with it."""

    runs: Sequence[Run]
    ledger: Ledger
    # The latest of each kind.
    looks: Mapping[str, Look] = {}
    # The kinds whose turn is not over, and those that have ended something.
    in_turn: Collection[str] = ()
    have_ended: Collection[str] = ()
    # Gets entries, and `in_output_too`. Returns once they are in the ledger. Later scenes have them, also in a dry run.
    record: Callable[..., None] = lambda entries, in_output_too=True: None

    def other_runs(self) -> list[Run]:
        """Those in the ledger that this reap has not taken."""
        taken = {run.key for run in self.runs}
        return [run for run in self.ledger.runs.values() if run.key not in taken]

    def other_runs_that_own(self) -> list[Run]:
        """Those with `Owns` records."""
        return [run for run in self.other_runs() if run.owned_counts]

    def all_runs(self) -> list[Run]:
        return [*self.runs, *self.other_runs()]

    def look_of(self, kind: str) -> Look:
        return self.looks.get(kind, Look())

    def guests_of(self, kind: str) -> list[Thing]:
        """The things that are inside one of this kind."""
        things = (thing for look in self.looks.values() for thing in look.things)
        return [thing for thing in things if thing.inside and thing.inside[0] == kind]

    def outcome_of_host(self, kind: str, host_id: str) -> Outcome:
        return self.look_of(kind).hosts.get(host_id, Outcome.UNKNOWN)

    def hosts_gone(self, kind: str) -> set[str]:
        return {host_id for host_id, outcome in self.look_of(kind).hosts.items() if outcome is Outcome.GONE}

    def is_due(self, thing: Thing) -> bool:
        """Whether it is to be ended before the report, now or once the kinds that it comes after have had a turn."""
        if thing.state is not State.LIVE or thing.last:
            return False
        return not thing.inside or self.outcome_of_host(*thing.inside) is Outcome.GONE

    def may_end_now(self, thing: Thing) -> bool:
        return self.is_due(thing) and not any(kind in self.in_turn for kind in thing.after)


class Kind(Protocol):
    """One object serves one reap. It is made with the `Request`. It gets one call at a time."""

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        """Finds what the runs own now. It ends nothing."""

    def end(self, things: Sequence[Thing], deadline: Deadline) -> None:
        """Asks, then forces. The things are from the latest look. Only the next look shows whether it worked."""

    def confirm(self, scene: Scene, deadline: Deadline) -> Findings:
        """Called once, after all ending. Says what became of everything that it has seen."""
