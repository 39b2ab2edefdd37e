"""Each way in which a GitLab job ends, with the documented template: nothing is left, and a neighbour is untouched."""

import os
import signal

import pytest

from tests.support.runner import Job
from tests.support.sandbox import NOBODY, wait_until

KINDS = ("plain_child", "double_fork", "ignores_sigterm", "retitled")
TEST = """
import os, pathlib, subprocess, time

def test_it():
    for command in {commands}:
        subprocess.Popen(command)
    subprocess.run("sbatch --output=/dev/null --wrap 'sleep 600' {pipe}", shell=True, check=True)
    pathlib.Path("{folder}/test.ready").touch()
    while not os.path.exists("{folder}/verdict"):
        time.sleep(0.01)
    assert pathlib.Path("{folder}/verdict").read_text() == "pass"
"""
# With -s the workers have the job's log as their standard output.
SET_UPS = {
    "run": ("jobtrack run -- pytest --jobtrack -p jobtrack -s", "", ""),
    "guard": ("pytest -s", "record-pid --guard", "| jobtrack record-job -"),
    "conftest": ("pytest", "record-pid", "| jobtrack record-job -"),
}


class Pipeline:
    def __init__(self, box, slurm, set_up, **runner):
        self.box, self.slurm = box, slurm
        box.env["JOBTRACK_STATE_DIR"] = box.folder("state")
        self.neighbour, self.neighbours_workers = self._start(1, set_up, runner)
        self.neighbours_jobs = set(slurm.queue())
        self.job, self.workers = self._start(2, set_up, runner)
        assert len(slurm.queue()) == 2

    def _start(self, number, set_up, runner):
        job, workers = Job(self.box, number, **runner), self.box.workers()
        script, record, pipe = SET_UPS[set_up]
        if record:
            (job.checkout / "conftest.py").write_text(f"import os; os.system('jobtrack {record}')")
        commands = [workers.command(kind) for kind in KINDS]
        (job.checkout / "test_it.py").write_text(TEST.format(commands=commands, folder=workers.folder, pipe=pipe))
        job.start(script)
        for kind in (*KINDS, "test"):
            workers.ready(kind)
        return job, workers

    def finish(self, verdict):
        self.box.write("verdict", verdict).rename(self.workers.folder / "verdict")

    def assert_nothing_left(self, *, eventually=False):
        def clean():
            return not self.workers.left() and set(self.slurm.queue()) == self.neighbours_jobs

        assert wait_until(clean) if eventually else clean(), self.job.log.decode()
        assert self.neighbours_workers.left() == set(KINDS)
        assert self.neighbour.shell.poll() is None


@pytest.fixture
def pipeline(box, slurm):
    return lambda set_up, **runner: Pipeline(box, slurm, set_up, **runner)


@pytest.mark.parametrize(("set_up", "verdict"), [("run", "fail"), ("guard", "pass"), ("conftest", "pass")])
def test_the_script_ends(pipeline, set_up, verdict):
    ci = pipeline(set_up)
    ci.finish(verdict)
    assert ci.job.wait(), "an orphan holds the log open"
    assert ci.job.shell.returncode == (verdict == "fail")
    assert ci.job.after_script("success") == 0
    ci.assert_nothing_left()
    assert b"section_start:" in ci.job.log
    assert "<failure" in (ci.job.checkout / "jobtrack-output/leaks.xml").read_text()


@pytest.mark.parametrize(
    ("set_up", "status"), [("run", "canceled"), ("run", "timedout"), ("guard", "timedout"), ("conftest", "canceled")]
)
def test_a_cancel_or_the_script_timeout(pipeline, set_up, status):
    ci = pipeline(set_up, trapping=status == "timedout")
    assert ci.job.cancel(), "after_script would start ten minutes late"
    assert ci.job.after_script(status) == 0
    ci.assert_nothing_left()
    # `run` reports before after_script can say why, and this job has no RUNNER_SCRIPT_TIMEOUT.
    ending = "was cancelled" if status == "canceled" or set_up == "run" else "timed out"
    assert f"GitLab job {ci.job.id} on {os.uname().nodename} {ending}".encode() in ci.job.log


@pytest.mark.parametrize(("set_up", "grace"), [("guard", 20), ("run", 0)], ids=["job timeout", "forced cancel"])
def test_after_script_never_comes_and_the_checkout_is_cleaned(pipeline, set_up, grace):
    ci = pipeline(set_up)
    ci.job.git_clean()
    ci.job.cancel(grace)
    ci.assert_nothing_left(eventually=True)
    assert not (ci.job.checkout / "jobtrack-output").exists()


def test_with_neither_run_nor_guard_the_next_jobs_sweep_cleans_up(pipeline, box):
    ci = pipeline("conftest")
    ci.job.cancel()
    ci.job.git_clean()
    assert ci.workers.left()
    following = Job(box, 3)
    following.start("true")
    assert following.wait()
    ci.assert_nothing_left()


@pytest.mark.root
@pytest.mark.parametrize(("set_up", "trapping"), [("guard", False), ("run", True)], ids=["18.5", "later"])
def test_a_cancel_under_su_sends_no_signal_and_is_noticed_anyway(pipeline, set_up, trapping):
    ci = pipeline(set_up, su=True, trapping=trapping)
    assert ci.job.cancel()
    ci.assert_nothing_left(eventually=True)


@pytest.mark.root
def test_under_su_after_script_alone_cleans_up_after_the_whole_grace(pipeline, box):
    ci = pipeline("conftest", su=True)
    assert not ci.job.cancel(grace=4)
    assert ci.workers.left() == set(KINDS)
    assert box.jobtrack("sweep", "--older-than=0", "--dry-run", "--json", user=NOBODY).items("job", "planned")
    assert ci.job.after_script("canceled") == 0
    ci.assert_nothing_left()


@pytest.mark.parametrize(("set_up", "then"), [("run", "the tests end"), ("guard", "the shell is killed")])
def test_the_runner_is_killed(pipeline, set_up, then):
    ci = pipeline(set_up)
    ci.job.kill_runner()
    ci.finish("pass") if then == "the tests end" else os.kill(ci.job.shell.pid, signal.SIGKILL)
    ci.assert_nothing_left(eventually=True)


@pytest.mark.parametrize("su", [False, pytest.param(True, marks=pytest.mark.root)])
def test_doctor_sees_su_and_a_missing_script_timeout(box, su):
    job = Job(box, 1, su=su)
    box.env["JOBTRACK_STATE_DIR"] = box.folder("state")
    job.start("jobtrack doctor")
    assert job.wait()
    assert (b"jobs run through su" in job.log) == su
    assert b"`run --timeout job` sets no limit" in job.log
