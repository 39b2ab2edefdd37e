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
    *("in_job", "in_container", "is_helper", "has_warning", "worth_retrying", "log"),
)


def fields_of(item: Item) -> dict[str, Any]:
    return codec.encode_fields(item, _KEYS)


def with_known_outcome(fields: Any) -> Any:
    """An outcome that only a later release has is unknown, and does not cost the other items."""
    is_new = isinstance(fields, dict) and fields.get("outcome") not in list(Outcome)
    return fields | {"outcome": Outcome.UNKNOWN.value} if is_new else fields


def to_line(items: Iterable[Item]) -> bytes:
    return json.dumps(list(map(fields_of, items))).encode() + b"\n"


def items_in(output: bytes) -> list[Item] | None:
    """None when the output has no whole answer."""
    line = output.partition(STARTED)[2].partition(b"\n")[0]
    try:
        return [codec.decode(Item, with_known_outcome(fields)) for fields in json.loads(line)]
    except ValueError:
        return None
