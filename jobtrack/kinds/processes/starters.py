"""Gathers those who may have started an orphan for someone else."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from jobtrack.kinds.processes.orphans import Starters
from jobtrack.ledger.records import Daemon, Spared
from jobtrack.ledger.run import Run
from jobtrack.linux import multiplexers, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.linux.scan import Scan


def spared_in(runs: Iterable[Run]) -> dict[str, list[Identity]]:
    """By family. One that lives and has never had a child has started no orphan."""
    found = defaultdict(list)
    for run in runs:
        for process in (spared.process for spared in run.all(Spared) if spared.process):
            if not procfs.living(process) or procfs.has_collected_a_child(process.pid):
                found[run.family].append(process)
    return found


def of(
    daemons: Iterable[tuple[Run, Daemon]], spared: Mapping[str, Sequence[Identity]], listed: Sequence[str], scan: Scan
) -> Starters:
    by_family = defaultdict(list)
    for run, daemon in daemons:
        by_family[run.family].append(daemon)
    shared = [name for name in multiplexers.NAMES if any(fnmatchcase(name, pattern) for pattern in listed)]
    return Starters(by_family, spared, shared, scan.too_old)
