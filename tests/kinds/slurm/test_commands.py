"""What is particular to calling Slurm's commands."""

import os
import shutil

import pytest

from tests.support.sandbox import WITHOUT_SLURM, wait_until


def test_jobs_are_cancelled_in_bulk_and_in_one_request_where_slurm_can(box, slurm, wrapped):
    jobs = [slurm.submit("--hold") for _ in range(100)]
    wrapped("scancel", f'echo "$@" >> {box.path}/calls; exec $real "$@"')
    box.jobtrack("record-job", *jobs)
    assert box.reap().code == 0
    assert slurm.queue() == {}
    (call,) = [line.split() for line in (box.path / "calls").read_text().splitlines() if line != "--version"]
    assert call[-100:] == jobs[::-1]
    assert ("--ctld" in call) == (slurm.version >= (24, 5))


def test_a_failed_call_is_tried_again(box, slurm, wrapped):
    box.jobtrack("record-job", slurm.submit("--hold"))
    for name in ("squeue", "scancel"):
        wrapped(name, f'echo >> {box.path}/{name}; [ $(wc -l < {box.path}/{name}) -gt 2 ] || exit 1; exec $real "$@"')
    assert box.reap().code == 0
    assert slurm.queue() == {}


@pytest.fixture
def during_the_grace(box):
    """Records a process that lasts the whole grace. Returns a shell condition that holds for as long as it lives."""
    stubborn = box.start_run_with_trap("")
    return f"grep -q '^State:.[^ZX]' /proc/{stubborn.pid}/status"


def test_a_failed_cancel_keeps_its_other_tries_for_after_the_grace(box, slurm, wrapped, during_the_grace):
    box.jobtrack("record-job", slurm.submit("--hold"))
    wrapped("scancel", f'{during_the_grace} && exit 1; exec $real "$@"')

    result = box.reap("--grace", "2")

    assert result.code == 0, result
    assert slurm.queue() == {}


def test_a_job_that_is_leaving_is_not_polled_during_the_grace(box, slurm, wrapped, during_the_grace):
    submitted = box.run(["sbatch", "--parsable", "--wrap", "trap '' TERM; touch started; sleep 600"])
    box.jobtrack("record-job", submitted.out)
    wait_until((box.path / "started").exists)
    wrapped("squeue", f'{during_the_grace} && echo >> {box.path}/calls; exec $real "$@"')

    result = box.reap("--grace", "2")

    assert result.code == 0, result
    assert len((box.path / "calls").read_text().splitlines()) <= 4


@pytest.mark.parametrize("flags", [(), ("--no-wait",)], ids=["waiting", "no wait"])
def test_a_scancel_that_hangs_until_the_deadline_gives_3_and_the_cause(box, slurm, wrapped, flags):
    box.jobtrack("record-job", job := slurm.submit("--hold"))
    wrapped("scancel", '[ "$1" = --version ] && exec $real "$@"; exec sleep 600')

    result = box.reap("--deadline", "3", *flags)

    assert result.code == 3
    assert result.item(job)["detail"] == "cannot cancel it: scancel did not answer in time"


def test_a_scancel_that_keeps_failing_gives_3_and_the_record_is_kept(box, slurm, wrapped):
    box.jobtrack("record-job", job := slurm.submit("--hold"))
    wrapped("scancel", "echo 'scancel: error: Unable to contact slurm controller' >&2; exit 8")
    result = box.reap()
    assert result.code == 3
    assert len(box.journals()) == 1
    assert "Unable to contact" in result.item(job)["detail"]
    shutil.rmtree(box.path / "bin")
    assert box.reap().code == 0
    assert slurm.queue() == {}


def test_an_exit_code_of_0_from_scancel_proves_nothing(box, slurm, wrapped):
    box.jobtrack("record-job", job := slurm.submit("--hold"))
    wrapped("scancel", "exit 0")
    result = box.reap("--deadline", "2")
    assert result.code == 1
    assert result.item(job)["detail"] == "still PENDING"


def test_output_that_is_not_squeues_is_not_an_empty_queue(box, slurm, wrapped):
    box.jobtrack("record-job", "12")
    wrapped("squeue", "echo 'please use the portal'")
    assert box.reap(env={"JOBTRACK_SLURM_TRIES": "1"}).outcomes("job") == {"12": "unknown"}


def test_with_no_job_to_look_for_slurm_is_not_called(box, slurm, wrapped):
    box.start_run("double_fork")
    for name in ("squeue", "scancel", "scontrol"):
        wrapped(name, f"touch {box.path}/called")
    assert box.reap().code == 0
    assert not (box.path / "called").exists()


def test_without_slurm_jobs_are_unknown_and_processes_still_end(box):
    run = box.start_run("double_fork", env={"ROOT_SCRIPT": "jobtrack record-job 12"})
    result = box.reap(env=WITHOUT_SLURM)
    assert result.code == 3
    assert run.left() == set()
    assert result.item(12, "job")["detail"] == "squeue and scancel are not on PATH"


def test_a_job_is_spared_on_the_cluster_that_it_was_recorded_on(box):
    for words in (("record-job", "15"), ("spare", "--job", "15")):
        box.jobtrack(*words, env={"SBATCH_CLUSTERS": "far"})
    assert box.records("job")[0]["cluster"] == "far"
    assert box.records("spared")[0]["job"] == "15;far"


@pytest.mark.root
def test_a_user_that_squeue_cannot_look_up_is_not_a_user_with_no_jobs(box, slurm):
    """The job's owner is known to the controller, and missing from the reaper's /etc/passwd."""
    daemon = 1
    job = slurm.submit("--hold", user=daemon)
    os.chown(box.write("out/jobs.txt", f"{job}\n"), daemon, daemon)
    box.write("passwd", "root:x:0:0::/root:/bin/sh\n")
    without_the_user = ["unshare", "--mount", "sh", "-ec", 'mount --bind passwd /etc/passwd; exec "$@"', "sh"]
    listed = box.run([*without_the_user, "squeue", "--noheader", f"--user={daemon}"]).out

    result = box.reap(via=without_the_user, env={"JOBTRACK_SLURM_TRIES": "1", "JOBTRACK_SLURM_BACKEND": "cli"})

    # 22.05 lists nothing and exits 0. Later releases take the number without looking it up.
    assert result.outcomes("job") == {job: "ended" if listed else "unknown"}
    assert list(slurm.queue()) == ([] if listed else [job])
