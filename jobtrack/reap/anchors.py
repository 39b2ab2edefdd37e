"""Ends the anchor of a run whose processes are gone. Until that is written down, the anchor is evidence."""

import signal

from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import procfs, signals
from jobtrack.linux.place import Sight


def dismiss(run: Run, view: Viewpoint) -> None:
    """If it still lives, all that is below it has been spared."""
    anchor = run.opened.anchor
    if not anchor or view.sight(run) is not Sight.HERE or not (found := procfs.with_user(anchor.pid)):
        return
    _, its_user = found
    if its_user == run.uid:
        signals.send(anchor, signal.SIGKILL)
