"""Buildkite."""

from collections.abc import Sequence
from functools import partial

from jobtrack.ci.system import Environ, System, joined, public_url
from jobtrack.linux import procfs
from jobtrack.linux.procfs import Process
from jobtrack.results import CiJob, RunEnd


def _job_of(environ: Environ) -> CiJob | None:
    get = partial(joined, environ)
    if not (job := get("BUILDKITE_JOB_ID")):
        return None
    url = f"{public_url(get('BUILDKITE_BUILD_URL'))}#{job}" if get("BUILDKITE_BUILD_URL") else ""
    return CiJob(SYSTEM.name, get("BUILDKITE_ORGANIZATION_SLUG"), job, get("BUILDKITE_PIPELINE_SLUG"), url)


def _bootstrap(job: CiJob, ancestors: Sequence[Process]) -> Process | None:
    return next((one for one in ancestors if one.name == "buildkite-agent" and "bootstrap" in procfs.argv(one)), None)


def _ending_of(environ: Environ) -> RunEnd:
    if environ.get("BUILDKITE_JOB_TIMED_OUT") == "true":
        return RunEnd.TIMED_OUT
    if environ.get("BUILDKITE_JOB_CANCELLED") == "true":
        return RunEnd.CANCELLED
    has_exited = environ.get("BUILDKITE_COMMAND_EXIT_STATUS", "").isdecimal()  # It is -1 after a signal.
    return RunEnd.EXITED if has_exited else RunEnd.UNKNOWN


def _script_limit(environ: Environ) -> float:
    minutes = environ.get("BUILDKITE_TIMEOUT", "")  # It is "false" without a limit.
    return 60 * int(minutes) if minutes.isdecimal() and len(minutes) <= 9 else 0


SYSTEM: System = System(
    "Buildkite",
    _job_of,
    checkout="BUILDKITE_BUILD_CHECKOUT_PATH",
    job_name="BUILDKITE_LABEL",
    branch=("BUILDKITE_BRANCH",),
    agents=("buildkite-agent",),
    spanning_process=_bootstrap,
    ending_of=_ending_of,
    script_limit=_script_limit,
)
