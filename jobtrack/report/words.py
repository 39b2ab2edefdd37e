"""The words that the text report has for kinds, outcomes, evidence and runs. The JSON keeps the enums' own values."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from jobtrack.base import text
from jobtrack.results import Evidence, GpuUse, Item, ItemKind, LeftBecause, RunEnd, RunState
from jobtrack.table import KINDS, Words

MOST_NAMED = 8
# In each table, a kind or an evidence that is not listed goes by its own name.
_BEFORE_AN_ID: dict[str, str] = {ItemKind.PROCESS: "pid", ItemKind.GPU: "GPU"}
_OF_KINDS = {kind: its for row in KINDS for kind, its in row.words.items()}
_EVIDENCE: dict[str, str] = {
    Evidence.RECORDED: "recorded by this run",
    Evidence.MARKED: "started by this run",
    Evidence.ENVIRONMENT: "has this run's JOBTRACK_RUN",
    Evidence.DESCENDANT: "descends from this run",
    Evidence.PID_FILE: "named in pytest.pid",
    Evidence.JOBS_FILE: "listed in jobs.txt",
    Evidence.NAMED_PID: "chosen by you",
    Evidence.IN_SLURM_JOB: "started in the Slurm job",
    Evidence.CAPTURED: "submitted by this run",
    Evidence.SESSION: "submitted from this run's session",
    Evidence.NVML: "held by this run",
    Evidence.DEVICE_FILE: "opened by this run",
    Evidence.OPEN_OR_MAPPED: "used by this run",
    Evidence.MADE: "made by this run",
    Evidence.LABELLED: "labelled by this run",
    Evidence.OWN_TMPDIR: "this run's TMPDIR",
    Evidence.DEFERRED: "deferred by this run",
    Evidence.NONE: "",
    Evidence.LEDGER: "",
}
ENDINGS = {
    RunEnd.CANCELLED: "was cancelled",
    RunEnd.TIMED_OUT: "timed out",
    RunEnd.KILLED: "was killed",
    RunEnd.SUPERSEDED: "was superseded",
}
STATES = {
    RunState.RUNNING: "is still running",
    RunState.ABANDONED: "is abandoned",
    RunState.FINISHED: "has been cleaned up",
    RunState.UNSEEN: "may still be running",
}
# Each follows "Left alone:" or "because".
REASONS = {
    LeftBecause.OTHER_CI_JOB: "it belongs to another CI job",
    LeftBecause.NOT_THIS_JOB: "this job did not start it",
    LeftBecause.MAY_BE_ANOTHERS: "it may belong to another CI job",
    LeftBecause.NEEDS_CHOICE: "ending it needs your yes",
    LeftBecause.UNSEEN: "its processes cannot be seen from here",
    LeftBecause.STILL_GOING: "its CI job, or a run around it, is still running",
    LeftBecause.TOO_RECENT: "its last record is younger than --older-than",
    LeftBecause.RECORDED_BY_HAND: "it was recorded outside CI, and only `sweep --all` ends such runs",
    LeftBecause.OTHER_HOST: "it is on another host",
    LeftBecause.NOT_TIMED_OUT: "it cannot be seen from here, and its CI job has not timed out yet",
    LeftBecause.NO_TIMEOUT: "it is on another host, and its CI job's timeout is not known",
    LeftBecause.OBSERVED_UNSEEN: "it cannot be seen from here, and `hook --observe` recorded it only to watch",
    LeftBecause.GUARDED: "its guard is about to clean it up",
    LeftBecause.OBSERVED: "`hook --observe` recorded it only to watch",
}


def subject(item: Item) -> str:
    """Such as "pid 12". JUnit's cases are named by it, so it stays as it is."""
    if item.evidence == Evidence.LEDGER:
        return item.id
    is_long_hash = item.kind in (ItemKind.CONTAINER, ItemKind.NETWORK) and len(item.id) == 64
    return f"{_BEFORE_AN_ID.get(item.kind, item.kind)} {item.id[:12] if is_long_hash else item.id}"


def of_kind(kind: str) -> Words:
    return _OF_KINDS.get(kind, Words(kind))


def counted(count: int, singular: str) -> str:
    if count == 1:
        return f"1 {singular}"
    return f"{count} {singular}es" if singular.endswith("s") else f"{count} {singular}s"


def listed(noun: str, names: Sequence[str], most: int = MOST_NAMED) -> str:
    """Such as "pids 1, 2 and 7 more". Empty where there are none."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    plural = "s" if noun and len(names) > 1 else ""
    return f"{noun}{plural} {', '.join(names[:most])}{rest}".lstrip() if names else ""


def evidence(kind: str, found: str) -> str:
    """In brackets. Empty where there is none."""
    is_root = kind == ItemKind.PROCESS and found == Evidence.RECORDED
    said = "this run's main process" if is_root else _EVIDENCE.get(found, found)
    return f"({said})" if said else ""


def gpus(uses: Iterable[GpuUse]) -> str:
    return "; ".join(f"GPU {gpu}, {'memory unknown' if memory is None else text.size(memory)}" for gpu, memory in uses)


def ports(numbers: Sequence[int]) -> str:
    return listed("port", list(map(str, numbers)), most=len(numbers))


def without_repeats(tests: Iterable[str]) -> list[str]:
    """For lines that follow each other. A test's ID is long."""
    return [test and ("the same test" if test == above else test) for above, test in pairwise(("", *tests))]
