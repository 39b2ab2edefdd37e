"""What a visitor to a node prints: one line when it starts, and one with its items when it is done."""

import json
from collections.abc import Iterable
from typing import Any

from jobtrack.base import codec
from jobtrack.results import Item, Outcome

STARTED = b"jobtrack visit started\n"
# Of an item, in the answer of any visit. The two ends may be different releases.
_KEYS = (
    *("kind", "id", "outcome", "evidence", "run", "host", "name", "command", "detail", "test"),
    *("gpus", "ports", "memory", "pids", "output", "is_janitor", "label"),
    *("in_job", "in_container", "is_helper", "has_warning", "worth_retrying", "log", "full_command"),
)


def fields_of(item: Item) -> dict[str, Any]:
    return codec.encode_fields(item, _KEYS)


def as_of_this_release(fields: Any) -> Any:
    """An outcome that only a later release has is unknown, and does not cost the other items."""
    if not isinstance(fields, dict):
        return fields
    if "full_command" not in fields:  # Release 0.2.0 has all arguments in `command`.
        fields = fields | {"command": "", "full_command": fields.get("command", "")}
    return fields if fields.get("outcome") in list(Outcome) else fields | {"outcome": Outcome.UNKNOWN.value}


def to_line(items: Iterable[Item]) -> bytes:
    return json.dumps(list(map(fields_of, items))).encode() + b"\n"


def items_in(output: bytes) -> list[Item] | None:
    """None when the output has no whole answer."""
    line = output.partition(STARTED)[2].partition(b"\n")[0]
    try:
        return [codec.decode(Item, as_of_this_release(fields)) for fields in json.loads(line)]
    except ValueError:
        return None
