"""The one result that every command renders."""

import enum
from typing import NamedTuple

from jobtrack.base.ci import CiJob
from jobtrack.linux.mark import is_run_id


class Kind(enum.Enum):
    PROCESS = "process"
    JOB = "job"
    GPU = "gpu"
    SHM = "shm"


class Outcome(enum.Enum):
    ENDED = "ended"
    GONE = "gone"
    REQUESTED = "requested"
    PLANNED = "planned"
    SPARED = "spared"
    NOT_OURS = "not_ours"
    UNTRACKED = "untracked"
    REMAINS = "remains"
    UNKNOWN = "unknown"


LEFT_BEHIND = (Outcome.ENDED, Outcome.REQUESTED, Outcome.PLANNED, Outcome.REMAINS)
UNSETTLED = (Outcome.REQUESTED, Outcome.PLANNED, Outcome.REMAINS, Outcome.UNKNOWN)


class GpuUse(NamedTuple):
    gpu: str
    memory: int | None = None


class Item(NamedTuple):
    kind: Kind
    id: str
    outcome: Outcome
    evidence: str
    run: str = ""
    host: str = ""
    name: str = ""
    command: str = ""
    detail: str = ""
    test: str = ""
    gpus: tuple[GpuUse, ...] = ()
    ports: tuple[int, ...] = ()
    memory: int | None = None
    # Of a GPU that is not confirmed free: the PIDs that the driver may still list its memory under.
    pids: tuple[int, ...] = ()


class RunSummary(NamedTuple):
    id: str
    state: str
    host: str
    ci: CiJob | None = None
    pid: int | None = None
    # Why it was not taken. Empty for the runs that were.
    left: str = ""


class Earlier(NamedTuple):
    """What a guard or `run` did before anyone came to look."""

    run: str
    by: str
    time: float
    items: tuple[Item, ...]


class Report(NamedTuple):
    runs: tuple[RunSummary, ...] = ()
    items: tuple[Item, ...] = ()
    notes: tuple[str, ...] = ()
    earlier: tuple[Earlier, ...] = ()
    dry_run: bool = False
    needs_choice: bool = False
    # The command that would take up what is unfinished.
    retry: str = ""
    superseded_by: str = ""

    def has(self, *outcomes: Outcome) -> bool:
        return any(item.outcome in outcomes for item in self.items)

    @property
    def result(self) -> str:
        if self.has(Outcome.REMAINS, Outcome.PLANNED):
            return "remains"
        return "unknown" if self.has(Outcome.UNKNOWN, Outcome.REQUESTED) or self.needs_choice else "clean"

    @property
    def leaks(self) -> list[Item]:
        items = [*(item for earlier in self.earlier for item in earlier.items), *self.items]
        return [item for item in items if item.outcome in LEFT_BEHIND]

    @property
    def exit_code(self) -> int:
        if self.has(Outcome.REMAINS) and not self.dry_run:
            return 1
        if self.needs_choice and not self.dry_run:
            return 2
        return 3 if self.has(Outcome.UNKNOWN) else 0


def short(run_id: str) -> str:
    """Enough of an ID to type. What stands for a run without a journal, such as "jobs.txt", stays whole."""
    return run_id[:8] if is_run_id(run_id) else run_id
