"""The guard that recording starts by default in a CI job. It reaps only after an interruption, and last."""

import os
import signal
import sys
from datetime import datetime, timezone

import psutil
import pytest

from tests.support.guards import guards, wait_until_a_guard_waits_for
from tests.support.runner import HOOK, BuildkiteJob, GitHubJob, HookedJob, JenkinsJob
from tests.support.sandbox import NOBODY, wait_until
from tests.support.slurm import HELD

TESTS = """
import subprocess, time

def test_passes():
    subprocess.run({script!r}, shell=True, check=True)

def test_hangs():
    test_passes()
    time.sleep(600)
"""
CONFTEST = "from jobtrack import JobTracker; JobTracker.record_pid({})"
# The conftest, and pytest's flags.
SET_UPS = {
    "api": (CONFTEST.format(""), ""),
    "command": ("import os; os.system('jobtrack record-pid')", ""),
    "plugin": ("", "-p jobtrack --jobtrack"),
}
WITHOUT_GUARD = {
    "api": (CONFTEST.format("guard=False"), ""),
    "command": ("import os; os.system('jobtrack record-pid --no-guard')", ""),
    "plugin": ("", "-p jobtrack --jobtrack --jobtrack-no-guard"),
}


@pytest.fixture
def workers(box):
    box.env["JOBTRACK_STATE_DIR"] = box.folder("state")
    return box.workers()


def pytest_in(checkout, workers, test, set_up=SET_UPS["api"], first="true"):
    """The line that runs one test, which leaves a detached worker."""
    conftest, flags = set_up
    (checkout / "conftest.py").write_text(conftest)
    (checkout / "test_it.py").write_text(TESTS.format(script=f"{first}; {workers.script('double_fork')}"))
    return f"pytest -p no:cacheprovider {flags} -k {test}"


def plain_job(box, number=1, **how):
    """It has no template, and its runner no hook."""
    return HookedJob(box, number, hook="true", **how)


def hanging(job, workers, *args, **more):
    job.start(pytest_in(job.checkout, workers, "hangs", *args, **more))
    workers.ready("double_fork")
    return job


def history_of(box, **how):
    return [(entry["by"], entry["ending"]) for entry in box.jobtrack("history", "--json", **how).json["entries"]]


def timing_out_in(seconds):
    started = datetime.fromtimestamp(datetime.now().timestamp() - 100, timezone.utc)
    return {"CI_JOB_STARTED_AT": started.isoformat(), "CI_JOB_TIMEOUT": str(100 + seconds)}


@pytest.mark.parametrize(("set_up", "grace"), [("api", 20), ("command", 0), ("plugin", 20)])
def test_after_a_timeout_it_ends_the_workers_and_the_jobs_and_leaves_a_neighbours(box, slurm, workers, set_up, grace):
    submit = f"sbatch {HELD} | jobtrack record-job -"
    hanging(plain_job(box, 2), neighbours := box.workers(), first=submit)
    theirs = slurm.queue()
    job = hanging(plain_job(box, trapping=set_up == "plugin"), workers, SET_UPS[set_up], first=submit)

    job.cancel(grace)

    wait_until(lambda: len(guards(box)) == 1)
    assert workers.left() == set()
    assert slurm.queue() == theirs
    assert neighbours.left() == {"double_fork"}
    assert history_of(box) == [("guard", "cancelled")]


@pytest.mark.parametrize("last_line", ["true", "false", "kill -KILL $BASHPID"])
def test_a_job_that_ends_by_itself_keeps_what_it_has_left_and_no_process_of_jobtracks(box, workers, last_line):
    job = plain_job(box)
    job.start(pytest_in(job.checkout, workers, "passes"), last_line)
    assert job.wait()
    wait_until(lambda: [process.pid for process in box.processes()] == [workers.pid("double_fork")])
    assert history_of(box) == []


@pytest.mark.parametrize(("then", "by"), [("jobtrack reap", "reap"), ("false", "guard")])
def test_after_script_comes_first(box, workers, then, by):
    job = hanging(plain_job(box, JOBTRACK_AFTER_SCRIPT_WAIT="30"), workers)
    job.cancel()
    job.start_after_script("timedout", "sh -c 'until [ -e go ]; do sleep 0.01; done'", then)
    wait_until_a_guard_waits_for(box, job.shell.pid)
    assert workers.left()

    (job.checkout / "go").touch()

    assert job.wait()
    wait_until(lambda: not box.processes())
    assert history_of(box) == [(by, "timed_out")]


