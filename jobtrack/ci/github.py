"""GitHub Actions."""

import os
from collections.abc import Sequence
from functools import partial

from jobtrack.base.errors import WrongCall
from jobtrack.ci.system import Environ, System, joined, public_url
from jobtrack.linux.procfs import Process
from jobtrack.results import CiJob

# There the steps of one job see their workspace under another name.
_IN_A_CONTAINER = ("/__w/", "/github/workspace")


def _job_of(environ: Environ) -> CiJob | None:
    get = partial(joined, environ)
    if not get("GITHUB_RUN_ID"):
        return None
    server, project = public_url(get("GITHUB_SERVER_URL")), get("GITHUB_REPOSITORY")
    # The jobs of a matrix share all of these but the runner. Gitea's runs several at once, each in its workspace.
    job = get("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT", "GITHUB_JOB", "RUNNER_NAME")
    workspace = "" if get(SYSTEM.checkout).startswith(_IN_A_CONTAINER) else get(SYSTEM.checkout)
    return CiJob(
        SYSTEM.name, server, job, project, f"{server}/{project}/actions/runs/{get('GITHUB_RUN_ID')}", workspace
    )


def _worker(job: CiJob, ancestors: Sequence[Process]) -> Process | None:
    return next((process for process in ancestors if process.name == "Runner.Worker"), None)


def _hand_to_later_steps(variables: Environ, folder: str | None) -> None:
    """GitHub reads these files when its hook has ended. It puts the second's line in front of PATH."""
    lines = {
        "GITHUB_ENV": [f"{name}={value}" for name, value in variables.items()],
        "GITHUB_PATH": [folder] if folder else [],
    }
    for variable, its_lines in lines.items():
        if any("\n" in line for line in its_lines):
            raise WrongCall(f"{variable} cannot take a path with a line break in it")
        with open(os.environ[variable], "ab") as file:
            file.write(os.fsencode("".join(f"{line}\n" for line in its_lines)))


SYSTEM: System = System(
    "GitHub",
    _job_of,
    checkout="GITHUB_WORKSPACE",
    job_name="GITHUB_JOB",
    branch=("GITHUB_HEAD_REF", "GITHUB_REF_NAME"),
    agents=("Runner.Listener", "Runner.Worker"),
    spanning_process=_worker,
    variables_repeat=True,
    cookies=("RUNNER_TRACKING_ID",),
    opt_outs=("RUNNER_TRACKING_ID",),
    kills_after_last_hook=True,
    hand_to_later_steps=_hand_to_later_steps,
    summary_file="GITHUB_STEP_SUMMARY",
)
