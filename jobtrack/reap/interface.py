"""What every kind offers to a reap, and what it is given. docs/architecture.md says how to add one."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run import Run
from jobtrack.ledger.updates import Entry
from jobtrack.ledger.viewpoint import Viewpoint
from jobtrack.linux.signals import EarlierSignal
from jobtrack.results import Item, ItemKey, Outcome, Stack, Whereabouts
from jobtrack.rules.permission import Finding, Permit, State
from jobtrack.rules.selection import Policy

# Reads, by PID, the stacks that the kernel shows only to an ancestor.
FromAbove = Callable[[Deadline], Mapping[int, Sequence[Stack]]]


class Locating(NamedTuple):
    """Makes a dry run's look one that notes where things are. See `hangs.py`."""

    # The time that each host gets, and when this one's is over.
    seconds: float = 0
    deadline: Deadline = Deadline(0)
    note: Callable[[Iterable[Whereabouts]], None] = lambda found: None
    from_above: FromAbove | None = None


class Request(NamedTuple):
    """What stays the same during one reap."""

    policy: Policy
    options: Options
    view: Viewpoint
    deadline: Deadline
    # A function, since the answer can change between the start of the reap and its scan.
    earlier_signal: Callable[[], EarlierSignal | None] = lambda: None
    locating: Locating = Locating()


class Look(NamedTuple):
    findings: Sequence[Finding] = ()
    # Another look may show more, though nothing else has changed.
    again: bool = False
    # By ID, the outcome of the hosts that other kinds' things are inside. None stands for that of the host's item.
    hosts: Mapping[str, Outcome | None] = {}
    # For a host that is only a part of an item: the ID of that item.
    item_ids: Mapping[str, str] = {}
    # What may not be seen again once something is ended. The driver writes it to the ledger first.
    seen: Sequence[Entry] = ()


class Thing(NamedTuple):
    """A finding, and what the reap has made of it."""

    finding: Finding
    # What to report if the reap stopped now.
    item: Item
    # Only while it is yet to be ended.
    permit: Permit | None = None
    is_leaving: bool = False
    is_postponed: bool = False


class Summary(NamedTuple):
    items: Sequence[Item] = ()
    notes: Sequence[str] = ()
    # There was less evidence than usual, so something may not have been found.
    partly_traced: bool = False
    # The IDs of runs of which something was left only for now. They stay in the ledger for a later sweep.
    postponed: Collection[str] = ()
    # The keys of the items that other kinds have for what they cannot check from here, and that this one has checked.
    answered_for: Collection[ItemKey] = ()
    # Of a whole reap: a kind raised or hung.
    broke_off: bool = False


class Scene(NamedTuple):
    """The reap at one moment. It does not change while a kind works with it."""

    runs: Sequence[Run]
    ledger: Ledger
    # By kind, as of its latest look.
    things: Mapping[str, Sequence[Thing]] = {}
    # By kind and ID, as in `Look`.
    hosts: Mapping[tuple[str, str], Outcome] = {}
    item_ids: Mapping[str, str] = {}
    # The kinds whose turn is not over, and those that have ended something.
    in_turn: Collection[str] = ()
    have_ended: Collection[str] = ()
    # Not for a look. Returns once the entries are in the ledger. Later scenes have them, also in a dry run.
    record: Callable[[Sequence[Entry]], None] = lambda entries: None

    def other_runs(self) -> list[Run]:
        """Those in the ledger that this reap has not taken."""
        taken = {run.key for run in self.runs}
        return [run for run in self.ledger.runs.values() if run.key not in taken]

    def all_runs(self) -> list[Run]:
        return [*self.runs, *self.other_runs()]

    def all_things(self) -> list[Thing]:
        return [thing for things in self.things.values() for thing in things]

    def guests_of(self, kind: str) -> list[tuple[str, Item]]:
        """The things that are inside one of this kind, each after the ID of its host."""
        guests = ((thing.finding.inside, thing.item) for thing in self.all_things())
        return [(inside[1], item) for inside, item in guests if inside and inside[0] == kind]

    def hosts_gone(self, kind: str) -> set[str]:
        return {host for (its, host), outcome in self.hosts.items() if its == kind and outcome is Outcome.GONE}

    def is_turn_after(self, kinds: Iterable[str]) -> bool:
        return not any(kind in self.in_turn for kind in kinds)

    def is_due(self, thing: Thing) -> bool:
        """Whether it is to be ended before the report, now or once the kinds that it comes after have had a turn."""
        inside = thing.finding.inside
        return bool(thing.permit) and not thing.finding.last and (not inside or self.hosts.get(inside) is Outcome.GONE)


class Kind:
    """One object serves one reap, at one place. It gets one call at a time."""

    def __init__(self, request: Request) -> None:
        self._request = request

    @classmethod
    def places(cls, scene: Scene, request: Request) -> Mapping[Hashable, Callable[[], "Kind"]]:
        """For each, how the kind is opened there. Each place goes at its own pace."""
        return {"here": lambda: cls(request)}

    def look(self, scene: Scene, deadline: Deadline) -> Look:
        """Finds what the runs own now, and what speaks against ending it. It changes nothing."""
        raise NotImplementedError

    def end(self, permits: Sequence[Permit], scene: Scene, deadline: Deadline) -> Mapping[ItemKey, str] | None:
        """Asks, then forces. It may return what stood in the way. Only the next look shows whether it worked."""
        raise NotImplementedError

    def confirm(self, things: Sequence[Thing], scene: Scene, deadline: Deadline) -> Summary:
        """Called once, after all ending, with the things of the last look. It may add what they have held."""
        return Summary([thing.item for thing in things])


def told(item: Item, needs: tuple[str, ...] = ()) -> Finding:
    return Finding(item, state=State.TOLD, needs=needs)
