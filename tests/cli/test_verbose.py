"""-v says why something was or was not ended, and changes nothing else."""

import re

import pytest

from tests.support.guards import guards, waiting_guard
from tests.support.runner import HookedJob
from tests.support.sandbox import gitlab, wait_until

LINE = r"jobtrack: \d\d:\d\d:\d\d\.\d{3} \S"


def test_it_logs_each_decision_and_each_call(box, slurm):
    job = slurm.submit("--hold")
    ours = box.start_run("double_fork", env=gitlab(1, ROOT_SCRIPT=f"jobtrack record-job {job}"))
    theirs = box.start_run(env=gitlab(2))
    stranger = box.start(["sleep", "600"])
    ours.kill_root()

    result = box.reap("-v", env=gitlab(1, JOBTRACK_SLURM_BACKEND="cli"))

    assert result.json["result"] == "clean"
    assert all(re.match(LINE, line) for line in result.err.splitlines())
    worker = ours.pid("double_fork")
    for pattern in (
        r"done in [\d.]+ s: read the ledger",
        r"\(GitLab job 1, on .*\): chosen",
        r"\(GitLab job 2, on .*, running\): left alone: another CI job's",
        rf"process {worker} \(.*evidence: marked\): to be ended",
        rf"pid {stranger.pid} \(sleep\) is not the run's: it has no mark",
        rf"pid {theirs.process.pid} \(.*\) is not the run's: it belongs to run \w+",
        rf"sent SIGTERM to pid {worker}",
        r"done in [\d.]+ s: squeue ",
        rf"done in [\d.]+ s: scancel .*{job}",
        rf"result: job {job} \(.*\): ended",
        r"run \w+ is clean",
    ):
        assert re.search(pattern, result.err), pattern


@pytest.mark.parametrize(
    ("words", "env", "is_verbose"),
    [
        ("-v record-job 12", {}, True),
        ("record-job --verbose 12", {}, True),
        ("record-job 12", {"JOBTRACK_VERBOSE": " Yes "}, True),
        ("record-job 12", {"JOBTRACK_VERBOSE": "0"}, False),
        ("record-job 12", {"JOBTRACK_VERBOSE": "banana"}, False),
    ],
)
def test_the_ways_to_ask_for_it(box, words, env, is_verbose):
    result = box.jobtrack(*words.split(), env=env)
    assert result.code == 0
    assert bool(re.match(LINE, result.err)) == is_verbose


def test_the_command_of_run_keeps_its_own_flag_and_its_environment(box):
    result = box.jobtrack("run", "-v", "sh", "-c", 'echo "$0 ${JOBTRACK_VERBOSE:-unset}"', "-v")
    assert result.out == "-v unset\n"
    assert re.match(LINE, result.err)


@pytest.mark.parametrize(
    ("squeue", "logged"),
    [
        ("echo refused >&2; exit 1", "squeue exited with 1: refused"),
        ("exec sleep 600", r"failed after [\d.]+ s: squeue"),
    ],
)
def test_a_failed_call_is_logged_with_its_cause(box, slurm, squeue, logged):
    box.jobtrack("record-job", "12")
    box.write("bin/squeue", f"#!/bin/sh\n{squeue}\n").chmod(0o755)
    env = {"PATH": f"{box.path}/bin:{box.env['PATH']}", "JOBTRACK_SLURM_BACKEND": "cli"}
    assert re.search(logged, box.reap("-v", "--deadline=1", env=env).err)


def test_titles_stay_text_and_secrets_stay_secret(box):
    env = {"WORKER_TITLE": "x", "WORKER_NAME": "\x1b[31m\n::error::", "MY_SECRET": "correct-horse"}
    box.start_run("retitled", env=env | {"ROOT_SCRIPT": "mkdir correct-horse; jobtrack record-path correct-horse"})
    logged = box.reap("-v", env=env).err
    assert "/***" in logged
    assert "correct-horse" not in logged
    assert "::error::" not in logged
    assert all(re.match(LINE, line) and line.isprintable() for line in logged.splitlines())


def test_a_guard_logs_to_the_state_directory(box):
    root = box.start(["sleep", "600"])
    box.jobtrack("record-pid", "-v", "--guard", root.pid)
    waiting_guard(box)
    root.kill()
    wait_until(lambda: not guards(box))
    assert re.search(rf"guard of run \w+: .*result: process {root.pid} ", (box.state / "verbose.log").read_text())


def test_the_hook_keeps_it_out_of_the_jobs_log_and_out_of_its_warnings(box):
    job = HookedJob(box, 1, JOBTRACK_VERBOSE="1")
    job.start("echo hello")
    assert job.wait()
    assert job.log == b"hello\n"
    assert f"GitLab job {job.id}: " in (box.state / "verbose.log").read_text()
    assert not (box.state / "hook.log").exists()


@pytest.mark.parametrize("verbose", ["0", "1"])
def test_timing_a_call_takes_no_value_from_a_tests_mocked_clock(box, verbose):
    code = """
        from unittest import mock
        from jobtrack import JobTracker
        JobTracker.record_job(11)
        with mock.patch("time.monotonic") as clock:
            JobTracker.record_job(12)
        print(clock.called)
    """
    assert box.python(code, env={"JOBTRACK_VERBOSE": verbose}).out == "False\n"


def test_in_a_program_it_goes_to_that_programs_sinks(box):
    code = """
        from loguru import logger
        from jobtrack import JobTracker
        logger.remove()
        logger.add(print, format="{level} {message}")
        JobTracker.record_job(12)
    """
    assert box.python(code).out == ""
    assert box.python(code, env={"JOBTRACK_VERBOSE": "1"}).out.startswith("DEBUG jobtrack: ")
