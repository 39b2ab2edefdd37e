"""Makes the record that containers, paths and deferred commands share."""

from jobtrack.base import clock, codec
from jobtrack.ledger.records import Owns
from jobtrack.linux import label, place


def record(kind: str, thing_id: str, data: tuple[object, ...] | None = None) -> Owns:
    """`data` is the kind's own named tuple."""
    owns = Owns(clock.now(), kind, thing_id, place.here(), label=label.own())
    return owns._replace(data=codec.to_raw(data)) if data else owns
