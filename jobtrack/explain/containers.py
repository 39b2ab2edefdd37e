"""For `who`: the container that a process runs in, and its run."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.deadline import Deadline
from jobtrack.engine import connect, labels
from jobtrack.engine.client import Container, EngineError
from jobtrack.kinds.containers.claims import Verdict
from jobtrack.kinds.containers.kind import Containers
from jobtrack.kinds.interface import Request, Scene
from jobtrack.ledger.run import Run
from jobtrack.linux import container_processes, mark
from jobtrack.results import Item

_PROVED = (Verdict.REMOVE, Verdict.SPARED, Verdict.IN_USE)


class Inside(NamedTuple):
    id: str
    name: str = ""
    # The run in its label, for when no ledger is in reach.
    labelled: str = ""
    run: Run | None = None
    item: Item | None = None


def ids_of(pids: Iterable[int]) -> dict[int, str]:
    """The container that this process runs in says nothing about its neighbours there."""
    own = container_processes.id_by_cgroup(os.getpid())
    return {pid: found for pid in pids if (found := container_processes.id_by_cgroup(pid)) not in ("", own)}


def describe(ids: Collection[str], scenes: Iterable[Scene], request: Request) -> Mapping[str, Inside]:
    """By the ledgers, else by the usual engines. If none answers, the ID alone is known."""
    found = {}
    for scene in scenes:
        for thing in Containers(request).look(scene, request.deadline).things:
            if thing.item.id in ids and thing.handle and thing.handle.claim.verdict in _PROVED:
                name = text.without_secrets(thing.handle.listed.name)
                found[thing.item.id] = Inside(thing.item.id, name, run=thing.handle.claim.run, item=thing.item)
    unclaimed = set(ids) - found.keys()
    listed = _listed(request.deadline) if unclaimed else {}
    return found | {one: _by_label(listed[one]) if one in listed else Inside(one) for one in unclaimed}


def _listed(deadline: Deadline) -> dict[str, Container]:
    found: dict[str, Container] = {}
    for engine in connect.usual_engines():
        try:
            found |= {one.id: one for one in connect.connect(engine).containers(deadline.within(deadline.left / 4))}
        except EngineError:
            continue
    return found


def _by_label(container: Container) -> Inside:
    run_id = container.labels.get(labels.RUN, "")
    return Inside(container.id, text.without_secrets(container.name), run_id if mark.is_run_id(run_id) else "")
