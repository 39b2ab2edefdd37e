"""A run counts as over only on evidence: what is merely missing proves nothing."""

import os
import shutil

import pytest

from jobtrack.linux import place
from jobtrack.linux.place import Place, Visibility
from tests.support.sandbox import JENKINS, JOB_SHELL, RUN, WHOLE_HOST, alive, gist, gitlab, over, wait_until

BOOT_ID = "/proc/sys/kernel/random/boot_id"
CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", '"$@"; exit $?', "bash"]
HERE = Place("gpu07", "boot", 5, 100, machine=7)
LIKE_TOX = ["bash", "-c", 'env $(printf -- "-u %s " ${!CI_*}) "$@"; sleep 600', "bash"]


def sweep(box, **how):
    return box.jobtrack("sweep", "--json", "--all", "--older-than=0", **how)


@pytest.mark.parametrize(
    ("there", "booted_since", "is_own", "expected"),
    [
        ({"boot": "other"}, True, False, Visibility.REBOOTED),
        ({"boot": "other"}, False, True, Visibility.OTHER_BOOT),
        ({"boot": "other", "machine": 8}, True, True, Visibility.OTHER_BOOT),
        ({"boot": "other", "machine": 0}, True, True, Visibility.OTHER_BOOT),
        ({"boot": ""}, True, False, Visibility.NO_BOOT_ID),
        ({"boot": "", "machine": 0}, False, False, Visibility.NO_BOOT_ID),
        ({"boot": ""}, False, False, Visibility.HERE),
        ({"init_start": 50}, False, False, Visibility.REPLACED),
        ({"namespace": 6, "init_start": 50}, False, True, Visibility.PROBABLY_REPLACED),
        ({"namespace": 6, "init_start": 50}, False, False, Visibility.HIDDEN),
        ({"namespace": 6, "init_start": 150}, False, True, Visibility.HIDDEN),
        ({"namespace": WHOLE_HOST, "init_start": 1}, False, True, Visibility.HIDDEN),
    ],
)
def test_what_is_seen_of_a_place(there, booted_since, is_own, expected):
    assert place.visibility(HERE._replace(**there), HERE, is_own=is_own, booted_since=booted_since) is expected


@pytest.mark.root
@pytest.mark.skipif(not os.path.exists("/etc/machine-id"), reason="needs an /etc/machine-id to mount over")
@pytest.mark.parametrize(("long_ago", "code", "outcome"), [(True, 0, "gone"), (False, 3, "unknown")])
def test_another_boot_id_is_a_reboot_only_if_this_boot_began_after_the_last_record(box, long_ago, code, outcome):
    this_machine = over(box, "/etc/machine-id", "1" * 32)
    run = box.start_run("double_fork", via=[*this_machine, *over(box, BOOT_ID, "an earlier boot")])
    if long_ago:
        box.rewrite_journals(lambda record: record.update(time=1e9))
    result = box.reap("--all", via=this_machine)
    assert result.code == code
    assert result.item(run.pid("root"))["outcome"] == outcome
    assert run.left() == {"double_fork"}
    assert "1" * 32 not in box.journals(box.output / ".jobtrack")[0].read_text()


@pytest.mark.root
@pytest.mark.parametrize("boot_id", ["another boot", ""], ids=["another", "unreadable"])
def test_a_sweep_on_a_host_of_the_same_name_leaves_the_run_and_its_job(box, slurm, boot_id):
    job = slurm.submit("--hold")
    box.start_run(env=gitlab(1, ROOT_SCRIPT=f"jobtrack record-job {job}"))
    result = sweep(box, via=[*CONTAINER, *over(box, BOOT_ID, boot_id)])
    assert result.json["runs"][0]["left"] == "cannot be seen"
    assert list(slurm.queue()) == [job]


@pytest.mark.root
def test_without_any_boot_id_run_still_confirms_its_own(box):
    workers = box.workers()
    result = box.run([*over(box, BOOT_ID, ""), *RUN, "sh", "-c", workers.script("double_fork")])
    assert gist(result.err) == "jobtrack killed 1 process. Clean."


@pytest.mark.root
def test_after_script_in_a_new_container_exits_0_and_leaves_the_journal_to_a_sweep(box):
    run = box.start_run("double_fork", env=gitlab(1))
    run.kill_root()
    if os.stat("/proc/self/ns/pid").st_ino != WHOLE_HOST:
        assert box.reap(via=CONTAINER, env=gitlab(1)).code == 0
    else:
        assert box.reap(via=CONTAINER, env=gitlab(1)).code == 3
    assert len(box.journals()) == 1
    assert sweep(box).code == 0
    assert run.left() == set()
    assert box.journals() == []


@pytest.mark.root
def test_a_run_in_the_hosts_own_namespace_is_unknown_from_a_container(box):
    box.start_run("double_fork", env=gitlab(1)).kill_root()
    box.rewrite_journals(lambda record: record["place"].update(namespace=WHOLE_HOST))
    assert box.reap(via=CONTAINER, env=gitlab(1)).code == 3


