"""What a reap writes to the history, and how it tells a leak from an interruption."""

import shutil
import signal

import pytest

from tests.support import history
from tests.support.gpus import GIB
from tests.support.runner import BuildkiteJob, GitLabJob
from tests.support.sandbox import RUN, gitlab


def test_a_clean_reap_adds_one_entry_and_a_dry_run_or_a_second_reap_none(box):
    box.start_run(env=gitlab(1)).kill_root()
    box.reap("--dry-run"), box.jobtrack("status")
    assert history.listed(box) == []
    box.reap(), box.reap()
    (entry,) = history.listed(box)
    assert (entry["by"], entry["result"], entry["things"]) == ("reap", "clean", [])


def test_an_entry_has_the_test_and_the_gpus_and_no_command_line(box, gpus):
    test = {"PYTEST_CURRENT_TEST": "t.py::test_a (setup)"}
    run = box.start_run("double_fork", env=gitlab(1) | gpus.add_card() | test)
    gpus.add_client(run, "double_fork", 70 * GIB)
    run.kill_root()
    box.reap(env=gitlab(1, CI_JOB_STATUS="failed"))
    (entry,) = history.listed(box)
    gpu, worker = entry["things"]
    assert (gpu["kind"], gpu["gpus"], gpu["memory"], gpu["test"]) == ("gpu", ["0"], 70 * GIB, "t.py::test_a")
    assert (worker["ids"], worker["gpus"]) == ([str(run.pid("double_fork"))], ["0"])
    assert (entry["leaks"], entry["gpus_freed"]) == (1, 1)
    assert "worker.py" not in str(entry)


@pytest.mark.parametrize(
    ("status", "counted_as", "tag"),
    [
        ("success", "leaks", "failure"),
        ("canceled", "interrupted", "skipped"),
        ("timedout", "interrupted", "skipped"),
        (None, "unclear", "failure"),
    ],
)
def test_the_jobs_status_decides_and_fail_on_leak_stays_as_it_was(box, status, counted_as, tag):
    box.start_run("double_fork", env=gitlab(1)).kill_root()
    assert box.reap("--junit=leaks.xml", "--fail-on-leak", env=gitlab(1, CI_JOB_STATUS=status)).code == 1
    junit = (box.path / "leaks.xml").read_text()
    assert [one for one in ("failure", "skipped") if f"<{one}" in junit] == [tag]
    (entry,) = history.listed(box)
    assert [key for key in ("leaks", "interrupted", "unclear") if entry[key]] == [counted_as]


@pytest.mark.parametrize(
    ("last_line", "ending"),
    [
        ("exit 1", "exited"),
        ("kill -SEGV $$", "exited"),
        ("kill -KILL $$", "killed"),
        ("timeout 0.01 sleep 600", "timed_out"),
        ("wait", "cancelled"),
    ],
)
def test_run_sees_how_its_command_has_ended(box, last_line, ending):
    workers = box.workers()
    wrapper = box.start([*RUN, "bash", "-c", f"{workers.script('plain_child')}; {last_line}"], gitlab(1))
    workers.ready("plain_child")
    if ending == "cancelled":
        wrapper.send_signal(signal.SIGTERM)
    wrapper.wait()
    # A run that had exited has leaked, even if its job is cancelled later.
    box.reap("--junit=leaks.xml", env=gitlab(1, CI_JOB_STATUS="canceled"))
    assert ("<failure" in (box.path / "leaks.xml").read_text()) == (ending == "exited")
    assert [entry["ending"] for entry in history.listed(box)] == [ending]


def test_a_cancel_after_the_jobs_timeout_is_that_timeout(box):
    job = gitlab(1, CI_JOB_STARTED_AT="2026-01-01T00:00:00Z", CI_JOB_TIMEOUT=60)
    box.run([*RUN, "sh", "-c", "kill $$"], job)
    assert history.listed(box)[0]["ending"] == "timed_out"


