"""The hooks for GitHub and Buildkite. One process spans the job, and each hook and step is a child of it."""

import os
import shutil

import pytest

from tests.support import history
from tests.support.guards import guards
from tests.support.sandbox import CHECKOUT, JENKINS, wait_until

RECIPES = CHECKOUT / "docs/recipes"
# As the runner does, it hands what a hook has written to the steps. They need not keep it.
GITHUB_JOB = f"""
export GITHUB_RUN_ID=$$ GITHUB_REPOSITORY=a/b GITHUB_REF_NAME=main GITHUB_ENV=$PWD/env GITHUB_PATH=$PWD/path
bash -e {RECIPES}/github-job-started.sh
(export $(cat env); while read -r folder; do PATH=$folder:$PATH; done <path; bash -e step.sh)
bash -e {RECIPES}/github-job-completed.sh
echo; read _
"""
# The agent keeps the variables that a hook has exported.
BUILDKITE_JOB = f"""
export BUILDKITE_JOB_ID=$$ BUILDKITE_PIPELINE_SLUG=a/b BUILDKITE_BRANCH=main
eval "$(bash -ec '. {RECIPES}/buildkite-agent-environment.sh; export -p')"
bash -e step.sh
env $ENDING bash -e {RECIPES}/buildkite-agent-pre-exit.sh
echo; read _
"""


def start_job(box, name, script, env):
    """Returns once its last hook is over, while its process still lives."""
    workers = box.workers()
    submit = "sbatch --hold --wrap true"
    box.write("step.sh", f"exec >/dev/null 2>&1; {submit}; env -i {workers.script('double_fork')}")
    (program := box.path / name).symlink_to(shutil.which("bash"))
    box.env["CI_JOB_ID"] = None
    job = box.start([program, "-ec", script, "bootstrap"], env, stdin=-1, stdout=-1, stderr=-2)
    assert job.stdout.readline() == b"\n"
    return job, workers


@pytest.mark.parametrize("observe", [False, True], ids=["ending", "observing"])
def test_on_github_the_last_hook_reaps_before_the_runner_kills_the_orphans(box, slurm, observe):
    job, workers = start_job(box, "Runner.Worker", GITHUB_JOB, {"JOBTRACK_OBSERVE": int(observe)})
    assert bool(workers.left()) == observe
    assert len(slurm.queue()) == observe
    job.communicate(b"\n")
    assert job.returncode == 0
    wait_until(lambda: not guards(box))
    assert [entry["branch"] for entry in history.listed(box)] == ["main"]
    counts = history.ranked(box, "project")["a/b"]
    assert (counts["runs"], counts["leaks"], counts["unclear"]) == (1, 0, 2)


@pytest.mark.parametrize(
    ("variables", "ending"),
    [
        ("BUILDKITE_COMMAND_EXIT_STATUS=1", "exited"),
        ("BUILDKITE_JOB_CANCELLED=true BUILDKITE_JOB_TIMED_OUT=true", "timed_out"),
    ],
    ids=["fails", "times out"],
)
def test_on_buildkite_the_guard_reaps_after_the_projects_own_hooks(box, slurm, variables, ending):
    job, workers = start_job(box, "buildkite-agent", BUILDKITE_JOB, {"ENDING": variables})
    assert workers.left()
    job.communicate(b"\n")
    (entry,) = history.awaited(box)
    assert entry["ending"] == ending
    assert workers.left() == set()
    assert slurm.queue() == {}


@pytest.mark.parametrize("job", [JENKINS, {"GITHUB_RUN_ID": os.getpid()}], ids=["Jenkins", "no Runner.Worker"])
def test_where_no_process_spans_the_job_it_only_says_so_in_its_log(box, job):
    result = box.run(["bash", "-eu", RECIPES / "github-job-started.sh"], job)
    assert (result.code, result.out, result.err) == (0, "", "")
    assert box.journals() == []
    assert "cannot record the job" in (box.state / "hook.log").read_text()


@pytest.mark.parametrize("recipe", sorted(path.name for path in RECIPES.glob("*-*-*.sh")))
def test_a_hook_passes_where_there_is_no_jobtrack(box, recipe):
    assert box.run([shutil.which("bash"), "-eu", RECIPES / recipe], {"PATH": box.folder()}).code == 0
