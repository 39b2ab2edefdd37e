"""A path goes after the run's processes, and stays for as long as anything outside the run uses it."""

import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

from tests.support.live_run import LiveRun
from tests.support.sandbox import gitlab, wait_until

# A sweep takes any process of the same CI job for a sign of life, also one of a test that runs beside this one.
OURS, THEIRS = gitlab(f"9{os.getpid()}"), gitlab(2)
USES = {
    "working directory": "os.chdir('scratch/inner')",
    "open file": "file = open('scratch/inner/file')",
    "mapped file": "libc.mmap(None, 1, 1, 1, fd := os.open('scratch/inner/file', 0), 0); os.close(fd)",
    "socket": "server = socket.socket(socket.AF_UNIX); server.bind(os.path.abspath('scratch/api.sock'))",
    "relative socket": "server = socket.socket(socket.AF_UNIX); server.bind('scratch/api.sock')",
    "TMPDIR": "os.execve('/bin/sh', ['sh', '-c', 'echo; read x'], os.environ | {'TMPDIR': f'{os.getcwd()}/scratch/'})",
}


@pytest.fixture
def scratch(box):
    folder = box.write("scratch/inner/file", "x").parents[1]
    assert box.jobtrack("record-path", folder, env=OURS).code == 0
    return folder


