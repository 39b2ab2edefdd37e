"""What shows a fleet's owner that the hook runs: the metrics, and `doctor` in a job."""

import json
import os
import shutil
import time

import pytest

import jobtrack
from tests.support import history
from tests.support.node import ANN, Node
from tests.support.runner import HOOK, BuildkiteJob, GitHubJob, GitLabJob, JenkinsJob
from tests.support.sandbox import gitlab, wait_until

DOCTOR = "jobtrack doctor --json >doctor.json || true"


def gauges(box, *flags, **how):
    return {name.removeprefix("jobtrack_"): value for (name, _), value in history.metrics(box, *flags, **how).items()}


def doctors_word(job):
    (check,) = (
        one for one in json.loads((job.checkout / "doctor.json").read_text())["checks"] if one["name"] == "hook"
    )
    return f"{check['status']}: {check['detail']}"


def test_an_idle_runner_has_its_version_and_nothing_else(box):
    assert f'jobtrack_build_info{{version="{jobtrack.__version__}"}} 1' in box.jobtrack("history", "--prometheus").out
    found = gauges(box)
    assert [found[name] for name in ("last_hooked_job_timestamp_seconds", "observe_mode", "hook_errors")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("variable", "word", "is_hooked"),
    [
        ("UNUSED", "ok: this job is under the hook", True),
        ("JOBTRACK_OBSERVE", "ok: this job is under the hook, which only observes", True),
        ("JOBTRACK_DISABLE", "ok: this job has turned the hook off with JOBTRACK_DISABLE", False),
    ],
)
def test_a_job_that_has_called_the_hook(box, variable, word, is_hooked):
    job, began = GitLabJob(box, 1), int(time.time())
    job.step(HOOK, **{variable: "1"})
    job.begin_step(DOCTOR, CI_JOB_STATUS="success")  # Its after_script lacks the hook's variables.
    assert doctors_word(job) == word
    found = gauges(box)
    assert (found["last_hooked_job_timestamp_seconds"] >= began) == is_hooked
    assert found["observe_mode"] == (variable == "JOBTRACK_OBSERVE")
    assert found["hook_errors"] == 0


def test_a_job_counts_as_hooked_while_the_hooks_sweep_still_waits(box):
    stubborn = box.start_run("ignores_sigterm", env=gitlab(f"75{os.getpid()}"))
    stubborn.kill_root()
    GitLabJob(box, 1).launch(f"export JOBTRACK_GRACE=60 JOBTRACK_OLDER_THAN=0; {HOOK}\n")
    wait_until(lambda: gauges(box)["last_hooked_job_timestamp_seconds"])
    assert stubborn.left()


def test_doctor_warns_of_a_job_without_the_hook_unless_there_can_be_none(box):
    on_gitlab, on_jenkins = GitLabJob(box, 1), JenkinsJob(box, 2)
    on_gitlab.step(DOCTOR), on_jenkins.step(DOCTOR)
    assert doctors_word(on_gitlab) == "warn: this job is not under the hook"
    assert doctors_word(on_jenkins) == "ok: this job is not under the hook, which does not work on Jenkins"


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_state_directory_that_cannot_be_written_is_an_error_of_the_hook(box):
    box.folder("state", 0o500)
    job = GitLabJob(box, 1)
    job.begin_step(HOOK, DOCTOR)
    assert doctors_word(job).startswith("warn: this job is under the hook. The hook has logged for GitLab job")
    assert gauges(box)["hook_errors"] > 0


def test_another_hosts_errors_old_ones_and_damaged_lines_do_not_count(box):
    box.jobtrack("hook", env=gitlab(1, JOBTRACK_GRACE="soon"))
    lines, before = (box.state / "hook.log").read_text(), gauges(box)["hook_errors"]
    others = lines.replace("Z ", "Z other-") + "1999" + lines[4:].splitlines()[0] + "\n0000-13-45T" + lines[11:40]
    box.write("state/hook.log.1", others.encode() + b"\n\xff\0\n")
    assert gauges(box)["hook_errors"] == before > 0


@pytest.mark.root
def test_root_counts_the_running_jobs_that_have_not_called_the_hook(box):
    node = Node(box)
    (git := box.folder() / "git").symlink_to(shutil.which("sleep"))
    as_ann = {"via": [*node.via(ANN), "setsid", "--fork", "--wait"]}
    GitLabJob(box, 1, **as_ann).begin_step(HOOK)
    GitLabJob(box, 2, **as_ann).begin_step(HOOK, JOBTRACK_DISABLE="1")
    GitLabJob(box, 3, **as_ann).step("setsid -f sleep 600")
    GitLabJob(box, 4, **as_ann).begin_step(f"{git} 600 & until grep -qx git /proc/$!/comm; do :; done")
    JenkinsJob(box, 5, **as_ann).begin_step("true")
    assert gauges(box, "--all-users", via=node.via())["jobs_without_hook"] == 0
    for count, system in enumerate((GitHubJob, BuildkiteJob, GitLabJob), 1):
        system(box, 6, **as_ann).begin_step("true")
        assert gauges(box, "--all-users", via=node.via())["jobs_without_hook"] == count


@pytest.mark.root
def test_root_finds_the_errors_of_a_user_who_cannot_write_at_home(box):
    node = Node(box)
    node.homes[ANN].chmod(0o500)
    GitLabJob(box, 1, via=[*node.via(ANN), "setsid", "--fork", "--wait"]).step(HOOK)
    assert gauges(box, "--all-users", via=node.via())["hook_errors"] > 0
