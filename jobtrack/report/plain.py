"""The report as lines of text."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jobtrack.base import ci, clock, text
from jobtrack.linux.mark import is_run_id
from jobtrack.results import GpuUse, Item, Kind, Outcome, Report, RunSummary, short

_MOST_LINES = 1000
_MOST_MENTIONED = 20
_ENDED = {Kind.PROCESS: "killed", Kind.JOB: "cancelled", Kind.GPU: "freed", Kind.SHM: "removed"}
_NOUNS = {Kind.PROCESS: "pid", Kind.JOB: "job", Kind.GPU: "GPU", Kind.SHM: "shm"}
_ALARMING = (Outcome.REMAINS, Outcome.UNKNOWN)


def details(report: Report, *, status: bool = False) -> list[str]:
    """All but the last line."""
    by_run = defaultdict(list)
    for item in report.items:
        by_run[item.run].append(item)
    lines = []
    for run in report.runs:
        if not run.left and (status or run.id in by_run or any(one.run == run.id for one in report.earlier)):
            lines.append(_heading(run, with_state=status))
            for earlier in (one for one in report.earlier if one.run == run.id):
                who = "its guard" if earlier.by == "guard" else f"jobtrack {earlier.by}"
                lines.append(f"  reaped by {who} {text.age(clock.now() - earlier.time)} ago:")
                lines += _item_lines(earlier.items, "    ", run.host)
            lines += _item_lines(by_run.pop(run.id, []), "  ", run.host, status=status)
    if rest := [item for items in by_run.values() for item in items]:
        lines += ["ledger", *_item_lines(rest, "  ", "")]
    left = sorted((run for run in report.runs if run.left), key=lambda run: run.left != "needs a choice")
    shown = max(_MOST_MENTIONED, sum(run.left == "needs a choice" for run in left))
    lines += [f"{_heading(run, with_state=True)}  not taken: {run.left}" for run in left[:shown]]
    if len(left) > shown:
        lines.append(f"and {len(left) - shown} more runs that were not taken")
    return [text.inert(line) for line in (*lines, *(f"note: {note}" for note in report.notes))]


def _heading(run: RunSummary, *, with_state: bool) -> str:
    words = [f"run {short(run.id)}" if is_run_id(run.id) else run.id]
    if run.ci:
        status = os.environ.get("CI_JOB_STATUS") if ci.same_job(run.ci, ci.job_of(os.environ)) else None
        words.append(run.ci.title + (f" ({status})" if status else ""))
    words.append(f"on {run.host}")
    if with_state:
        words += filter(None, (run.state, run.ci and run.ci.url))
    return "  ".join(words)


def _item_lines(items: Sequence[Item], indent: str, host: str, *, status: bool = False) -> Iterator[str]:
    counts: Counter[tuple[Kind, Outcome]] = Counter()
    for item in items:
        counts[item.kind, item.outcome] += 1
        if counts[item.kind, item.outcome] <= _MOST_LINES:
            yield indent + item_line(item, host, status=status)
    for (kind, outcome), count in counts.items():
        if count > _MOST_LINES:
            yield f"{indent}and {count - _MOST_LINES} more of kind {kind.value}, {outcome.value}: --json lists all"


def item_line(item: Item, host: str = "", *, status: bool = False) -> str:
    return f"{_verb(item, status):<10} {subject(item):<10}  {facts(item, host)}"


def subject(item: Item) -> str:
    return item.id if item.evidence == "ledger" else f"{_NOUNS[item.kind]} {item.id}"


def facts(item: Item, host: str = "") -> str:
    ports = ", ".join(map(str, item.ports))
    dead = item.outcome in (Outcome.ENDED, Outcome.GONE)
    words = (
        item.command or item.name,
        "" if item.memory is None else text.size(item.memory),
        gpus(item.gpus),
        ports and f"{'freed ' * dead}port{'s' * (len(item.ports) > 1)} {ports}",
        item.test and f"from {item.test}",
        f"on {item.host}" if item.host and host and item.host != host else "",
        item.detail,
        f"[{item.evidence}]",
    )
    return "  ".join(filter(None, words))


def gpus(uses: Iterable[GpuUse]) -> str:
    return "; ".join(
        f"GPU {use.gpu}, {'memory unknown' if use.memory is None else text.size(use.memory)}" for use in uses
    )


def _verb(item: Item, status: bool) -> str:
    if item.outcome is Outcome.ENDED:
        return _ENDED[item.kind]
    if item.outcome is Outcome.PLANNED:
        return "holds" if status else "would end"
    word: str = item.outcome.value
    return word.upper() if item.outcome in _ALARMING else word.replace("_", " ")


def summary(report: Report, *, status: bool = False) -> str:
    """The last line: the result, and the next step when one is needed."""
    counts = Counter(item.outcome for item in report.items)
    words = {outcome: outcome.value.replace("_", " ") for outcome in Outcome if outcome is not Outcome.GONE}
    words[Outcome.PLANNED] = "held" if status else "would be ended"
    words[Outcome.REMAINS] = "remains" if counts[Outcome.REMAINS] == 1 else "remain"
    tally = ", ".join(f"{counts[outcome]} {word}" for outcome, word in words.items() if counts[outcome])
    sentences = [tally] if tally else []
    if report.needs_choice:
        sentences.append("Choose with --run ID, or take them all with --all")
    elif not report.items and all(run.left for run in report.runs):
        sentences.append("No run was taken" if report.runs else "Nothing was recorded")
    elif report.result == "clean":
        untraced = any("to go on" in note for note in report.notes) or any(
            "could not be traced" in item.detail for item in report.items
        )
        sentences.append("Clean, as far as could be traced" if untraced else "Clean")
    line = ". ".join(sentences) + "."
    if report.has(*_ALARMING) and report.retry and not report.dry_run:
        line += f" Try again: {report.retry}"
    return text.inert(line)
