"""When, where and how often a deferred command runs."""

import os
import signal
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import psutil
import pytest

from tests.support.sandbox import alive, gitlab, wait_until

OURS = gitlab(1)
# It says that it has begun, and ends when the test says so.
WAITING = "echo $$ >>begun; until [ -e go ]; do sleep 0.01; done"


def defer(box, script, **how):
    result = box.jobtrack("defer", "--", "sh", "-c", script, env=OURS, **how)
    assert result.code == 0, result


def only(result):
    (item,) = result.items("command")
    return item


def test_the_last_runs_first_and_each_in_its_own_directory(box):
    for name in "abc":
        defer(box, 'basename "$PWD" >>../order', cwd=box.folder(name))
    result = box.reap(env=OURS, cwd="/")
    assert result.code == 0
    assert (box.path / "order").read_text().split() == ["c", "b", "a"]
    assert [item["outcome"] for item in result.items("command")] == ["ended"] * 3
    assert box.journals() == []
    assert list(box.state.rglob("deferred/*")) == []


def test_it_runs_after_the_processes_and_before_the_paths(box):
    workers = box.workers()
    check = f"flock --nonblock {workers.folder}/ignores_sigterm.lock cp scratch/manifest undone"
    script = f"jobtrack record-path scratch; jobtrack defer -- {check}; {workers.script('ignores_sigterm')}"
    assert box.jobtrack("run", "--", "bash", "-ec", f"mkdir scratch; touch scratch/manifest; {script}").code == 0
    assert (box.path / "undone").exists()
    assert not (box.path / "scratch").exists()


def test_its_words_reach_it_as_they_were_given(box):
    words = ["a b", "$(touch run)", "", "*", "--help", "-o", "new\nline", "\udcff"]
    box.write("list", "#!/bin/sh\nprintf '%s\\0' \"$@\" >given").chmod(0o755)
    box.jobtrack("defer", "./list", *words, env=OURS)
    assert box.reap(env=OURS).code == 0
    assert os.fsdecode((box.path / "given").read_bytes()).split("\0")[:-1] == words


def test_a_script_with_no_first_line_runs_as_in_a_shell(box):
    box.write("undo", "touch undone").chmod(0o755)
    box.jobtrack("defer", "--", "./undo", env=OURS)
    assert box.reap(env=OURS).code == 0
    assert (box.path / "undone").exists()


def test_the_program_is_the_one_on_path_when_it_is_recorded(box):
    for folder in ("then", "now"):
        box.write(f"{folder}/undo", f"#!/bin/sh\necho {folder} >ran").chmod(0o755)
    box.jobtrack("defer", "--", "undo", env=OURS | {"PATH": f"then:{box.env['PATH']}"})
    box.reap(env=OURS | {"PATH": f"{box.path}/now:{box.env['PATH']}"})
    assert (box.path / "ran").read_text() == "then\n"


@pytest.mark.parametrize(
    ("words", "reason"),
    [(["no-such-program"], "is not a program"), (["rm -f x"], "Give each word by itself"), ([], "Missing argument")],
)
def test_what_could_never_run_is_refused(box, words, reason):
    result = box.jobtrack("defer", "--", *words, env=OURS)
    assert result.code == 2
    assert reason in result.err
    assert box.records("owns") == []


def test_status_and_a_dry_run_show_it_and_do_not_run_it(box):
    box.jobtrack("defer", "--", "touch", "undone", env=OURS)
    assert "touch undone" in box.jobtrack("status", env=OURS).out
    planned = only(box.reap("--dry-run", env=OURS))
    assert planned["outcome"] == "planned"
    assert planned["evidence"] == "deferred"
    assert not (box.path / "undone").exists()


@pytest.mark.parametrize(("program", "code", "failures"), [("true", 0, 0), ("false", 1, 1)])
def test_only_one_that_fails_is_a_failure_in_junit(box, program, code, failures):
    box.jobtrack("defer", "--", program, env=OURS)
    result = box.reap("--junit=leaks.xml", "--fail-on-leak", env=OURS)
    cases = ElementTree.parse(box.path / "leaks.xml").findall(".//testcase")
    assert result.code == code
    assert any(only(result)["id"] in case.get("name") for case in cases)
    assert sum(case.find("failure") is not None or case.find("error") is not None for case in cases) == failures


@pytest.mark.parametrize(("script", "failures"), [("false", 1), ("test -e tried || ! touch tried", 0)])
def test_one_that_is_tried_again_is_one_case_in_junit(box, script, failures):
    box.jobtrack("run", "--", "jobtrack", "defer", "--", "sh", "-c", script, env=OURS)
    assert box.reap("--junit=leaks.xml", "--fail-on-leak", env=OURS).code == failures
    assert len(ElementTree.parse(box.path / "leaks.xml").findall(".//failure")) == failures


def test_one_that_fails_remains_with_its_last_lines_and_only_it_is_tried_again(box):
    defer(box, "echo >>succeeded")
    defer(box, "seq 1 100000; echo the cluster is away >&2; test -e back")
    result = box.reap(env=OURS)
    (failed,) = result.items("command", "remains")
    assert result.code == 1
    assert "exit 1" in failed["detail"]
    assert failed["output"] == []
    outside_ci = only(box.reap("--run", failed["run"]))
    assert outside_ci["output"][-2:] == ["100000", "the cluster is away"]
    assert len(outside_ci["output"]) == 10
    assert "the cluster is away" in box.jobtrack("reap", env=OURS).out

    box.write("back", "")
    assert box.reap(env=OURS).code == 0
    assert (box.path / "succeeded").read_text() == "\n"


