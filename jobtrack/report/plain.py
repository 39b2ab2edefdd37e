"""The report as lines of text."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack.base import ci, clock, text
from jobtrack.linux import users
from jobtrack.linux.mark import is_run_id, short
from jobtrack.results import (
    DEAD,
    Caller,
    Earlier,
    Evidence,
    GpuUse,
    Item,
    ItemKind,
    LeftBecause,
    Outcome,
    Report,
    Result,
    RunSummary,
)

_MOST_LINES = 1000
_MOST_RUNS_MENTIONED = 20
# A kind that is not listed goes by its name, and is "ended".
_NOUNS: dict[str, str] = {ItemKind.PROCESS: "pid", ItemKind.GPU: "GPU"}
_VERBS: dict[str, str] = {
    ItemKind.PROCESS: "killed",
    ItemKind.JOB: "cancelled",
    ItemKind.GPU: "freed",
    ItemKind.SHM: "removed",
    ItemKind.NETWORK: "removed",
    ItemKind.PATH: "removed",
    ItemKind.COMMAND: "ran",
}
_ALARMING = (Outcome.REMAINS, Outcome.UNKNOWN)


class Line(NamedTuple):
    """With what a terminal colours it by."""

    text: str
    outcome: Outcome | None = None
    heads_a_run: bool = False


def details(report: Report, *, status: bool = False) -> list[Line]:
    """All but the last line."""
    by_run = defaultdict(list)
    for item in report.items:
        by_run[item.run].append(item)
    lines: list[Line] = []
    for run in report.runs:
        earlier = [one for one in report.earlier if one.run == run.id]
        if not run.left and (status or earlier or run.id in by_run):
            lines += _taken_run(run, earlier, by_run.pop(run.id, []), status)
    if of_no_run := [item for items in by_run.values() for item in items]:
        lines += [Line("ledger"), *_item_lines(of_no_run, "  ", "")]
    lines += _runs_not_taken([run for run in report.runs if run.left])
    lines += [Line(f"note: {note}") for note in report.notes]
    return [line._replace(text=text.inert(line.text)) for line in lines]


def _taken_run(run: RunSummary, earlier: Sequence[Earlier], items: Sequence[Item], status: bool) -> Iterator[Line]:
    yield _heading(run, with_state=status)
    for reap in earlier:
        who = "its guard" if reap.by is Caller.GUARD else f"jobtrack {reap.by}"
        yield Line(f"  reaped by {who} {text.age(clock.now() - reap.time)} ago:")
        yield from _item_lines(reap.items, "    ", run.host)
    yield from _item_lines(items, "  ", run.host, status=status)


def _runs_not_taken(runs: Sequence[RunSummary]) -> Iterator[Line]:
    """All that need a choice, and others as far as there is room."""
    undecided = [run for run in runs if run.left is LeftBecause.NEEDS_CHOICE]
    others = [run for run in runs if run.left is not LeftBecause.NEEDS_CHOICE]
    room = max(0, _MOST_RUNS_MENTIONED - len(undecided))
    for run in (*undecided, *others[:room]):
        yield _heading(run, with_state=True)
    for reason, count in Counter(run.left for run in others[room:]).items():
        yield Line(f"and {count} more {'run that was' if count == 1 else 'runs that were'} not taken: {reason}")


def _heading(run: RunSummary, *, with_state: bool) -> Line:
    words = [f"run {short(run.id)}" if is_run_id(run.id) else run.id]
    if run.user and run.user != users.name_of(os.geteuid()):
        words.append(f"user {run.user}")
    if run.ci:
        words.append(_ci_title(run.ci))
    words.append(f"on {run.host}")
    if with_state:
        words.append(run.state)
    if with_state and run.ci and run.ci.url:
        words.append(run.ci.url)
    if run.left:
        words.append(f"not taken: {run.left}")
    return Line("  ".join(words), heads_a_run=is_run_id(run.id))


def _ci_title(job: ci.CiJob) -> str:
    status = os.environ.get("CI_JOB_STATUS")
    if status and ci.same_job(job, ci.job_of(os.environ)):
        return f"{job.title} ({status})"
    return job.title


def _item_lines(items: Sequence[Item], indent: str, host: str, *, status: bool = False) -> Iterator[Line]:
    counts: Counter[tuple[str, Outcome]] = Counter()
    for item in items:
        counts[item.kind, item.outcome] += 1
        if counts[item.kind, item.outcome] <= _MOST_LINES:
            yield Line(indent + item_line(item, host, status=status), item.outcome)
            yield from (Line(f"{indent}  | {printed}") for printed in item.output)
    for (kind, outcome), count in counts.items():
        if count > _MOST_LINES:
            yield Line(f"{indent}and {count - _MOST_LINES} more of kind {kind}, {outcome}: --json lists all")


def item_line(item: Item, host: str = "", *, status: bool = False) -> str:
    """`host` is the one that the heading above the line has named."""
    return f"{_verb(item, status):<10} {subject(item):<10}  {_facts(item, host)}"


def subject(item: Item) -> str:
    if item.evidence == Evidence.LEDGER:
        return item.id
    is_long_hash = item.kind in (ItemKind.CONTAINER, ItemKind.NETWORK) and len(item.id) == 64
    return f"{_NOUNS.get(item.kind, item.kind)} {item.id[:12] if is_long_hash else item.id}"


def _facts(item: Item, host: str) -> str:
    is_elsewhere = host and item.host and item.host != host
    return text.columns(
        item.command or item.name,
        "" if item.memory is None else text.size(item.memory),
        gpus(item.gpus),
        _ports(item),
        f"from {item.test}" if item.test else "",
        f"on {item.host}" if is_elsewhere else "",
        item.detail,
        f"[{item.evidence}]",
    )


def _ports(item: Item) -> str:
    if not item.ports:
        return ""
    noun = "port" if len(item.ports) == 1 else "ports"
    listed = f"{noun} {', '.join(map(str, item.ports))}"
    return f"freed {listed}" if item.outcome in DEAD else listed


def gpus(uses: Iterable[GpuUse]) -> str:
    return "; ".join(f"GPU {use.gpu}, {_memory(use)}" for use in uses)


def _memory(use: GpuUse) -> str:
    return "memory unknown" if use.memory is None else text.size(use.memory)


def _verb(item: Item, status: bool) -> str:
    if item.outcome is Outcome.ENDED:
        return _VERBS.get(item.kind, "ended")
    if item.outcome is Outcome.PLANNED:
        planned = "would run" if item.kind == ItemKind.COMMAND else "would end"
        return "holds" if status else planned
    return item.outcome.upper() if item.outcome in _ALARMING else item.outcome.replace("_", " ")


def summary(report: Report, *, status: bool = False) -> str:
    """The last line: the result, and the next step when one is needed."""
    sentences = filter(None, (_tally(report, status), _conclusion(report)))
    line = ". ".join(sentences) + "."
    if report.has(*_ALARMING) and report.retry and not report.dry_run:
        line += f" Try again: {report.retry}"
    return text.inert(line)


def _tally(report: Report, status: bool) -> str:
    counts = Counter(item.outcome for item in report.items)
    words = {outcome: outcome.replace("_", " ") for outcome in Outcome if outcome is not Outcome.GONE}
    words[Outcome.PLANNED] = "held" if status else "would be ended"
    words[Outcome.REMAINS] = "remains" if counts[Outcome.REMAINS] == 1 else "remain"
    return ", ".join(f"{counts[outcome]} {word}" for outcome, word in words.items() if counts[outcome])


def _conclusion(report: Report) -> str:
    if report.conclusion:
        return report.conclusion
    if report.needs_choice:
        return "Choose with --run ID, or take them all with --all"
    if not report.items and all(run.left for run in report.runs):
        return "No run was taken" if report.runs else "Nothing was recorded"
    if report.result is not Result.CLEAN:
        return ""
    return "Clean, as far as could be traced" if report.partly_traced else "Clean"
