"""The sentences of the text report: what was done, what is open, what to do next, and the verdict."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from jobtrack.base import text
from jobtrack.linux.mark import short
from jobtrack.report import words
from jobtrack.report.item_lines import Listed
from jobtrack.results import ALARMING, DEAD, Item, ItemKind, LeftBecause, Outcome, Report, Result, RunState, RunSummary

_MOST_NAMED = 8
_NOTHING_ENDED = "Nothing was ended"


def what_is_open(report: Report, entries: Sequence[Listed]) -> str:
    """Empty when nothing remains, and nothing is unknown."""
    items = [entry.item for entry in entries if not entry.earlier]
    unknown = [item for item in items if item.outcome is Outcome.UNKNOWN]
    clauses = []
    if remaining := _counts([item for item in items if item.outcome is Outcome.REMAINS]):
        clauses.append(f"{'cannot' if report.dry_run else 'could not'} end {words.in_a_row(remaining)}")
    if in_doubt := _counts([item for item in unknown if item.is_one_thing]):
        clauses.append(f"is not sure about {words.in_a_row(in_doubt)}")
    if not all(item.is_one_thing for item in unknown):
        clauses.append("could not check everything")
    return f"jobtrack {_joined(clauses)}:" if clauses else ""


def what_happened(report: Report, entries: Sequence[Listed], *, status: bool) -> str:
    """Empty when all that there is to say is said by `what_is_open`."""
    if report.conclusion:
        return f"{report.conclusion}."
    if not entries and not has_looked(report):
        return _why_nothing_was_ended(report.runs)
    if status:
        deeds = [_what_is_held(report, entries)]
    elif report.dry_run:
        deeds = [_what_is_planned(entries), _what_was_spared(entries, "would spare")]
    else:
        deeds = [_what_was_done(entries), _what_was_spared(entries, "spared")]
    if any(deeds):
        return f"jobtrack {'. It '.join(filter(None, deeds))}."
    return "" if report.has(*ALARMING) else "jobtrack found nothing left to end."


def has_looked(report: Report) -> bool:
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


def _what_was_done(entries: Sequence[Listed]) -> str:
    ended = _having(entries, Outcome.ENDED)
    clauses = _clauses(ended, dry_run=False)
    if requested := _counts([entry.item for entry in _having(entries, Outcome.REQUESTED)]):
        clauses.append(f"asked to end {words.in_a_row(requested)}")
    return _joined(clauses)


def _what_is_planned(entries: Sequence[Listed]) -> str:
    clauses = _clauses(_having(entries, Outcome.PLANNED), dry_run=True)
    return f"would {_joined(clauses)}" if clauses else ""


def _what_is_held(report: Report, entries: Sequence[Listed]) -> str:
    runs = words.counted(sum(not run.left for run in report.runs), "run")
    held = [entry.item for entry in _having(entries, Outcome.PLANNED, Outcome.SPARED) if not entry.earlier]
    things = [*_counts([item for item in held if item.kind != ItemKind.GPU]), *_gpus(held)]
    return f"found {runs}, holding {words.in_a_row(things)}" if things else f"found {runs}"


def _what_was_spared(entries: Sequence[Listed], verb: str) -> str:
    spared = _counts([entry.item for entry in _having(entries, Outcome.SPARED)])
    return f"{verb} {words.in_a_row(spared)}" if spared else ""


def _having(entries: Sequence[Listed], *outcomes: Outcome) -> list[Listed]:
    return [entry for entry in entries if entry.item.outcome in outcomes]


def _clauses(entries: Sequence[Listed], *, dry_run: bool) -> list[str]:
    """Such as "killed 2 processes". What the next job gets back comes last."""

    def verb_for(kind: str) -> str:
        return words.of_kind(kind).to_do if dry_run else words.of_kind(kind).done

    items = [entry.item for entry in entries]
    by_verb = defaultdict(list)
    for item in items:
        if item.kind != ItemKind.GPU:
            by_verb[verb_for(item.kind)].append(item)
    clauses = [f"{verb} {words.in_a_row(_counts(its))}" for verb, its in by_verb.items()]
    holders = [*items, *(guest for entry in entries for guest in entry.guests if dry_run or guest.outcome in DEAD)]
    if freed := [*_gpus(items), *_ports(holders)]:
        clauses.append(f"{verb_for(ItemKind.GPU)} {words.in_a_row(freed)}")
    return clauses


def _joined(clauses: Sequence[str]) -> str:
    if len(clauses) < 2:
        return "".join(clauses)
    return f"{', '.join(clauses[:-1])}, and {clauses[-1]}"


def _counts(items: Sequence[Item]) -> list[str]:
    return [
        words.counted(count, words.of_kind(kind).noun) for kind, count in Counter(item.kind for item in items).items()
    ]


def _gpus(items: Sequence[Item]) -> list[str]:
    """Two runs may have shared a card, and two hosts each have a GPU 0."""
    uses = [item for item in items if item.kind == ItemKind.GPU]
    cards = sorted({(item.host, item.id) for item in uses})
    if not cards:
        return []
    names = [name for _, name in cards]
    if len(names) > _MOST_NAMED or len(set(names)) < len(names):
        listed = words.counted(len(names), "GPU")
    else:
        listed = f"{'GPU' if len(names) == 1 else 'GPUs'} {', '.join(names)}"
    memory = sum(item.memory or 0 for item in uses)
    return [f"{text.size(memory)} on {listed}" if memory else listed]


def _ports(holders: Sequence[Item]) -> list[str]:
    ports = sorted({port for item in holders for port in item.ports})
    if not ports:
        return []
    return [words.ports(ports) if len(ports) <= _MOST_NAMED else words.counted(len(ports), "port")]


def running_tests(report: Report) -> list[str]:
    """A line for each run that was in the middle of a test."""
    taken = [run for run in report.runs if not run.left]
    return [_running_tests_of(run, report, names_the_run=len(taken) > 1) for run in taken if run.tests]


def _running_tests_of(run: RunSummary, report: Report, *, names_the_run: bool) -> str:
    """Its pytest may have died long before the run did, so this does not say when the test was running."""
    goes_on = report.dry_run and run.state is RunState.RUNNING
    subject = "Test" if len(run.tests) == 1 else "Tests"
    where = f" of run {short(run.id)}" if names_the_run else ""
    what = "begun and not finished yet" if goes_on else "that began and did not finish"
    rest = f" and {len(run.tests) - _MOST_NAMED} more" if len(run.tests) > _MOST_NAMED else ""
    return f"{subject}{where} {what}: {', '.join(run.tests[:_MOST_NAMED])}{rest}"


def next_steps(report: Report) -> list[str]:
    """An item that needs a particular command names it on its own line."""
    steps = []
    if report.undecided and not report.conclusion and not report.dry_run:
        steps.append(_how_to_choose(report.undecided))
    if report.retry and report.has(*ALARMING) and not report.dry_run:
        steps.append(f"Try again: {report.retry}")
    return steps


def _how_to_choose(undecided: Sequence[RunSummary]) -> str:
    if len(undecided) == 1:
        return "To end that run, repeat this command with --yes."
    return f"To end these {len(undecided)} runs, repeat this command with --yes. To end one, repeat it with --run ID."


def verdict(report: Report, *, status: bool) -> str:
    """The last line. Empty when nothing was looked at, and when `status` finds only what runs may well hold."""
    if not report.items and not has_looked(report):
        return ""
    if status and report.result is Result.CLEAN and any(run.state is RunState.RUNNING for run in report.runs):
        return ""
    if report.result is Result.CLEAN:
        return "Clean, as far as could be traced." if report.partly_traced else "Clean."
    if report.result is Result.UNKNOWN:
        return "Not known to be clean."
    if not report.dry_run:
        return "Not clean."
    return "" if status else f"{_NOTHING_ENDED}: this is a dry run."
