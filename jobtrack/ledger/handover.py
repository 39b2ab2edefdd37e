"""A reap that another process is to carry out: a guard or a visitor to a node."""

import json
from typing import NamedTuple

from jobtrack.base import codec
from jobtrack.base.settings import Options
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.records import Opened
from jobtrack.linux.procfs import Identity


class HandedRun(NamedTuple):
    """Enough to reap a run's processes when its ledger cannot be read."""

    id: str
    opened: Opened


class Handover(NamedTuple):
    runs: tuple[HandedRun, ...]
    directories: Directories
    options: Options
    # For a guard: the deaths that it waits for, and the `run` that has the first right to reap.
    watch: tuple[Identity, ...] = ()
    wrapper: Identity | None = None
    # For the guard of a hook: the job's process group, a process in it that only a cancel or a timeout ends, and the
    # pipes of the job's log.
    group: int = 0
    sentinel: Identity | None = None
    log: tuple[str, ...] = ()

    def to_json(self) -> str:
        return json.dumps(codec.encode(self))

    @classmethod
    def from_json(cls, text: str) -> "Handover":
        return codec.decode(cls, json.loads(text))