def test_a_script_that_signals_its_own_group_and_is_said_to_have_ended_is_not_interrupted(box, workers):
    job = plain_job(box, JOBTRACK_AFTER_SCRIPT_WAIT="30")
    job.start(pytest_in(job.checkout, workers, "passes"), "kill 0")
    assert job.wait()
    job.start_after_script("failed", "sh -c 'until [ -e go ]; do sleep 0.01; done'")
    wait_until_a_guard_waits_for(box, job.shell.pid)
    (job.checkout / "go").touch()
    wait_until(lambda: not guards(box))
    assert workers.left()


def test_a_job_that_waits_for_its_log_and_then_ends_is_not_interrupted(box, workers):
    job = plain_job(box, **timing_out_in(3600))
    job.start(pytest_in(job.checkout, workers, "passes -s"))
    job.shell.wait()
    wait_until_a_guard_waits_for(box, workers.pid("double_fork"))

    os.kill(workers.pid("double_fork"), signal.SIGKILL)

    assert job.wait()
    wait_until(lambda: not box.processes())
    assert history_of(box) == []


def test_a_job_that_hangs_on_its_log_is_reaped_when_it_times_out(box, workers):
    job = plain_job(box, **timing_out_in(3))
    job.start(pytest_in(job.checkout, workers, "passes -s"))

    assert job.wait()

    wait_until(lambda: not box.processes())
    assert history_of(box) == [("guard", "timed_out")]


@pytest.mark.root
@pytest.mark.parametrize("trapping", [False, True])
def test_under_su_a_timeout_signals_nothing_and_is_noticed(box, workers, trapping):
    job = hanging(plain_job(box, su=True, trapping=trapping, **timing_out_in(3)), workers)
    assert job.cancel()
    wait_until(lambda: not box.processes())
    assert history_of(box, user=NOBODY) == [("guard", "timed_out")]


def test_the_runs_of_one_script_share_a_guard_which_takes_them_all(box, workers):
    job, earlier = plain_job(box), box.workers()
    first = pytest_in(box.folder("builds-1/first"), earlier, "passes")
    job.start(f"(cd first && {first})", pytest_in(job.checkout, workers, "hangs test_it.py"))
    workers.ready("double_fork")
    wait_until(lambda: len(guards(box)) == 1)
    job.cancel()
    wait_until(lambda: not box.processes())


def test_it_needs_no_journal(box, workers):
    box.env["JOBTRACK_STATE_DIR"] = "/proc/nowhere"
    hanging(plain_job(box), workers).cancel()
    wait_until(lambda: not box.processes())


def test_the_tests_get_no_child(box, workers):
    job = plain_job(box)
    job.start(f"{sys.executable} -c '{CONFTEST.format('')}; import os; os.wait()' 2>&1 || true")
    assert job.wait()
    assert b"ChildProcessError" in job.log


@pytest.mark.parametrize("system", [GitHubJob, BuildkiteJob], ids=lambda system: system.name)
@pytest.mark.parametrize("is_cancelled", [True, False])
def test_where_only_a_steps_shell_is_signalled_it_waits_for_the_whole_job(box, workers, system, is_cancelled):
    job = system(box, 1)
    line = pytest_in(job.checkout, workers, "hangs")
    if is_cancelled:
        job.launch(f"cd {job.checkout}; {line} >/dev/null; exit\n")
        workers.ready("double_fork")
        (step,) = psutil.Process(job.pid).children()
        step.terminate()
        wait_until_a_guard_waits_for(box, job.pid)
    else:
        job.step(f"{line} &", f"until [ -e {workers.folder}/double_fork.ready ]; do sleep 0.01; done")
    assert workers.left()
    job.end()
    wait_until(lambda: not guards(box))
    assert bool(workers.left()) != is_cancelled


@pytest.mark.parametrize("set_up", [*WITHOUT_GUARD, "variable"])
def test_it_can_be_turned_off(box, workers, set_up):
    job = plain_job(box, **{"JOBTRACK_GUARD": "0"} if set_up == "variable" else {})
    hanging(job, workers, WITHOUT_GUARD.get(set_up, SET_UPS["api"]))
    assert guards(box) == []


def test_none_is_started_outside_ci_or_where_nothing_shows_the_jobs_end(box):
    box.start_run("double_fork")
    JenkinsJob(box, 1).begin_step("jobtrack record-pid $$")
    assert guards(box) == []


@pytest.mark.parametrize(
    ("hook", "before", "count"), [("true", "jobtrack run --", 1), (HOOK, "", 1), (f"JOBTRACK_OBSERVE=1 {HOOK}", "", 2)]
)
def test_a_run_that_has_a_guard_around_it_needs_no_other(box, workers, hook, before, count):
    job = HookedJob(box, 1, hook=hook.replace("JOBTRACK_OBSERVE=1", "export JOBTRACK_OBSERVE=1;"))
    job.start(f"{before} {pytest_in(job.checkout, workers, 'hangs')}")
    workers.ready("double_fork")
    assert len(guards(box)) == count