@pytest.mark.parametrize(("body", "ending"), [("pass", "exited"), ("raise KeyboardInterrupt", "unknown")])
def test_the_plugin_sees_that_pytest_has_ended_by_itself(box, body, ending):
    box.write("test_it.py", f"def test_it(): {body}")
    box.run(["pytest", "-p", "jobtrack", "--jobtrack"])
    box.reap()
    assert history.listed(box)[0]["ending"] == ending


def test_what_is_unknown_is_unresolved_until_a_later_reap_settles_it(box, slurm):
    box.jobtrack("record-job", slurm.submit("--hold"), env=gitlab(1))
    after_script = gitlab(1, CI_JOB_STATUS="success")
    assert box.reap(env=after_script | {"SLURM_CONF": box.path / "none.conf"}).code == 3
    assert history.ranked(box, "project")["a/b"]["unresolved"] == 1
    assert box.reap(env=after_script).code == 0
    counts = history.ranked(box, "project")["a/b"]
    assert (counts["runs"], counts["leaks"], counts["unresolved"]) == (1, 1, 0)


def test_the_leaks_of_many_tests_are_all_counted_in_an_entry_of_bounded_size(box):
    script = 'for n in $(seq 80); do PYTEST_CURRENT_TEST="t.py::test_$n (call)" setsid -f sleep 600; done'
    box.run([*RUN, "bash", "-c", script])
    (entry,) = history.listed(box)
    assert entry["leaks"] == 80
    assert len(entry["things"]) <= 52


def test_a_history_that_cannot_be_written_is_a_warning(box):
    run = box.start_run("double_fork")
    box.write("state/history", "")
    result = box.reap()
    assert result.code == 0
    assert "cannot write the history" in result.err
    assert run.left() == set()


@pytest.mark.parametrize(
    ("system", "limit", "ending", "seconds"),
    [
        (GitLabJob, {"RUNNER_SCRIPT_TIMEOUT": "0m0.5s"}, "timed_out", None),
        (GitLabJob, {"RUNNER_SCRIPT_TIMEOUT": "10m"}, "cancelled", 600),
        (GitLabJob, {"RUNNER_SCRIPT_TIMEOUT": "1"}, "cancelled", None),
        (BuildkiteJob, {"BUILDKITE_TIMEOUT": "false"}, "cancelled", None),
        (BuildkiteJob, {"BUILDKITE_TIMEOUT": "1"}, "cancelled", 60),
    ],
)
def test_a_cancel_when_the_scripts_time_is_up_is_that_timeout(box, system, limit, ending, seconds):
    system(box, 1).step("jobtrack run -- sh -c 'kill $(ps -o ppid= $PPID); sleep 600' || true", **limit)
    assert history.listed(box)[0]["ending"] == ending
    opened = box.records("run", box.output / ".jobtrack")[0]
    if seconds:
        assert seconds / 2 < opened["script_times_out"] - opened["time"] < seconds


def test_an_entry_has_the_ports_and_a_name_that_the_kernel_has_cut(box):
    (server := box.folder() / "a-server-with-a-long-name").symlink_to(shutil.which("sleep"))
    run = box.start_run(
        "listening", "retitled", env={"WORKER_TITLE": "[pytest-xdist idle]", "ROOT_SCRIPT": f"{server} 600 &"}
    )
    run.kill_root()
    box.reap()
    (entry,) = history.listed(box)
    assert {server.name, "pytest-xdist worker"} < {one["name"] for one in entry["things"]}
    assert f"port {run.ready('listening').split()[1]}" in box.jobtrack("history", "--run", entry["run"][:8].upper()).out


def test_a_slurm_job_that_cannot_be_cancelled_is_in_the_metrics_until_it_is(box, slurm):
    box.jobtrack("record-job", slurm.submit("--hold"), env=gitlab(1))
    box.write("bin/scancel", "#!/bin/sh\necho 'Access/permission denied' >&2; exit 1\n").chmod(0o755)
    refusing = {"PATH": f"{box.path}/bin:{box.env['PATH']}", "JOBTRACK_SLURM_BACKEND": "cli"}
    for env, count in ((refusing, 1), ({}, 0)):
        box.reap(env=gitlab(1) | env)
        assert history.metrics(box)["jobtrack_unknown_slurm_jobs", "a/b"] == count
