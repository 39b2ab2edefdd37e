"""`jobtrack spare` for containers, ssh hosts, paths and deferred commands."""

import os
from collections.abc import Callable
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import warn
from jobtrack.engine import calls, connect, labels
from jobtrack.ledger import owned_paths, updates
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import OVER_SSH, Keeps
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, open_files, procfs
from jobtrack.linux.mounts import are_nested, is_within
from jobtrack.linux.open_files import SHM
from jobtrack.record import runs, spares
from jobtrack.results import ItemKind
from jobtrack.ssh import destinations, route


class _Wanted(NamedTuple):
    kind: str
    id: str
    owners: list[Run]


def keep(
    ledger: Ledger,
    deadline: Deadline,
    *,
    container: str | None,
    host: str | None,
    path: str | None,
    deferred: str | None,
) -> tuple[bool, str]:
    """Whether it is written down, and what. It also goes to the runs that own the thing, to last as long as they do."""
    if container is not None:
        wanted = _container(container.strip(), ledger)
    elif host is not None:
        wanted = _host(host, ledger)
    elif path is not None:
        wanted = _path(path, ledger)
    else:
        wanted = _command(str(deferred).strip(), ledger)
    if not wanted:
        return False, ""
    keeps = Keeps(clock.now(), wanted.kind, wanted.id)
    updates.add(ledger, [(run, keeps) for run in wanted.owners], deadline)
    return spares.add(runs.current_journal(ledger.directories), [keeps]), f"{wanted.kind} {wanted.id}"


def _owners(ledger: Ledger, kind: str, matches: Callable[[str], bool]) -> list[Run]:
    return [run for run in ledger.runs.values() if any(matches(owns.id) for owns in run.owned(kind))]


def _container(reference: str, ledger: Ledger) -> _Wanted | None:
    """An engine's ID serves too, to give up on one that is gone for good."""
    if owners := _owners(ledger, ItemKind.ENGINE, reference.__eq__):
        return _Wanted(ItemKind.ENGINE, reference, owners)
    lookup = connect.look_up(reference)
    if lookup.found:
        _, found = lookup.found
        owners = _owners(ledger, ItemKind.CONTAINER, lambda typed: found.is_meant_by(typed, clock.now()))
        labelled = [run for run in ledger.runs.values() if run.id == found.labels.get(labels.RUN)]
        return _Wanted(ItemKind.CONTAINER, found.id, [*owners, *labelled])
    owners = _owners(ledger, ItemKind.CONTAINER, reference.__eq__)
    if calls.is_id(reference):
        return _Wanted(ItemKind.CONTAINER, reference, owners)
    warn(f"cannot look {reference} up, so give its ID: {'; '.join(reason for _, reason in lookup.silent)}")
    return None


def _host(given: str, ledger: Ledger) -> _Wanted:
    """A run may spare a host before it goes there."""
    name = destinations.route_to(given).host.lower()
    owners = (run for kind in OVER_SSH for run in _owners(ledger, kind, lambda one: route.host_of(one).lower() == name))
    return _Wanted(ItemKind.HOST, name, list(dict.fromkeys(owners)))


def _path(given: str, ledger: Ledger) -> _Wanted:
    path = owned_paths.resolved(given)
    owners = _owners(ledger, ItemKind.PATH, lambda recorded: are_nested(path, recorded))
    is_segment = is_within(path, os.path.realpath(SHM))  # A reap removes those without a record.
    if not given or not (owners or is_segment):
        raise WrongCall(f"no run has recorded {given!r}, or a path in it or above it")
    return _Wanted(ItemKind.PATH, path, [*owners, *(_runs_that_hold(path, ledger) if is_segment else ())])


def _runs_that_hold(segment: str, ledger: Ledger) -> list[Run]:
    try:
        info = os.stat(segment)
    except OSError:
        return []
    key = info.st_dev, info.st_ino
    holders = (process for process in procfs.everyone() if key in open_files.of(process, with_segments=True).segments)
    marks = {mark.read(holder.pid)[1] for holder in holders}
    return [run for run in ledger.runs.values() if run.id in marks]


def _command(command_id: str, ledger: Ledger) -> _Wanted:
    if not (owners := _owners(ledger, ItemKind.COMMAND, command_id.__eq__)):
        raise WrongCall(f"no deferred command has the ID {command_id!r}. `jobtrack status` lists them")
    return _Wanted(ItemKind.COMMAND, command_id, owners)
