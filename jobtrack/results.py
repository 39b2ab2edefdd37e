"""What a reap found. `rules/verdict.py` judges it, and `report/` renders it."""

import enum
from typing import NamedTuple


class CiJob(NamedTuple):
    provider: str
    server: str
    job: str
    project: str = ""
    url: str = ""
    # These two are set only where two jobs may agree in the other fields. `worker` is that process's start, in ticks.
    workspace: str = ""
    worker: int = 0

    @property
    def key(self) -> tuple[str, str, str]:
        return self.provider, self.server, self.job

    @property
    def title(self) -> str:
        return f"{self.provider} job {self.job}"


class Word(str, enum.Enum):
    """A member that is also the text that reports and journals have for it, as with StrEnum from Python 3.11."""

    __str__ = str.__str__


class ItemKind(Word):
    PROCESS = "process"
    JOB = "job"
    GPU = "gpu"
    SHM = "shm"
    CONTAINER = "container"
    NETWORK = "network"
    # A container engine, as an item only when it could not be asked.
    ENGINE = "engine"
    # An ssh host, as an item only when no other item speaks for it.
    HOST = "host"
    PATH = "path"
    COMMAND = "command"


# A run's processes, and what they hold.
OF_PROCESSES = (ItemKind.PROCESS, ItemKind.GPU, ItemKind.SHM)


class Outcome(Word):
    ENDED = "ended"
    GONE = "gone"
    REQUESTED = "requested"
    PLANNED = "planned"
    SPARED = "spared"
    NOT_OURS = "not_ours"
    UNTRACKED = "untracked"
    REMAINS = "remains"
    UNKNOWN = "unknown"


DEAD = (Outcome.ENDED, Outcome.GONE)
_LEFT_BEHIND = (Outcome.ENDED, Outcome.REQUESTED, Outcome.PLANNED, Outcome.REMAINS)
UNSETTLED = (Outcome.REQUESTED, Outcome.PLANNED, Outcome.REMAINS, Outcome.UNKNOWN)
ALARMING = (Outcome.REMAINS, Outcome.UNKNOWN)


class Evidence(Word):
    """Why a thing counts as the run's. docs/ownership.md and docs/slurm.md explain each."""

    RECORDED = "recorded"
    MARKED = "marked"
    ENVIRONMENT = "environment"
    DESCENDANT = "descendant"
    PID_FILE = "pytest.pid"
    JOBS_FILE = "jobs.txt"
    NAMED_PID = "named with --pid"
    IN_SLURM_JOB = "in the Slurm job"
    CAPTURED = "captured"
    SESSION = "session"
    NVML = "NVML"
    DEVICE_FILE = "device file"
    OPEN_OR_MAPPED = "open or mapped"
    MADE = "made"
    LABELLED = "labelled"
    OWN_TMPDIR = "the run's TMPDIR"
    DEFERRED = "deferred"
    NONE = "none"
    # The item stands for a file or for a whole run, not for one thing.
    LEDGER = "ledger"


class Caller(Word):
    """Who asked for a reap."""

    REAP = "reap"
    RUN = "run"
    GUARD = "guard"
    SWEEP = "sweep"
    EPILOG = "epilog"
    VISIT = "visit"
    PYTEST = "pytest"


class LeftBecause(Word):
    """Why a run was not taken."""

    OTHER_CI_JOB = "another CI job's"
    NOT_THIS_JOB = "not this job's"
    MAY_BE_ANOTHERS = "may be another CI job's"
    NEEDS_CHOICE = "needs a choice"
    UNSEEN = "cannot be seen"
    STILL_GOING = "still going"
    TOO_RECENT = "too recent"
    RECORDED_BY_HAND = "recorded by hand"
    OTHER_HOST = "on another host"
    NOT_TIMED_OUT = "out of sight, and its job has not timed out"
    NO_TIMEOUT = "on another host, and its job's timeout is not known"
    OBSERVED_UNSEEN = "out of sight, and only observed"
    GUARDED = "its guard is about to reap it"
    OBSERVED = "only observed"


class Life(Word):
    """The only answer to whether a run is over. `rules/liveness.py` gives it."""

    RUNNING = "running"
    # It has ended, but its job, a run around it or its guard may still use what it has left.
    WINDING_UP = "winding up"
    OVER = "abandoned"
    UNKNOWN = "unseen"


class RunState(Word):
    """What reports say of a run."""

    RUNNING = "running"
    ABANDONED = "abandoned"
    FINISHED = "finished"
    UNSEEN = "unseen"