def test_one_that_will_never_succeed_can_be_dropped(box):
    defer(box, "echo >>tried; false")
    remedy = only(box.reap(env=OURS))["detail"].rpartition("To drop it: ")[2]
    assert box.shell(remedy).code == 0
    assert box.reap(env=OURS).code == 0
    assert (box.path / "tried").read_text() == "\n"
    assert box.journals() == []


def test_a_path_that_a_failed_command_needs_waits_for_it(box):
    manifest = box.write("scratch/manifest.yaml", "")
    box.jobtrack("record-path", "scratch", env=OURS)
    box.jobtrack("defer", "--", "grep", "ready", manifest, env=OURS)
    assert "still needs it" in box.reap(env=OURS).item(manifest.parent)["detail"]
    manifest.write_text("ready")
    assert box.reap(env=OURS).code == 0
    assert not manifest.parent.exists()


def test_one_that_hangs_is_ended_in_time_for_the_others(box):
    defer(box, "touch undone")
    defer(box, "trap '' TERM; sleep 600 & echo $! >child; wait")
    result = box.reap("--deadline=6s", env=OURS)
    assert result.code == 1
    assert "did not end in time" in result.items("command", "remains")[0]["detail"]
    assert (box.path / "undone").exists()
    wait_until(lambda: not alive(int((box.path / "child").read_text())))


def test_it_reads_no_input_and_a_daemon_that_it_starts_keeps_nobody_waiting(box):
    defer(box, "cat; sleep 600 &")
    reaper = box.start(["jobtrack", "reap"], OURS, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert b"Clean" in reaper.stdout.read()
    assert reaper.wait() == 0


def test_it_runs_once_when_reaps_race(box):
    defer(box, WAITING)
    reapers = [box.start(["jobtrack", "reap"], OURS, stdout=subprocess.DEVNULL) for _ in range(4)]
    wait_until((box.path / "begun").exists)
    box.write("go", "")
    assert [reaper.wait() for reaper in reapers] == [0] * 4
    assert len((box.path / "begun").read_text().split()) == 1


def test_a_reap_that_has_waited_for_the_runs_own_finds_nothing_amiss(box):
    box.start(["jobtrack", "run", "--", "jobtrack", "defer", "--", "sh", "-c", WAITING], OURS)
    wait_until((box.path / "begun").exists)
    reaper = box.start(["jobtrack", "reap"], OURS, stdout=subprocess.PIPE)
    wait_until(psutil.Process(reaper.pid).children)  # Its helper, which waits for the lock.
    box.write("go", "")
    assert reaper.stdout.read().endswith(b"Clean.\n")


def test_a_success_counts_also_when_the_reaper_was_killed_meanwhile(box):
    defer(box, WAITING)
    reaper = box.start(["jobtrack", "reap"], OURS)
    wait_until((box.path / "begun").exists)
    os.killpg(reaper.pid, signal.SIGKILL)
    reaper.wait()
    box.write("go", "")
    assert box.reap(env=OURS).code == 0
    assert len((box.path / "begun").read_text().split()) == 1


def test_no_second_one_starts_beside_one_that_has_lost_its_helper(box):
    defer(box, WAITING)
    reaper = box.start(["jobtrack", "reap"], OURS, stdout=subprocess.DEVNULL)
    begun = box.path / "begun"
    pid = wait_until(lambda: begun.exists() and begun.read_text())
    psutil.Process(int(pid)).parent().kill()
    assert reaper.wait() == 3
    assert "still running" in only(box.reap("--deadline=2s", env=OURS))["detail"]
    assert begun.read_text() == pid


def test_a_daemon_that_a_failed_command_has_started_does_not_block_the_next_try(box):
    defer(box, "sleep 600 & test -e back")
    assert box.reap(env=OURS).code == 1
    box.write("back", "")
    assert box.reap(env=OURS).code == 0


def test_a_copy_of_the_output_directory_does_not_run_it_again(box):
    defer(box, "echo >>ran")
    box.shell("cp -a out artifact")
    box.reap(env=OURS)
    box.reap("-o", "artifact", env=OURS)
    assert (box.path / "ran").read_text() == "\n"


def test_a_guard_runs_it_with_signals_that_work(box):
    script = "jobtrack defer -- sh -c 'grep ^Sig[BI] /proc/self/status >draft; mv draft signals'; touch up; sleep 600"
    run = box.start(["jobtrack", "run", "--", "bash", "-ec", script])
    wait_until((box.path / "up").exists)
    run.kill()
    wait_until((box.path / "signals").exists)
    assert [int(mask, 16) for mask in (box.path / "signals").read_text().split()[1::2]] == [0, 0]


def test_the_python_api_takes_words_or_a_list_and_never_raises(box):
    code = """
        import pathlib
        from jobtrack import JobTracker
        JobTracker.defer("touch", pathlib.Path("a"), 12, b"b")
        JobTracker.defer(["touch", "c"])
        for wrong in ((), ([],), ("touch", None), ("touch d",), ("touch", "zero\\0byte")):
            JobTracker.defer(*wrong)
    """
    result = box.run([sys.executable, box.write("job.py", code)], OURS, cwd=box.folder("work"))
    assert result.code == 0
    assert result.err.count("cannot defer a command") == 5
    assert box.reap(env=OURS).code == 0
    assert sorted(os.listdir(box.path / "work")) == ["12", "a", "b", "c"]
