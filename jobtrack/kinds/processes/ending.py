"""Ends processes: asks first, then forces."""

import signal
from collections.abc import Sequence

from jobtrack.base.deadline import Deadline
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.linux import programs, signals
from jobtrack.linux.procfs import Identity

# After this long under SIGKILL a process no longer holds up the jobs. It is still waited for.
_SLOW_TO_DIE = 1.0
_TRACKER_TIME = 1.0


def ask_to_stop(survey: Finder, targets: list[Claim], grace: Deadline) -> list[Claim]:
    """Returns what is still there when the grace is over."""
    if not grace.over and _interrupt_pytest(survey, targets, grace.within(grace.left / 2)):
        targets = survey.targets(grace)
    while targets and not grace.over:
        for claim in targets:
            if survey.signalled.get(claim.process.identity) != signal.SIGTERM:
                survey.send(claim, signal.SIGTERM, signal.SIGCONT)
        # With a look now and then, for what a process starts instead of ending.
        signals.wait_for_all(_identities(survey, targets), grace.within(1))
        targets = survey.targets(grace)
    return targets


def _interrupt_pytest(survey: Finder, targets: Sequence[Claim], deadline: Deadline) -> bool:
    """On SIGINT pytest runs its teardown and writes its JUnit file. On SIGTERM it does neither."""
    under_pytest: set[int] = set()
    controllers: set[int] = set()
    interrupted = []
    for claim in targets:  # Parents come first.
        process, argv, run = claim.process, claim.details.argv, claim.trace.run
        is_root = process.identity == run.root
        if process.parent in under_pytest:
            under_pytest.add(process.pid)
            # A pytest that a test started is left to its test, unless it is a run of its own.
            wanted = (process.parent in controllers and programs.is_xdist_worker(argv)) or (
                is_root and run.opened.pytest
            )
        else:
            wanted = programs.is_pytest(argv) or (is_root and run.opened.pytest)
        if wanted and not claim.details.ignores_interrupt and process.identity not in survey.signalled:
            under_pytest.add(process.pid)
            controllers.add(process.pid)
            survey.send(claim, signal.SIGINT, signal.SIGCONT)
            interrupted.append(claim)
    signals.wait_for_all(_identities(survey, interrupted), deadline)
    return bool(interrupted)


def force(survey: Finder, targets: list[Claim], deadline: Deadline) -> list[Claim]:
    """Stop, kill, look again. Returns what has had its SIGKILL and is still there."""
    while fresh := _unkilled(survey, targets):
        trackers = [claim for claim in fresh if programs.is_resource_tracker(claim.details.argv)]
        if len(trackers) == len(fresh):
            # Python's resource tracker removes its clients' segments and exits, once they are dead.
            signals.wait_for_all(_identities(survey, trackers), deadline.within(_TRACKER_TIME))
        else:
            fresh = _freeze(survey, fresh, deadline)
        for claim in fresh:
            survey.send(claim, signal.SIGKILL)
        signals.wait_for_all(_identities(survey, fresh), deadline.within(_SLOW_TO_DIE, at_least=0.2))
        out_of_time = deadline.over
        targets = survey.targets(deadline)
        if out_of_time and not trackers:
            break
    return targets


def _freeze(survey: Finder, targets: Sequence[Claim], deadline: Deadline) -> list[Claim]:
    """Stops all but the resource trackers, so that none starts another when its neighbour dies."""
    frozen: dict[Identity, Claim] = {}
    while new := [
        claim
        for claim in targets
        if claim.process.identity not in frozen and not programs.is_resource_tracker(claim.details.argv)
    ]:
        for claim in new:
            survey.send(claim, signal.SIGSTOP)
            frozen[claim.process.identity] = claim
        # A child born since the scan has its mark for evidence. Without one it needs its parent alive.
        if deadline.over or all(claim.trace.run.opened.marked for claim in new):
            break
        targets = _unkilled(survey, survey.look())
    return list(frozen.values())


def confirm(survey: Finder, deadline: Deadline) -> None:
    """Waits for what is slow to die, until the deadline."""
    while (stuck := force(survey, survey.targets(deadline), deadline)) and not deadline.over:
        signals.wait_for_all(_identities(survey, stuck), deadline)


def _unkilled(survey: Finder, targets: Sequence[Claim]) -> list[Claim]:
    return [claim for claim in targets if survey.signalled.get(claim.process.identity) != signal.SIGKILL]


def _identities(survey: Finder, claims: Sequence[Claim]) -> list[Identity]:
    return [claim.process.identity for claim in claims if claim.process.identity not in survey.refused]
