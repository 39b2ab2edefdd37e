"""The report as lines of text: what the reader must know or do, then the details, then the verdict."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from jobtrack.base import clock, text
from jobtrack.base.groups import grouped
from jobtrack.linux import users
from jobtrack.linux.mark import is_run_id, outermost, short
from jobtrack.report import hangs, item_lines, words
from jobtrack.report.item_lines import Listed
from jobtrack.results import (
    ALARMING,
    DEAD,
    Caller,
    Item,
    ItemKind,
    LeftBecause,
    Life,
    Outcome,
    Report,
    Result,
    RunEnd,
    RunState,
    RunSummary,
)
from jobtrack.rules.verdict import result_of

_MOST_LINES = 1000
_MOST_RUNS_MENTIONED = 20
_NOTHING_ENDED = "Nothing was ended"
# A longer subject, such as a path, does not push the other lines' facts to the right.
_WIDEST_SUBJECT = 22
_REAPERS = {Caller.GUARD: "its guard", Caller.PYTEST: "pytest --jobtrack-reap"}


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
    untold = _without_told(entries, report)
    if len(untold) < len(entries):
        report = report.with_notes("`jobtrack run` has listed what it ended in its own report")
    return Text(
        lead=_printable(_lead(report, entries, status=status)),
        details=_printable(_details(report, untold, status=status)),
        verdict=_sentences([_verdict(report, entries, status=status)]),
    )


def _without_told(entries: Sequence[Listed], report: Report) -> list[Listed]:
    """Leaves out what `jobtrack run` has ended, and has listed in the log of the job that this reap is in."""
    of_this_job = {run.id for run in report.runs if run.is_own and run.ci and not report.dry_run}
    told = (one for one in entries if one.earlier and one.earlier.by is Caller.RUN and one.run in of_this_job)
    keys = {one.item.key for one in told if one.item.outcome is Outcome.ENDED and not one.needs_attention}
    return [one for one in entries if one.item.key not in keys]


def _lead(report: Report, entries: Sequence[Listed], *, status: bool) -> Iterator[Line]:
    what_is_open = _sentences([_what_is_open(report, entries)])
    what_happened = _sentences([_what_happened(report, entries, status=status)])
    yield from _sentences(f"Timed out: {run.limit}." for run in report.runs if run.limit and run.is_own)
    yield from what_is_open or what_happened
    yield from _by_run([entry for entry in entries if entry.needs_attention], report.runs, status=status)
    yield from (_heading(run, with_state=True) for run in report.undecided)
    yield from _sentences(_next_steps(report))
    if what_is_open:
        yield from what_happened
    if not report.dry_run and (done := _joined(_clauses([one for one in entries if one.earlier], Outcome.ENDED))):
        yield Line(f"Earlier, jobtrack {done}.", is_bold=True)
    yield from _sentences(_running_tests(report))
    yield from _whereabouts(report)
    yield from (Line(f"note: {note}") for note in report.notes)


def _details(report: Report, entries: Sequence[Listed], *, status: bool) -> Iterator[Line]:
    yield from _by_run([entry for entry in entries if not entry.needs_attention], report.runs, status=status)
    if status:
        listed = {entry.item.run for entry in entries}
        yield from (_heading(run, with_state=True) for run in report.runs if not run.left and run.id not in listed)
    passed_over = [run for run in report.runs if run.left not in (None, LeftBecause.NEEDS_CHOICE)]
    yield from (_heading(run, with_state=True) for run in passed_over[:_MOST_RUNS_MENTIONED])
    for reason, count in Counter(run.left for run in passed_over[_MOST_RUNS_MENTIONED:] if run.left).items():
        yield Line(f"and {words.counted(count, 'more run')}, each left alone: {words.REASONS[reason]}")


def _sentences(texts: Iterable[str]) -> list[Line]:
    return [Line(sentence, is_bold=True) for sentence in texts if sentence]


def _printable(lines: Iterable[Line]) -> list[Line]:
    """Long lines are folded, except the bold ones: those are sentences."""
    inert = (line._replace(text=text.inert(line.text)) for line in lines)
    return [
        line._replace(text=part) for line in inert for part in ([line.text] if line.is_bold else text.folded(line.text))
    ]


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
                reaper = _REAPERS.get(earlier.by, f"jobtrack {earlier.by}")
                yield Line(f"  reaped by {reaper} {text.age(clock.now() - earlier.time)} ago:")
            yield from _table(its, "    " if earlier else "  ", run.host, status=status)


def _table(entries: Iterable[Listed], indent: str, host: str, *, status: bool) -> Iterator[Line]:
    by_test = grouped(grouped(entries, item_lines.likeness).values(), lambda row: row[0].item.test)
    every_row = [row for its in by_test.values() for row in its]
    rows, left_out = every_row[:_MOST_LINES], every_row[_MOST_LINES:]
    verbs = [item_lines.verb_of(row[0], status=status) for row in rows]
    subjects = [item_lines.subject_of(row) for row in rows]
    verb_width = max(map(len, verbs), default=0)
    subject_width = max((len(subject) for subject in subjects if len(subject) <= _WIDEST_SUBJECT), default=0)
    tests = words.without_repeats(row[0].item.test for row in rows)
    for row, verb, subject, test in zip(rows, verbs, subjects, tests, strict=True):
        line = f"{indent}{verb:<{verb_width}}  {subject:<{subject_width}}  {item_lines.facts_of(row, test, host)}"
        yield Line(line.rstrip(), None if row[0].earlier else row[0].item.outcome)
        yield from (Line(f"{indent}  | {printed}") for printed in row[0].item.output)
    if left_out:
        yield Line(f"{indent}and {words.counted(len(left_out), 'more line')}: --json lists all")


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
    why_left = f". Left alone: {words.REASONS[run.left]}." if run.left else ""
    return Line(text.columns(" ".join(filter(None, parts)) + why_left, url))


# The sentences: what was done, what is open, what to do next, and the verdict.


def _what_is_open(report: Report, entries: Sequence[Listed]) -> str:
    """Empty when nothing remains, and nothing is unknown."""
    now = [entry for entry in entries if not entry.earlier]
    unknown = _having(now, Outcome.UNKNOWN)
    clauses = [
        _clause("cannot end" if report.dry_run else "could not end", _counts(_having(now, Outcome.REMAINS))),
        _clause("is not sure about", _counts(item for item in unknown if item.is_one_thing)),
        "" if all(item.is_one_thing for item in unknown) else "could not check everything",
    ]
    return f"jobtrack {_joined(clauses)}:" if any(clauses) else ""


def _what_happened(report: Report, entries: Sequence[Listed], *, status: bool) -> str:
    """Empty when all that there is to say is said by `_what_is_open`."""
    if report.conclusion:
        return f"{report.conclusion}."
    if not entries and not _has_looked(report):
        return _why_nothing_was_ended(report.runs)
    spared = _counts(_having(entries, Outcome.SPARED))
    if status:
        deeds = [_what_runs_hold(report, entries)]
    elif report.dry_run:
        planned = _joined(_clauses(entries, Outcome.PLANNED))
        deeds = [planned and f"would {planned}", _clause("would spare", spared)]
    else:
        requested = _clause("asked to end", _counts(_having(entries, Outcome.REQUESTED)))
        now = [entry for entry in entries if not entry.earlier]
        deeds = [_joined([*_clauses(now, Outcome.ENDED), requested]), _clause("spared", spared)]
    if any(deeds):
        return f"jobtrack {'. It '.join(filter(None, deeds))}."
    return "" if report.has(*ALARMING) else "jobtrack found nothing left to end."


def _has_looked(report: Report) -> bool:
    return any(not run.left for run in report.runs)


def _why_nothing_was_ended(runs: Sequence[RunSummary]) -> str:
    if not runs:
        return "Nothing was recorded."
    if len(runs) > 1:
        return f"{_NOTHING_ENDED}: jobtrack has left all {len(runs)} runs here alone."
    (run,) = runs
    assert run.left
    is_anothers = run.left in (LeftBecause.OTHER_CI_JOB, LeftBecause.STILL_GOING, LeftBecause.NEEDS_CHOICE)
    if run.ci and is_anothers and run.state is RunState.RUNNING:
        return f"{_NOTHING_ENDED}: the one run here belongs to {run.ci.title}, which is still running."
    return f"{_NOTHING_ENDED}: jobtrack has left the one run here alone, because {words.REASONS[run.left]}."


def _what_runs_hold(report: Report, entries: Sequence[Listed]) -> str:
    runs = words.counted(sum(not run.left for run in report.runs), "run")
    items = _having((entry for entry in entries if not entry.earlier), Outcome.PLANNED, Outcome.SPARED)
    things = [*_counts(item for item in items if item.kind != ItemKind.GPU), _gpus(items)]
    return f"found {runs}, {_clause('holding', things)}" if any(things) else f"found {runs}"


def _having(entries: Iterable[Listed], *outcomes: Outcome) -> list[Item]:
    return [entry.item for entry in entries if entry.item.outcome in outcomes]


def _clauses(entries: Sequence[Listed], outcome: Outcome) -> list[str]:
    """On what was ended, or is planned. What the next job gets back comes last."""

    def verb_for(kind: str) -> str:
        return words.of_kind(kind).done if outcome is Outcome.ENDED else words.of_kind(kind).to_do

    items = _having(entries, outcome)
    by_verb = grouped((item for item in items if item.kind != ItemKind.GPU), lambda item: verb_for(item.kind))
    guests = [guest for entry in entries if entry.item.outcome is outcome for guest in entry.guests]
    leaving = [guest for guest in guests if outcome is Outcome.PLANNED or guest.outcome in DEAD]
    freed = _clause(verb_for(ItemKind.GPU), [_gpus(items), _ports([*items, *leaving])])
    return [*(_clause(verb, _counts(its)) for verb, its in by_verb.items()), freed]


def _clause(verb: str, things: Sequence[str]) -> str:
    """Such as "removed 2 paths, 1 network and 1 container". Empty without things."""
    if not any(things):
        return ""
    *first, last = filter(None, things)
    return f"{verb} {', '.join(first)} and {last}" if first else f"{verb} {last}"


def _joined(clauses: Iterable[str]) -> str:
    said = list(filter(None, clauses))
    return "".join(said) if len(said) < 2 else f"{', '.join(said[:-1])}, and {said[-1]}"


def _counts(items: Iterable[Item]) -> list[str]:
    return [
        words.counted(count, words.of_kind(kind).noun) for kind, count in Counter(item.kind for item in items).items()
    ]


def _gpus(items: Sequence[Item]) -> str:
    """Two runs may have shared a card, and two hosts each have a GPU 0."""
    uses = [item for item in items if item.kind == ItemKind.GPU]
    names = [name for _, name in sorted({(item.host, item.id) for item in uses})]
    can_be_named = len(names) <= words.MOST_NAMED and len(set(names)) == len(names)
    listed = words.listed("GPU", names) if can_be_named else words.counted(len(names), "GPU")
    memory = sum(item.memory or 0 for item in uses)
    return f"{text.size(memory)} on {listed}" if memory else listed


def _ports(items: Sequence[Item]) -> str:
    ports = sorted({port for item in items for port in item.ports})
    return words.ports(ports) if len(ports) <= words.MOST_NAMED else words.counted(len(ports), "port")


def _running_tests(report: Report) -> Iterator[str]:
    """A line for each run that was in the middle of a test.

    Its pytest may have died long before the run did, so this does not say when the test was running.
    """
    taken = [run for run in report.runs if not run.left]
    for run in (run for run in taken if run.tests):
        goes_on = report.dry_run and run.life is Life.RUNNING
        subject = "Test" if len(run.tests) == 1 else "Tests"
        where = f" of run {short(run.id)}" if len(taken) > 1 else ""
        what = "begun and not finished yet" if goes_on else "that began and did not finish"
        tests = [f"{test.name} ({text.age(test.seconds)})" for test in run.tests]
        yield from text.folded(f"{subject}{where} {what}: {words.listed('', tests)}")


def _whereabouts(report: Report) -> Iterator[Line]:
    """`jobtrack run` has shown its own, in the same log. A run and those nested in it are told of as one."""
    earlier = (one for reap in report.earlier if reap.by is not Caller.RUN for one in reap.whereabouts)
    hosts = {run.id: run.host for run in report.runs if not run.left}
    families = grouped((*earlier, *report.whereabouts), lambda one: outermost(one.run) if is_run_id(one.run) else "")
    for found in families.values():
        which = f"run {short(found[0].run)}" if len(hosts) > 1 else "the run"
        yield Line(f"Where {which} {'is' if report.dry_run and report.whereabouts else 'was'}:", is_bold=True)
        yield from map(Line, hangs.summary(found, hosts.get(found[0].run, "")))
    yield from (Line(f"All stacks: {path}") for path in report.stack_files)


def _next_steps(report: Report) -> Iterator[str]:
    """An item that needs a particular command names it on its own line."""
    if report.dry_run:
        return
    to_choose = 0 if report.conclusion else len(report.undecided)
    if to_choose == 1:
        yield "To end that run, repeat this command with --yes."
    elif to_choose:
        yield f"To end these {to_choose} runs, repeat this command with --yes. To end one, repeat it with --run ID."
    if report.retry and report.has(*ALARMING):
        yield f"Try again: {report.retry}"


def _verdict(report: Report, entries: Sequence[Listed], *, status: bool) -> str:
    """The last line. Empty when nothing was looked at, and when `status` finds only what runs may well hold."""
    if not report.items and not _has_looked(report):
        return ""
    if status and result_of(report) is Result.CLEAN and any(run.state is RunState.RUNNING for run in report.runs):
        return ""
    if result_of(report) is Result.CLEAN:
        running = _counts(
            one for one in _having(entries, Outcome.SPARED) if one.kind == ItemKind.CONTAINER and one.has_warning
        )
        traced = ", as far as could be traced" if report.partly_traced else ""
        return f"Clean{traced}, but for {running[0]} left running." if running else f"Clean{traced}."
    if result_of(report) is Result.UNKNOWN:
        return "Not known to be clean."
    if not report.dry_run:
        return "Not clean."
    return "" if status else f"{_NOTHING_ENDED}: this is a dry run."
