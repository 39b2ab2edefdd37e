"""The records of a journal. docs/ledger.md describes the format; released ledgers must stay readable."""

import io
import json
from codecs import BOM_UTF8
from typing import Any, NamedTuple

from jobtrack.base import codec
from jobtrack.base.codec import RawJson
from jobtrack.ci import Cookie
from jobtrack.linux.place import Place
from jobtrack.linux.procfs import Identity
from jobtrack.results import CiJob, Item, Outcome, Whereabouts

# Only a line that names a kind which 0.1.0 lacks has format 2. 0.1.0 then keeps the journal, and calls the run unknown.
_TYPES_OF_FORMAT_2 = ("reaped", "owns", "released", "keeps")
_KINDS_OF_FORMAT_1 = ("process", "gpu", "shm", "job")
# Bound now, since a test may mock `json.dumps` while the plugin writes.
_as_json = json.JSONEncoder(separators=(",", ":")).encode
START = b'{"v":'
_BLANKS = b"\0\r\n\t "
# A file with more lines than this that make no sense is not damaged, but holds other text.
MOST_BAD_LINES = 1000
LINES_NAMED_OF_OTHER_TEXT = 5
# All that a journal keeps of an item. It has no command line: no masking is good enough for a public artifact.
STORED_KEYS = (
    *("kind", "id", "outcome", "evidence", "run", "host", "name", "detail", "test", "gpus", "ports", "memory", "pids"),
    *("is_janitor", "in_job", "in_container", "is_helper", "has_warning", "log", "outlived_test"),
)
# Stands for the place of a thing whose record must not be acted on.
NOWHERE = Place("")


class Opened(NamedTuple):
    """Begins each journal. It lacks a root if the run has none, or if its writer has only joined the run."""

    time: float
    place: Place
    root: Identity | None = None
    name: str = ""
    parent: str = ""
    ci: CiJob | None = None
    shell: Identity | None = None
    output: str = ""
    marked: bool = False
    exported: bool = False
    pytest: bool = False
    session: int = 0
    slurm_job: str = ""
    # What else that job is known as: "12_4" for an array task.
    slurm_alias: str = ""
    node: str = ""
    key: str = ""
    # The subreaper that all the run's processes stay below.
    anchor: Identity | None = None
    # On Jenkins: the stage, and the process that lives as long as the step.
    stage: str = ""
    step: Identity | None = None
    cookies: tuple[Cookie, ...] = ()
    # The PIDs of the tmux and screen servers in whose window the root was started.
    servers: tuple[int, ...] = ()
    # A further folder with a copy of this journal, which outlives a GitLab job's container.
    copy: str = ""
    # In a heterogeneous job: the own ID of each component.
    slurm_components: tuple[str, ...] = ()
    # The run has reached this host with ssh. The time is then that of its start, on this host's clock.
    visited: bool = False
    branch: str = ""
    job_name: str = ""
    # When GitLab gives the job up.
    times_out: float = 0
    # An interruption from then on is the timeout of the job's script. The job itself goes on.
    script_times_out: float = 0
    # `jobtrack hook` has recorded it, and not the project. If it is `observed`, nothing of it is ended unasked.
    hooked: bool = False
    observed: bool = False


class Daemon(NamedTuple):
    """A process that a reap has left for the sake of others."""

    process: Identity
    name: str
    session: int
    # In ticks. What it started from then on may be someone else's, and carries the run's mark until it lost that.
    serves_from: int
    unmarked_at: int = 0
    # It was left only because another run was connected, and is to be ended later.
    in_use: bool = False


class Members(NamedTuple):
    """Processes that would lose their evidence with their parent, runs that go with this one, and its daemons."""

    time: float
    processes: tuple[Identity, ...] = ()
    runs: tuple[str, ...] = ()
    daemons: tuple[Daemon, ...] = ()


class Job(NamedTuple):
    time: float
    id: str
    cluster: str = ""
    label: int = 0
    # For an ID that a stand-in read from sbatch: that call's session, and when it began.
    sid: int = 0
    since: float = 0
    # The newest PID when the ID was read. A session that a wrapper made for the call lies between `sid` and this.
    last_pid: int = 0
    # For an ID in output that was given to record-job: when the CI job began, or else the process that read it.
    not_before: float = 0


