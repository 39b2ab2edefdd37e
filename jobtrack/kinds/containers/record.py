"""Records containers, and the engines on which a run may label some.

A journal names an engine by a hash of its address and, if it is a Unix socket, by that path. Any other address is kept
only in the state directory, since its options can run commands.
"""

import contextlib
import os
from typing import NamedTuple

from jobtrack.base.log import warn
from jobtrack.kinds.containers import address
from jobtrack.kinds.containers.address import Address
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal, owns_record
from jobtrack.record import runs
from jobtrack.results import ItemKind

# Among a run's files: the sign that it has --containers.
REMOVES = "removes-containers"
# The version of an engine's record in a run without that flag. Release 0.2.0 would remove what has the label.
ONLY_LABELS = 2


class EngineUse(NamedTuple):
    """Of an `Owns` record whose ID is an engine's: the run may have labelled things there."""

    socket: str = ""
    # The existing containers that one call has started or entered, and the project of a call of Compose.
    uses: tuple[str, ...] = ()
    project: str = ""
    # That call of Compose had to go ahead without the label.
    unlabelled: bool = False
    # The networks that one call has named.
    networks: tuple[str, ...] = ()
    # The PID of a `docker start` that stays attached to the containers that it uses.
    client: int = 0


class ContainerData(NamedTuple):
    """Of an `Owns` record whose ID is a container's, or what was typed for it when the engine did not answer."""

    engine: str
    socket: str = ""
    # It was named by its name, and is older than the job. The record only keeps other runs from removing it.
    is_older: bool = False


def store_engine(engine: Address, directories: Directories, run_id: str) -> None:
    if not engine.socket:
        files.write_private(directories.private_file(run_id, "engines", engine.id), os.fsencode(engine.to_text()))


def address_of(engine_id: str, socket: str, directories: Directories, run_id: str) -> Address | None:
    """Without the state directory, as in a job's second container, this process's variables may still lead to it."""
    if socket:
        return Address.of_socket(socket)
    candidates = [address.of_docker([]), address.of_podman([], os.environ)]
    with contextlib.suppress(OSError, ValueError):
        candidates.insert(
            0, Address.from_text(files.private_text(directories.private_file(run_id, "engines", engine_id)))
        )
    return next((engine for engine in candidates if engine.id == engine_id), None)


def follow_engines(journal: Journal) -> None:
    """Those that an SDK reaches. The stand-ins record any other when a call goes to it."""
    files.write_private(journal.file(REMOVES), b"")
    for engine in address.named_by_environment():
        store_engine(engine, journal.directories, journal.run_id)
        journal.add(owns_record(ItemKind.ENGINE, engine.id, EngineUse(engine.socket)))


def record_container(reference: str, journal: Journal) -> None:
    """The engine is asked now, since a name can be another container's by the time of the reap."""
    from jobtrack.kinds.containers import connect

    lookup, is_older = connect.look_up(reference), False
    if lookup.found:
        engine, container = lookup.found
        wanted = [(engine, container.id)]
        if is_older := container.name == reference and runs.is_older_than_the_job(container.created, journal):
            warn(f"container {reference} is older than the run, and will be left. If it is the run's, give its ID")
    else:
        wanted = [(engine, reference) for engine, _ in lookup.silent]
        warn(f"container {reference} is recorded unchecked: {'; '.join(reason for _, reason in lookup.silent)}")
    for engine, container_id in wanted:
        store_engine(engine, journal.directories, journal.run_id)
        journal.add(owns_record(ItemKind.CONTAINER, container_id, ContainerData(engine.id, engine.socket, is_older)))
