"""record-pid, record-job and JobTracker."""

import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.sandbox import NOBODY, gitlab, wait_until
from tests.support.terminal import Terminal

CALLS = {
    "subprocess": 'subprocess.run(["jobtrack", "record-pid"], check=True)',
    "os.system": 'os.system("jobtrack record-pid; true")',
    "timeout": 'subprocess.run("timeout 60 jobtrack record-pid; true", shell=True)',
    "uv run": 'subprocess.run(["uv", "run", "--no-project", "--offline", "jobtrack", "record-pid"], check=True)',
    "python -m": 'subprocess.run([sys.executable, "-m", "jobtrack", "record-pid"], check=True)',
    "own pid": 'subprocess.run(["jobtrack", "record-pid", str(os.getpid())], check=True)',
    "JobTracker": "from jobtrack import JobTracker; JobTracker.record_pid()",
}
SLOW_TEST = """
    import pathlib, time, pytest

    @pytest.fixture
    def engine():
        yield
        time.sleep(0.3)
        pathlib.Path("torn-down").touch()

    def test_quick():
        pass

    def test_slow(engine):
        pathlib.Path("started").touch()
        time.sleep(600)
"""


@pytest.mark.parametrize(
    ("call", "xdist"),
    [*((call, "") for call in CALLS), *((call, "-p xdist -n 2") for call in ("timeout", "own pid", "JobTracker"))],
)
def test_record_pid_in_a_conftest_finds_pytest(box, call, xdist):
    box.write("suite/deep/conftest.py", f"import os, subprocess, sys\n{CALLS[call]}\n")
    box.write("suite/deep/test_it.py", "def test_it(): pass")
    pytest_process = box.start(["pytest", "-q", *xdist.split()])
    assert pytest_process.wait() == 0
    assert (box.output / "pytest.pid").read_text() == f"{pytest_process.pid}\n"
    assert len(box.journals()) == 1
    assert {record["root"]["pid"] for record in box.records("run")} == {pytest_process.pid}


@pytest.mark.parametrize(("xdist", "reapers"), [("", 1), ("", 2), ("-p xdist -n 1", 2)])
def test_a_live_pytest_runs_its_teardown_and_writes_its_junit_file(box, xdist, reapers):
    box.write("conftest.py", f"import subprocess\n{CALLS['subprocess']}")
    box.write("test_it.py", SLOW_TEST)
    box.start(["pytest", "-q", "--junitxml=junit.xml", *xdist.split()])
    wait_until((box.path / "started").exists)

    started = [box.start(["jobtrack", "reap", "--grace", "40"]) for _ in range(reapers)]

    assert [reaper.wait() for reaper in started] == [0] * reapers
    assert (box.path / "torn-down").exists()
    assert "test_quick" in [case.get("name") for case in ElementTree.parse(box.path / "junit.xml").iter("testcase")]


def test_a_pytest_that_ignores_sigint_is_not_waited_for(box):
    box.write("conftest.py", CALLS["JobTracker"])
    box.write("test_it.py", SLOW_TEST)
    process = box.start(["sh", "-c", "trap '' INT; exec pytest"])
    wait_until((box.path / "started").exists)
    assert box.reap("--grace", "1h", "--deadline", "2h", timeout=60).code == 0
    assert process.wait() == -signal.SIGTERM


def test_a_nested_pytest_leaves_pytest_pid_to_the_outer_one(box):
    box.write("conftest.py", CALLS["JobTracker"])
    box.write("inner.py", "def test_inner(): pass")
    box.write("test_it.py", "import subprocess\ndef test_it(): subprocess.run(['pytest', 'inner.py'], check=True)")
    outer = box.start(["pytest", "-q"])
    assert outer.wait() == 0
    assert (box.output / "pytest.pid").read_text() == f"{outer.pid}\n"
    assert sorted("parent" in record for record in box.records("run")) == [False, True]


def test_recording_twice_changes_nothing(box):
    child = box.start(["sleep", "600"])
    first = box.jobtrack("record-pid", child.pid)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in box.path.rglob("*") if path.is_file()}
    assert box.jobtrack("record-pid", child.pid).out == first.out
    assert first.out.startswith(f"recorded pid {child.pid} (sleep) as run ")
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in before} == before


@pytest.mark.parametrize("pid", ["1", "0", "-1", "abc", "4194303"])
def test_record_pid_refuses(box, pid):
    assert box.jobtrack("record-pid", "--", pid).code == 2
    assert box.journals() == []


def test_record_pid_refuses_an_interactive_shell(box):
    with Terminal(box, ["bash", "--norc"], {"PS1": "ready> "}) as terminal:
        terminal.answer("ready> ", "jobtrack record-pid; exit $?\n")
        assert terminal.exit_code() == 2
        assert box.journals() == []
        assert "interactive shell" in terminal.screen


def test_record_job_joins_the_run_it_is_called_from(box):
    box.start_run(how="command", env={"ROOT_SCRIPT": "env -i $(env | grep ^JOBTRACK_) $(which jobtrack) record-job 12"})
    box.jobtrack("record-job", "13")
    box.jobtrack("record-job", "14")
    journals = [[json.loads(line) for line in path.read_text().splitlines()] for path in box.journals()]
    jobs = {"root" in records[0]: [record["id"] for record in records[1:]] for records in journals}
    assert jobs == {True: ["12"], False: ["13", "14"]}
    assert (box.output / "jobs.txt").read_text() == "12\n13\n14\n"


