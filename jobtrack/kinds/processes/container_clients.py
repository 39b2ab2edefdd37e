"""Says so when a run's `docker run` was ended, and nothing follows its container."""

from collections.abc import Iterable

from jobtrack.engine import calls
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.ledger.reader import Ledger
from jobtrack.linux import programs
from jobtrack.results import Evidence, Item, ItemKind, Outcome

_REMOTE_PODMAN = ("-r", "--remote", "--url", "-c", "--connection")
_REMEDY = "`jobtrack run --containers` ends those too"


def containers_left(claims: Iterable[Claim], ledger: Ledger) -> list[Item]:
    """One item for each run. A note would be lost: `run` and a guard hand only items on to the job's own reap."""
    found = {}
    for claim in claims:
        run = claim.trace.run
        is_followed = any(outer.owned(ItemKind.ENGINE) for outer in ledger.lineage(run))
        if claim.is_to_be_ended and not is_followed and (words := _leaves_a_container(claim)):
            found[run.id] = Item(
                kind=ItemKind.CONTAINER,
                id="?",
                outcome=Outcome.UNTRACKED,
                evidence=Evidence.NONE,
                run=run.id,
                detail=f"the container of a `{words}` may live on. {_REMEDY}",
            )
    return list(found.values())


def _leaves_a_container(claim: Claim) -> str:
    """The command's words, such as "docker run". Local podman's containers are found by their mark."""
    program, arguments = programs.target_of(claim.details.argv)
    if program not in calls.CLIENTS:
        return ""
    call = calls.Call([program, *arguments])
    is_local_podman = program == calls.PODMAN and not calls.value_of(call.options, *_REMOTE_PODMAN)
    if not call.starts_containers or is_local_podman:
        return ""
    return f"compose {call.command}" if call.is_compose else f"{program} {call.command}"
