"""A report is short, comes once in a job's log, and stays in the output directory."""

from tests.support.sandbox import RUN, gitlab

TEST = (
    "tests/integration/distributed/test_tensor_parallel.py::TestServing::test_generates[llama-3-70b-instruct-tp8-fp8]"
)
LEAK = ["sh", "-c", "setsid -f sleep 600"]


def kept(box):
    return (box.output / "jobtrack-report.txt").read_text()


def test_the_jobs_reap_only_counts_what_run_has_reported_and_anyone_else_gets_it_all(box):
    assert "killed  pid" in box.run([*RUN, *LEAK], gitlab(1)).err
    assert "killed  pid" in box.jobtrack("status", env=gitlab(1)).out
    after_script = box.jobtrack("reap", env=gitlab(1)).out
    assert "`jobtrack run` has already killed 1 process" in after_script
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
        output = box.jobtrack(*words).out
        assert output.count(TEST) == 1
        assert max(map(len, output.splitlines())) <= 160