def start_user(box, line, **how):
    code = f"import ctypes, os, socket\nlibc = ctypes.CDLL(None)\n{line}\nprint(flush=True)\ninput()"
    user = box.start([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **how)
    assert user.stdout.readline() == b"\n"
    return user


def sweep(box):
    return box.jobtrack("sweep", "--older-than=0", "--all", "--json")


def test_it_waits_for_a_sweep_while_a_neighbour_uses_it(box):
    folders = {use: box.write(f"{number}/scratch/inner/file", "x").parents[1] for number, use in enumerate(USES)}
    assert box.jobtrack("record-path", *folders.values(), env=OURS).code == 0
    neighbours = {folder: start_user(box, USES[use], env=THEIRS, cwd=folder.parent) for use, folder in folders.items()}
    all_spared = dict.fromkeys(map(str, neighbours), "spared")
    assert box.reap("--dry-run", env=OURS).outcomes("path") == all_spared
    result = box.reap(env=OURS)
    assert result.code == 0
    assert result.outcomes("path") == all_spared
    for folder, neighbour in neighbours.items():
        assert f"pid {neighbour.pid}" in result.item(folder)["detail"]
        assert (folder / "inner/file").exists()
        neighbour.kill()
        neighbour.wait()

    assert sweep(box).outcomes("path") == dict.fromkeys(all_spared, "ended")
    assert box.journals() == []


@pytest.mark.root
def test_a_lock_file_stays_while_another_user_holds_the_lock(box):
    box.path.chmod(0o777)
    box.shell("touch gpu0.lock; jobtrack record-path gpu0.lock", env=OURS, user=12345)
    start_user(box, "import fcntl; fcntl.flock(file := open('gpu0.lock'), fcntl.LOCK_EX)")
    assert "holds a lock" in box.reap(env=OURS, user=12345).item(box.path / "gpu0.lock")["detail"]
    assert (box.path / "gpu0.lock").exists()


def test_it_goes_after_the_runs_own_processes_have_written_their_last(box):
    folder = box.path / "scratch"
    script = "jobtrack record-pid $$; mkdir scratch; jobtrack record-path scratch; cd scratch"
    box.start(["bash", "-c", f"{script}; trap 'touch last && touch ../wrote; exit' TERM; touch up; sleep 600 & wait"])
    wait_until((folder / "up").exists)
    assert box.reap("--dry-run").item(folder)["outcome"] == "planned"
    assert box.reap("--grace=30").item(folder)["outcome"] == "ended"
    assert (box.path / "wrote").exists()
    assert not folder.exists()


@pytest.mark.parametrize("theirs", ["scratch", "scratch/inner"])
def test_it_stays_while_a_live_run_has_recorded_it_too(box, scratch, theirs):
    LiveRun(box, THEIRS, [f"jobtrack record-path {theirs}"])
    assert "has recorded it too" in box.reap(env=OURS).item(scratch)["detail"]
    assert (scratch / "inner/file").exists()


def test_it_stays_during_the_after_script_of_a_job_that_has_recorded_it_too(box):
    scratch, job = box.folder("checkout/scratch"), gitlab(f"8{os.getpid()}")
    for env in (OURS, job):  # In the checkout, a path may be older than the run.
        LiveRun(box, env | {"CI_PROJECT_DIR": scratch.parent}, [f"jobtrack record-path {scratch}"]).abandon()
    box.start(["sleep", "600"], job | {"CI_JOB_STATUS": "failed"})
    assert "has recorded it too" in box.reap(env=OURS).item(scratch)["detail"]
    assert box.reap(env=job | {"CI_JOB_STATUS": "failed"}).item(scratch)["outcome"] == "ended"


@pytest.mark.parametrize(("work", "outcome"), [("echo more >>reused/inner/file", "spared"), ("true", "ended")])
def test_a_sweep_leaves_what_has_changed_since_a_live_run_began(box, work, outcome):
    folder = box.path / "reused"
    LiveRun(box, OURS, ["mkdir -p reused/inner", "touch reused/inner/file", "jobtrack record-path reused"]).abandon()
    later = LiveRun(box, THEIRS, [work])
    assert sweep(box).item(folder)["outcome"] == outcome
    later.abandon()
    assert sweep(box).code == 0
    assert not folder.exists()


def test_a_sweep_leaves_what_a_live_run_in_the_same_checkout_may_only_read(box):
    folder = box.path / "checkout/build"
    LiveRun(box, OURS, ["mkdir -p checkout/build", "jobtrack record-path checkout/build"]).abandon()
    LiveRun(box, THEIRS, ["cd checkout"])
    assert "works there" in sweep(box).item(folder)["detail"]
    assert folder.exists()


@pytest.mark.parametrize("through", ["", "jobtrack run --"])
def test_a_sweep_leaves_the_whole_checkout_of_a_job_that_works_in_a_part_of_it(box, through):
    folder, part = box.path / "checkout/build", box.folder("checkout/src")
    LiveRun(box, OURS, ["mkdir -p checkout/build", "jobtrack record-path checkout/build"]).abandon()
    script = f"{through} sh -c 'echo; read line'; exit"
    env = THEIRS | {"CI_PROJECT_DIR": folder.parent}
    box.start(["bash", "-c", script], env, cwd=part, stdin=subprocess.PIPE, stdout=subprocess.PIPE).stdout.readline()
    assert "works there" in sweep(box).item(folder)["detail"]
    assert folder.exists()


def test_a_superseded_run_leaves_what_the_new_job_has_set_up(box):
    LiveRun(box, OURS, ["mkdir build", "jobtrack record-path build"], ["--supersede=main"])
    script = "touch build/new; jobtrack run --supersede=main -- ls build/new; exit $?"
    assert box.shell(script, env=THEIRS).code == 0


def test_a_run_leaves_what_a_command_of_its_job_needs_to_the_jobs_reap(box):
    settings = box.write("checkout/scratch/kubeconfig", "")
    env = OURS | {"CI_PROJECT_DIR": box.path / "checkout"}  # There, a path may be older than the run.
    box.jobtrack("defer", "--", "cp", settings, "undone", env=env)
    assert "still needs it" in box.jobtrack("run", "--", "jobtrack", "record-path", settings.parent, env=env).err
    assert box.reap(env=OURS).code == 0
    assert (box.path / "undone").exists()
    assert not settings.parent.exists()


def test_junit_names_one_that_is_kept(box, scratch):
    start_user(box, USES["open file"])
    assert box.reap("--junit=leaks.xml", "--fail-on-leak", env=OURS).code == 0
    (case,) = ElementTree.parse(box.path / "leaks.xml").iterfind(".//testcase")
    assert str(scratch) in case.find("skipped").get("message")


@pytest.mark.parametrize(("set_up", "stays"), [("echo new >reused/settings", True), ("true", False)])
def test_a_sweep_leaves_what_its_own_job_has_set_up_before_it(box, set_up, stays):
    folder = box.path / "reused"
    LiveRun(box, OURS, ["mkdir reused", "jobtrack record-path reused"]).abandon()
    box.start_run(how="none")  # So that some time has passed.
    assert box.shell(f"{set_up}; jobtrack sweep --include-recent; exit $?", env=THEIRS).code == 0
    assert folder.exists() is stays


def test_it_stays_for_the_script_of_a_deferred_command_that_has_failed(box, scratch):
    box.jobtrack("defer", "--", "sh", "-c", "cat scratch/inner/file; false", env=OURS)
    assert "still needs it" in box.reap(env=OURS).item(scratch)["detail"]
    assert scratch.exists()


@pytest.mark.parametrize("spared", ["scratch", "scratch/inner/file"])
def test_a_spared_path_keeps_the_directory_that_holds_it(box, scratch, spared):
    assert box.jobtrack("spare", "--path", spared, env=OURS).code == 0
    assert box.reap(env=OURS).item(scratch)["detail"] == "spared on request"
    assert (scratch / "inner/file").exists()
    assert box.journals() == []


def test_sparing_a_path_that_nobody_has_recorded_is_refused(box, scratch):
    result = box.jobtrack("spare", "--path", "elsewhere", env=OURS)
    assert result.code == 2
    assert "no run has recorded" in result.err


def test_it_stays_while_a_spared_job_may_use_it(box, slurm, scratch):
    job = slurm.submit("--hold")
    box.shell(f"jobtrack record-job {job}; jobtrack spare --job {job}", env=OURS)
    assert f"spared job {job}" in box.reap(env=OURS).item(scratch)["detail"]
    assert scratch.exists()
