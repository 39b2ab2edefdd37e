"""Jenkins."""

from functools import partial

from jobtrack.ci.system import Environ, System, joined, public_url, says_do_not_kill
from jobtrack.results import CiJob


def _job_of(environ: Environ) -> CiJob | None:
    get = partial(joined, environ)
    if not (get("BUILD_TAG") and get("JENKINS_URL", "JENKINS_HOME", "JENKINS_NODE_COOKIE")):
        return None
    # Parallel branches of one build share the tag, but not an executor. A later stage may get another executor.
    job = get("BUILD_TAG", "NODE_NAME", "EXECUTOR_NUMBER")
    return CiJob(SYSTEM.name, public_url(get("JENKINS_URL")), job, get("JOB_NAME"), public_url(get("BUILD_URL")))


SYSTEM: System = System(
    "Jenkins",
    _job_of,
    checkout="WORKSPACE",
    job_name="STAGE_NAME",
    branch=("BRANCH_NAME", "GIT_BRANCH"),
    agents=("agent.jar", "remoting.jar", "slave.jar", "swarm-client.jar", "jenkins.war"),
    stage="STAGE_NAME",
    # The `post` section of a whole pipeline.
    last_stage="Declarative: Post Actions",
    build_of=lambda job: job.partition("/")[0],
    # That shell outlives its step by some seconds.
    is_step_wrapper=lambda environ: environ.get("JENKINS_SERVER_COOKIE") == "please-do-not-kill-me",
    is_service=lambda environ: any(says_do_not_kill(environ.get(name, "")) for name in SYSTEM.opt_outs),
    cookies=("JENKINS_NODE_COOKIE", "JENKINS_SERVER_COOKIE", "HUDSON_COOKIE", "HUDSON_SERVER_COOKIE", "BUILD_ID"),
    opt_outs=("JENKINS_NODE_COOKIE", "BUILD_ID"),
    # A Makefile or a test may set it for reasons of its own.
    shared_opt_outs=("BUILD_ID",),
)
