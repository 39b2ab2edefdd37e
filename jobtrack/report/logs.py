"""Prints a report the way the log at hand shows it best: folded in GitLab, in the step summary on GitHub."""

import os
import time
from typing import TextIO

from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.report import plain, shown
from jobtrack.results import Report

_LARGEST_SUMMARY = 200
_ERASE_LINE = "\x1b[0K"


def show(report: Report, stream: TextIO, *, status: bool = False) -> None:
    text = plain.text_of(shown.as_printed(report), status=status)
    if stream.isatty():
        from jobtrack.report import terminal

        terminal.show_lines(text.lines, stream)
        return
    lead, details, verdict = ([line.text for line in part] for part in text)
    if details and os.environ.get("GITLAB_CI"):
        details = _folded(details, collapsed=not report.dry_run)
    print("\n".join((*lead, *details, *verdict)), file=stream, flush=True)


def _folded(lines: list[str], *, collapsed: bool) -> list[str]:
    section = f"{int(time.time())}:jobtrack_{os.getpid()}"
    option = "[collapsed=true]" if collapsed else ""
    start = f"{_ERASE_LINE}section_start:{section}{option}\r{_ERASE_LINE}jobtrack: details"
    end = f"{_ERASE_LINE}section_end:{section}\r{_ERASE_LINE}"
    return [start, *lines, end]


def add_step_summary(report: Report) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        # In an indented block nothing is Markdown, and no text can close it as it could a fence.
        text = plain.text_of(shown.as_stored(report))
        lines = [line.text for line in (*[*text.lead, *text.details][:_LARGEST_SUMMARY], *text.verdict)]
        try:
            with open(path, "a", encoding="utf-8") as file:
                print(f"\n### jobtrack: {report.result}\n", *(f"    {line}" for line in lines), "", sep="\n", file=file)
        except OSError as error:
            warn(f"cannot write the step summary {path}: {cause(error)}")
