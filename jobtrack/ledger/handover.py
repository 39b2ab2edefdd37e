"""A reap that another process is to carry out: a guard, or a visit to a node."""

import json
from typing import NamedTuple

from jobtrack.base import codec
from jobtrack.base.settings import Options
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.records import Opened
from jobtrack.linux.procfs import Identity

# The far end of a visit prints this first, so that its silence can be told from a failure to start it.
STARTED = b"jobtrack visit started\n"


class Subject(NamedTuple):
    """Enough to reap a run's processes when its ledger cannot be read."""

    run: str
    opened: Opened


class Errand(NamedTuple):
    subjects: tuple[Subject, ...]
    directories: Directories
    options: Options
    # For a guard: the deaths that it waits for, and the `run` that has the first right to reap.
    watch: tuple[Identity, ...] = ()
    wrapper: Identity | None = None

    def to_json(self) -> str:
        return json.dumps(codec.encode(self))

    @classmethod
    def from_json(cls, text: str) -> "Errand":
        return codec.decode(cls, json.loads(text))