class RunEnd(Word):
    """How a run came to its end."""

    EXITED = "exited"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    KILLED = "killed"
    SUPERSEDED = "superseded"
    UNKNOWN = "unknown"


# A run that ends like this has had no chance to clean up, so what it leaves is no leak.
INTERRUPTIONS = (RunEnd.CANCELLED, RunEnd.TIMED_OUT, RunEnd.KILLED, RunEnd.SUPERSEDED)


class Result(Word):
    CLEAN = "clean"
    REMAINS = "remains"
    UNKNOWN = "unknown"


# In place of an ID: the Slurm jobs that a run may have submitted without a record.
UNRECORDED = "unrecorded"


# The run, the host, the kind and the ID. It is the same for one thing in every report.
ItemKey = tuple[str, str, str, str]


class GpuUse(NamedTuple):
    gpu: str
    memory: int | None = None


class Item(NamedTuple):
    """One line of a report. Its kind and its evidence are any text, since a later release may have written them."""

    kind: str
    id: str
    outcome: Outcome
    evidence: str
    run: str = ""
    host: str = ""
    name: str = ""
    # A process's program and its script, without arguments.
    command: str = ""
    # With its arguments, masked. report/logs.py says who may see it.
    full_command: str = ""
    detail: str = ""
    test: str = ""
    gpus: tuple[GpuUse, ...] = ()
    ports: tuple[int, ...] = ()
    memory: int | None = None
    # Of a GPU that is not confirmed free: the PIDs that the driver may still list its memory under.
    pids: tuple[int, ...] = ()
    # It is meant to last until the clean-up: a helper that tidies up after its clients, a deferred command, a TMPDIR.
    is_janitor: bool = False
    # Of a deferred command that has failed: the last lines that it printed.
    output: tuple[str, ...] = ()
    # Of a process whose fate is that of the Slurm job or the container that it runs in: the ID of that item.
    in_job: str = ""
    in_container: str = ""
    # A process of jobtrack's own, such as the stand-in around an sbatch.
    is_helper: bool = False
    # Its detail has a warning, which needs attention whatever the outcome.
    has_warning: bool = False
    # It remains or is unknown for a cause that may pass, such as a controller that did not answer.
    worth_retrying: bool = False
    # Of what was found over ssh: the route's ID. It is neither stored nor printed, and nor is the label of the test.
    via: str = ""
    label: int = 0
    # Of a Slurm batch job that has started: the file with its standard output, where that can be known.
    log: str = ""
    # Its test had finished, so it is a leak however the run has ended.
    outlived_test: bool = False
    # A worker that a library keeps for later tests, and ends when Python exits.
    is_pooled: bool = False

    @property
    def key(self) -> ItemKey:
        return self.run, self.host, self.kind, self.id

    @property
    def is_one_thing(self) -> bool:
        """Else it stands for something that could not be searched: a file, a whole run, or a queue."""
        return self.evidence != Evidence.LEDGER and self.id != UNRECORDED

    @property
    def is_leak(self) -> bool:
        return self.outcome is Outcome.REMAINS if self.is_janitor else self.outcome in _LEFT_BEHIND

    @property
    def is_left_in_place(self) -> bool:
        """A file, a container or a command that a reap has left on purpose. It may need a person's hand."""
        is_left = self.outcome in (Outcome.SPARED, Outcome.NOT_OURS, Outcome.UNTRACKED)
        return is_left and self.kind not in (ItemKind.PROCESS, ItemKind.JOB, ItemKind.GPU)

    @property
    def is_lost_trail(self) -> bool:
        """The run has started something that jobtrack could not follow. No later look could tell if it lives on."""
        is_elsewhere = self.kind in (ItemKind.CONTAINER, ItemKind.HOST)
        return is_elsewhere and self.outcome is Outcome.UNKNOWN and self.evidence == Evidence.NONE


class Named(NamedTuple):
    """A thing that the pytest plugin has found to be a leak. The fields are those of its item."""

    kind: str
    id: str
    label: int = 0
    via: str = ""


def unchecked(where: str, detail: str, run: str = "", kind: str = ItemKind.PROCESS) -> Item:
    """Something that could not be checked, and that is no one thing: a file, a line of it, or a whole run.

    Without a `run` it may concern any. `kind` is the sort of thing that it may hide.
    """
    return Item(kind, where, Outcome.UNKNOWN, Evidence.LEDGER, run, detail=detail)


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Stack(NamedTuple):
    """Of one thread, from the innermost frame outwards."""

    frames: tuple[Frame, ...]
    is_main: bool = False


REFUSED = "the kernel refused"


