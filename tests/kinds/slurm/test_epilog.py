"""`jobtrack epilog` with the ID of a component. The tests on three nodes run it from a real Epilog."""

import os

import pytest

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
