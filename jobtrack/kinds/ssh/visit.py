"""One visit to one host: what a reap asks of jobtrack there, and the answer. They may be different releases."""

import contextlib
import json
from typing import Any, NamedTuple

from jobtrack.base import clock, codec, text
from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.ssh.connections import ConnectionLost, Shell
from jobtrack.kinds.ssh.record import FAR_PATH, Route
from jobtrack.ledger import records
from jobtrack.record.handover import HandedRun
from jobtrack.results import Item, Named, Whereabouts

# It changes only when an end that passes over unknown keys would go wrong.
VISIT_VERSION = 1
# Of a question with `only`. An end that passed over that key would end all of the run.
VERSION_FOR_LEAKS = 2
_ANSWER = "jobtrack visit: "
# The time that jobtrack there may take to start, to overrun its deadline, and to answer.
_TRAVEL_TIMEOUT = 5.0
_REMEDY = f"install it there, as with `pip install --user`, or name its folder in {FAR_PATH}"


class VisitQuestion(NamedTuple):
    version: int
    # The runs' user ID on the reap's host.
    uid: int
    # The runs whose marks are looked for, the outermost first.
    runs: tuple[HandedRun, ...]
    # In seconds: how long ago the first of them began.
    age: float
    options: Options
    is_sweep: bool = False
    # Runs of the same family that were recorded on other hosts than the reap's. Some may be this host's.
    nested: tuple[HandedRun, ...] = ()
    only: tuple[Named, ...] = ()
    # Only the runs' whereabouts are asked for. The options say "dry run", for an end that passes over this key.
    time_to_locate: float = 0


class RecordedThere(NamedTuple):
    run: str
    kind: str
    id: str


class VisitAnswer(NamedTuple):
    version: int
    # The name that the host has for itself.
    host: str
    items: tuple[Item, ...] = ()
    notes: tuple[str, ...] = ()
    partly_traced: bool = False
    # Something was left because another run is using it.
    postponed: bool = False
    # What was recorded there. A shared directory shows it to the reap too, which cannot check it.
    recorded: tuple[RecordedThere, ...] = ()
    whereabouts: tuple[Whereabouts, ...] = ()

    def to_line(self) -> str:
        fields = codec.encode(self, defaults=True)
        return f"\n{_ANSWER}{json.dumps(fields)}\n"


def question_in(text: str) -> VisitQuestion:
    """Raises ValueError."""
    fields = json.loads(text)
    if not isinstance(fields, dict) or fields.get("version") not in (VISIT_VERSION, VERSION_FOR_LEAKS):
        raise ValueError("the reap is of another release: install the same jobtrack on both hosts")
    return codec.decode(VisitQuestion, fields)


def answer_in(output: bytes) -> VisitAnswer | None:
    """None when the output has no whole answer."""
    line = output.rpartition(f"\n{_ANSWER}".encode())[2].partition(b"\n")[0]
    try:
        fields = json.loads(line)
        items = list(map(_as_of_this_release, fields.get("items", ())))
        answer = codec.decode(VisitAnswer, fields | {"items": items})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return answer if answer.version == VISIT_VERSION else None


def _as_of_this_release(item: dict[str, Any]) -> dict[str, Any]:
    if "full_command" not in item:  # Release 0.2.0 has all arguments in `command`.
        item = item | {"command": "", "full_command": item.get("command", "")}
    return records.with_known_outcome(item)


class NoAnswer(Exception):
    """The text says why, and what to do."""


class NotInstalled(NoAnswer):
    """The host has no jobtrack."""


def visit(route: Route, question: VisitQuestion, deadline: Deadline) -> VisitAnswer:
    """Raises NoAnswer or Unreachable."""
    try:
        return _visit_once(route, question, deadline)
    except ConnectionLost:  # It may have gone through the run's own ssh master, which has ended meanwhile.
        return _visit_once(route, question, deadline)


def _visit_once(route: Route, question: VisitQuestion, deadline: Deadline) -> VisitAnswer:
    with contextlib.closing(Shell(route)) as shell:
        if not shell.open("jobtrack", deadline):
            raise NotInstalled(f"jobtrack was not found: {_REMEDY}")
        seconds = deadline.left - min(_TRAVEL_TIMEOUT, deadline.left / 4)
        age = clock.now() - question.runs[0].opened.time
        question = question._replace(age=age, options=question.options._replace(deadline=seconds))
        reply = shell.run(["jobtrack", "visit"], deadline, stdin=json.dumps(codec.encode(question, defaults=True)))
    if answer := answer_in(reply.output):
        return answer
    last_words = text.last_words(reply.errors) or f"exit {reply.code}"
    raise NoAnswer(f"jobtrack there gave no answer ({last_words}). If it is an older release, upgrade it")