class Whereabouts(NamedTuple):
    """Where a process or a Slurm job was, before anything was ended."""

    kind: str
    id: str
    run: str
    name: str
    # As the kernel or Slurm gives it, and then the kernel's function or Slurm's reason.
    state: str
    waits_for: str = ""
    # Of a process. `problem` says why a Python has no threads here.
    host: str = ""
    rank: str = ""
    threads: tuple[Stack, ...] = ()
    problem: str = ""
    # Of a job, and how long it has been waiting or running.
    nodes: str = ""
    seconds: float = 0


class OpenTest(NamedTuple):
    """It has begun and not ended. The seconds are up to the run's end, or up to now if nobody has seen that."""

    name: str
    seconds: float


class RunSummary(NamedTuple):
    id: str
    life: Life
    host: str
    ci: CiJob | None = None
    pid: int | None = None
    # None for a run that was taken.
    left: LeftBecause | None = None
    user: str = ""
    ending: RunEnd = RunEnd.UNKNOWN
    # Why `run` has ended it, if that was for a time limit.
    limit: str = ""
    # One for each pytest process.
    tests: tuple[OpenTest, ...] = ()
    # The reap is in the job that has recorded it.
    is_own: bool = False
    # A reap has confirmed that nothing is left.
    is_finished: bool = False

    @property
    def state(self) -> RunState:
        if self.is_finished:
            return RunState.FINISHED
        return RunState.RUNNING if self.life is Life.WINDING_UP else RunState(self.life.value)


class Earlier(NamedTuple):
    """What an unattended reap did before anyone came to look."""

    run: str
    by: Caller
    time: float
    items: tuple[Item, ...]
    whereabouts: tuple[Whereabouts, ...] = ()


class Report(NamedTuple):
    runs: tuple[RunSummary, ...] = ()
    items: tuple[Item, ...] = ()
    notes: tuple[str, ...] = ()
    earlier: tuple[Earlier, ...] = ()
    # Of runs that were cut short, and the files that have all of it. report/logs.py says who may see it.
    whereabouts: tuple[Whereabouts, ...] = ()
    stack_files: tuple[str, ...] = ()
    dry_run: bool = False
    # There was less evidence than usual, so some of a run's processes or containers may not have been found.
    partly_traced: bool = False
    # A kind raised or hung, so the reap could not finish.
    broke_off: bool = False
    # The IDs of the runs of which something was left only for now, for a later sweep.
    postponed: tuple[str, ...] = ()
    # The IDs of the runs whose journals may go. Also a dry run finds that out.
    clean: tuple[str, ...] = ()
    # The command that would take up what is worth another try.
    retry: str = ""
    superseded_by: str = ""
    # A sentence that leads the text report in place of the usual words.
    conclusion: str = ""

    def joined_with(self, other: "Report") -> "Report":
        """Of two reaps of different runs. No one command takes up what both have left unfinished."""
        return self._replace(
            runs=self.runs + other.runs,
            items=self.items + other.items,
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
            earlier=self.earlier + other.earlier,
            whereabouts=self.whereabouts + other.whereabouts,
            stack_files=self.stack_files + other.stack_files,
            partly_traced=self.partly_traced or other.partly_traced,
            broke_off=self.broke_off or other.broke_off,
            postponed=self.postponed + other.postponed,
            retry="" if self.retry and other.retry else self.retry or other.retry,
        )

    def with_notes(self, *more: str) -> "Report":
        return self._replace(notes=(*self.notes, *more))

    def has(self, *outcomes: Outcome) -> bool:
        return any(item.outcome in outcomes for item in self.items)

    @property
    def undecided(self) -> list[RunSummary]:
        """The runs that a yes would take."""
        return [run for run in self.runs if run.left is LeftBecause.NEEDS_CHOICE]

    @property
    def earlier_items(self) -> list[Item]:
        return [item for earlier in self.earlier for item in earlier.items]

    @property
    def leaks(self) -> list[Item]:
        """All that there was to clean, also after an interruption.

        What an earlier reap could not end counts only once. A janitor counts only by its last try.
        """
        latest = {item.key: item for item in self.items}

        def is_outdated(item: Item) -> bool:
            now = latest.get(item.key)
            return item.outcome is Outcome.REMAINS and now is not None and (now.is_leak or item.is_janitor)

        earlier = [item for item in self.earlier_items if not is_outdated(item)]
        return [item for item in (*earlier, *self.items) if item.is_leak]


class Status(Word):
    """Of one of `doctor`'s checks, from the best to the worst."""

    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


class Health(NamedTuple):
    status: Status
    detail: str
    remedy: str = ""
