"""Results as one JSON object."""

import json
from typing import Any

from jobtrack.base import codec
from jobtrack.base.text import inert
from jobtrack.results import Report

VERSION = 1


def render(result: str, **fields: object) -> str:
    encoded = {name: codec.encode(value, defaults=True) for name, value in fields.items()}
    return json.dumps(_inert({"version": VERSION, "result": result, **encoded}))


def of_report(report: Report) -> str:
    return render(report.result, items=report.items, runs=report.runs, earlier=report.earlier, notes=report.notes)


def _inert(value: Any) -> Any:
    """What `jq -r` prints of it ends up in a log too."""
    if isinstance(value, str):
        return inert(value)
    if isinstance(value, dict):
        return {name: _inert(field) for name, field in value.items()}
    return [_inert(member) for member in value] if isinstance(value, list) else value
