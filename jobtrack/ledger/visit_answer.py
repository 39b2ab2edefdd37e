"""What a visitor to a node prints: one line when it starts, and one with its items when it is done."""

import json
from collections.abc import Iterable

from jobtrack.base import codec
from jobtrack.results import Item

STARTED = b"jobtrack visit started\n"


def to_line(items: Iterable[Item]) -> bytes:
    keys = ("kind", "id", "outcome", "evidence", "run", "host", "name", "command", "detail", "test")
    keys_of_holdings = ("gpus", "ports", "memory", "pids")
    keys_for_the_text = ("in_job", "in_container", "is_helper", "has_warning", "worth_retrying")
    all_keys = (*keys, *keys_of_holdings, "output", "is_janitor", *keys_for_the_text)
    answer = [codec.encode_fields(item, all_keys) for item in items]
    return json.dumps(answer).encode() + b"\n"


def items_in(output: bytes) -> list[Item] | None:
    """None when the output has no whole answer."""
    line = output.partition(STARTED)[2].partition(b"\n")[0]
    try:
        return [codec.decode(Item, fields) for fields in json.loads(line)]
    except ValueError:
        return None
