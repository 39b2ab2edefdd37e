"""jobtrack run."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.guards import waiting_guard
from tests.support.sandbox import CHECKOUT, HARD_WORKERS, RUN, alive, gitlab, refusing, wait_until
from tests.support.terminal import CTRL_C, Terminal


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -USR1 $$"], 138),
        (["nowhere"], 127),
        ([""], 127),
        (["/dev/null"], 126),
    ],
)
def test_it_exits_as_the_command_did_and_leaves_nothing_of_its_own(box, command, code):
    result = box.run([*RUN, *command])
    assert result.code == code
    assert result.out == ""
    assert box.journals() == []
    assert bool(result.err) == (code in (126, 127))
    assert box.processes() == []


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM])
def test_a_signal_that_is_no_cancel_is_passed_on(box, signum):
    job = box.start([*RUN, "sh", "-c", f"trap 'exit 9' {signum:d}; touch up; sleep 600 & wait"])
    wait_until((box.path / "up").exists)
    job.send_signal(signum)
    assert job.wait() == 9


def test_in_isolated_mode_it_starts_beside_the_variables_of_another_python(box):
    command = [sys.executable, "-I", "-m", "jobtrack", "run", "--", "printenv", "PYTHONHOME"]
    assert box.run(command, {"PYTHONHOME": "/nowhere"}).out == "/nowhere\n"


def test_a_script_without_a_first_line_runs_as_in_a_shell(box):
    box.write("script", "exit 5").chmod(0o755)
    assert box.run([*RUN, "./script"]).code == 5


def test_the_command_starts_as_it_would_without_it(box):
    probe = ["sh", "-c", "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; cat; env | sort"]
    plain, wrapped = (box.run([*via, *probe], {"LANG": "C"}, b"typed\n").out for via in ((), RUN))
    assert [line for line in wrapped.splitlines() if not line.startswith(("JOBTRACK_RUN=", "PATH="))] == [
        line for line in plain.splitlines() if not line.startswith("PATH=")
    ]


def test_trouble_with_the_clean_up_or_the_ledger_changes_no_exit_code(box):
    result = box.run([*RUN, "sh", "-c", "jobtrack record-job 12; exit 4"])
    assert result.code == 4
    assert "UNKNOWN" in result.err
    workers = box.workers()
    script = workers.script("double_fork")
    result = box.run(
        [*RUN, "sh", "-c", script], {"JOBTRACK_OUTPUT_DIR": "/dev/null/x", "JOBTRACK_STATE_DIR": "/dev/null/y"}
    )
    assert result.code == 0
    assert "cannot write" in result.err
    assert workers.left() == set()


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_wrapper_reaps_once(box, signum):
    run = box.start_run(*HARD_WORKERS, how="none", via=RUN, stderr=subprocess.PIPE)
    for _ in range(3):
        run.process.send_signal(signum)
    report = run.process.communicate()[1].decode()
    assert run.process.returncode == 128 + signum
    assert run.left() == set()
    assert report.count("Clean.") == 1
    assert [record["by"] for record in box.records("reaped", box.output / ".jobtrack")] == ["run"]
    wait_until(lambda: not box.processes())


@pytest.mark.parametrize("via", [(), refusing("pidfds"), refusing("mark")], ids=["usual", "no pidfds", "no mark"])
def test_its_guard_reaps_when_the_wrapper_is_killed(box, via):
    run = box.start_run("double_fork", "ignores_sigterm", how="none", via=[*via, *RUN])
    os.killpg(run.process.pid, signal.SIGKILL)
    wait_until(lambda: not box.processes())
    assert [earlier["by"] for earlier in box.reap().json["earlier"]] == ["guard"]


@pytest.mark.parametrize("watching", [True, False])
def test_in_ci_the_death_of_the_jobs_shell_is_a_cancel(box, watching):
    via = ["bash", "-c", '"$@"; exit', "bash", "jobtrack", "run", *["--no-watch-shell"] * (not watching), "--"]
    run = box.start_run("double_fork", how="none", via=via, env=gitlab(1))
    run.kill_root()
    if watching:
        wait_until(lambda: not box.processes())
    else:
        assert box.jobtrack("status", "--json").item(run.pid("root"))["outcome"] == "planned"
        assert run.left()


def test_output_is_whole_and_in_order_through_a_slow_reader(box):
    code = "import os, random\nfor n in range(400): os.write(1 + n % 2, random.Random(n).randbytes(20000))"
    digests = set()
    for via in ((), RUN):
        process = box.start(
            [*via, sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
        )
        digests.add(hashlib.sha256(b"".join(iter(lambda pipe=process.stdout: pipe.read(997), b""))).digest())
    assert len(digests) == 1


def test_output_is_prompt_and_the_two_streams_stay_apart(box):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = box.start([*RUN, "sh", "-c", "printf 'no newline'; read answer; echo $answer >&2"], **pipes)
    assert process.stdout.read(10) == b"no newline"
    assert process.communicate(b"heard\n") == (b"", b"heard\n")


def test_not_even_a_spared_orphan_keeps_the_log_open(box):
    kept = box.workers()
    script = f"jobtrack spare -- {' '.join(kept.command('double_fork'))}; echo done"
    assert box.start([*RUN, "sh", "-c", script], stdout=subprocess.PIPE).communicate(timeout=60)[0] == b"done\n"
    assert alive(kept.pid("double_fork"))


def test_a_reader_that_leaves_ends_the_command_as_usual(box):
    assert box.shell("jobtrack run -- yes | head -1; echo ${PIPESTATUS[0]}").out == "y\n141\n"


@pytest.mark.parametrize("via", [(), RUN], ids=["without", "with"])
def test_on_a_terminal_colours_pdb_and_ctrl_c_work_as_without_it(box, via):
    test = """
        import signal, time
        def test_fails():
            assert False
        def test_waits():
            signal.signal(signal.SIGINT, signal.default_int_handler)  # pdb has taken it.
            print("wait" + "ing", flush=True)
            time.sleep(600)
    """
    box.write("test_it.py", test)
    with Terminal(box, [*via, "pytest", "-s", "--pdb"]) as terminal:
        terminal.answer("(Pdb) ", "p 6 * 7\n")
        terminal.answer("42")
        terminal.answer("(Pdb) ", "c\n")
        terminal.answer("waiting")
        terminal.press(CTRL_C)
        terminal.answer("KeyboardInterrupt")
        terminal.answer("(Pdb) ", "c\n")
        assert terminal.exit_code() == pytest.ExitCode.TESTS_FAILED
        assert "\x1b[1m" in terminal.screen


def test_on_a_terminal_a_command_that_handles_ctrl_c_goes_on(box):
    script = "trap 'echo heard' INT; echo ready; until [ \"$line\" ]; do read line; done; exit $line"
    with Terminal(box, [*RUN, "sh", "-c", script]) as terminal:
        terminal.answer("ready")
        terminal.press(CTRL_C)
        terminal.answer("heard", "9\n")
        assert terminal.exit_code() == 9


def superseding(key):
    return ["jobtrack", "run", "--supersede", key, "--"]


def test_a_new_run_supersedes_only_the_one_with_its_key_project_and_job_name(box):
    earlier = box.start_run("double_fork", how="none", via=superseding("main"), env=gitlab(1))
    others = [
        box.start_run("double_fork", how="none", via=superseding("topic"), env=gitlab(2)),
        box.start_run("double_fork", how="none", via=superseding("main"), env=gitlab(3, CI_PROJECT_PATH="c/d")),
        box.start_run("double_fork", how="none", via=superseding("main"), env=gitlab(5, CI_JOB_NAME="lint")),
    ]
    lock = f"{earlier.folder}/double_fork.lock"
    assert box.run([*superseding("main"), "flock", "--nonblock", lock, "true"], gitlab(4)).code == 0
    assert earlier.process.wait() == 143
    assert [bool(run.left()) for run in others] == [True, True, True]


def test_the_legs_of_a_matrix_are_superseded_by_the_next_push_and_not_by_each_other(box):
    def leg(push, runner):
        return {"GITHUB_RUN_ID": f"{push}00{os.getpid()}", "GITHUB_JOB": "test", "RUNNER_NAME": runner}

    first = box.start_run("double_fork", how="none", via=superseding("main"), env=leg(1, "a"))
    assert box.run([*superseding("main"), "true"], leg(1, "b")).code == 0
    assert first.left()
    assert box.run([*superseding("main"), "true"], leg(2, "b")).code == 0
    assert first.left() == set()


@pytest.mark.parametrize("attempt", range(5))
def test_of_runs_that_start_together_exactly_one_goes_on(box, attempt):
    wrappers = [box.start([*superseding("main"), "sleep", "600"], stderr=subprocess.DEVNULL) for _ in range(3)]
    wait_until(lambda: sum(wrapper.poll() is None for wrapper in wrappers) <= 1)
    wait_until(lambda: list(box.command_lines().values()).count("sleep 600") == 1)
    assert sorted(str(wrapper.poll()) for wrapper in wrappers) == ["143", "143", "None"]


def test_the_superseded_run_is_told_so_and_its_nested_runs_do_not_compete(box):
    script = 'echo "key: $JOBTRACK_SUPERSEDE"; exec sleep 600'
    earlier = box.start(
        [*RUN, "sh", "-c", script], {"JOBTRACK_SUPERSEDE": "main"}, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert earlier.stdout.readline() == b"key: \n"
    box.run([*superseding("main"), "true"])
    assert b"superseded by run" in earlier.communicate()[1]


def test_ctrl_c_stops_the_script_that_called_it(box):
    with Terminal(box, ["bash", "-c", "jobtrack run -- sh -c 'echo ready; exec sleep 600'; echo went on"]) as terminal:
        terminal.answer("ready")
        terminal.press(CTRL_C)
        assert terminal.exit_code() == -signal.SIGINT
        assert "went on" not in terminal.screen


def test_with_all_streams_redirected_the_command_keeps_its_terminal(box):
    with Terminal(box, ["sh", "-c", "jobtrack run -- sh -c 'echo hello >/dev/tty' </dev/null 2>&1 | cat"]) as terminal:
        assert terminal.exit_code() == 0
        assert terminal.screen.strip() == "hello"


def test_a_log_that_nobody_reads_does_not_hold_up_a_cancel(box):
    wrapper = box.start([*RUN, "yes"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wrapper.stdout.read(1)
    wrapper.terminate()
    assert wrapper.wait(30) == 143


def test_a_filter_gets_to_pass_on_the_commands_last_words(box):
    wrapper = box.start(
        [*RUN, "bash", "-c", "exec > >(sleep 0.1; cat); echo last"], {"JOBTRACK_GRACE": "10"}, stdout=subprocess.PIPE
    )
    assert wrapper.communicate()[0] == b"last\n"


def test_a_filter_that_is_far_behind_is_waited_for_while_it_writes(box):
    script = "exec > >(while read line; do sleep 0.1; echo $line; done); seq 25"
    wrapper = box.start([*RUN, "bash", "-c", script], {"JOBTRACK_GRACE": "60"}, stdout=subprocess.PIPE)
    assert list(map(int, wrapper.communicate()[0].split())) == list(range(1, 26))


@pytest.mark.parametrize(("grace", "cancel"), [("2", False), ("3600", True)], ids=["the grace", "a cancel"])
def test_an_orphan_that_writes_for_ever_is_waited_for_only_until(box, grace, cancel):
    orphan = "while kill -0 $$; do :; done 2>/dev/null; while echo more; do sleep 0.1; done"
    command = [*RUN, "sh", "-c", f"({orphan}) &"]
    wrapper = box.start(command, {"JOBTRACK_GRACE": grace}, stdout=subprocess.PIPE)
    assert wrapper.stdout.readline() == b"more\n"
    if cancel:
        wrapper.terminate()
    wrapper.communicate()
    assert wrapper.returncode == 0


def test_a_spared_process_survives_writing_after_the_run_is_over(box):
    late = "until [ -e go ]; do sleep 0.02; done; echo late && touch survived"
    box.start([*RUN, "jobtrack", "spare", "--", "setsid", "-f", "sh", "-c", late], stdout=subprocess.PIPE).communicate()
    (box.path / "go").touch()
    wait_until(lambda: not box.processes())
    assert (box.path / "survived").exists()


@pytest.mark.parametrize("via", [RUN, superseding("main")], ids=["plain", "part of the reap loaded"])
def test_when_the_command_deletes_jobtrack_the_guard_reaps(box, via):
    shutil.copytree(CHECKOUT / "jobtrack", box.path / "lib/jobtrack")
    run = box.start_run("double_fork", how="none", via=via, env={"PYTHONPATH": box.path / "lib"})
    waiting_guard(box)
    shutil.rmtree(box.path / "lib")
    os.kill(run.pid("root"), signal.SIGKILL)
    wait_until(lambda: not box.processes())
    assert "guard" in [earlier["by"] for earlier in box.reap().json["earlier"]]