# The kinds of session.
RUN_SESSION = "run"  # The one that `run` made for its command.
SUBMIT_SESSION = "submit"  # One that a stand-in made for a single call.
TERMINAL_SESSION = "terminal"  # A CI job's terminal.
RUNNER_SESSION = "runner"  # A CI runner's, which all its jobs share. Each has its own checkout.
SHARED_SESSION = "shared"  # A person's terminal.
JOB_SESSION = "job"  # That of one of the run's Slurm jobs, on its node.


class Session(NamedTuple):
    """A session from which jobs may have been submitted."""

    time: float
    host: str
    sid: int
    kind: str
    cluster: str = ""
    label: int = 0
    # Set inside a PID namespace, where equal session IDs on one host are common. Of a runner's session: the checkout.
    directory: str = ""
    # Of a CI job's terminal: the jobs that it had submitted before the run.
    before: tuple[int, ...] = ()
    # Of a Slurm job's session: that job, and when it started.
    job: int = 0
    since: float = 0
    # It is in a container, so the sessions of other containers may have the same ID.
    repeats: bool = False


class SessionEnd(NamedTuple):
    """The command of a "submit" session succeeded. With `job` it said which job it made."""

    time: float
    sid: int
    since: float
    job: bool = False


class Seen(NamedTuple):
    """The root, or with `session_only` some process of its session, lived until now. With `ended`, no longer."""

    time: float
    ticks: int
    ended: bool = False
    session_only: bool = False


class Ended(NamedTuple):
    """How the run has ended, by someone who saw it. `how` is a `RunEnd`, or a word of a later release."""

    time: float
    how: str
    # If `run` has ended it for a time limit: which, in words.
    limit: str = ""


class Spared(NamedTuple):
    """A thing of any kind that is to be left. A process has its identity in place of an ID."""

    time: float
    kind: str
    id: str = ""
    process: Identity | None = None


class Superseded(NamedTuple):
    time: float
    by: str


class Guarded(NamedTuple):
    time: float
    guard: Identity


class Scope(NamedTuple):
    """The test or fixture that a label stands for."""

    time: float
    label: int
    name: str
    # What this test has started may be a wider fixture's by now, or is allowed to stay.
    shares: bool = False


class Owns(NamedTuple):
    """A thing of any kind but this host's processes and Slurm jobs."""

    time: float
    kind: str
    id: str
    # Where it was recorded, which need not be where the run began.
    place: Place
    # Only the kind reads the data. The version is that of its shape.
    data: RawJson = RawJson("{}")
    version: int = 1
    label: int = 0


class Released(NamedTuple):
    """A reap has dealt with a thing for good. `until` is the time of the last `Owns` record that this answers."""

    time: float
    kind: str
    id: str
    host: str
    until: float


class Count(NamedTuple):
    kind: str
    records: int


# In place of a `Caller`: it has only looked, and has written to the history what a reap would end.
OBSERVER = "observer"


class Reaped(NamedTuple):
    """`covers` counts the job and session records that the reap knew of: clocks of two hosts cannot be compared."""

    time: float
    by: str
    processes_gone: bool
    clean: bool
    covers: int = 0
    items: tuple[Item, ...] = ()
    # Dead processes under whose PIDs GPU memory may still be listed.
    unfreed: tuple[int, ...] = ()
    # One more than that of the latest reap that it knew of. 0.1.0 numbered none.
    number: int = 0
    # It could look where the run's processes are. Else it only hands on what `remaining` and `unfreed` were before.
    looked: bool = False
    remaining: tuple[Item, ...] = ()
    # It has seen every covered job gone or not the run's, apart from those in `open_jobs`.
    jobs_seen: bool = False
    open_jobs: tuple[str, ...] = ()
    # It left something that another run was using, for a later sweep.
    postponed: bool = False
    # How many torn lines it has reported.
    torn: int = 0
    # As `covers`, for the `Owns` records of each kind.
    covers_owned: tuple[Count, ...] = ()
    whereabouts: tuple[Whereabouts, ...] = ()


