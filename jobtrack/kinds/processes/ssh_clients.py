"""Says so when a run's ssh client was ended, and nothing follows its remote command."""

from collections.abc import Iterable

from jobtrack.kinds.processes.ownership import Claim
from jobtrack.ledger.reader import Ledger
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.ssh import calls, prefixes, route
from jobtrack.ssh.calls import Call
from jobtrack.ssh.remote_command import RemoteCommand


def commands_left(claims: Iterable[Claim], ledger: Ledger) -> list[Item]:
    """One item for each run and host. A note would be lost: `run` and a guard hand only items on."""
    found = {}
    for claim in claims:
        run, call = claim.trace.run, Call(list(claim.details.argv[1:]))
        if claim.is_to_be_ended and _may_leave_something(call) and not _is_followed(call, claim, ledger):
            host = call.host if calls.is_host_name(call.host) else "HOST"
            found[run.id, host] = Item(
                kind=ItemKind.HOST,
                id=host,
                outcome=Outcome.UNTRACKED,
                evidence=Evidence.NONE,
                run=run.id,
                detail=f"the remote command may live on. `jobtrack run --ssh {host}` follows an ssh that is on PATH",
            )
    return list(found.values())


def _may_leave_something(call: Call) -> bool:
    remote = RemoteCommand(call.remote_command)
    return call.starts_a_shell and (remote.may_leave_processes or bool(remote.submissions))


def _is_followed(call: Call, claim: Claim, ledger: Ledger) -> bool:
    if call.remote_command:
        return prefixes.removed_from(call.command[0]) != call.command[0]
    recorded = (record for run in ledger.lineage(claim.trace.run) for record in run.owned(ItemKind.HOST))
    return any(route.host_of(record.id) == call.host for record in recorded)
