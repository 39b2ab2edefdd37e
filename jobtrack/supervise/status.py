"""`jobtrack status`: a dry run of a reap of every run."""

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.reap import choose
from jobtrack.reap.steps import reap
from jobtrack.results import Report


def status(directories: Directories, options: Options, deadline: Deadline) -> Report:
    choice = choose.by_rules(Ledger.read(directories, deadline), Viewpoint(), everything=True, for_status=True)
    return reap(choice, options._replace(dry_run=True), deadline)
