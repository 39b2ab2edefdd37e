"""Records containers, and the engines on which a run may label some."""

from jobtrack.base.log import warn
from jobtrack.engine import address
from jobtrack.ledger import engines
from jobtrack.ledger.engines import ContainerData, EngineUse
from jobtrack.ledger.journal import Journal
from jobtrack.record import owning
from jobtrack.results import ItemKind


def follow_engines(journal: Journal) -> None:
    """Those that an SDK reaches. The stand-ins record any other when a call goes to it."""
    for engine in address.named_by_environment():
        engines.store(engine, journal.directories, journal.run_id)
        journal.add(owning.record(ItemKind.ENGINE, engine.id, EngineUse(engine.socket)))


def record_container(reference: str, journal: Journal) -> None:
    """The engine is asked now, since a name can be another container's by the time of the reap."""
    from jobtrack.engine import connect

    lookup = connect.look_up(reference)
    if lookup.found:
        engine, container = lookup.found
        wanted = [(engine, container.id)]
        owning.warn_if_older_than_the_job(ItemKind.CONTAINER, container.name, container.created, journal)
    else:
        wanted = [(engine, reference) for engine, _ in lookup.silent]
        warn(f"container {reference} is recorded unchecked: {'; '.join(reason for _, reason in lookup.silent)}")
    for engine, container_id in wanted:
        engines.store(engine, journal.directories, journal.run_id)
        journal.add(owning.record(ItemKind.CONTAINER, container_id, ContainerData(engine.id, engine.socket)))