def test_under_tox_the_job_is_an_ancestors(box):
    run = box.start_run("double_fork", via=LIKE_TOX, env=gitlab(1, JOBTRACK_OUTPUT_DIR=None))
    assert box.reap(env=gitlab(2)).code == 0
    assert sweep(box).json["runs"][0]["left"] == "still going"
    assert run.left()
    assert box.reap(env=gitlab(1)).code == 0
    assert run.left() == set()


def test_a_reap_under_tox_is_its_jobs_too(box):
    run = box.start_run("double_fork", via=JOB_SHELL, env=gitlab(1))
    box.start([*LIKE_TOX, "jobtrack", "reap"], gitlab(1))
    wait_until(lambda: not run.left())
    assert not run.left()


def test_an_empty_job_id_puts_a_command_outside_ci(box):
    box.start_run(via=[*JOB_SHELL, "env", "CI_JOB_ID="], env=gitlab(1))
    assert "ci" not in box.records("run")[0]


def test_a_jenkins_build_goes_on_while_a_process_has_its_tag_or_its_last_record_is_recent(box):
    run = box.start_run("double_fork", env=JENKINS | {"EXECUTOR_NUMBER": 0})
    run.kill_root()
    later_stage = box.start(["sleep", "600"], JENKINS | {"EXECUTOR_NUMBER": 1})
    assert sweep(box).json["runs"][0]["left"] == "still going"
    later_stage.kill(), later_stage.wait()
    assert box.reap().code == 2
    assert run.left()
    assert sweep(box).code == 0
    assert run.left() == set()


@pytest.mark.parametrize("differs", ["STAGE_NAME", "JOBTRACK_OUTPUT_DIR"])
def test_a_parallel_jenkins_stage_is_left_only_while_its_step_is_going(box, differs):
    other = box.start_run("double_fork", via=JOB_SHELL, env=JENKINS | {differs: box.folder()})
    own = box.start_run("double_fork", env=JENKINS)
    assert box.reap(env=JENKINS).code == 0
    assert own.left() == set()
    assert other.left()
    other.kill_root()  # That is the step's shell.
    assert box.reap(env=JENKINS).code == 0
    assert not alive(other.pid("root"))


def stage(name):
    return JENKINS | {"STAGE_NAME": name, "JOBTRACK_OUTPUT_DIR": None}


def test_a_parallel_stage_keeps_what_its_earlier_step_has_left_until_the_pipelines_post_section(box, slurm):
    job = slurm.submit("--hold")
    server = box.start_run("double_fork", env=stage("b"))
    server.kill_root()
    box.jobtrack("record-job", job, env=stage("b"))
    box.start(["sleep", "600"], stage("b"))
    assert box.reap(env=stage("a")).code == 0
    assert server.left()
    assert list(slurm.queue()) == [job]
    assert box.reap(env=stage("Declarative: Post Actions")).code == 0
    assert server.left() == set()
    assert slurm.queue() == {}


def test_two_cells_of_a_matrix_have_one_stage_name_and_leave_each_other(box):
    other = box.start_run("double_fork", via=JOB_SHELL, env=stage("test"))
    assert box.reap(env=stage("test")).code == 0
    assert other.left()


def test_another_stages_run_that_cannot_be_seen_needs_a_choice(box, slurm):
    job = slurm.submit("--hold")
    box.start_run(env=stage("b") | {"ROOT_SCRIPT": f"jobtrack record-job {job}"})
    box.rewrite_journals(lambda record: record.get("place", {}).update(host="container"))
    assert box.reap(env=stage("a")).code == 2
    assert list(slurm.queue()) == [job]


def test_under_tox_the_directories_are_the_ancestors_too(box):
    strip = ["bash", "-c", 'env -i PATH="$PATH" HOME="$HOME" "$@"; sleep 600', "bash"]
    run = box.start_run("double_fork", via=strip, env=gitlab(1))
    assert box.reap(env=gitlab(1)).code == 0
    assert run.left() == set()


@pytest.mark.parametrize("reaping_stage", ["test", "cleanup"])
def test_the_shell_around_a_jenkins_step_does_not_keep_the_step_going(box, reaping_stage):
    wrapper = ["bash", "-c", 'JENKINS_SERVER_COOKIE=durable-1 "$@"; sleep 600', "bash"]
    run = box.start_run(
        "double_fork", via=wrapper, env=stage("test") | {"JENKINS_SERVER_COOKIE": "please-do-not-kill-me"}
    )
    os.kill(run.pid("root"), 9)
    wait_until(lambda: not alive(run.pid("root")))
    assert box.reap(env=stage(reaping_stage)).code == 0
    assert run.left() == set()


@pytest.mark.parametrize(("name", "env"), [("ssh-agent", {}), ("service", {"JENKINS_NODE_COOKIE": "dontKillMe"})])
def test_a_daemon_that_is_meant_to_outlive_a_jenkins_build_does_not_keep_it_going(box, name, env):
    box.start([shutil.copy(shutil.which("sleep"), box.path / name), "600"], JENKINS | env)
    run = box.start_run("double_fork", env=JENKINS)
    run.kill_root()
    assert sweep(box).code == 0
    assert run.left() == set()
