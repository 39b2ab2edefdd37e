"""What a reap asks of jobtrack on an ssh host, and the answer. The two ends may be different releases."""

import json
from typing import NamedTuple

from jobtrack.base import codec
from jobtrack.base.settings import Options
from jobtrack.ledger import visit_answer
from jobtrack.ledger.handover import HandedRun
from jobtrack.results import Item

# It changes only when an end that passes over unknown keys would go wrong.
VERSION = 1
_ANSWER = "jobtrack visit: "


class Question(NamedTuple):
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

    def to_json(self) -> str:
        return json.dumps(codec.encode(self, defaults=True))


class RecordedThere(NamedTuple):
    run: str
    kind: str
    id: str


class Answer(NamedTuple):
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

    def to_line(self) -> str:
        fields = codec.encode(self._replace(items=())) | {"items": list(map(visit_answer.fields_of, self.items))}
        return f"\n{_ANSWER}{json.dumps(fields)}\n"


def question_in(text: str) -> Question:
    """Raises ValueError."""
    fields = json.loads(text)
    if not isinstance(fields, dict) or fields.get("version") != VERSION:
        raise ValueError("the reap is of another release: install the same jobtrack on both hosts")
    return codec.decode(Question, fields)


def answer_in(output: bytes) -> Answer | None:
    """None when the output has no whole answer."""
    line = output.rpartition(f"\n{_ANSWER}".encode())[2].partition(b"\n")[0]
    try:
        fields = json.loads(line)
        items = list(map(visit_answer.as_of_this_release, fields.get("items", ())))
        answer = codec.decode(Answer, fields | {"items": items})
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return answer if answer.version == VERSION else None
