"""A reap that another process is to carry out: a guard, or a visit to a node."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from jobtrack import choice, codec
from jobtrack.deadline import Deadline
from jobtrack.ledger import updates
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Opened, Record
from jobtrack.ledger.run import Run
from jobtrack.processes.procfs import Identity
from jobtrack.settings import Options
from jobtrack.viewpoint import Viewpoint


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

    def choose(self, deadline: Deadline, known: Sequence[Record] = ()) -> choice.Choice:
        """`known` is what the caller has seen for itself. It is written down for a later reap, too."""
        runs = [Run(subject.run, os.geteuid(), [subject.opened, *known]) for subject in self.subjects]
        ledger = Ledger.read(self.directories, deadline)
        updates.add(ledger, [(run, record) for run in runs for record in known], deadline)
        return choice.exactly(ledger, Viewpoint(), runs)
