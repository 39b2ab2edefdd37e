"""What the ledger says of hosts that a run has reached with ssh.

A journal names a route by the host, the user and a hash. Its options can run commands, so they are kept only in the
state directory. Each record here is an `Owns` record.
"""

import os
from typing import NamedTuple

from jobtrack.ledger import files
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.records import Owns
from jobtrack.results import ItemKind
from jobtrack.ssh import route as routes
from jobtrack.ssh.route import Route


class HostUse(NamedTuple):
    """Of the kind "host", whose ID is a route's: a command may have left processes there."""

    # It could not be given the mark.
    unmarked: bool = False
    # Apart from Slurm's commands it has only read a file with `source`. Such a host need not have jobtrack.
    only_sourced: bool = False


class JobCall(NamedTuple):
    """Of the kind "job", whose ID is "JOB@ROUTE". For a captured job: the call's session there, and when it began."""

    sid: int = 0
    since: float = 0


class LoginSession(NamedTuple):
    """Of the kind "login", whose ID is a route's: a session there, from which jobs may have been submitted."""

    sid: int
    host: str
    since: float
    clusters: tuple[str, ...] = ("",)
    # The call has succeeded.
    is_over: bool = False
    # Job IDs in output that was not only sbatch's. Each counts only if its job came from this session.
    printed: tuple[str, ...] = ()


def route_id_of(record: Owns) -> str:
    return record.id.partition("@")[2] if record.kind == ItemKind.JOB else record.id


def job_of(record: Owns) -> str:
    return record.id.partition("@")[0]


def store(route: Route, directories: Directories, run_id: str) -> None:
    files.write_private(files.route_file(directories.files_of(run_id), route.id), os.fsencode(route.to_text()))


def stored(route_id: str, directories: Directories, run_id: str) -> Route | None:
    try:
        route = Route.from_text(files.private_text(files.route_file(directories.files_of(run_id), route_id)))
    except (OSError, ValueError):
        return None
    return route if route.id == route_id else None


def latest_to(destination: str, directories: Directories, run_id: str) -> Route | None:
    """The route by which the run has last reached "host" or "user@host"."""
    folder = files.route_file(directories.files_of(run_id), "")
    ids = (
        name for name in files.names_in(folder) if destination in (routes.host_of(name), routes.destination_of(name))
    )
    latest = max(ids, key=lambda name: os.path.getmtime(os.path.join(folder, name)), default="")
    return stored(latest, directories, run_id) if latest else None
