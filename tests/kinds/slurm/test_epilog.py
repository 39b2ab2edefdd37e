"""`jobtrack epilog`, called by hand. The tests on three nodes run it from a real Epilog."""

import os

import pytest

from tests.support.runner import BuildkiteJob, GitHubJob, GitLabJob, JenkinsJob

# The epilog looks at all of this user's processes, so tests that run at the same time need different IDs.
LEADER, COMPONENT, OTHER = (100_000_000 + 3 * os.getpid() + offset for offset in range(3))
COMPONENTS = {"SLURM_JOB_ID_PACK_GROUP_0": LEADER, "SLURM_JOB_ID_PACK_GROUP_1": COMPONENT}


@pytest.mark.parametrize(("how", "worker"), [("api", "emptied_environment"), ("none", "double_fork")])
def test_a_components_id_takes_the_jobs_tasks_but_no_job_that_they_submitted(box, how, worker):
    task = box.start_run(worker, how=how, env=COMPONENTS | {"SLURM_JOB_ID": LEADER})
    submitted = box.start_run(worker, how=how, env=COMPONENTS | {"SLURM_JOB_ID": OTHER})
    task.kill_root()
    assert box.jobtrack("epilog", COMPONENT).code == 0
    assert task.left() == set()
    assert submitted.left() == {worker}


@pytest.mark.parametrize("system", [GitLabJob, GitHubJob, BuildkiteJob, JenkinsJob], ids=lambda system: system.name)
def test_it_ends_a_worker_that_has_the_variables_of_the_live_ci_job_that_submitted_it(box, system):
    of_slurm_job, of_ci_job = box.workers(), box.workers()
    in_slurm_job = f"SLURM_JOB_ID={OTHER} {of_slurm_job.script('double_fork')}"
    system(box, 1).begin_step(in_slurm_job, of_ci_job.script("double_fork"))
    assert box.jobtrack("epilog", OTHER).code == 0
    assert of_slurm_job.left() == set()
    assert of_ci_job.left() == {"double_fork"}
