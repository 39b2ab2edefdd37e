"""Gives a report to a log, a step summary or a program, and decides who sees which arguments there."""

import json
import os
from typing import Any, TextIO

from jobtrack import ci
from jobtrack.base.codec import encode_fields
from jobtrack.base.log import never_raising
from jobtrack.base.text import inert
from jobtrack.linux import mark
from jobtrack.report import plain
from jobtrack.results import Earlier, Item, ItemKind, Report, RunSummary
from jobtrack.rules.verdict import result_of

_LARGEST_SUMMARY = 200
_JSON_VERSION = 1
# Programs rely on the keys of the JSON, so they are listed here and follow no type.
_ITEM_KEYS = (
    *("kind", "id", "outcome", "evidence", "run", "host", "name", "command", "detail", "test"),
    *("gpus", "ports", "memory", "pids", "output"),
)


def show(report: Report, stream: TextIO, *, status: bool = False) -> None:
    text = plain.text_of(_as_printed(report), status=status)
    if stream.isatty():
        from jobtrack.report import terminal

        terminal.show_lines(text.lines, stream)
        return
    lead, details, verdict = ([line.text for line in part] for part in text)
    for system in ci.SYSTEMS if details else ():
        details = system.folded(details, not report.dry_run)
    print("\n".join((*lead, *details, *verdict)), file=stream, flush=True)


def add_step_summary(report: Report) -> None:
    for path in filter(None, (os.environ.get(system.summary_file) for system in ci.SYSTEMS)):
        # In an indented block nothing is Markdown, and no text can close it as it could a fence.
        text = plain.text_of(_as_stored(report))
        lines = [line.text for line in (*[*text.lead, *text.details][:_LARGEST_SUMMARY], *text.verdict)]
        with never_raising(f"write the step summary {path}", OSError), open(path, "a", encoding="utf-8") as file:
            print(f"\n### jobtrack: {result_of(report)}\n", *(f"    {line}" for line in lines), "", sep="\n", file=file)


def for_a_file(report: Report) -> str:
    return "".join(f"{line.text}\n" for line in plain.text_of(_as_stored(report)).lines)


def shown_command(public: str, full: str) -> str:
    """No pattern knows every secret, so only a person outside CI sees a command's arguments."""
    return public if ci.is_in_ci() else full or public


def _as_printed(report: Report) -> Report:
    """A person outside CI gets every masked command line. A CI job gets those of its own deferred commands."""
    in_ci, job = ci.is_in_ci(), ci.own_job()
    own_runs = [run.id for run in report.runs if ci.same_job(run.ci, job)]

    def printed(item: Item) -> Item:
        is_own_deferred = item.kind == ItemKind.COMMAND and any(mark.same_family(item.run, run) for run in own_runs)
        if in_ci and not is_own_deferred:
            return item._replace(output=()) if item.full_command else item
        return item._replace(command=item.full_command or item.command)

    return _with_own_stacks(report)._replace(items=tuple(map(printed, report.items)))


def _as_stored(report: Report) -> Report:
    """What a deferred command has printed may repeat its arguments."""
    return _with_own_stacks(report)._replace(items=tuple(item._replace(output=()) for item in report.items))


def _with_own_stacks(report: Report) -> Report:
    """The names of a project's files and functions are for no other job's log."""
    if not ci.is_in_ci():
        return report
    own = {run.id for run in report.runs if run.is_own}
    whereabouts = tuple(one for one in report.whereabouts if one.run in own)
    return report._replace(
        whereabouts=whereabouts,
        stack_files=report.stack_files if whereabouts == report.whereabouts else (),
        earlier=tuple(reap if reap.run in own else reap._replace(whereabouts=()) for reap in report.earlier),
    )


def as_json(result: str, **fields: object) -> str:
    return json.dumps(_inert({"version": _JSON_VERSION, "result": result, **fields}))


def report_as_json(report: Report) -> str:
    """A CI job sends its JSON to a file, which may become an artifact."""
    report = _as_stored(report) if ci.is_in_ci() else _as_printed(report)
    return as_json(
        result_of(report),
        items=[encode_fields(item, _ITEM_KEYS) for item in report.items],
        runs=[_run_as_json(run) for run in report.runs],
        earlier=[_earlier_as_json(earlier) for earlier in report.earlier],
        notes=list(report.notes),
        **encode_fields(report, ("whereabouts", "stack_files")),
    )


def _run_as_json(run: RunSummary) -> dict[str, Any]:
    fields = encode_fields(run, ("id", "state", "host", "ci", "pid")) | {"left": run.left or ""}
    return fields | encode_fields(run, ("user", "ending", "limit", "tests"))


def _earlier_as_json(earlier: Earlier) -> dict[str, Any]:
    items = [encode_fields(item, _ITEM_KEYS) for item in earlier.items]
    return encode_fields(earlier, ("run", "by", "time", "whereabouts")) | {"items": items}


def _inert(value: Any) -> Any:
    """What `jq -r` prints of it ends up in a log too."""
    if isinstance(value, str):
        return inert(value)
    if isinstance(value, dict):
        return {name: _inert(field) for name, field in value.items()}
    if isinstance(value, list):
        return [_inert(member) for member in value]
    return value
