"""What a new user reads after real runs."""

import signal
import subprocess
import sys

import pytest

from tests.support.sandbox import RUN, gist, gitlab, squeezed, wait_until

SUITE = """
    import pathlib, time

    def test_quick():
        pass

    def test_slow():
        pathlib.Path("up").touch()
        time.sleep(600)
"""
CANCELLED = gitlab(1, CI_JOB_STATUS="canceled")


def sleepers(box):
    return [process for process in box.processes() if process.name() == "sleep"]


def test_running_jobs_and_a_server_get_a_line_each_with_the_log_of_each_job(box, slurm):
    # The first task of an array has a job ID of its own.
    submit = "sbatch -J train --wrap 'sleep 600; true'; sbatch --array=1-2 --wrap 'sleep 600; true'"
    run = box.start_run("listening", env=gitlab(1, ROOT_SCRIPT=f"({submit}) | jobtrack record-job -"))
    wait_until(lambda: len(sleepers(box)) == 3)
    pid, port = run.ready("listening").split()
    run.kill_root()

    plan = box.jobtrack("reap", "--dry-run", env=CANCELLED).out
    assert plan.startswith(f"jobtrack would cancel 2 Slurm jobs, kill 1 process, and free port {port}.\n")
    assert "with 2 processes inside" in plan
    assert "with 4 processes inside" in plan
    report = squeezed(box.jobtrack("reap", env=CANCELLED).out)
    *_, heading, train, array, root, server, verdict = report.splitlines()
    job = int(train.split()[3])
    assert heading.endswith("was cancelled")
    assert train.endswith(f"(recorded by this run)  log: {box.path}/slurm-{job}.out")
    assert array.endswith(f"(recorded by this run)  log: {box.path}/slurm-{job + 1}_1.out")
    assert root.endswith("had already ended")
    assert server.startswith(f"  killed  pid {pid}")
    assert verdict == "Clean."


