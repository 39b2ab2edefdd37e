"""Results as one JSON object. Programs rely on its keys, so they are listed here and follow no type."""

import json
from typing import Any

from jobtrack.base.codec import encode_fields
from jobtrack.base.text import inert
from jobtrack.results import Earlier, Report, RunSummary
from jobtrack.rules.verdict import result_of

_VERSION = 1
_ITEM_KEYS = (
    *("kind", "id", "outcome", "evidence", "run", "host", "name", "command", "detail", "test"),
    *("gpus", "ports", "memory", "pids", "output"),
)


def render(result: str, **fields: object) -> str:
    return json.dumps(_inert({"version": _VERSION, "result": result, **fields}))


def of_report(report: Report) -> str:
    return render(
        result_of(report),
        items=[encode_fields(item, _ITEM_KEYS) for item in report.items],
        runs=[_run(run) for run in report.runs],
        earlier=[_earlier(earlier) for earlier in report.earlier],
        notes=list(report.notes),
    )


def _run(run: RunSummary) -> dict[str, Any]:
    fields = encode_fields(run, ("id", "state", "host", "ci", "pid")) | {"left": run.left or ""}
    return fields | encode_fields(run, ("user", "ending"))


def _earlier(earlier: Earlier) -> dict[str, Any]:
    items = [encode_fields(item, _ITEM_KEYS) for item in earlier.items]
    return encode_fields(earlier, ("run", "by", "time")) | {"items": items}


def _inert(value: Any) -> Any:
    """What `jq -r` prints of it ends up in a log too."""
    if isinstance(value, str):
        return inert(value)
    if isinstance(value, dict):
        return {name: _inert(field) for name, field in value.items()}
    if isinstance(value, list):
        return [_inert(member) for member in value]
    return value
