"""Prints a report the way the log at hand shows it best: folded in GitLab, in the step summary on GitHub."""

import os
import time
from typing import TextIO

from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.report import plain
from jobtrack.results import Report

_LARGEST_SUMMARY = 200


def show(report: Report, stream: TextIO, *, status: bool = False) -> None:
    details, summary = plain.details(report, status=status), plain.summary(report, status=status)
    if stream.isatty():
        from jobtrack.report import terminal

        terminal.show_lines([*details, summary], stream)
    else:
        lines = (
            _folded(details, collapsed=report.result == "clean") if details and os.environ.get("GITLAB_CI") else details
        )
        print(*lines, summary, sep="\n", file=stream, flush=True)


def _folded(lines: list[str], *, collapsed: bool) -> list[str]:
    now, name, erase = int(time.time()), f"jobtrack_{os.getpid()}", "\x1b[0K"
    start = f"{erase}section_start:{now}:{name}{'[collapsed=true]' * collapsed}\r{erase}jobtrack: details"
    return [start, *lines, f"{erase}section_end:{now}:{name}\r{erase}"]


def add_step_summary(report: Report) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        # In an indented block nothing is Markdown, and no text can close it as it could a fence.
        lines = [*plain.details(report)[:_LARGEST_SUMMARY], plain.summary(report)]
        try:
            with open(path, "a", encoding="utf-8") as file:
                print(f"\n### jobtrack: {report.result}\n", *(f"    {line}" for line in lines), "", sep="\n", file=file)
        except OSError as error:
            warn(f"cannot write the step summary {path}: {cause(error)}")
