"""The stacks of a hang under Yama. Ubuntu's default is scope 1: only an ancestor may read a process."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.hangs import ALL, REMEDY, innermost, wait_for_ranks, write_job
from tests.support.sandbox import alive

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
PYTHON = "/opt/venv/bin/python"
# The 3 s that a reap has for stacks are barely enough on an emulated CPU.
UNHURRIED_JOBTRACK = """
import runpy
from jobtrack.reap import hangs
hangs._LONGEST_DELAY *= 10
runpy.run_module("jobtrack", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def job(box):
    write_job(box)
    # The host has Slurm's commands, but no controller runs during these tests.
    box.env["JOBTRACK_NO_CAPTURE"] = "1"
    before = SCOPE.read_text()
    yield
    SCOPE.write_text(before)


def check_of_doctor(box):
    return next(check for check in box.jobtrack("doctor", "--json").json["checks"] if check["name"] == "stacks")


@pytest.mark.parametrize(("scope", "live", "at_the_end"), [(0, ALL, ALL), (1, ALL[-1:], ALL), (2, ALL[-1:], ALL[-1:])])
def test_what_can_be_had_without_root(box, scope, live, at_the_end):
    SCOPE.write_text(str(scope))
    command = [PYTHON, "-c", UNHURRIED_JOBTRACK, "run", "--grace=120", "--", PYTHON, "-m", "pytest"]
    run = box.start(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    ranks = wait_for_ranks(box)

    assert innermost(box.jobtrack("status", "--stacks", "--json").json["whereabouts"]) == live
    assert check_of_doctor(box)["status"] == ("warn" if scope else "ok")
    run.send_signal(signal.SIGTERM)
    report = run.communicate()[1].decode()

    assert innermost(box.reap().json["earlier"][0]["whereabouts"]) == at_the_end, report
    assert report.count(REMEDY) == (at_the_end != ALL)
    assert report.endswith("Clean.\n")
    assert run.returncode == 2  # That of a pytest that was interrupted.
    assert not any(map(alive, ranks))
