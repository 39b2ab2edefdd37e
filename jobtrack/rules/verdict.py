"""Is it clean, and may the journal go? "Clean" means that jobtrack has looked, and has found it gone."""

from collections.abc import Iterable
from typing import NamedTuple

from jobtrack.results import OF_PROCESSES, UNSETTLED, Item, Outcome, Report, Result
from jobtrack.rules import Case, answer
from jobtrack.rules.permission import Finding, Ground, Left, Permit, State

# A thing inside a Slurm job or a container shares these outcomes with it.
_PASSED_ON = (Outcome.SPARED, Outcome.NOT_OURS, Outcome.REQUESTED, Outcome.UNKNOWN, Outcome.REMAINS)


def outcome_of(
    finding: Finding, decision: Permit | Left, of_host: Outcome | None, *, was_tried: bool, dry_run: bool
) -> Outcome:
    """Of one thing, as of the latest look. Only a look that finds it gone makes it ended."""
    objection = decision.objection if isinstance(decision, Left) else None
    is_replaced = objection is not None and objection.ground is Ground.ANOTHER_THING
    if finding.state is State.GONE or (was_tried and is_replaced):
        return Outcome.ENDED if was_tried else Outcome.GONE
    if isinstance(decision, Left):
        return decision.outcome
    if of_host and of_host in _PASSED_ON:
        return of_host
    return Outcome.PLANNED if dry_run and finding.item.outcome is not Outcome.UNKNOWN else finding.item.outcome


RESULTS: tuple[Case[Report, Result], ...] = (
    (
        "Something remains, or a dry run would end it",
        lambda report: report.has(Outcome.REMAINS, Outcome.PLANNED),
        Result.REMAINS,
    ),
    (
        "Something could not be checked, or was asked to end and was not seen to go",
        lambda report: report.has(Outcome.UNKNOWN, Outcome.REQUESTED),
        Result.UNKNOWN,
    ),
    (
        "A run needs a yes",
        lambda report: report.undecided,
        Result.UNKNOWN,
    ),
    (
        "In any other case",
        lambda report: True,
        Result.CLEAN,
    ),
)


def result_of(report: Report) -> Result:
    return answer(RESULTS, report)


def exit_code_of(report: Report) -> int:
    """It follows the result, except that a dry run and a cancel that nobody waits for are no failures."""
    if report.has(Outcome.REMAINS) and not report.dry_run:
        return 1
    if report.undecided and not report.dry_run:
        return 2
    return 3 if report.has(Outcome.UNKNOWN) else 0


class Coverage(NamedTuple):
    """What a run may still own that no item shows."""

    root_lives: bool = False
    has_newer_lines: bool = False
    # Something was left only for now.
    is_postponed: bool = False
    # A newer container of the same job is enough for exit 0, but only a sweep that sees the run can prove it gone.
    is_presumed_gone: bool = False
    # The reap was for one host, and the run has things elsewhere.
    has_things_elsewhere: bool = False
    has_unread_journal: bool = False


class Verdict(NamedTuple):
    processes_gone: bool
    # Only then may its journal go.
    clean: bool


def verdict(items: Iterable[Item], coverage: Coverage) -> Verdict:
    """On one run, by its items. A process behind ssh is not among those of the run's own host."""
    unsettled = [item for item in items if item.outcome in UNSETTLED and not item.is_lost_trail]
    on_its_host = any(item.kind in OF_PROCESSES and not item.via for item in unsettled)
    may_go_on = coverage.root_lives or coverage.has_newer_lines or coverage.is_postponed or coverage.is_presumed_gone
    return Verdict(processes_gone=not on_its_host and not may_go_on, clean=not unsettled and not any(coverage))
