"""What the kinds that use ssh share: which records go over which route, and how that route is found."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jobtrack.base.groups import grouped
from jobtrack.kinds.ssh.record import stored_route
from jobtrack.kinds.ssh.route import Route, destination_of, host_of, is_route_id, route_to
from jobtrack.kinds.ssh.shell import NoRoute
from jobtrack.reap.interface import Request, Scene
from jobtrack.reap.recorded_things import RecordedThing
from jobtrack.results import ItemKind

_LOOPBACK = ("localhost", "127", "::1")


class FamilyRoute(NamedTuple):
    """One family of runs, and one of its routes."""

    family: str
    route_id: str

    @property
    def host(self) -> str:
        return host_of(self.route_id)


def family_route_of(owned: RecordedThing) -> FamilyRoute:
    record = owned.record
    return FamilyRoute(owned.run.family, record.id.partition("@")[2] if record.kind == ItemKind.JOB else record.id)


def by_family_route(records: Iterable[RecordedThing]) -> dict[FamilyRoute, list[RecordedThing]]:
    return grouped(records, family_route_of)


def route_of(key: FamilyRoute, records: Sequence[RecordedThing], scene: Scene, request: Request) -> Route:
    """Raises NoRoute. Without the state directory, as in a job's second container, a name may still lead there."""
    if not is_route_id(key.route_id):
        raise NoRoute("its record holds no host name")
    recorded_on = {owned.record.place.host for owned in records} - {request.view.here.host}
    if recorded_on and key.host.lower().partition(".")[0] in _LOOPBACK:
        raise NoRoute(f"that name means another host here. Reap on {min(recorded_on)}")
    for run_id in dict.fromkeys(owned.run.id for owned in records):
        if route := stored_route(key.route_id, scene.ledger.directories, run_id):
            return route
    if key.route_id != destination_of(key.route_id):
        raise NoRoute("the run gave ssh options, and only its state directory has them. Reap with that one")
    return route_to(key.route_id)
