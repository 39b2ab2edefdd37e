"""A job that a run was recorded in is cancelled only after that run's processes have had their turn."""

import pytest

from tests.support.sandbox import wait_until

TASK = """#!/bin/bash
jobtrack record-pid $$
leave() {
    trap '' TERM
    while [ "$(squeue -h -t PENDING)" ]; do sleep 0.02; done
    squeue -h -r -o "%K %T" > seen; exit
}
trap leave TERM
touch up; sleep 600 & wait
"""


@pytest.mark.parametrize("flags", [(), ("--no-wait",)], ids=["waiting", "no wait"])
def test_an_arrays_waiting_tasks_go_at_once_and_the_task_with_the_run_after_its_teardown(box, slurm, flags):
    box.write("task.sh", TASK).chmod(0o755)
    submitted = box.run(["sbatch", "--parsable", "--array=1-3%1", "--wrap", "./task.sh; sleep 600"])
    box.jobtrack("record-job", submitted.out)
    wait_until((box.path / "up").exists)

    result = box.reap("--all", "--grace", "30", *flags)

    assert result.code == 0, result
    assert (box.path / "seen").read_text() == "1 RUNNING\n"
    assert set(slurm.queue().values()) <= {"COMPLETING"}
