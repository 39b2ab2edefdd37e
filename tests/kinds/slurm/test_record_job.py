"""`record-job -` with what srun and salloc really print."""

import pytest

from jobtrack.base.errors import WrongCall
from jobtrack.kinds.slurm import ids
from tests.support.sandbox import gitlab, wait_until


@pytest.mark.parametrize("command", ["srun --hold true", "salloc --hold true", "salloc sleep 600"])
def test_the_job_that_srun_or_salloc_names_is_recorded_while_the_command_runs(box, slurm, command):
    box.start(["bash", "-c", f"{command} 2>&1 | jobtrack record-job - > log"], gitlab(1))
    (record,) = wait_until(lambda: box.records("job"))
    assert list(slurm.queue()) == [record["id"]]
    assert box.reap(env=gitlab(1)).outcomes("job") == {record["id"]: "ended"}


def test_the_numbers_that_a_task_prints_are_no_jobs(box, slurm):
    result = box.shell("salloc echo 77 2>&1 | jobtrack record-job -")
    (record,) = box.records("job")
    assert "\n77\n" in result.out
    assert f"Granted job allocation {record['id']}\n" in result.out


def test_an_srun_that_names_no_job_neither_fails_the_pipeline_nor_has_its_numbers_recorded(box, slurm):
    task = "sh -c 'echo 77; until [ -s log ]; do sleep 0.05; done'"
    result = box.run(["bash", "-c", f"set -o pipefail; srun --quiet {task} 2>&1 | jobtrack record-job - >log"])
    assert result.code == 0, result
    assert "no job was recorded" in result.err
    assert (box.path / "log").read_text() == "77\n"
    assert box.records("job") == []


@pytest.mark.parametrize(
    "line",
    [
        "srun: Job 12 step creation temporarily disabled, retrying (Requested nodes are busy)",
        "srun: Step created for job 12",
        "srun: jobid 12: nodes(1):`gpu07', cpu counts: 2(x1)",
        "srun: error: Unable to confirm allocation for job 12: Invalid job id specified",
        "salloc: Relinquishing job allocation 12",
    ],
)
def test_a_line_that_may_name_the_allocation_around_the_command_gives_no_job(line):
    with pytest.raises(WrongCall):
        ids.Output().new_jobs_in(line)


def test_a_job_that_is_named_twice_is_recorded_once(box):
    log = b"srun: job 12 queued and waiting for resources\r\nsrun: job 12 has been allocated resources\r\n"
    assert box.jobtrack("record-job", "-", stdin=log).out == log.decode()
    assert (box.output / "jobs.txt").read_text() == "12\n"


def test_the_end_of_a_very_long_line_is_no_job(box):
    assert box.jobtrack("record-job", "-", stdin=b"x" * ids.LONGEST_LINE + b"12\n").code == 2
