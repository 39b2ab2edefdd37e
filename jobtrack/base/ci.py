"""Recognises the CI job that an environment belongs to."""

from collections.abc import Mapping
from typing import NamedTuple

GITLAB, GITHUB, JENKINS, BUILDKITE = "GitLab", "GitHub", "Jenkins", "Buildkite"
# The `post` section of a whole pipeline, which begins when all its stages are over.
LAST_STAGE = "Declarative: Post Actions"
_CHECKOUT_VARIABLES = {
    GITLAB: "CI_PROJECT_DIR",
    GITHUB: "GITHUB_WORKSPACE",
    JENKINS: "WORKSPACE",
    BUILDKITE: "BUILDKITE_BUILD_CHECKOUT_PATH",
}
_BRANCH_VARIABLES = {
    GITLAB: ("CI_COMMIT_REF_NAME",),
    GITHUB: ("GITHUB_HEAD_REF", "GITHUB_REF_NAME"),
    JENKINS: ("BRANCH_NAME", "GIT_BRANCH"),
    BUILDKITE: ("BUILDKITE_BRANCH",),
}
_NAME_VARIABLES = {GITLAB: "CI_JOB_NAME", GITHUB: "GITHUB_JOB", JENKINS: "STAGE_NAME", BUILDKITE: "BUILDKITE_LABEL"}
_LONGEST_NAME = 200


class CiJob(NamedTuple):
    provider: str
    server: str
    job: str
    project: str = ""
    url: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.provider, self.server, self.job

    @property
    def title(self) -> str:
        return f"{self.provider} job {self.job}"


def same_job(one: CiJob | None, other: CiJob | None) -> bool:
    return one is not None and other is not None and one.key == other.key


def same_build(one: CiJob | None, other: CiJob | None) -> bool:
    """As `same_job`, but a Jenkins build stays the same when a stage gets another executor."""
    if one and other and one.provider == other.provider == JENKINS:
        return one.server == other.server and one.job.partition("/")[0] == other.job.partition("/")[0]
    return same_job(one, other)


def different_jobs(one: CiJob | None, other: CiJob | None) -> bool:
    """Both are known, and they differ."""
    return one is not None and other is not None and one.key != other.key


def job_of(environ: Mapping[str, str]) -> CiJob | None:
    def get(*names: str) -> str:
        return "/".join(filter(None, map(environ.get, names)))

    if get("CI_JOB_ID"):
        project = get("CI_PROJECT_PATH") or get("CI_PROJECT_ID")
        return CiJob(GITLAB, get("CI_SERVER_HOST"), get("CI_JOB_ID"), project, _public(get("CI_JOB_URL")))
    if get("GITHUB_RUN_ID"):
        server, project = _public(get("GITHUB_SERVER_URL")), get("GITHUB_REPOSITORY")
        # The jobs of a matrix share all of these but the runner, which takes one job at a time.
        job = get("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT", "GITHUB_JOB", "RUNNER_NAME")
        return CiJob(GITHUB, server, job, project, f"{server}/{project}/actions/runs/{get('GITHUB_RUN_ID')}")
    if get("BUILDKITE_JOB_ID"):
        url = f"{_public(get('BUILDKITE_BUILD_URL'))}#{get('BUILDKITE_JOB_ID')}" if get("BUILDKITE_BUILD_URL") else ""
        server = get("BUILDKITE_ORGANIZATION_SLUG")
        return CiJob(BUILDKITE, server, get("BUILDKITE_JOB_ID"), get("BUILDKITE_PIPELINE_SLUG"), url)
    if get("BUILD_TAG") and get("JENKINS_URL", "JENKINS_HOME", "JENKINS_NODE_COOKIE"):
        # Parallel branches of one build share the tag, but not an executor.
        job = get("BUILD_TAG", "NODE_NAME", "EXECUTOR_NUMBER")
        return CiJob(JENKINS, _public(get("JENKINS_URL")), job, get("JOB_NAME"), _public(get("BUILD_URL")))
    return None


def stage_of(environ: Mapping[str, str]) -> str:
    """Only Jenkins runs several stages in one job."""
    job = job_of(environ) if "STAGE_NAME" in environ else None
    return environ["STAGE_NAME"] if job and job.provider == JENKINS else ""


def is_after_script(environ: Mapping[str, str]) -> bool:
    return environ.get("CI_JOB_STATUS", "running") != "running"


def checkout_of(environ: Mapping[str, str]) -> str:
    """Empty outside CI."""
    job = job_of(environ)
    return environ.get(_CHECKOUT_VARIABLES[job.provider], "") if job else ""


def branch_of(job: CiJob | None, environ: Mapping[str, str]) -> str:
    values = map(environ.get, _BRANCH_VARIABLES[job.provider] if job else ())
    return next(filter(None, values), "")[:_LONGEST_NAME]


def name_of(job: CiJob | None, environ: Mapping[str, str]) -> str:
    return environ.get(_NAME_VARIABLES[job.provider], "")[:_LONGEST_NAME] if job else ""


def timeout_of(environ: Mapping[str, str]) -> float:
    """When GitLab gives the job up, in seconds since the epoch. 0 where that is not known."""
    started, seconds = environ.get("CI_JOB_STARTED_AT", ""), environ.get("CI_JOB_TIMEOUT", "")
    if not started or not seconds.isdecimal() or len(seconds) > 9 or not int(seconds):
        return 0
    from datetime import datetime

    try:
        start = datetime.fromisoformat(started.replace("Z", "+00:00"))  # Python 3.10 does not know the Z.
    except ValueError:
        return 0
    return start.timestamp() + int(seconds) if start.tzinfo else 0


def _public(url: str) -> str:
    """Without a user, a password or a query: ledgers become public artifacts."""
    scheme, separator, rest = url.partition("?")[0].partition("://")
    authority, slash, path = rest.partition("/")
    return scheme + separator + authority.rpartition("@")[2] + slash + path
