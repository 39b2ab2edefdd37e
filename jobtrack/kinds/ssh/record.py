"""What the ledger says of hosts that a run has reached with ssh.

A journal names a route by the host, the user and a hash. Its options can run commands, so they are kept only in the
state directory. Each record here is an `Owns` record.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack.kinds.ssh.route import Route, destination_of, host_of
from jobtrack.ledger import files
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal

# Among a run's files: the patterns of its hosts, and a sign that it leaves Slurm's commands there unwatched.
PATTERNS, NO_JOBS = "hosts", "no-jobs"


class HostUse(NamedTuple):
    """Of the kind "host", whose ID is a route's: a command may have left processes there."""

    # It could not be given the mark.
    unmarked: bool = False
    # Apart from Slurm's commands it has only read a file with `source`. Such a host need not have jobtrack.
    only_sourced: bool = False


def store_route(route: Route, directories: Directories, run_id: str) -> None:
    files.write_private(directories.private_file(run_id, "ssh", route.id), os.fsencode(route.to_text()))


def stored_route(route_id: str, directories: Directories, run_id: str) -> Route | None:
    try:
        route = Route.from_text(files.private_text(directories.private_file(run_id, "ssh", route_id)))
    except (OSError, ValueError):
        return None
    return route if route.id == route_id else None


def latest_route_to(destination: str, directories: Directories, run_id: str) -> Route | None:
    """The route by which the run has last reached "host" or "user@host"."""
    folder = directories.private_file(run_id, "ssh", "")
    ids = (name for name in files.names_in(folder) if destination in (host_of(name), destination_of(name)))
    latest = max(ids, key=lambda name: os.path.getmtime(os.path.join(folder, name)), default="")
    return stored_route(latest, directories, run_id) if latest else None


def follow_hosts(journal: Journal, patterns: Sequence[str], *, captures_jobs: bool) -> None:
    """Tells the run's stand-in."""
    known = set(files.text_of(journal.file(PATTERNS)).split())
    files.append(journal.file(PATTERNS), "".join(f"{pattern}\n" for pattern in patterns if pattern not in known))
    if not captures_jobs:
        files.replace(journal.file(NO_JOBS), b"")
