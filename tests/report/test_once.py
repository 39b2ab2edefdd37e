"""A report is short, comes once in a job's log, and stays in the output directory."""

import os

from jobtrack.report import plain
from jobtrack.results import Life, OpenTest, Report, RunSummary
from tests.support.sandbox import RUN, gitlab, unfolded

TEST = (
    "tests/integration/distributed/test_tensor_parallel.py::TestServing::test_generates[llama-3-70b-instruct-tp8-fp8]"
)
LEAK = ["sh", "-c", "setsid -f sleep 600"]


def kept(box):
    return unfolded((box.output / "jobtrack-report.txt").read_text())


def test_the_jobs_reap_only_counts_what_run_has_reported_and_anyone_else_gets_it_all(box):
    assert "killed  pid" in box.run([*RUN, *LEAK], gitlab(1)).err
    assert "killed  pid" in box.jobtrack("status", env=gitlab(1)).out
    after_script = box.jobtrack("reap", env=gitlab(1)).out
    assert after_script.startswith("jobtrack found nothing left to end.\nEarlier, jobtrack killed 1 process.\n")
    assert "killed  pid" not in after_script

    box.run([*RUN, *LEAK], gitlab(2))
    assert "killed  pid" in box.jobtrack("reap", "--all").out


def test_the_output_directory_says_what_each_run_has_ended_whatever_comes_later(box):
    box.run([*RUN, "sh", "-c", "setsid -f tail -f /dev/null --pid=1 -n 4242424242"])
    box.run([*RUN, "true"])
    before = kept(box)
    box.jobtrack("reap"), box.jobtrack("status")
    assert kept(box) == before
    assert before.count("# jobtrack run, ") == 2
    assert "  tail  " in before
    assert "4242424242" not in before


def test_a_reap_keeps_its_report_and_a_dry_run_does_not(box):
    run = box.start_run("double_fork")
    box.reap("--dry-run")
    assert not (box.output / "jobtrack-report.txt").exists()
    box.reap()
    assert f"pid {run.pid('double_fork')}" in kept(box)


def test_lines_are_short_and_name_their_test_once(box):
    script = "jobtrack record-pid $$; for n in $(seq 60); do sleep 600 & done; tail -f /dev/null & echo $!"
    pid = box.shell(script, env={"PYTEST_CURRENT_TEST": f"{TEST} (call)"}).out.split()[-1]
    for words in (["who", pid], ["status"], ["reap"], ["history"]):
        output = box.jobtrack(*words).out_as_printed
        assert output.count(TEST) == 1
        assert max(map(len, output.splitlines())) <= 160


def test_a_sweep_does_not_take_earlier_work_for_its_own(box):
    box.run([*RUN, *LEAK], gitlab(f"73{os.getpid()}"))
    box.start_run("plain_child", "double_fork", env=gitlab(f"74{os.getpid()}")).kill_root()
    report = box.jobtrack("sweep", "--older-than=0").out
    assert report.startswith("jobtrack killed 2 processes.\nEarlier, jobtrack killed 1 process.\n")


def test_many_unfinished_tests_take_several_lines():
    tests = tuple(OpenTest(f"{TEST}{number}", 5) for number in range(4))
    lines = plain.text_of(Report(runs=(RunSummary("1" * 15, Life.OVER, "gpu07", tests=tests),))).lead
    assert [line.text.count(TEST) for line in lines[1:]] == [1, 1, 1, 1]
