"""What a reap notes of a run that was cut short, and who gets to see it."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.hangs import ALL, AS_UNDER_YAMA, REMEDY, innermost, replace_py_spy, wait_for_ranks, write_job
from tests.support.sandbox import RUN, alive, gitlab, squeezed, wait_until


@pytest.fixture(autouse=True)
def job(box):
    write_job(box)


def cancel_under_run(box, *command, signum=signal.SIGTERM, env=None, ranks=4):
    """Returns the report."""
    with open(box.path / "log", "w") as log:
        run = box.start([*RUN, *(command or ["pytest"])], env, stdout=subprocess.DEVNULL, stderr=log)
    pids = wait_for_ranks(box, ranks)
    run.send_signal(signum)
    run.wait(60)
    assert not any(map(alive, pids))
    return squeezed((box.path / "log").read_text())


def start_recorded(box, env=None, guard=False):
    box.write("conftest.py", f"from jobtrack import JobTracker; JobTracker.record_pid(guard={guard})")
    tests = box.start(["pytest"], env, stdout=subprocess.DEVNULL)
    return tests, wait_for_ranks(box)


def test_the_odd_rank_leads_and_nothing_has_a_value_an_argument_or_source(box):
    report = cancel_under_run(box, env=gitlab(1))

    first, odd_rank, place, _, *rest = report.partition("Where the run was:")[2].splitlines()
    assert (first, odd_rank[-16:], place) == ("", " rank.py  rank 3", "  load_weights  rank.py:11")
    assert rest[0].endswith("ranks 0, 1, 2") and report.count("all_reduce") == 1
    assert "test_serve  test_it.py:9" in report and "pluggy" not in report and "subprocess.py" not in report
    assert "did not finish: test_it.py::test_serve (" in report
    assert f"All stacks: {box.output}/stacks.txt" in report
    in_file = (box.output / "stacks.txt").read_text()
    assert in_file.count("all_reduce") == 3 and "pluggy" in in_file

    later = box.reap(env=gitlab(1))
    assert innermost(later.json["earlier"][0]["whereabouts"]) == ALL
    assert [test["name"] for test in later.json["runs"][0]["tests"]] == ["test_it.py::test_serve"]
    everything = report + later.out + "".join(path.read_text() for path in box.files_apart_from_history(box.output))
    assert [secret for secret in ("Hunter11", "x1y2z3", "# Source") if secret in everything] == []


def test_the_stacks_are_taken_before_run_passes_a_signal_on(box):
    report = cancel_under_run(box, sys.executable, "rank.py", signum=signal.SIGHUP, ranks=1)
    assert "all_reduce  rank.py:8" in report


def test_idle_workers_come_after_the_test_that_hangs(box):
    test = """
        import multiprocessing, runpy

        def test_it():
            pools = [multiprocessing.get_context(how).Pool(2) for how in ("spawn", "forkserver")]
            assert [pool.apply(abs, [-1]) for pool in pools] == [1, 1]
            runpy.run_path("rank.py")
    """
    box.write("test_it.py", test)
    assert re.search(r"Where the run was:\n.*pytest\n  all_reduce", cancel_under_run(box, ranks=1))


def test_a_pytest_that_a_limit_of_the_projects_own_has_ended_counts_as_cut_short(box):
    run = box.start([*RUN, "sh", "-c", "pytest & echo $! >pid; wait; exit 124"], stderr=subprocess.PIPE)
    wait_for_ranks(box)
    os.kill(int((box.path / "pid").read_text()), signal.SIGTERM)
    assert b"load_weights" in run.communicate()[1]


def test_a_process_that_is_no_python_has_its_state(box):
    script = f"sleep 600 & kill -STOP $!; {sys.executable} rank.py; :"
    report = cancel_under_run(box, "sh", "-c", script, ranks=1)
    assert "  sh  sleeping in " in report
    assert "  stopped in " in report


def test_a_run_that_ends_by_itself_starts_no_py_spy(box):
    replace_py_spy(box, f"touch {box.path}/asked")
    recorded = f"{sys.executable} -c 'import time; time.sleep(600)' & jobtrack record-pid $!"
    result = box.run([*RUN, "sh", "-c", f"{box.workers().script('double_fork')}; {recorded}"])
    assert "killed 2 processes" in result.err and "Where" not in result.err
    assert not (box.path / "asked").exists() and not (box.output / "stacks.txt").exists()


def test_the_variable_turns_it_off(box):
    replace_py_spy(box, f"touch {box.path}/asked")
    assert "Where" not in cancel_under_run(box, env={"JOBTRACK_NO_STACKS": "1"})
    assert not (box.path / "asked").exists() and not (box.output / "stacks.txt").exists()


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("exec sleep 600", "no stack: "),
        ("echo 'Error: Hunter11' >&2; exit 1", "no stack: py-spy could not read it"),
        ("echo '[{'", "no stack: py-spy could not read it"),
    ],
    ids=["hangs", "fails", "prints nonsense"],
)
def test_a_broken_py_spy_leaves_each_processs_state_and_a_clean_reap(box, script, problem):
    replace_py_spy(box, script)
    report = cancel_under_run(box)
    assert re.search(rf"ranks 0, 1, 2  sleeping in \w+  {problem}", report), report
    assert "Hunter11" not in report
    assert report.endswith("Clean.\n")
    wait_until(lambda: not box.processes())


def test_where_only_an_ancestor_may_read_the_anchor_does(box):
    replace_py_spy(box, AS_UNDER_YAMA)
    report = cancel_under_run(box)
    assert innermost(box.reap().json["earlier"][0]["whereabouts"]) == ALL
    assert REMEDY not in report and report.endswith("Clean.\n")
    assert "x1y2z3" not in (box.output / "stacks.txt").read_text()


def test_the_anchor_stays_for_a_worker_that_only_it_ties_to_the_run(box):
    replace_py_spy(box, AS_UNDER_YAMA)
    unmarked = f"env -i prlimit --locks=unlimited setsid -f {sys.executable} rank.py; sleep 600"
    report = cancel_under_run(box, "sh", "-c", unmarked, ranks=1)
    assert report.count(REMEDY) == 1


def test_where_the_kernel_refuses_pytest_gives_its_own_stack_and_goes_on(box):
    replace_py_spy(box, AS_UNDER_YAMA)
    tests, ranks = start_recorded(box)
    for _ in range(2):
        assert innermost(box.jobtrack("status", "--stacks", "--json").json["whereabouts"]) == ["test_serve"]
    assert box.jobtrack("status", "--stacks").out.count(REMEDY) == 1
    assert all(map(alive, [tests.pid, *ranks]))
    checks = {check["name"]: check for check in box.jobtrack("doctor", "--json").json["checks"]}
    assert checks["stacks"]["status"] == "warn" and REMEDY in checks["stacks"]["remedy"]


def test_status_shows_a_live_runs_stacks_and_changes_nothing(box):
    tests, ranks = start_recorded(box, gitlab(1))
    before = {path: path.read_bytes() for path in box.files_apart_from_history(box.output)}

    assert innermost(box.jobtrack("status", "--stacks", "--json").json["whereabouts"]) == ALL
    assert "Where the run is:" in box.jobtrack("status", "--stacks", env=gitlab(1)).out
    assert box.jobtrack("status", "--json").json["whereabouts"] == []
    assert box.jobtrack("status", "--stacks", "--json", env=gitlab(2)).json["whereabouts"] == []

    assert all(map(alive, [tests.pid, *ranks]))
    assert {path: path.read_bytes() for path in box.files_apart_from_history(box.output)} == before


@pytest.mark.parametrize("status", ["canceled", "failed"], ids=["a cancel", "a script's timeout"])
def test_after_script_shows_the_ranks_that_have_outlived_pytest(box, status):
    tests, _ = start_recorded(box, gitlab(1))
    tests.kill(), tests.wait()
    assert innermost(box.reap(env=gitlab(1, CI_JOB_STATUS=status)).json["whereabouts"]) == ALL[:-1]


def test_the_reap_of_a_live_run_by_hand_shows_its_stacks(box):
    box.start(["sh", "-c", f"jobtrack record-pid $$; exec {sys.executable} rank.py"])
    wait_for_ranks(box, 1)
    assert innermost(box.reap("--yes").json["whereabouts"]) == ["all_reduce"]


def test_a_guards_stacks_wait_for_the_jobs_own_reap_and_show_in_no_other_job(box):
    tests, _ = start_recorded(box, gitlab(1), guard=True)
    tests.kill(), tests.wait()
    wait_until(lambda: not box.processes())
    for json in ([], ["--json"]):
        assert "load_weights" not in box.jobtrack("status", *json, env=gitlab(2, CI_PROJECT_PATH="c/d")).out
    assert "load_weights" in box.jobtrack("reap", env=gitlab(1)).out


@pytest.mark.parametrize("json", [[], ["--json"]], ids=["text", "JSON"])
@pytest.mark.parametrize("other", [gitlab(2, CI_PROJECT_PATH="c/d"), {"CI": "true"}], ids=["GitLab", "an unknown CI"])
def test_another_projects_sweep_writes_the_stacks_to_the_runs_directory_only(box, other, json):
    tests, ranks = start_recorded(box, gitlab(1))
    tests.kill(), tests.wait()
    own_output, summary = box.folder(), box.write("summary", "")
    env = other | {"JOBTRACK_OUTPUT_DIR": own_output, "GITHUB_STEP_SUMMARY": summary}

    result = box.jobtrack("sweep", "--older-than=0", *json, env=env)

    assert not any(map(alive, ranks)), result
    assert "load_weights" not in result.out + result.err + summary.read_text()
    assert "stacks.txt" not in result.out
    assert list(own_output.iterdir()) == []
    assert "load_weights" in (box.output / "stacks.txt").read_text()


def test_under_an_unknown_ci_system_run_shows_its_own_stacks(box):
    assert "load_weights" in cancel_under_run(box, env={"CI": "true", "JOBTRACK_OUTPUT_DIR": None})


def test_slurm_says_why_each_job_waits_and_where_it_runs(box, slurm):
    script = f"""
        sbatch -J later --begin=now+1hour --wrap true
        sbatch -J busy --wrap 'touch running; sleep 600'
        srun -J waiting --begin=now+1hour true &
        until [ -e running ] && squeue -h -n waiting | grep -q .; do sleep 0.05; done
        {sys.executable} rank.py
    """
    report = cancel_under_run(box, "sh", "-c", script, ranks=1)

    jobs = [one for one in box.reap().json["earlier"][0]["whereabouts"] if one["kind"] == "job"]
    assert {one["name"]: (one["state"], one["waits_for"], bool(one["nodes"])) for one in jobs} == {
        "later": ("PENDING", "BeginTime", False),
        "waiting": ("PENDING", "BeginTime", False),
        "busy": ("RUNNING", "", True),
    }
    assert all(0 <= one["seconds"] < 120 for one in jobs)
    assert report.count(" s: BeginTime") == 2 and "busy  RUNNING on " in report


def test_a_worker_on_an_ssh_host_is_seen_before_the_end_of_its_client_ends_it(box, hosts):
    hosts.start("node")
    worker = f"""
        import pathlib, sys
        def read_orders(): pathlib.Path("{box.path}/up").touch(); sys.stdin.read()
        read_orders()
    """
    box.path.chmod(0o777)
    script = (
        f"sleep 600 | ssh node {sys.executable} {box.write('worker.py', worker)} & until [ -e up ]; do sleep 0.05; done"
    )
    result = hosts.run(f"{script}; kill -TERM $PPID; wait")
    assert "worker.py  on node\n  read_orders  worker.py:3" in squeezed(result.err), result
