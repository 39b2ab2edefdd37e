"""A reap that another jobtrack is to carry out: a guard, one on another node, or one as another user."""

from typing import NamedTuple

from jobtrack.base import codec
from jobtrack.base.settings import Options
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.records import Opened
from jobtrack.linux.procfs import Identity
from jobtrack.record.runs import Recorded
from jobtrack.results import Report
from jobtrack.rules.selection import CHOSEN, Policy, Reach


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
    # For the guard of a whole job: the job's process group, a process in it that only a cancel or a timeout ends, and
    # the pipes of the job's log.
    group: int = 0
    sentinel: Identity | None = None
    log: tuple[str, ...] = ()
    # For a backstop: a name that it shares with any that would do the same, and the command that its shell waits for.
    backstop: str = ""
    command: Identity | None = None


def handover_for(recorded: Recorded, options: Options) -> Handover:
    return Handover((HandedRun(recorded.run_id, recorded.opened),), recorded.journal.directories, options)


# A reap that another jobtrack of this installation carries out: on another node, or as another user.

FAR_END = ("-m", "jobtrack.supervise.far_end")
# The far end prints this when it starts, and a line with its report when it is done. The lines of --verbose follow.
STARTED = "jobtrack errand started\n"


class Errand(NamedTuple):
    """For `supervise/far_end.py` of this installation. With neither runs nor a sweep, it asks for the status."""

    options: Options
    policy: Policy = CHOSEN
    # The far end's own state directory, unless these are given.
    directories: Directories | None = None
    # A node gets runs that its ledger may lack. A user gets only the IDs.
    handed: tuple[HandedRun, ...] = ()
    run_ids: tuple[str, ...] = ()
    sweep: Reach | None = None
    verbose: bool = False
    # For the runs' whereabouts. A node is then asked for nothing else.
    time_to_locate: float = 0


def answer_in(output: str) -> tuple[Report, list[str]]:
    """The report, and the lines of --verbose. Raises ValueError when the output has no whole answer."""
    report_line, *traces = output.partition(STARTED)[2].split("\n")
    return codec.from_json(Report, report_line), traces
