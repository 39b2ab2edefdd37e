"""What the ledger says of container engines and of recorded containers.

A journal names an engine by a hash of its address and, if it is a Unix socket, by that path. Any other address is kept
only in the state directory, since its options can run commands.
"""

import contextlib
import os
from typing import NamedTuple

from jobtrack.engine import address
from jobtrack.engine.address import Address
from jobtrack.ledger import files
from jobtrack.ledger.journal import Directories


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


class ContainerData(NamedTuple):
    """Of an `Owns` record whose ID is a container's, or what was typed for it when the engine did not answer."""

    engine: str
    socket: str = ""


def store(engine: Address, directories: Directories, run_id: str) -> None:
    if not engine.socket:
        files.write_private(_path(directories, run_id, engine.id), os.fsencode(engine.to_text()))


def address_of(engine_id: str, socket: str, directories: Directories, run_id: str) -> Address | None:
    """Without the state directory, as in a job's second container, this process's variables may still lead to it."""
    if socket:
        return Address.of_socket(socket)
    candidates = [address.of_docker([]), address.of_podman([], os.environ)]
    with contextlib.suppress(OSError, ValueError):
        candidates.insert(0, Address.from_text(files.private_text(_path(directories, run_id, engine_id))))
    return next((engine for engine in candidates if engine.id == engine_id), None)


def _path(directories: Directories, run_id: str, engine_id: str) -> str:
    return os.path.join(directories.files_of(run_id), files.ENGINES, os.path.basename(engine_id))
