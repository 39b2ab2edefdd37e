"""jobtrack sweep."""

import os
import shutil
import signal

import pytest

from tests.support.sandbox import JENKINS, JOB_SHELL, RUN, gitlab, wait_until

GITHUB = {
    "GITHUB_SERVER_URL": "https://github.com",
    "GITHUB_REPOSITORY": "a/b",
    "GITHUB_RUN_ID": "7",
    "GITHUB_JOB": "test",
}
BUILDKITE = {"BUILDKITE_BUILD_URL": "https://buildkite.com/a/b/builds/7"}
# Any process can show that a job is in its after_script, so tests that run at the same time need different jobs.
OWN_JOB = 100_000 + os.getpid()


def sweep(box, *flags, **how):
    return box.jobtrack("sweep", "--json", "--older-than=0", *flags, **how)


def sweep_recent(box):
    return box.jobtrack("sweep", "--json", "--include-recent")


def test_it_takes_an_abandoned_run_after_its_directory_is_gone_and_drops_it(box):
    run = box.start_run("double_fork", via=JOB_SHELL, env=gitlab(1))
    run.kill_root()
    shutil.rmtree(box.output)
    assert box.jobtrack("sweep").code == 0, "it is not ten minutes old"
    assert run.left(), "it is not ten minutes old"
    assert sweep(box, "--dry-run").json["result"] == "remains"
    assert run.left()
    assert sweep(box).code == 0
    assert run.left() == set()
    assert box.journals() == []
    assert not box.output.exists()


def test_it_never_takes_the_run_of_a_job_that_is_still_going(box):
    run = box.start_run("double_fork", via=JOB_SHELL, env=gitlab(1))
    os.kill(run.pid("root"), signal.SIGKILL)
    assert sweep(box, "--all").json["runs"][0]["left"] == "still going"
    assert run.left()


def test_include_recent_takes_a_run_as_soon_as_its_jobs_shell_is_gone(box):
    run = box.start_run("double_fork", via=JOB_SHELL, env=gitlab(OWN_JOB, CI_JOB_STATUS="running"))
    assert sweep_recent(box).json["runs"][0]["left"] == "still going"
    run.kill_root()
    assert sweep_recent(box).code == 0
    assert run.left() == set()


@pytest.mark.parametrize("job", [JENKINS, GITHUB], ids=["Jenkins", "GitHub with no Runner.Worker in sight"])
def test_include_recent_leaves_a_job_that_may_be_between_two_steps(box, job):
    run = box.start_run("double_fork", env=job)
    run.kill_root()
    assert sweep_recent(box).code == 0
    assert run.left() == {"double_fork"}


def test_include_recent_leaves_a_job_whose_after_script_is_running(box):
    run = box.start_run("double_fork", via=JOB_SHELL, env=gitlab(OWN_JOB))
    run.kill_root()
    after_script = box.start(["sleep", "600"], gitlab(OWN_JOB, CI_JOB_STATUS="success"))
    assert sweep_recent(box).json["runs"][0]["left"] == "still going"
    after_script.kill()
    after_script.wait()
    assert sweep_recent(box).code == 0
    assert run.left() == set()


def test_include_recent_leaves_what_the_job_has_handed_on(box):
    kept = box.workers()
    hand_on = f"jobtrack spare -- {' '.join(kept.command('double_fork'))}"
    run = box.start_run("double_fork", via=JOB_SHELL, env=gitlab(OWN_JOB, ROOT_SCRIPT=hand_on))
    kept.ready("double_fork")
    run.kill_root()
    assert sweep_recent(box).code == 0
    assert run.left() == set()
    assert kept.left() == {"double_fork"}


def test_include_recent_keeps_what_run_has_ended_for_the_jobs_own_reap(box):
    job = gitlab(1, JOBTRACK_OUTPUT_DIR=None)
    job_shell = ["bash", "-c", '"$@"; exit $?', "bash"]
    assert box.run([*job_shell, *RUN, "sh", "-c", box.workers().script("double_fork")], job).code == 0
    assert sweep_recent(box).code == 0
    assert box.reap("--fail-on-leak", env=job).code == 1


@pytest.mark.parametrize("place", [{"host": "gpu07"}, {"namespace": 5}], ids=["another host", "another namespace"])
def test_it_passes_over_what_it_cannot_see(box, place):
    run = box.start_run("double_fork", env=gitlab(1))
    run.kill_root()
    box.rewrite_journals(lambda record: record["place"].update(place))
    assert sweep(box, "--all").code == 0
    assert run.left()
    assert len(box.journals()) == 1


def test_runs_recorded_by_hand_go_with_all_and_empty_ones_are_dropped(box):
    empty, holding, live = box.start_run(), box.start_run("double_fork"), box.start_run("double_fork")
    empty.kill_root(), holding.kill_root()
    assert sweep(box).code == 0
    assert holding.left()
    assert len(box.journals()) == 2
    assert sweep(box, "--all").code == 0
    assert holding.left() == set()
    assert live.left()
    assert len(box.journals()) == 1


def test_a_run_recorded_by_hand_is_not_dropped_while_its_command_waits_for_a_neighbour(box):
    checkout = box.folder()
    box.start_run(env={"ROOT_SCRIPT": "jobtrack defer -- touch undone"}, cwd=checkout).kill_root()
    neighbour = box.start_run(cwd=checkout)
    assert sweep(box).code == 0
    assert len(box.journals()) == 2
    neighbour.kill_root()
    assert sweep(box, "--all").code == 0
    assert (checkout / "undone").exists()


def test_jobs_that_a_ci_job_with_no_shell_and_no_root_recorded_are_left(box):
    box.jobtrack("record-job", "12", env=GITHUB)
    assert sweep(box, "--all").json["runs"][0]["left"] == "cannot be seen"


@pytest.mark.parametrize(
    ("common", "differs", "link"),
    [
        (GITHUB, "RUNNER_NAME", "https://github.com/a/b/actions/runs/7"),
        (JENKINS, "EXECUTOR_NUMBER", "https://ci.example/job/a/7/"),
        (BUILDKITE, "BUILDKITE_JOB_ID", "https://buildkite.com/a/b/builds/7#1"),
    ],
    ids=["GitHub", "Jenkins", "Buildkite"],
)
def test_other_ci_systems_jobs_are_told_apart_linked_and_swept(box, common, differs, link):
    ours, theirs = (box.start_run("double_fork", env=common | {differs: number}) for number in "12")
    result = box.reap(env=common | {differs: "1"})
    assert ours.left() == set()
    assert theirs.left()
    assert result.json["runs"][0]["ci"]["url"] == link
    assert sweep(box).code == 0
    assert theirs.left()
    theirs.kill_root()
    assert sweep(box).code == 0
    assert theirs.left() == set()


def test_on_github_the_result_goes_to_the_step_summary(box):
    run = box.start_run("double_fork", env=GITHUB)
    box.reap(env=GITHUB | {"GITHUB_STEP_SUMMARY": box.path / "summary.md"})
    summary = (box.path / "summary.md").read_text()
    assert "### jobtrack: clean" in summary
    assert f"pid {run.pid('double_fork')}" in summary


def test_a_short_lived_detached_shell_is_not_taken_for_the_jobs(box):
    detached = "until [ $(ps -o ppid= $$) != $0 ]; do sleep 0.01; done; jobtrack record-job 12; touch done"
    box.start(["bash", "-c", f"sh -c 'setsid bash -c \"$0\" $$ &' '{detached}'; sleep 600"], gitlab(1))
    wait_until((box.path / "done").exists)
    assert sweep(box).json["runs"][0]["left"] == "still going"
