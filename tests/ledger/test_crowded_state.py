"""Among the journals of a whole fleet, a job's reap still finds its own runs and still heeds the others' claims."""

import json
import os

import pytest

from tests.support.runner import HOOK
from tests.support.sandbox import JOB_SHELL, gitlab

OWN, OTHER = gitlab(1), gitlab(2, JOBTRACK_OUTPUT_DIR=None)
CROWD = 201
SUBMIT = "sbatch --hold --parsable --output=/dev/null --wrap true"


@pytest.fixture(autouse=True)
def crowd(box):
    for number in range(1000, 1000 + CROWD):
        job = {"provider": "GitLab", "server": "gitlab.example", "job": str(number)}
        opened = {
            "v": 1,
            "type": "run",
            "time": 1.0,
            "place": {"host": "gpu07"},
            "root": {"pid": 5, "start": 6},
            "ci": job,
        }
        line = json.dumps(opened, separators=(",", ":")) + "\n"
        box.write(f"state/runs/{number:010x}00000.gpu07.{os.geteuid()}.jsonl", line)


def test_the_jobs_runs_are_taken_with_those_nested_in_them(box):
    box.env["JOBTRACK_OUTPUT_DIR"] = None
    inner = box.workers()
    script = f"CI_JOB_ID= {' '.join(inner.root_command('api', 'double_fork'))} &"
    own, other = (
        box.start_run("double_fork", env=OWN | {"ROOT_SCRIPT": script}),
        box.start_run("double_fork", env=OTHER),
    )
    inner.ready("double_fork")
    result = box.reap(env=OWN)
    assert result.code == 0
    assert own.left() == inner.left() == set()
    assert other.left()
    assert len(box.journals()) == CROWD + 1


def test_another_jobs_capture_and_spare_still_win(box, slurm):
    live = box.start(["jobtrack", "run", "--", "sh", "-c", f"{SUBMIT}; exec sleep 600"], OTHER, stdout=-1)
    captured, spared, own = live.stdout.readline().decode().strip(), slurm.submit("--hold"), slurm.submit("--hold")
    box.jobtrack("record-job", captured, spared, own, env=OWN)
    box.jobtrack("spare", "--job", spared, env=gitlab(3, JOBTRACK_OUTPUT_DIR=None))
    assert box.reap(env=OWN).outcomes("job") == {captured: "not_ours", str(spared): "spared", str(own): "ended"}


def test_a_path_that_another_live_job_has_recorded_still_stays(box):
    shared = box.folder()
    box.jobtrack("record-path", shared, env=OWN)
    box.start_run(env=OTHER | {"ROOT_SCRIPT": f"jobtrack record-path {shared}"})
    assert box.reap(env=OWN).outcomes("path") == {str(shared): "spared"}


def test_the_hooks_sweep_takes_this_hosts_runs_and_those_that_have_timed_out_elsewhere(box, slurm):
    box.start_run(env=OTHER | {"ROOT_SCRIPT": f"{SUBMIT} | jobtrack record-job -"})

    def move(record):
        if record["type"] == "run" and record["ci"]["job"] == "2":
            record["place"]["host"] = "runner7"
            record.update(time=record["time"] - 7200, times_out=record["time"] - 3600)

    box.rewrite_journals(move)
    local = box.start_run("double_fork", env=gitlab(f"3{os.getpid()}"), via=JOB_SHELL)
    local.kill_root()
    box.shell(f"{HOOK}; :", env=OWN)
    assert local.left() == set()
    assert slurm.queue() == {}
