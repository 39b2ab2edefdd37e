"""For --verbose: why a process that a scan has met is not a run's."""

from jobtrack.base import log, text
from jobtrack.linux import mark
from jobtrack.linux.procfs import Identity
from jobtrack.linux.scan import Scan, SeenProcess


class Strangers:
    def __init__(self) -> None:
        self._told: set[Identity] = set()
        self._is_first_scan = True

    def tell(self, scan: Scan, strangers: list[SeenProcess]) -> None:
        """Of each only once."""
        if self._is_first_scan:
            self._is_first_scan = False
            log.trace(f"processes: {len(scan.too_old)} are older than the run, so none of those is the run's")
        for seen in strangers:
            if seen.process.identity not in self._told:
                self._told.add(seen.process.identity)
                name = text.title(seen.process.name)
                log.trace(f"processes: pid {seen.process.pid} ({name}) is not the run's: {_reason(seen)}")


def _reason(seen: SeenProcess) -> str:
    if seen.marked == mark.NO_RUN:
        return "it is jobtrack's own, or was spared outside any run"
    if seen.run:
        return f"it belongs to run {mark.short(seen.run)}"
    return "it has no mark and no JOBTRACK_RUN, and its parent is not the run's"
