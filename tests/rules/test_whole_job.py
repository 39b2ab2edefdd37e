"""A job is over only when all of it is. The end of one of its shells does not say so."""

import contextlib
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import history
from tests.support.guards import guards, waiting_guard
from tests.support.runner import HOOK, GitHubJob, GitLabJob, JenkinsJob, SteppedJob
from tests.support.sandbox import RUN, alive, wait_until


@contextlib.contextmanager
def no_gap_for(waiting):
    """A runner takes milliseconds between two shells. On a busy machine a test may take much longer."""
    for guard in waiting:
        guard.suspend()
    yield
    for guard in waiting:
        guard.resume()


def waits_for(guard, pid):
    """Whether it comes to wait for that process, and does not exit first."""

    def is_waiting():
        with contextlib.suppress(OSError):
            return any(f"\nPid:\t{pid}\n" in path.read_text() for path in Path(f"/proc/{guard.pid}/fdinfo").iterdir())

    wait_until(lambda: is_waiting() or not alive(guard.pid))
    return alive(guard.pid)


def start_script_with_a_server(box):
    box.env |= {"JOBTRACK_AFTER_SCRIPT_WAIT": "0", "JOBTRACK_OUTPUT_DIR": None}
    job, server = GitLabJob(box, 1), box.workers()
    job.begin_step(HOOK, server.script("double_fork"))
    return job, server, waiting_guard(box)


def test_a_release_step_belongs_to_the_job_though_it_calls_the_hook_again(box):
    job, server, guard = start_script_with_a_server(box)
    with no_gap_for([guard]):
        job.end_step()
        job.begin_step(HOOK)
    assert waits_for(guard, job.pid)
    both = wait_until(lambda: len(found := guards(box)) == 2 and found)
    assert all(waits_for(one, job.pid) for one in both)

    with no_gap_for(both):
        job.end_step()
        job.begin_step(CI_JOB_STATUS="success")
    assert all(waits_for(one, job.pid) for one in both)
    assert server.left()

    job.end_step()
    wait_until(lambda: not guards(box))
    assert server.left() == set()
    assert [entry["job"] for entry in history.listed(box)] == [job.id]


def test_an_after_script_belongs_to_the_job_while_its_shell_is_still_logging_in(box):
    job, server, guard = start_script_with_a_server(box)
    with no_gap_for([guard]):
        job.end_step()
        job.begin_login()
        pauses = guard.num_ctx_switches().voluntary
    # It pauses between two looks for the after_script.
    wait_until(lambda: not alive(guard.pid) or guard.num_ctx_switches().voluntary > pauses + 30)
    assert server.left()

    job.begin_step(CI_JOB_STATUS="success")
    assert waits_for(guard, job.pid)
    assert server.left()
    job.end_step()
    wait_until(lambda: not server.left())


def in_a_container(box, number):
    """A GitHub job whose worker is out of sight."""
    job = SteppedJob(box, number)
    job.variables = GitHubJob(box, number).variables
    return job


def test_a_later_step_counts_also_where_no_process_spans_the_job(box):
    job, server = in_a_container(box, 1), box.workers()
    job.step("jobtrack record-pid $$", server.script("double_fork"))
    job.begin_step("true")
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert server.left()
    job.end_step()
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert server.left() == set()


@pytest.mark.parametrize("proof", ["its job has timed out", "another run has recorded that shell"])
def test_a_shell_that_shows_no_job_is_not_always_an_after_script(box, proof):
    dead, neighbour, worker = GitLabJob(box, 1), GitLabJob(box, 2), box.workers()
    dead.step("jobtrack record-pid $$", worker.script("double_fork"))
    if proof == "its job has timed out":
        box.rewrite_journals(lambda record: record.update(time=1000, times_out=2000))
        neighbour.begin_login()
    else:
        neighbour.begin_step("jobtrack record-pid $$", between_commands=True)
    assert box.jobtrack("sweep", "--include-recent").code == 0
    assert worker.left() == set()


def test_a_run_that_a_job_has_detached_over_ssh_outlives_the_shell_of_that_command(box, hosts):
    home = hosts.start("node1").home
    tests = shlex.join([*RUN, "sh", "-c", "touch up; until [ -e go ]; do sleep 0.05; done; echo passed >result"])
    detach = f"export CI_JOB_ID=1; nohup {tests} >log 2>&1 & until [ -e up ]; do sleep 0.05; done"
    assert box.run(["ssh", "node1", detach]).code == 0

    swept = box.run(["ssh", "node1", "jobtrack sweep --json --older-than=0"])
    assert [(run["state"], run["left"]) for run in swept.json["runs"]] == [("running", "still going")]
    (home / "go").touch()
    wait_until((home / "result").exists)


@pytest.mark.parametrize("system", [GitLabJob, JenkinsJob, in_a_container], ids=["GitLab", "Jenkins", "container"])
def test_a_sweep_gives_a_slow_runner_time_to_start_the_next_step(box, system):
    job, server = system(box, 1), box.workers()
    job.step("jobtrack record-pid $$", server.script("double_fork"))
    sweep = box.start(
        ["jobtrack", "sweep", "--older-than=0"], {"JOBTRACK_AFTER_SCRIPT_WAIT": "4"}, stdout=subprocess.DEVNULL
    )
    time.sleep(1)  # This is the runner's delay.
    job.begin_step(CI_JOB_STATUS="failed")
    assert sweep.wait() == 0
    assert server.left()
