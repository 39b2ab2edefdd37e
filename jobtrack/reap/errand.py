"""A reap that another jobtrack of this installation carries out: on another node, or as another user.

The far end is `supervise/far_end.py`. An ssh host has an installation of its own, and so a format that never changes.
"""

from typing import NamedTuple

from jobtrack.base import codec
from jobtrack.base.settings import Options
from jobtrack.ledger.directories import Directories
from jobtrack.record.handover import HandedRun
from jobtrack.results import Report
from jobtrack.rules.selection import CHOSEN, Policy, Reach

FAR_END = ("-m", "jobtrack.supervise.far_end")
# The far end prints this when it starts, and a line with its report when it is done. The lines of --verbose follow.
STARTED = "jobtrack errand started\n"


class Errand(NamedTuple):
    """With neither runs nor a sweep, it asks for the status."""

    options: Options
    policy: Policy = CHOSEN
    # The far end's own state directory, unless these are given.
    directories: Directories | None = None
    # A node gets runs that its ledger may lack. A user gets only the IDs.
    handed: tuple[HandedRun, ...] = ()
    run_ids: tuple[str, ...] = ()
    sweep: Reach | None = None
    verbose: bool = False


def answer_in(output: str) -> tuple[Report, list[str]]:
    """The report, and the lines of --verbose. Raises ValueError when the output has no whole answer."""
    report_line, *traces = output.partition(STARTED)[2].split("\n")
    return codec.from_json(Report, report_line), traces
