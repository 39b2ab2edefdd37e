"""The report as lines of text: what the reader must know or do, then the details, then the verdict."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from jobtrack.base import clock, text
from jobtrack.base.groups import grouped
from jobtrack.linux import users
from jobtrack.linux.mark import is_run_id, short
from jobtrack.report import item_lines, summary, words
from jobtrack.report.item_lines import Listed
from jobtrack.results import Caller, LeftBecause, Life, Outcome, Report, RunEnd, RunState, RunSummary

_MOST_LINES = 1000
_MOST_RUNS_MENTIONED = 20
# A longer subject, such as a path, does not push the other lines' facts to the right.
_WIDEST_SUBJECT = 22


class Line(NamedTuple):
    """With what a terminal colours it by."""

    text: str
    outcome: Outcome | None = None
    is_bold: bool = False


class Text(NamedTuple):
    """A log may fold the details away, and nothing else."""

    lead: list[Line]
    details: list[Line]
    verdict: list[Line]

    @property
    def lines(self) -> list[Line]:
        return [*self.lead, *self.details, *self.verdict]


def text_of(report: Report, *, status: bool = False) -> Text:
    entries = _without_needless_logs(item_lines.entries_of(report), report)
    return Text(
        lead=_inert(_lead(report, entries, status=status)),
        details=_inert(_details(report, entries, status=status)),
        verdict=_sentences([summary.verdict(report, status=status)]),
    )


def _lead(report: Report, entries: Sequence[Listed], *, status: bool) -> Iterator[Line]:
    what_is_open = _sentences([summary.what_is_open(report, entries)])
    what_happened = _sentences([summary.what_happened(report, entries, status=status)])
    yield from what_is_open or what_happened
    yield from _by_run([entry for entry in entries if entry.needs_attention], report.runs, status=status)
    yield from (_run_left_alone(run, report) for run in report.undecided)
    yield from _sentences(summary.next_steps(report))
    if what_is_open:
        yield from what_happened
    yield from _sentences(summary.running_tests(report))
    yield from (Line(f"note: {note}") for note in report.notes)


def _details(report: Report, entries: Sequence[Listed], *, status: bool) -> Iterator[Line]:
    yield from _by_run([entry for entry in entries if not entry.needs_attention], report.runs, status=status)
    if status:
        listed = {entry.item.run for entry in entries}
        yield from (_heading(run, with_state=True) for run in report.runs if not run.left and run.id not in listed)
    passed_over = [run for run in report.runs if run.left not in (None, LeftBecause.NEEDS_CHOICE)]
    room = max(0, _MOST_RUNS_MENTIONED - len(report.undecided))
    yield from (_run_left_alone(run, report) for run in passed_over[:room])
    for reason, count in Counter(run.left for run in passed_over[room:] if run.left).items():
        yield Line(f"and {words.counted(count, 'more run')}, each left alone: {words.REASONS[reason]}")


def _sentences(texts: Iterable[str]) -> list[Line]:
    return [Line(sentence, is_bold=True) for sentence in texts if sentence]


def _inert(lines: Iterable[Line]) -> list[Line]:
    return [line._replace(text=text.inert(line.text)) for line in lines]


def _without_needless_logs(entries: Sequence[Listed], report: Report) -> list[Listed]:
    """A job's log helps to find out why a run was cut short."""
    calm = {run.id for run in report.runs if run.ending is RunEnd.EXITED and not run.tests}
    calm |= {run.id for run in report.runs if run.ending is RunEnd.UNKNOWN and run.life is Life.RUNNING}
    return [
        entry._replace(item=entry.item._replace(log="")) if entry.item.log and entry.item.run in calm else entry
        for entry in entries
    ]


def _by_run(entries: Sequence[Listed], runs: Sequence[RunSummary], *, status: bool) -> Iterator[Line]:
    """Those of no run come first, so that they stand under no run's heading."""
    taken = {run.id: run for run in runs if not run.left}
    of_run = grouped(entries, lambda entry: entry.run if entry.run in taken else "")
    yield from _table(of_run.pop("", []), "  ", "", status=status)
    for run in (run for run in taken.values() if run.id in of_run):
        yield _heading(run, with_state=status)
        for earlier, its in groupby(of_run[run.id], key=lambda entry: entry.earlier):
            if earlier:
                reaper = "its guard" if earlier.by is Caller.GUARD else f"jobtrack {earlier.by}"
                yield Line(f"  reaped by {reaper} {text.age(clock.now() - earlier.time)} ago:")
            yield from _table(its, "    " if earlier else "  ", run.host, status=status)


def _table(entries: Iterable[Listed], indent: str, host: str, *, status: bool) -> Iterator[Line]:
    rows, left_out = _within_limit(item_lines.like_ones(entries))
    verbs = [item_lines.verb_of(row[0], status=status) for row in rows]
    subjects = [item_lines.subject_of(row) for row in rows]
    verb_width = max(map(len, verbs), default=0)
    subject_width = max((len(subject) for subject in subjects if len(subject) <= _WIDEST_SUBJECT), default=0)
    for row, verb, subject in zip(rows, verbs, subjects, strict=True):
        line = f"{indent}{verb:<{verb_width}}  {subject:<{subject_width}}  {item_lines.facts_of(row, host)}"
        yield Line(line.rstrip(), None if row[0].earlier else row[0].item.outcome)
        yield from (Line(f"{indent}  | {printed}") for printed in row[0].item.output)
    for (kind, outcome), count in left_out.items():
        yield Line(
            f"{indent}and {words.counted(count, f'more {words.of_kind(kind).noun}')}, {outcome}: --json lists all"
        )


def _within_limit(rows: Iterable[list[Listed]]) -> tuple[list[list[Listed]], Counter[tuple[str, Outcome]]]:
    """Also how many things of each kind and outcome get no line."""
    shown = []
    lines: Counter[tuple[str, Outcome]] = Counter()
    left_out: Counter[tuple[str, Outcome]] = Counter()
    for row in rows:
        sort = row[0].item.kind, row[0].item.outcome
        lines[sort] += 1
        if lines[sort] <= _MOST_LINES:
            shown.append(row)
        else:
            left_out[sort] += len(row)
    return shown, left_out


def _run_left_alone(run: RunSummary, report: Report) -> Line:
    """Of the only run, the first line has said why."""
    is_explained = len(report.runs) == 1 and not report.items and not report.conclusion
    return _heading(run._replace(left=None) if is_explained else run, with_state=True)


def _heading(run: RunSummary, *, with_state: bool) -> Line:
    """Such as "run 7f3a91c2 of GitLab job 8812 on gpu07 was cancelled"."""
    parts = (
        f"run {short(run.id)}" if is_run_id(run.id) else run.id,
        f"of {run.ci.title}" if run.ci else "",
        f"by user {run.user}" if run.user not in ("", users.name_of(os.geteuid())) else "",
        f"on {run.host}" if run.host else "",
        words.STATES[run.state] if with_state else words.ENDINGS.get(run.ending, ""),
    )
    url = run.ci.url if with_state and run.ci else ""
    return Line(text.columns(" ".join(filter(None, parts)) + _why_left(run), url))


def _why_left(run: RunSummary) -> str:
    if not run.left:
        return ""
    if run.left is LeftBecause.STILL_GOING and run.state is RunState.RUNNING:
        return ". Left alone."
    return f". Left alone: {words.REASONS[run.left]}."


class BarTable(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    # For each row, the length of its bar, and the title of the column that it stands for.
    bars: Sequence[int]
    bars_of: str

    def lines(self) -> list[str]:
        rows = [self.titles, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