class Leaked(NamedTuple):
    """What the pytest plugin has ended between two tests, or has failed to end. It says nothing of the run's end."""

    time: float
    items: tuple[Item, ...]


Record = (
    (Opened | Members | Seen | Ended | Spared | Superseded | Guarded | Scope | Reaped | Leaked)
    | (Job | Session | SessionEnd)
    | (Owns | Released)
)
_TYPES: dict[str, type[Record]] = {
    "run": Opened,
    "members": Members,
    "job": Job,
    "session": Session,
    "session_end": SessionEnd,
    "seen": Seen,
    "ended": Ended,
    "spared": Spared,
    "superseded": Superseded,
    "guarded": Guarded,
    "scope": Scope,
    "reaped": Reaped,
    "leaked": Leaked,
    "owns": Owns,
    "released": Released,
    "keeps": Spared,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}


class BadLine(NamedTuple):
    number: int
    text: bytes
    newer: bool = False


class Content(NamedTuple):
    records: list[Record]
    bad_lines: list[BadLine]


class NewerFormat(Exception):
    pass


def _format_of(record: Record) -> int:
    if isinstance(record, Reaped):
        has_new_kind = any(item.kind not in _KINDS_OF_FORMAT_1 for item in (*record.items, *record.remaining))
        return 2 if has_new_kind or record.covers_owned else 1
    if isinstance(record, Spared):
        return 1 if record.kind in _KINDS_OF_FORMAT_1 else 2
    return 2 if isinstance(record, Owns | Released) else 1


def to_line(record: Record) -> str:
    fields = {"v": _format_of(record), "type": _NAMES[type(record)], **codec.encode(record)}
    if isinstance(record, Spared) and fields["v"] == 1:
        key_in_format_1 = {"id": "job"}
        fields = {key_in_format_1.get(key, key): value for key, value in fields.items() if key != "kind"}
        fields["type"] = "spared"
    return _as_json(fields) + "\n"


def from_lines(data: bytes) -> Content:
    found: list[Record] = []
    bad: list[BadLine] = []
    for number, line in enumerate(io.BytesIO(data.removeprefix(BOM_UTF8)), 1):
        for text in pieces(line):
            try:
                found += _decode(json.loads(text))
            except (NewerFormat, ValueError, KeyError, TypeError, RecursionError) as error:
                is_newer = isinstance(error, NewerFormat)
                # Past the limit, one in a newer format still has to be known of.
                if len(bad) <= MOST_BAD_LINES or (is_newer and not bad[-1].newer):
                    bad.append(BadLine(number, text, is_newer))
    return Content(found, bad)


def _decode(fields: dict[str, Any]) -> list[Record]:
    """Empty for a type from a later release that has format 1. It is not needed here."""
    is_known = fields["v"] == 1 or (fields["v"] == 2 and fields.get("type") in _TYPES_OF_FORMAT_2)
    if not is_known:
        raise NewerFormat
    if fields["type"] == "spared":
        fields |= {"kind": "job", "id": fields["job"]} if fields.get("job") else {"kind": "process", "id": ""}
    if fields["type"] in ("reaped", "leaked"):
        fields |= {key: list(map(_only_stored, fields.get(key, ()))) for key in ("items", "remaining")}
    kind = _TYPES.get(fields["type"])
    return [codec.decode(kind, fields)] if kind else []


def pieces(line: bytes) -> list[bytes]:
    """All that may be a record. One can follow a torn one. Inside a JSON string these quotes would be escaped."""
    first, *others = line.split(START)
    stripped = (piece.strip(_BLANKS) for piece in (first, *(START + other for other in others)))
    return [piece for piece in stripped if piece]


def stored_item(item: Item) -> Item:
    return Item(**{key: getattr(item, key) for key in STORED_KEYS})


def _only_stored(fields: Any) -> dict[str, Any]:
    return with_known_outcome({key: fields[key] for key in STORED_KEYS if key in fields})


def with_known_outcome(item: dict[str, Any]) -> dict[str, Any]:
    """An outcome that only a later release has is unknown, and does not cost the other items."""
    return item if item["outcome"] in list(Outcome) else item | {"outcome": Outcome.UNKNOWN.value}
