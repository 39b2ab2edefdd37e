"""What record-container and record-path share."""

from collections.abc import Callable, Iterable

from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.log import warn
from jobtrack.ledger.journal import Directories, Journal
from jobtrack.record import runs


def record_each(given: Iterable[str], record: Callable[[str, Journal], None], output: str | None) -> None:
    """The good ones are recorded, whatever stands beside them."""
    journal = runs.current_journal(Directories.for_recording(output))
    refusals = []
    for one in given:
        try:
            record(one, journal)
        except WrongCall as error:
            refusals.append(str(error))
        except OSError as error:
            warn(f"cannot record {one}: {cause(error)}")
    if refusals:
        raise WrongCall("; ".join(refusals))
