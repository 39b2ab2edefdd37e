"""What the kinds that use ssh share: which records go over which route, and how that route is found."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jobtrack.base import thread
from jobtrack.base.deadline import Deadline
from jobtrack.kinds.interface import Request, Scene
from jobtrack.kinds.owned import Owned
from jobtrack.ledger import ssh_records
from jobtrack.results import UNSETTLED, Item, Outcome
from jobtrack.ssh import destinations
from jobtrack.ssh import route as routes
from jobtrack.ssh.route import Route
from jobtrack.ssh.shell import NoRoute

# Each connection takes three descriptors.
_MOST_AT_ONCE = 200
_OVERTIME = 1.0


class Way(NamedTuple):
    """One family of runs, and one of its routes."""

    family: str
    route_id: str

    @property
    def host(self) -> str:
        return routes.host_of(self.route_id)


def way_of(owned: Owned) -> Way:
    return Way(owned.run.family, ssh_records.route_id_of(owned.record))


def by_way(records: Iterable[Owned]) -> dict[Way, list[Owned]]:
    grouped = defaultdict(list)
    for owned in records:
        grouped[way_of(owned)].append(owned)
    return grouped


def route_of(way: Way, records: Sequence[Owned], scene: Scene, request: Request) -> Route:
    """Raises NoRoute. Without the state directory, as in a job's second container, a name may still lead there."""
    if not routes.is_id(way.route_id):
        raise NoRoute("its record holds no host name")
    recorded_on = {owned.record.place.host for owned in records} - {request.view.here.host}
    if recorded_on and _is_loopback(way.host):
        raise NoRoute(f"that name means another host here. Reap on {min(recorded_on)}")
    for run_id in dict.fromkeys(owned.run.id for owned in records):
        if route := ssh_records.stored(way.route_id, scene.ledger.directories, run_id):
            return route
    if way.route_id != routes.destination_of(way.route_id):
        raise NoRoute("the run gave ssh options, and only its state directory has them. Reap with that one")
    return destinations.route_to(way.route_id)


def _is_loopback(host: str) -> bool:
    return host.lower().partition(".")[0] in ("localhost", "127", "::1")


def all_at_once(work: Callable[[Way], object], ways: Sequence[Way], deadline: Deadline) -> None:
    """A host that does not answer delays no other."""
    thread.for_each(work, ways, _MOST_AT_ONCE, Deadline(deadline.left + _OVERTIME))


def once_each(items: Iterable[Item]) -> list[Item]:
    """Two routes may lead to one host, and to the same process or job. The item that says the most stands."""
    found: dict[tuple[str, str, str, str], Item] = {}
    for item in items:
        found[item.key] = max(found.get(item.key, item), item, key=_weight)
    return list(found.values())


def _weight(item: Item) -> tuple[bool, bool, bool]:
    return item.outcome in UNSETTLED, item.outcome is Outcome.ENDED, item.outcome is not Outcome.GONE
