"""`run --timeout` and `--idle-timeout`."""

import datetime
import os
import signal
import subprocess
import sys
import time

import pytest

from jobtrack import ci
from tests.support.sandbox import gitlab, unfolded, wait_until
from tests.support.terminal import Terminal

# It outlasts an idle limit of 2 s, and never pauses for more than a small part of that.
CHATTY = "for _ in $(seq 30); do echo line; sleep 0.1; done; exit 7"
LOGS = {"pipe": "2>&1 | cat >log", "file": ">log 2>&1", "nowhere": ">/dev/null 2>log"}
HANGS_AT_EXIT = """
    import threading, time

    def poll_for_ever(): time.sleep(600)
    def test_passes(): threading.Thread(target=poll_for_ever).start()
    def test_fails(): assert False
"""


def endings(box):
    return [entry["ending"] for entry in box.jobtrack("history", "--json").json["entries"]]


@pytest.mark.parametrize(
    ("flags", "env"), [(["--timeout", "1.5s"], {}), ([], {"JOBTRACK_TIMEOUT": " 1.5 "})], ids=["flag", "variable"]
)
def test_a_run_that_keeps_printing_is_reaped_at_its_limit(box, flags, env):
    workers = box.workers()
    script = f"{workers.script('double_fork')}; trap 'exit 0' TERM; while sleep 0.1; do echo on; done"
    result = box.jobtrack("run", *flags, "--", "sh", "-c", script, env=env)
    assert result.code == 124, result
    assert "Timed out: the run had reached its limit of 1.5 s.\n" in result.err
    assert workers.left() == set()
    assert endings(box) == ["timed_out"]


@pytest.mark.parametrize("limit", ["0", "1h"])
def test_a_command_that_ends_in_time_is_untouched(box, limit):
    env = {"JOBTRACK_TIMEOUT": limit, "JOBTRACK_IDLE_TIMEOUT": limit}
    result = box.jobtrack("run", "--", "sh", "-c", "env | grep TIMEOUT; sleep 0.2; exit 7", env=env)
    assert (result.code, result.out, result.err) == (7, "", "")
    assert endings(box) == ["exited"]


@pytest.mark.parametrize("flag", ["--timeout", "--idle-timeout"])
def test_a_wrong_limit_is_refused_before_the_command_starts(box, flag):
    result = box.jobtrack("run", flag, "soon", "--", "touch", "ran")
    assert result.code == 2
    assert flag in result.err and "'soon' is not a duration" in result.err
    assert not (box.path / "ran").exists()


@pytest.mark.parametrize("log", LOGS)
def test_only_silence_counts_wherever_the_output_goes(box, log):
    def start(command, name):
        line = f"jobtrack run --idle-timeout 2s -- sh -c '{command}' {LOGS[log]}"
        return box.start(["bash", "-o", "pipefail", "-c", line], cwd=box.folder(name))

    chatty, silent = start(CHATTY, "chatty"), start("echo once; sleep 600", "silent")
    assert (chatty.wait(60), silent.wait(60)) == (7, 124)
    assert "Timed out: nothing was printed for 2 s.\n" in (box.path / "silent/log").read_text()


def test_only_silence_counts_on_a_terminal(box):
    run = ["jobtrack", "run", "--idle-timeout", "2s", "--", "sh", "-c"]
    with Terminal(box, [*run, f"test -t 1 && {CHATTY}"]) as chatty, Terminal(box, [*run, "sleep 600"]) as silent:
        assert (chatty.exit_code(), silent.exit_code()) == (7, 124)


def test_a_python_that_prints_without_a_flush_is_not_silent(box):
    code = "import time\nfor _ in range(30): print('step'); time.sleep(0.1)"
    assert box.jobtrack("run", "--idle-timeout", "2s", "--", sys.executable, "-c", code).code == 0


def test_a_command_that_waits_for_the_logs_reader_is_not_silent(box):
    def start(*command):
        return box.start(["jobtrack", "run", "--idle-timeout", "0.5", "--", *command], stdout=subprocess.PIPE)

    blocked = start("sh", "-c", "touch up; head -c 1000000 /dev/zero")
    wait_until((box.path / "up").exists)
    assert start("sleep", "600").wait(60) == 124
    assert len(blocked.stdout.read()) == 1_000_000
    assert blocked.wait(60) == 0


