"""How a run has ended. That tells a leak from what a cancel or a timeout has interrupted."""

from collections.abc import Mapping, Sequence

from jobtrack.base import ci
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Ended, Superseded
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import callers
from jobtrack.results import INTERRUPTIONS, RunEnd

_BY_GITLAB_STATUS = {
    "success": RunEnd.EXITED,
    "failed": RunEnd.EXITED,
    "canceled": RunEnd.CANCELLED,
    "terminated": RunEnd.CANCELLED,
    "timedout": RunEnd.TIMED_OUT,
}


def of(run: Run, taken: Sequence[Run], ledger: Ledger, view: Viewpoint) -> RunEnd:
    """What was seen of the run itself comes first: it may have exited long before its job was cancelled."""
    own = _recorded(run)
    if own is RunEnd.EXITED:
        return own
    if run.all(Superseded):
        return RunEnd.SUPERSEDED
    around = _of_surroundings(run, taken, ledger, view)
    if own is RunEnd.UNKNOWN:
        return around
    # A signal does not say why it was sent. The job may know.
    return around if around in INTERRUPTIONS and own is not RunEnd.TIMED_OUT else own


def _of_surroundings(run: Run, taken: Sequence[Run], ledger: Ledger, view: Viewpoint) -> RunEnd:
    """By its CI job, else by the nearest run around it that says. The runs that are `taken` may know more."""
    endings = [of_job(callers.ci_environ())] if view.in_this_job(run) else []
    around = [outer for outer in ledger.lineage(run) if outer is not run]
    if run.is_rootless:
        around += [other for other in taken if other.opened.hooked and ci.same_job(other.ci, run.ci)]
    endings += [_recorded(next((one for one in taken if one.key == outer.key), outer)) for outer in around]
    return next((ending for ending in endings if ending is not RunEnd.UNKNOWN), RunEnd.UNKNOWN)


def _recorded(run: Run) -> RunEnd:
    first = next((ended for ended in run.all(Ended) if ended.how in list(RunEnd)), None)
    if not first:
        return RunEnd.UNKNOWN
    is_past_timeout = 0 < run.opened.times_out <= first.time
    return RunEnd.TIMED_OUT if first.how in INTERRUPTIONS and is_past_timeout else RunEnd(first.how)


def of_job(environ: Mapping[str, str]) -> RunEnd:
    """GitLab tells its after_script, and Buildkite its last hooks. GitHub and Jenkins set no such variable."""
    if environ.get("BUILDKITE_JOB_TIMED_OUT") == "true":
        return RunEnd.TIMED_OUT
    if environ.get("BUILDKITE_JOB_CANCELLED") == "true":
        return RunEnd.CANCELLED
    if environ.get("BUILDKITE_COMMAND_EXIT_STATUS", "").isdecimal():  # It is -1 after a signal.
        return RunEnd.EXITED
    return _BY_GITLAB_STATUS.get(environ.get("CI_JOB_STATUS", ""), RunEnd.UNKNOWN)
