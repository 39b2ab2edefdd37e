"""What the kinds with `Owns` records share: which records a reap may act on from here, and how it settles one."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jobtrack import ci
from jobtrack.base import clock, codec
from jobtrack.ledger.records import NOWHERE, Owns, Released, Spared
from jobtrack.ledger.run import Run
from jobtrack.linux.mark import short
from jobtrack.linux.place import Visibility
from jobtrack.reap.interface import Request, Scene
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.rules import selection
from jobtrack.rules.permission import SPARED_ON_REQUEST, Finding, Ground, Objection

# The versions of a record's data that this release can read. Any other kind has only version 1.
_DATA_VERSIONS: dict[str, tuple[int, ...]] = {ItemKind.ENGINE: (1, 2)}
_OTHER_MACHINES = (Visibility.REMOTE, Visibility.OTHER_BOOT, Visibility.NO_BOOT_ID)


class RecordedThing(NamedTuple):
    run: Run
    record: Owns
    # The kind's own named tuple.
    data: Any = None

    @property
    def is_settled(self) -> bool:
        return self.run.is_settled(self.record)

    def item(self, scene: Scene, outcome: Outcome = Outcome.REMAINS, detail: str = "") -> Item:
        return Item(
            kind=self.record.kind,
            id=self.record.id,
            outcome=outcome,
            evidence=Evidence.RECORDED,
            run=self.run.id,
            host=self.record.place.host,
            detail=detail,
            test=scene.ledger.test_name(self.run, self.record.label),
            label=self.record.label,
        )

    def unchecked(self, scene: Scene, detail: str) -> Finding:
        return Finding(self.item(scene), [*self.spares(scene), Objection(Ground.OUT_OF_SIGHT, detail)])

    def spares(self, scene: Scene) -> list[Objection]:
        return [SPARED_ON_REQUEST] if self.record.id in spared_ids(scene, self.run, self.record.kind) else []


def decoded(runs: Iterable[Run], kind: str, shape: type[Any] | None) -> Iterator[RecordedThing]:
    """Those whose data this release cannot read have none."""
    for run in runs:
        for record in run.owned(kind):
            try:
                data = codec.from_json(shape, record.data) if shape else ()
            except ValueError:
                data = None
            yield RecordedThing(run, record, data if record.version in _DATA_VERSIONS.get(kind, (1,)) else None)


def sort_out(
    scene: Scene,
    request: Request,
    kind: str,
    shape: type[Any] | None,
    *,
    from_any_namespace: bool = False,
    from_any_host: bool = False,
) -> tuple[list[RecordedThing], list[Finding]]:
    """The records to act on, and a finding for each other thing that is still open."""
    in_reach, others = [], {}
    for owned in decoded((run for run in scene.runs if not run.finished), kind, shape):
        obstacle = _obstacle(owned, request)
        if not obstacle and not from_any_host:
            obstacle = _obstacle_of_place(owned, request, from_any_namespace)
        if not obstacle:
            in_reach.append(owned)
        elif not owned.is_settled and not _is_left_to_its_own_host(owned, request):
            finding = owned.unchecked(scene, f"not checked: {obstacle}")
            others[finding.item.key] = finding
    return in_reach, list(others.values())


def _obstacle(owned: RecordedThing, request: Request) -> str:
    if owned.record.place == NOWHERE:
        return "NFS has given root's journal to another user, so anyone may have written it"
    if owned.data is None:
        return "its record is in a newer format: upgrade jobtrack"
    if owned.run.uid != request.view.uid:  # Else a user's file could have root remove or run anything.
        return "its record is another user's: reap as that user"
    return ""


def _obstacle_of_place(owned: RecordedThing, request: Request, from_any_namespace: bool) -> str:
    run, place = owned.run, owned.record.place
    if not place.namespace and (place.host, place.boot) == (run.place.host, run.place.boot):
        place = run.place  # A stand-in records only the host and the boot.
    visibility = request.view.visibility_of(place, run)
    if visibility in _OTHER_MACHINES:
        return f"{visibility.value}. Reap on {place.host}"
    return f"{visibility.value}. Reap there" if visibility is Visibility.HIDDEN and not from_any_namespace else ""


def _is_left_to_its_own_host(owned: RecordedThing, request: Request) -> bool:
    """The reap and its visitor each answer for their own host."""
    run, host = owned.run, owned.record.place.host
    if owned.record.place == NOWHERE:
        return False
    if request.policy.this_host_only:
        return host != request.view.here.host
    return request.view.needs_a_visit(run) and host == run.place.host and not run.processes_gone


def is_own_job(run: Run, request: Request) -> bool:
    is_outside_ci = not run.ci and not request.view.ci and not run.condition.has_lost_records
    return selection.is_own_job(request.policy, in_this_job=request.view.in_this_job(run), is_outside_ci=is_outside_ci)


def spared_ids(scene: Scene, run: Run, kind: str) -> set[str]:
    """The IDs that were spared in the run, in its family or in its CI job."""
    with_spares = (other for other in scene.all_runs() if other.all(Spared) and other.uid == run.uid)
    related = (other for other in with_spares if other.family == run.family or ci.same_job(other.ci, run.ci))
    return {spared.id for other in related for spared in other.spares(kind)}


def other_live_runs(scene: Scene) -> list[Run]:
    """Those that this reap has not taken, and that have recorded something of these kinds."""
    return list(filter(scene.ledger.lives.is_protected, (run for run in scene.other_runs() if run.owned_counts)))


def paths_of_other_runs(scene: Scene, request: Request) -> Iterator[tuple[str, str]]:
    """Each path on this host that a live run has recorded, with the words that say so."""
    for run in other_live_runs(scene):
        for record in run.unsettled(ItemKind.PATH):
            if record.place.host == request.view.here.host:
                yield record.id, f"run {short(run.id)}, which is still going, has recorded it too"


def release(scene: Scene, settled: Iterable[RecordedThing]) -> None:
    """From now on, a reap that cannot look at these need not call them unknown."""
    in_order = sorted((one for one in settled if not one.is_settled), key=lambda one: one.record.time)
    latest = {(run, owns.kind, owns.id, owns.place.host): owns.time for run, owns, _ in in_order}
    scene.record(
        [(run, Released(clock.now(), kind, thing, host, until)) for (run, kind, thing, host), until in latest.items()]
    )
