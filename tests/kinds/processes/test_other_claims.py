"""Weak evidence loses to another live run's mark."""

import shutil

import psutil
import pytest

from tests.support.sandbox import JOB_SHELL, RUN, alive, gitlab, wait_until


def elsewhere(box, job=None, *, same_state=True):
    folders = {"JOBTRACK_OUTPUT_DIR": box.folder()} | ({} if same_state else {"JOBTRACK_STATE_DIR": box.folder()})
    return (gitlab(job) if job else {}) | folders


@pytest.mark.parametrize("job", [None, 2], ids=["by hand", "another job's"])
@pytest.mark.parametrize(("same_state", "outcome"), [(True, "not_ours"), (False, "unknown")])
def test_a_restored_pytest_pid_ends_no_live_run(box, job, same_state, outcome):
    neighbour = box.start_run("plain_child", env=elsewhere(box, job, same_state=same_state))
    box.write("out/pytest.pid", f"{neighbour.pid('root')}\n")
    result = box.reap(env=gitlab(1))
    if job or same_state:
        assert result.item(neighbour.pid("root"))["outcome"] == outcome
    else:
        assert (result.code, result.json["result"]) == (2, outcome)
    assert alive(neighbour.pid("root"))
    assert neighbour.left()


def test_a_bare_pytest_pid_takes_its_tree_but_not_another_run_in_it(box):
    neighbour = box.workers()
    script = f"JOBTRACK_OUTPUT_DIR=other {' '.join((*RUN, *neighbour.root_command('none', 'without_evidence')))} &"
    run = box.workers()
    run.process = box.start(run.root_command("none", "plain_child"), {"ROOT_SCRIPT": f"{script} wait"})
    run.ready("plain_child"), neighbour.ready("root"), neighbour.ready("without_evidence")
    box.write("out/pytest.pid", f"{run.process.pid}\n")
    assert box.reap().code == 0
    assert run.left() == set()
    assert neighbour.left()
    assert alive(neighbour.pid("root"))


@pytest.mark.parametrize("same_state", [True, False])
def test_record_pid_refuses_a_process_of_another_live_run(box, same_state):
    neighbour = box.start_run("double_fork", env=elsewhere(box, 2, same_state=same_state))
    for which in ("root", "double_fork"):
        assert box.jobtrack("record-pid", neighbour.pid(which), env=gitlab(1)).code == 2
    assert box.reap(env=gitlab(1)).code == 0
    assert neighbour.left()


def test_record_pid_refuses_another_jobs_shell_and_anchor(box):
    neighbour = box.start_run(how="none", via=[*JOB_SHELL, *RUN], env=gitlab(2))
    for pid in (neighbour.process.pid, psutil.Process(neighbour.pid("root")).ppid()):
        assert box.jobtrack("record-pid", pid, env=gitlab(1)).code == 2


def test_record_pid_takes_a_process_of_a_run_that_is_over(box):
    earlier = box.start_run("double_fork", env=elsewhere(box, 2))
    earlier.kill_root()
    assert box.jobtrack("record-pid", earlier.pid("double_fork"), env=gitlab(1)).code == 0
    assert box.reap(env=gitlab(1)).code == 0
    assert earlier.left() == set()


@pytest.mark.parametrize(("its_job", "stays"), [("2", True), ("", True), ("1", False)])
def test_a_run_that_the_root_has_started_before_is_adopted_only_by_its_own_job(box, its_job, stays):
    earlier = box.workers()
    command = " ".join(earlier.root_command("none", "double_fork"))
    script = f"""
        CI_JOB_ID={its_job} jobtrack run --no-watch-shell -o other -- {command} &
        until [ -e {earlier.folder}/root.ready -a -e {earlier.folder}/double_fork.ready ]; do sleep 0.01; done
        jobtrack record-pid $$; touch up; wait
    """
    box.start(["bash", "-c", script], gitlab(1))
    wait_until((box.path / "up").exists)
    box.reap("--run", box.journals(box.output / ".jobtrack")[0].name[:15], "--grace", "5")
    assert bool(earlier.left()) == stays
    assert alive(earlier.pid("root")) == stays


def test_record_pid_refuses_a_caller_that_only_hands_the_job_on(box):
    result = box.python("""
        import os, subprocess, sys
        sys.exit(subprocess.call(["bash", "-c", "jobtrack record-pid"], env=os.environ | {"CI_JOB_ID": "1"}))
    """)
    assert result.code == 2
    assert "is the CI agent" in result.err
    assert box.journals() == []


@pytest.mark.parametrize("name", ["gitlab-runner", "Runner.Worker", "buildkite-agent"])
def test_record_pid_refuses_an_agent_by_its_name(box, name):
    agent = box.start([shutil.copy(shutil.which("sleep"), box.path / name), "600"])
    assert "is the CI agent" in box.jobtrack("record-pid", agent.pid).err