@pytest.mark.parametrize(
    ("command", "conftest"),
    [
        ("pytest --jobtrack", ""),
        ("pytest --jobtrack -p xdist -n2", ""),
        ("pytest", "from jobtrack import JobTracker; JobTracker.record_pid()"),
        ("pytest", "import subprocess; subprocess.run(['jobtrack', 'record-pid'])"),
        ("jobtrack run -- pytest -p xdist -n2", ""),
    ],
    ids=["plugin", "plugin with xdist", "JobTracker", "record-pid", "run with xdist"],
)
def test_the_test_that_was_running_is_named_though_it_has_started_nothing(box, command, conftest):
    box.write("conftest.py", conftest)
    box.write("test_it.py", SUITE)
    env = gitlab(1, PYTEST_PLUGINS="jobtrack.pytest_plugin")
    job = box.start(command.split(), env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_until((box.path / "up").exists)
    if "xdist" in command:  # The other worker has to be through with its test.
        wait_until(lambda: any(not scope["name"] for scope in box.records("scope")))
    assert "\nTest begun and not finished yet: test_it.py::test_slow (" in box.jobtrack("status", env=env).out
    job.send_signal(signal.SIGTERM)
    job.wait()
    assert "\nTest that began and did not finish: test_it.py::test_slow (" in box.jobtrack("reap", env=CANCELLED).out


def test_both_copies_of_the_journal_agree_on_which_test_began_last(box):
    box.write("conftest.py", "from jobtrack import JobTracker; JobTracker.record_pid()")
    box.write("test_it.py", "import pytest\n@pytest.mark.parametrize('n', range(300))\ndef test_quick(n): pass")
    assert box.run(["pytest", "-p", "jobtrack"]).code == 0
    one, other = (path.read_text() for path in (*box.journals(), *box.journals(box.output / ".jobtrack")))
    assert one.count("test_quick") == 300
    assert one == other


@pytest.mark.parametrize("flags", ["", "--jobtrack"])
def test_no_test_is_named_when_the_cancel_comes_after_pytest(box, flags):
    box.write("test_it.py", SUITE)
    script = f"pytest -p jobtrack -k quick {flags} && kill -TERM $PPID; sleep 600"
    result = box.run([*RUN, "sh", "-c", script], gitlab(1))
    assert "was cancelled" in result.err
    assert "did not finish" not in result.err


def test_a_test_that_has_killed_its_pytest_is_named_though_the_run_has_ended_by_itself(box):
    box.write("test_it.py", "import os\ndef test_hangs(): os.system('sleep 600 &'); os._exit(1)")
    assert (
        "\nTest that began and did not finish: test_it.py::test_hangs ("
        in box.run([*RUN, "pytest", "-p", "jobtrack"]).err
    )


def test_a_pytest_that_knows_another_state_directory_begins_no_journal_there(box):
    box.write("test_it.py", SUITE)
    elsewhere = "env -u JOBTRACK_OUTPUT_DIR JOBTRACK_STATE_DIR=elsewhere pytest -p jobtrack -k quick"
    result = box.run([*RUN, *elsewhere.split()])
    assert result.code == 0
    assert result.err == ""
    assert not (box.path / "elsewhere").exists()


def test_the_notes_meet_no_mock_and_print_nothing(box):
    suite = """
        import contextlib, pytest
        from unittest import mock

        MOCKED = ("os.open", "os.write", "os.close", "os.fstat", "json.dumps", "builtins.open")

        @pytest.fixture(scope="module")
        def mocks():
            with contextlib.ExitStack() as stack:
                yield [stack.enter_context(mock.patch(name)) for name in MOCKED]

        @pytest.mark.parametrize("name", ["a", 'b"'])
        def test_it(mocks, name):
            assert not any(one.called for one in mocks)
    """
    box.write("test_it.py", suite)
    result = box.run([*RUN, "env", "JOBTRACK_VERBOSE=1", "pytest", "-p", "jobtrack", "-qs"])
    assert result.code == 0, result
    assert result.err == ""
    noted = [scope["name"] for scope in box.records("scope", box.output / ".jobtrack")]
    assert noted == ["test_it.py::test_it[a]", 'test_it.py::test_it[b"]', ""]


def test_a_huge_suite_stops_noting_its_tests_long_before_its_journal_is_too_large(box):
    conftest = """
        import glob
        from jobtrack import JobTracker

        JobTracker.record_pid()

        def pytest_runtest_logfinish():
            with open(*glob.glob("state/runs/*.jsonl"), "a") as journal:
                journal.write(" " * (16 << 20) + '{"v":1,"type":"later"}\\n')
    """
    box.write("conftest.py", conftest)
    box.write("test_it.py", "def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass")
    assert box.run(["pytest", "-p", "jobtrack"]).code == 0
    assert [scope["name"] for scope in box.records("scope")] == ["test_it.py::test_a", "test_it.py::test_b", ""]


def test_stand_ins_and_a_nested_run_are_in_the_json_only(box, slurm):
    inner = "jobtrack run -- sh -c 'touch up; exec sleep 600'"
    box.start([*RUN, "sh", "-c", f"sbatch --hold --wait --wrap true & {inner}; true"], stderr=subprocess.DEVNULL)
    wait_until(lambda: (box.path / "up").exists() and box.records("job"))
    commands = [item["command"] for item in box.jobtrack("status", "--json").items("process")]
    assert sum(command in ("jobtrack keeper", "jobtrack run") for command in commands) == 3
    shown = box.jobtrack("status").out
    assert shown.startswith("jobtrack found 2 runs, holding 1 Slurm job and 3 processes.\n")
    assert "keeper" not in shown


def test_what_is_spared_in_a_nested_run_keeps_the_reader_of_its_output(box):
    writer = "until [ -e go ]; do sleep 0.01; done; echo late && touch survived"
    box.write("inner.sh", f"jobtrack spare -- sh -c 'touch up; {writer}' & until [ -e up ]; do sleep 0.01; done")
    result = box.shell("jobtrack run -- sh -c 'jobtrack run -- sh inner.sh | head -c 0' ")
    assert "cat" not in result.err.split()
    (box.path / "go").touch()
    wait_until((box.path / "survived").exists)


def test_another_try_is_offered_when_slurm_was_down_and_it_helps(box, slurm):
    box.jobtrack("record-job", slurm.submit("--hold"))
    report = box.jobtrack("reap", env={"SLURM_CONF": box.path / "missing.conf"}).out
    (step,) = [line for line in report.splitlines() if line.startswith("Try again: ")]
    assert gist(box.shell(step.removeprefix("Try again: ")).out) == "jobtrack cancelled 1 Slurm job. Clean."


@pytest.mark.parametrize("change", [{"place": {"host": "gpu07"}}, {"v": 99}], ids=["other host", "newer format"])
def test_no_other_try_is_offered_when_it_would_only_say_the_same(box, change):
    box.python("from jobtrack import JobTracker; JobTracker.record_pid()", env=gitlab(1))
    box.rewrite_journals(lambda record: record.update(change))
    result = box.jobtrack("reap", env=gitlab(1))
    assert result.code == 3
    assert "Try again" not in result.out


def test_the_report_of_run_begins_on_a_line_of_its_own(box):
    script = f"{sys.executable} -c 'import time; time.sleep(600)' & printf dots >&2"
    assert box.run([*RUN, "sh", "-c", script]).err.startswith("dots\njobtrack killed 1 process.\n")
