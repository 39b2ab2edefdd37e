"""The guard."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.guards import guards, waiting_guard
from tests.support.sandbox import CHECKOUT, HARD_WORKERS, gitlab, wait_until


def waits_for(waiter, pid):
    """Whether the waiter has a pidfd of that process."""
    with contextlib.suppress(OSError):
        return any(f"\nPid:\t{pid}\n" in path.read_text() for path in Path(f"/proc/{waiter}/fdinfo").iterdir())


@pytest.mark.parametrize("how", ["api-guard", "command-guard"])
def test_it_reaps_after_a_sigkill_to_the_whole_group_and_ends_with_its_run(box, how):
    neighbour, run = box.start_run("double_fork"), box.start_run(*HARD_WORKERS, how=how)
    os.killpg(run.process.pid, signal.SIGKILL)
    wait_until(lambda: not run.left() and not guards(box))
    assert run.left() == set()
    assert neighbour.left() == {"double_fork"}


@pytest.mark.parametrize("with_output", [True, False])
def test_its_report_is_shown_by_status_and_once_by_reap(box, with_output):
    env = gitlab(1) | ({} if with_output else {"JOBTRACK_OUTPUT_DIR": None})
    run = box.start_run("retitled", how="api-guard", env=env)
    run.kill_root()
    wait_until(lambda: not box.processes())
    for command in ("status", "reap"):
        result = box.jobtrack(command, env=env)
        assert result.code == 0
        assert "reaped by its guard" in result.out
        assert f"pid {run.pid('retitled')}" in result.out
    assert "guard" not in box.jobtrack("reap", env=env).out
    assert box.journals() == []


def test_it_holds_no_pipe_no_directory_and_no_mark_and_there_is_only_one(box):
    script = "jobtrack record-pid --guard $PPID; jobtrack record-pid --guard $PPID"
    box.start_run(how="api-guard", env={"ROOT_SCRIPT": script}, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    wait_until(lambda: len(guards(box)) == 1)
    guard = waiting_guard(box)
    assert not any("pipe" in os.readlink(f"/proc/{guard.pid}/fd/{fd}") for fd in os.listdir(f"/proc/{guard.pid}/fd"))
    assert guard.cwd() == "/"
    assert str(guard.pid) not in box.reap().outcomes("process")
    wait_until(lambda: not box.processes())


def test_it_survives_the_deletion_of_the_checkout_and_its_environment(box, slurm):
    checkout = box.path / "checkout"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout / "venv"], check=True)
    shutil.copytree(CHECKOUT / "jobtrack", next(checkout.glob("venv/lib/*/site-packages")) / "jobtrack")
    job, workers = slurm.submit("--hold"), box.workers()
    env = {"JOBTRACK_OUTPUT_DIR": checkout / "out", "ROOT_SCRIPT": f"jobtrack record-job {job}"}
    workers.process = box.start(
        [checkout / "venv/bin/python", *workers.root_command("api-guard", "double_fork")[1:]], env
    )
    workers.ready("root"), workers.ready("double_fork"), waiting_guard(box)

    shutil.rmtree(checkout)
    workers.kill_root()

    wait_until(lambda: not box.processes())
    assert slurm.queue() == {}
    assert not checkout.exists()


def test_a_reap_that_comes_while_it_is_at_work_still_reports_the_leak(box):
    run = box.start_run("double_fork", "ignores_sigterm", how="api-guard", env={"JOBTRACK_GRACE": "2"})
    waiting_guard(box)
    run.kill_root()
    wait_until(lambda: run.left() == {"ignores_sigterm"})
    result = box.reap("--grace", "30", "--fail-on-leak")
    assert result.code == 1
    assert [earlier["by"] for earlier in result.json["earlier"]] == ["guard"]


def test_it_reaps_from_the_output_directory_after_its_package_was_deleted(box, slurm):
    shutil.copytree(CHECKOUT / "jobtrack", box.path / "lib/jobtrack")
    script = f"jobtrack record-job {slurm.submit('--hold')}; echo {slurm.submit('--hold')} >> out/jobs.txt"
    run = box.start_run("double_fork", how="api-guard", env={"PYTHONPATH": box.path / "lib", "ROOT_SCRIPT": script})
    waiting_guard(box)

    shutil.rmtree(box.path / "lib")
    run.kill_root()

    wait_until(lambda: not guards(box))
    assert run.left() == set()
    assert len(slurm.queue()) == 1, "the recorded job is gone, and a bare line is not the guard's"


def test_a_job_that_is_recorded_while_a_reap_waits_for_it_is_cancelled(box, slurm):
    run = box.start_run("double_fork", how="api-guard")
    run_id, guard = box.journals()[0].name[:15], waiting_guard(box)
    guard.suspend()
    reaper = box.start(["jobtrack", "reap"])
    wait_until(lambda: waits_for(reaper.pid, guard.pid))

    box.jobtrack("record-job", slurm.submit("--hold"), env={"JOBTRACK_RUN": run_id})
    guard.kill()

    assert reaper.wait() == 0
    assert run.left() == set()
    assert slurm.queue() == {}
