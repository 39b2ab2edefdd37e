"""The lines of the history. docs/history.md describes the format; released histories must stay readable.

Every key is always written. The lines have a reader of their own, since `base/codec.py` is too slow for 100,000.
"""

import json
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, get_origin

from jobtrack.base import codec

VERSION = 1
_LATEST_TIME = 1e11
_LARGEST_COUNT = 1 << 32
_LARGEST_MEMORY = 1 << 64


class Things(NamedTuple):
    """Things that are alike in all but their IDs."""

    kind: str
    name: str
    outcome: str
    test: str
    number: int
    # The first few.
    ids: list[str]
    # The GPUs that they held, and for the kind "gpu" the bytes that were held there, or 0 if that is not known.
    gpus: list[str]
    memory: int


class Entry(NamedTuple):
    """One reap of one run."""

    time: float
    run: str
    # 1 for the run's first reap. The clocks of two hosts cannot be compared.
    number: int
    by: str
    # It has only looked, as under `hook --observe`.
    observed: bool
    # An entry that only looked has counted these things already.
    counted_before: bool
    host: str
    user: str
    project: str
    job: str
    job_name: str
    branch: str
    url: str
    ending: str
    result: str
    things: list[Things]


class NewerFormat(Exception):
    pass


def to_line(entry: Entry) -> str:
    return json.dumps({"v": VERSION, **codec.encode(entry)}, separators=(",", ":")) + "\n"


def from_line(line: bytes) -> Entry:
    """Raises ValueError for a damaged one. Unknown keys are passed over, so that later releases can add some."""
    try:
        fields = json.loads(line.decode())
        if fields["v"] != VERSION:
            raise NewerFormat if fields["v"] > VERSION else ValueError("not a version")
        fields["time"] += 0.0  # jq writes a whole number without its ".0".
        fields["things"] = list(map(_read_things, fields["things"]))
        entry: Entry = _read_entry(fields)
    except (KeyError, TypeError, OverflowError, RecursionError):
        raise ValueError("not an entry") from None
    if not 0 <= entry.time < _LATEST_TIME or not all(map(_are_sound, entry.things)):
        raise ValueError("a value is out of range")
    return entry


def _are_sound(things: Things) -> bool:
    are_texts = {str}.issuperset(map(type, things.ids + things.gpus))
    return are_texts and 0 <= things.number < _LARGEST_COUNT and 0 <= things.memory < _LARGEST_MEMORY


def _reader_of(shape: Any) -> Callable[[dict[str, Any]], Any]:
    values_in = itemgetter(*shape._fields)
    types = [get_origin(annotation) or annotation for annotation in shape.__annotations__.values()]

    def read(fields: dict[str, Any]) -> Any:
        values = values_in(fields)
        if list(map(type, values)) != types:
            raise TypeError
        return shape._make(values)

    return read


_read_things, _read_entry = _reader_of(Things), _reader_of(Entry)
