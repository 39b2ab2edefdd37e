"""An ID in a command's output may be any number, so it takes no job that is older than the run."""

import time

import pytest

from tests.support.sandbox import gitlab, wait_until
from tests.support.slurm import HELD


def in_python(argument):
    return f"python -c 'import subprocess; from jobtrack import JobTracker; JobTracker.record_job({argument})'"


@pytest.fixture
def older(box, slurm):
    """Gives the IDs of new jobs once they are older than any run that follows."""
    box.env["JOBTRACK_CLOCK_SKEW"] = "0"

    def submit(count=1):
        jobs = [slurm.submit("--hold") for _ in range(count)]
        let_time_pass()
        return jobs

    return submit


def let_time_pass():
    time.sleep(3.1)  # Slurm keeps whole seconds, and two more are allowed for.


@pytest.mark.parametrize("env", [gitlab(1), {}], ids=["in a CI job", "by hand"])
def test_an_older_job_is_unknown_if_its_id_was_read_and_cancelled_if_it_was_typed(box, slurm, older, env):
    read = [
        "echo JOB | jobtrack record-job -",
        "jobtrack record-job 'Submitted batch job JOB'",
        "jobtrack record-job $'9999999\\nJOB'",
        in_python('subprocess.check_output(["echo", "JOB"], text=True)'),
        in_python('subprocess.check_output(["echo", "JOB"]).strip()'),
    ]
    typed = [
        "jobtrack record-job JOB",
        "echo JOB | jobtrack record-job -; jobtrack record-job JOB",
        in_python("JOB"),
        in_python('"JOB"'),
    ]
    ways = dict(zip(older(len(read + typed)), read + typed, strict=True))
    box.shell("\n".join(way.replace("JOB", job) for job, way in ways.items()), env=env)

    result = box.reap(env=env)

    expected = {job: "unknown" if way in read else "ended" for job, way in ways.items()}
    assert result.outcomes("job") == expected | {"9999999": "gone"}
    assert result.code == 3
    assert len(slurm.queue()) == len(read)


def test_an_older_job_whose_id_a_mock_has_printed_stays_when_that_output_is_recorded(box, slurm, older, wrapped):
    (job,) = older()
    wrapped("sbatch", f"echo Submitted batch job {job}")
    box.jobtrack("run", "--", "bash", "-c", "sbatch job.sh | jobtrack record-job -")
    assert list(slurm.queue()) == [job]


def test_an_older_arrays_requeued_task_is_as_old_as_the_others(box, slurm):
    job = slurm.submit("--array=1-2%1", "--requeue")
    wait_until(lambda: "RUNNING" in slurm.queue().values())
    let_time_pass()
    box.shell(f"echo {job} | jobtrack record-job -")
    slurm.call("scontrol", "requeuehold", f"{job}_1")
    before = slurm.queue()
    assert box.reap(env={"JOBTRACK_CLOCK_SKEW": "0"}).outcomes("job") == {job: "unknown"}
    assert len(slurm.queue()) == len(before)


LATER = f"sbatch {HELD} >ids; sleep 3.1"


@pytest.mark.parametrize(
    ("script", "env"),
    [
        (f"({LATER}; cat ids) | jobtrack record-job -", {}),
        (in_python('subprocess.check_output(["sh", "submit.sh"])'), {}),
        (f"jobtrack record-pid $$; {LATER}; jobtrack record-job - <ids", {}),
        (f"{LATER}; jobtrack record-job - <ids", gitlab(1)),
    ],
    ids=["a slow pipeline", "a slow call in Python", "later in a run", "later in a CI job"],
)
def test_a_job_of_the_runs_time_is_cancelled_however_late_its_id_is_read(box, slurm, script, env):
    box.env["JOBTRACK_CLOCK_SKEW"] = "0"
    box.write("submit.sh", f"{LATER}; cat ids")
    box.shell(f"{script}; true", env=env)
    assert list(box.reap(env=env).outcomes("job").values()) == ["ended"]
