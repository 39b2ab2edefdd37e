"""No log and no working directory is so broken that jobtrack fails or holds up the job."""

import contextlib
import fcntl
import os
import subprocess
import sys

import pytest

from tests.support.sandbox import RUN, wait_until
from tests.support.slurm import HELD

COMMANDS = {
    "record-pid --guard": "jobtrack record-pid --guard $$",
    "record-job": "jobtrack record-job 12",
    "record-job, with a warning": "JOBTRACK_STATE_DIR=/dev/null/state jobtrack record-job 12",
    "spare": "jobtrack spare --job 12",
    "JobTracker": f"{sys.executable} -c 'import jobtrack; jobtrack.JobTracker.record_pid()'",
    "run": "jobtrack run -- setsid -f sleep 600",
    "run, with a warning": "JOBTRACK_STATE_DIR=/dev/null/state jobtrack run -- true",
}


@contextlib.contextmanager
def pipe(*, is_full=False, has_reader=True):
    """Yields the end for writing. Nobody reads from it."""
    reader, writer = os.pipe()
    if is_full:
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    if not has_reader:
        os.close(reader)
    yield writer
    os.close(writer)
    if has_reader:
        os.close(reader)


def has_recorded(box):
    return any(path.stat().st_size for path in box.journals(box.output / ".jobtrack"))


@pytest.mark.parametrize("command", COMMANDS)
def test_with_a_log_that_takes_nothing(box, command):
    line = COMMANDS[command]
    with pipe(is_full=True) as full, pipe(has_reader=False) as broken:
        logs = (">/dev/full 2>&1", "<&- >&- 2>&-", f">&{full} 2>&1", f">&{broken} 2>&1")
        jobs = {log: box.start(["bash", "-c", f"{line} {log}; exit $?"], pass_fds=(full, broken)) for log in logs}
        assert {log: job.wait(60) for log, job in jobs.items()} == dict.fromkeys(logs, 0)
    assert has_recorded(box)


@pytest.mark.parametrize("log", [">/dev/full", ">&-"])
def test_a_job_is_submitted_and_recorded_though_sbatchs_line_cannot_be_passed_on(box, slurm, log):
    script = f"set -o pipefail; sbatch {HELD} | jobtrack record-job - {log}; sbatch --wait --wrap true {log}"
    result = box.run([*RUN, "bash", "-ec", script])
    assert result.code == 0, result
    assert (box.output / "jobs.txt").read_text().count("\n") == 3
    assert slurm.queue() == {}


@pytest.mark.parametrize("output", ["../out", "{box}/out"], ids=["relative", "absolute"])
@pytest.mark.parametrize("command", [name for name in COMMANDS if "warning" not in name])
def test_in_a_deleted_working_directory(box, slurm, command, output):
    env = {"JOBTRACK_OUTPUT_DIR": output.format(box=box.path)}
    result = box.shell(f"mkdir gone; cd gone; rmdir ../gone; {COMMANDS[command]}; exit $?", env=env)
    assert result.code == 0
    assert "cannot" not in result.err
    assert has_recorded(box)


def test_run_does_not_fill_a_log_that_its_command_would_not_have_filled(box):
    """As when the caller reads the output only after the end."""
    with pipe() as log:
        job = box.start([*RUN, "bash", "-c", "for n in {1..50}; do echo $n; sleep 0.01; done"], stdout=log)
        assert job.wait(60) == 0


@pytest.mark.parametrize("words", ["reap", "status --json", "sweep --all --older-than=0", "epilog 12"])
def test_a_log_that_is_not_read_holds_no_command_past_its_deadline(box, words):
    box.start_run("double_fork").kill_root()
    with pipe(is_full=True) as log:
        command = box.start(["jobtrack", *words.split(), "--deadline=2"], stdout=log, stderr=subprocess.PIPE)
        complaint = command.communicate(timeout=60)[1]
    assert command.returncode == 0
    assert complaint == b"jobtrack: cannot print the report: the log was not read in time\n"


def test_the_junit_file_and_the_step_summary_do_not_wait_for_the_log(box):
    box.start_run("double_fork")
    with pipe(is_full=True) as log:
        reap = box.start(["jobtrack", "reap", "--junit=j.xml"], {"GITHUB_STEP_SUMMARY": "summary"}, stdout=log)
        wait_until(lambda: (box.path / "j.xml").exists() and (box.path / "summary").exists())
        assert reap.poll() is None


def test_a_long_report_goes_whole_through_a_log_that_does_not_block(box):
    """Runners that are written in JavaScript hand on such pipes."""
    box.start_run(env={"ROOT_SCRIPT": "for n in {1..100}; do setsid -f sleep 600; done"})
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(writer, False)
    box.start(["jobtrack", "reap", "--json"], stdout=writer)
    os.close(writer)
    with open(reader) as log:
        assert log.read().count('"outcome": "ended"') == 101
