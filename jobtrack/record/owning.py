"""What the recording of containers, paths and deferred commands has in common."""

import functools

from jobtrack.base import clock, codec
from jobtrack.base.log import warn
from jobtrack.ledger.journal import Directories, Journal, opening_in
from jobtrack.ledger.records import Owns
from jobtrack.linux import label, place, procfs

# Engines give a container's age in whole seconds.
_AGE_GRAIN = 1.0


def record(kind: str, thing_id: str, data: tuple[object, ...] | None = None) -> Owns:
    """`data` is the kind's own named tuple."""
    owns = Owns(clock.now(), kind, thing_id, place.here(), label=label.for_a_record()[0])
    return owns._replace(data=codec.to_raw(data)) if data else owns


def warn_if_older_than_the_job(kind: str, name: str, birth: float, journal: Journal) -> None:
    """An empty variable or a name that was taken can lead to a neighbour's. A birth of 0 is not known."""
    if birth and birth < _start_of_the_job(journal.directories, journal.run_id) - _AGE_GRAIN:
        warn(f"{kind} {name} is older than the run, and will be removed. To keep it: jobtrack spare --{kind} {name}")


@functools.lru_cache(maxsize=1)
def _start_of_the_job(directories: Directories, run_id: str) -> float:
    """0 when it is not known. This reads the whole journal, so a process that records many things asks only once."""
    openings = (opening_in(folder, run_id) for folder in directories.journals)
    opened = next(filter(None, openings), None)
    if not opened or opened.place != place.here():
        return 0
    first = opened.shell or opened.root
    return procfs.wall_time(first.start) if first else 0