def test_record_job_reads_sbatchs_output_and_passes_it_on(box):
    printed = b"quota: 80 of 100 used\nSubmitted batch job 12 on cluster far\n\xff13\n14"
    result = box.jobtrack("record-job", "-", stdin=printed)
    assert result.code == 0
    assert os.fsencode(result.out) == printed
    assert (box.output / "jobs.txt").read_text() == "12;far\n14\n"
    assert box.jobtrack("record-job", "-", stdin=b"sbatch: error: limit 12 reached\n").code == 2


@pytest.mark.parametrize("bad", ["abc", "0", "", "4294967325", "12;rm -rf", "12_[3-1]", "12;all"])
def test_a_malformed_id_exits_2_and_loses_no_good_one(box, bad):
    assert box.jobtrack("record-job", "7", bad, "8").code == 2
    assert (box.output / "jobs.txt").read_text() == "7\n8\n"


def test_appending_keeps_a_last_line_that_has_no_newline(box):
    path = box.write("out/jobs.txt", "7\r\n8".encode("utf-16"))
    box.jobtrack("record-job", "9")
    assert path.read_bytes().decode("utf-16").split() == ["7", "8", "9"]


def test_32_writers_at_once_lose_no_id(box):
    code = """
import sys
from jobtrack import JobTracker
sys.stdin.read()
for number in range(50): JobTracker.record_job(int(sys.argv[1]) + number)
"""
    writers = [box.start([sys.executable, "-c", code, 1 + 50 * index], stdin=subprocess.PIPE) for index in range(32)]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 32
    expected = list(range(1, 1601))
    assert sorted(map(int, (box.output / "jobs.txt").read_text().split())) == expected
    for folder in (box.state / "runs", box.output / ".jobtrack"):
        assert sorted(int(record["id"]) for record in box.records("job", folder)) == expected


def test_the_four_methods_make_the_directory_and_name_the_files(box):
    code = "from jobtrack import JobTracker as T; print(T.get_pid_file(), T.get_jobs_file())"
    result = box.python(code, env={"JOBTRACK_OUTPUT_DIR": None, "OUTPUT_PATH": "a/b"})
    assert result.out.split() == [f"{box.path}/a/b/pytest.pid", f"{box.path}/a/b/jobs.txt"]
    assert (box.path / "a/b").is_dir()


def test_a_relative_directory_stays_where_it_was_when_a_test_changes_directory(box):
    code = "import os; from jobtrack import JobTracker as T; T.record_pid(); os.chdir('state'); T.record_job(12)"
    box.python(code, env={"JOBTRACK_OUTPUT_DIR": "out"})
    assert (box.output / "jobs.txt").read_text() == "12\n"


def test_the_tracker_warns_through_the_hosts_loguru_and_never_raises(box):
    result = box.python("""
        from loguru import logger
        from jobtrack import JobTracker
        class Awkward:
            def __str__(self): raise RuntimeError("no text")
        logger.remove()
        logger.add(lambda line: print(line, end=""), format="{level} {message}")
        for bad in (None, "{x}", "", -3, 1.5, Awkward()):
            JobTracker.record_job(bad)
    """)
    assert result.code == 0
    assert result.err == ""
    assert [line.split()[0] for line in result.out.splitlines()] == ["WARNING"] * 6


def test_recording_imports_only_the_standard_library(box):
    code = """
        import sys
        from jobtrack import JobTracker
        JobTracker.record_pid(); JobTracker.record_job(1)
        print(*sorted({"click", "loguru", "psutil", "rich", "pynvml", "subprocess"} & set(sys.modules)))
    """
    assert box.python(code).out == "\n"


@pytest.mark.parametrize("broken", ["JOBTRACK_OUTPUT_DIR", "JOBTRACK_STATE_DIR"])
def test_one_read_only_directory_is_a_warning_and_the_other_serves(box, broken):
    user = NOBODY if os.getuid() == 0 else None
    env = gitlab(1, JOBTRACK_OUTPUT_DIR=box.folder(), JOBTRACK_STATE_DIR=box.folder()) | {
        broken: box.folder(mode=0o555)
    }
    recorded = box.jobtrack("record-job", "12", env=env | gitlab(2), user=user)
    assert recorded.code == 0
    assert "cannot write" in recorded.err
    run = box.start_run("double_fork", env=env, user=user)
    assert box.reap(env=env, user=user).code == 0
    assert run.left() == set()


@pytest.mark.root
def test_a_full_disk_fails_no_test_run_and_tears_no_id(box):
    box.write(
        "conftest.py",
        "from jobtrack import JobTracker as T\nT.record_pid()\nfor n in range(3000): T.record_job(100000 + n)",
    )
    box.write("test_it.py", "def test_it(): pass")
    script = "mkdir out; mount -t tmpfs -o size=16k none out; pytest -q >&2; cat out/jobs.txt"
    result = box.run(["unshare", "--mount", "bash", "-ec", script])
    assert result.code == 0
    assert 0 < len(result.out.split()) < 3000
    assert all(len(word) == 6 for word in result.out.split())
    assert len(box.records("job")) == 3000


def test_the_ledger_holds_no_environment_and_no_command_line(box):
    secret = "glcbt-64_s3cr3ts3cr3ts3cr3t"
    env = gitlab(1, CI_JOB_TOKEN=secret, CI_JOB_URL=f"https://ci:{secret}@gitlab.example/1")
    box.jobtrack("run", "--", "sh", "-c", f"setsid -f sh -c 'sleep 600; :' {secret}; jobtrack record-job 12", env=env)
    written = b"".join(path.read_bytes() for path in box.path.rglob("*") if path.is_file())
    assert b'"type":"reaped"' in written
    assert b"s3cr3t" not in written