def test_the_time_for_which_the_job_is_suspended_is_no_silence(box):
    run = box.start(
        ["jobtrack", "run", "--idle-timeout", "2", "--", "sh", "-c", "touch up; cat"], stdin=subprocess.PIPE
    )
    wait_until((box.path / "up").exists)
    run.send_signal(signal.SIGSTOP)
    assert box.jobtrack("run", "--timeout", "2.5", "--", "sleep", "600").code == 124
    run.send_signal(signal.SIGCONT)
    assert box.jobtrack("run", "--timeout", "0.1", "--", "sleep", "600").code == 124
    run.stdin.close()
    assert run.wait(60) == 0


def test_a_limit_holds_also_where_nothing_can_be_recorded(box):
    env = {"JOBTRACK_OUTPUT_DIR": "/dev/null/x", "JOBTRACK_STATE_DIR": "/dev/null/y"}
    assert box.jobtrack("run", "--timeout", "0.5", "--", "sleep", "600", env=env).code == 124


def job_that_began(seconds_ago, limit):
    start = datetime.datetime.fromtimestamp(time.time() - seconds_ago, datetime.timezone.utc)
    return gitlab(1, CI_JOB_STARTED_AT=start.isoformat().replace("+00:00", "Z"), CI_JOB_TIMEOUT=str(limit))


@pytest.mark.parametrize(
    ("seconds_ago", "limit", "expected"),
    [
        (0, 3600, 3240),
        (600, 3600, 2640),
        (0, 36000, 35400),
        (0, 300, 260),
        (3500, 3600, 50),
        (4000, 3600, 0),
        (0, "", 0),
    ],
)
def test_the_time_that_a_job_leaves_to_its_run(monkeypatch, seconds_ago, limit, expected):
    monkeypatch.setattr(os, "environ", job_that_began(seconds_ago, limit))
    assert ci.time_for_a_run(grace=10) == pytest.approx(expected, abs=2)


def test_the_word_job_ends_a_run_before_gitlab_would_and_sets_no_limit_elsewhere(box):
    result = box.jobtrack("run", "--timeout", "job", "--", "sleep", "600", env=job_that_began(3594, 3600))
    assert result.code == 124, result
    for env in ({}, gitlab(1), {"GITHUB_RUN_ID": "1"}):
        assert box.jobtrack("run", "--timeout", "job", "--", "sh", "-c", "sleep 0.2; exit 7", env=env).code == 7


def run_until_it_hangs(box, *command):
    """Its standard error is kept busy until pytest has printed its summary, so a slow start is no silence."""
    box.env |= {"PYTEST_PLUGINS": "jobtrack.pytest_plugin", "JOBTRACK_GRACE": "12"}
    box.write("test_it.py", HANGS_AT_EXIT)
    with open(log := box.path / "log", "a") as file:
        run = box.start(["jobtrack", "run", "--idle-timeout", "1s", "--", *command], stdout=file, stderr=file)
        wait_until(lambda: os.utime(log) or " passed" in log.read_text())
    return run.wait(60), unfolded(log.read_text())


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["pytest", "test_it.py::test_passes"], 0),
        ([sys.executable, "-m", "pytest", "--jobtrack"], 1),
        (["timeout", "1h", "uv", "run", "--no-project", "--offline", "pytest"], 1),
    ],
    ids=["passed", "failed, with the plugin's flag", "behind wrappers"],
)
def test_a_pytest_that_hangs_after_its_result_keeps_that_result(box, command, code):
    exit_code, log = run_until_it_hangs(box, *command)
    assert exit_code == code, log
    assert f"pytest had given its result, exit {code}, and hung." in log
    assert "poll_for_ever  test_it.py:4" in log
    assert endings(box) == ["timed_out"]


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "pytest test_it.py::test_passes && ./deploy"],
        [sys.executable, "-c", "import pytest, time; pytest.main(['test_it.py::test_passes']); time.sleep(600)"],
        ["pytest", "-s", "test_outer.py"],
        [sys.executable, "-m", "pytest", "-p", "late", "test_it.py::test_passes"],
    ],
    ids=["in a script", "called by a program", "called by a test", "failed after its summary"],
)
def test_a_result_that_is_not_the_commands_last_word_does_not_count(box, command):
    box.write("late.py", "def pytest_unconfigure(): raise RuntimeError")
    outer = "import pytest, time\ndef test_it(): pytest.main(['test_it.py::test_passes']); time.sleep(600)"
    box.write("test_outer.py", outer)
    exit_code, log = run_until_it_hangs(box, *command)
    assert exit_code == 124, log
