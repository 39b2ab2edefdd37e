"""Prints a report the way the log at hand shows it best: folded in GitLab, in the step summary on GitHub."""

import os
import time
from typing import TextIO

from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.report import plain
from jobtrack.results import Report, Result

_LARGEST_SUMMARY = 200
_ERASE_LINE = "\x1b[0K"


def show(report: Report, stream: TextIO, *, status: bool = False) -> None:
    details, summary = plain.details(report, status=status), plain.summary(report, status=status)
    if stream.isatty():
        from jobtrack.report import terminal

        terminal.show_lines([*details, plain.Line(summary)], stream)
        return
    lines = [line.text for line in details]
    if lines and os.environ.get("GITLAB_CI"):
        lines = _folded(lines, collapsed=report.result is Result.CLEAN)
    print(*lines, summary, sep="\n", file=stream, flush=True)


def _folded(lines: list[str], *, collapsed: bool) -> list[str]:
    section = f"{int(time.time())}:jobtrack_{os.getpid()}"
    option = "[collapsed=true]" if collapsed else ""
    start = f"{_ERASE_LINE}section_start:{section}{option}\r{_ERASE_LINE}jobtrack: details"
    end = f"{_ERASE_LINE}section_end:{section}\r{_ERASE_LINE}"
    return [start, *lines, end]


def add_step_summary(report: Report) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        # In an indented block nothing is Markdown, and no text can close it as it could a fence.
        lines = [line.text for line in plain.details(report)[:_LARGEST_SUMMARY]]
        lines.append(plain.summary(report))
        try:
            with open(path, "a", encoding="utf-8") as file:
                print(f"\n### jobtrack: {report.result}\n", *(f"    {line}" for line in lines), "", sep="\n", file=file)
        except OSError as error:
            warn(f"cannot write the step summary {path}: {cause(error)}")
