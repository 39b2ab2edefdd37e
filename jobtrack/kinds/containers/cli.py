"""`jobtrack record-container` and `spare --container`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from jobtrack.base import clock
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.cli.record import record_each, spare_thing
from jobtrack.kinds.containers import address, calls, connect
from jobtrack.kinds.containers.record import record_container
from jobtrack.results import ItemKind

if TYPE_CHECKING:
    from jobtrack.ledger.reader import Ledger


@click.command("record-container")
@click.argument("given", metavar="ID...", nargs=-1, required=True)
@options.output
@options.verbose
def record_container_command(given: Sequence[str], output: str | None) -> None:
    """Have the reap stop and remove containers.

    Give each by its name or its ID.

    \b
    Example:
      jobtrack record-container "$(docker run -d postgres)"
    """
    record_each((reference for word in given for reference in word.split() or [""]), record_container, output)


def spare(reference: str, ledger: "Ledger") -> str:
    """An engine's ID serves too, to give up on one that is gone for good."""
    reference = reference.strip()
    if owners := ledger.owners_of(ItemKind.ENGINE, reference.__eq__):
        return spare_thing(ItemKind.ENGINE, reference, owners, ledger)
    lookup = connect.look_up(reference)
    if lookup.found:
        _, found = lookup.found
        owners = ledger.owners_of(ItemKind.CONTAINER, lambda typed: found.is_meant_by(typed, clock.now()))
        labelled = [run for run in ledger.runs.values() if run.id == found.labels.get(address.RUN_LABEL)]
        return spare_thing(ItemKind.CONTAINER, found.id, [*owners, *labelled], ledger)
    owners = ledger.owners_of(ItemKind.CONTAINER, reference.__eq__)
    if calls.is_id(reference):
        return spare_thing(ItemKind.CONTAINER, reference, owners, ledger)
    warn(f"cannot look {reference} up, so give its ID: {'; '.join(reason for _, reason in lookup.silent)}")
    return ""
