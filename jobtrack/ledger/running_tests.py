"""Which tests a run was in the middle of, by the records that the pytest plugin writes as each test begins."""

from jobtrack.ledger.records import Scope
from jobtrack.ledger.run import Run
from jobtrack.linux import label


def of(run: Run) -> tuple[str, ...]:
    """The last one of each pytest process. A process that has finished its tests has named an empty one."""
    latest = {label.maker(scope.label): scope.name for scope in run.all(Scope) if label.is_of_a_test(scope.label)}
    return tuple(dict.fromkeys(filter(None, latest.values())))
