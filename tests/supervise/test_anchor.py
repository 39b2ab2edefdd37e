"""Under `jobtrack run` the kernel says what is left."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.guards import waiting_guard
from tests.support.sandbox import NOBODY, RUN, alive, gist, gitlab, refusing, wait_until
from tests.support.terminal import CTRL_Z, Terminal


def anchor_of(run):
    return psutil.Process(run.pid("root")).parent()


@pytest.mark.parametrize("via", [(), refusing("mark")], ids=["marked", "mark refused"])
def test_a_worker_without_mark_variable_or_parent_is_ended(box, via):
    workers = box.workers()
    result = box.run([*via, *RUN, "sh", "-c", workers.script("without_evidence")])
    assert workers.left() == set()
    assert gist(result.err) == "jobtrack killed 1 process. Clean."
    wait_until(lambda: not box.processes())


@pytest.mark.parametrize("on_terminal", [False, True])
def test_it_stays_in_reach_when_the_jobs_group_and_the_guard_are_killed(box, on_terminal):
    run = box.workers()
    command = [*RUN, *run.root_command("none", "without_evidence")]
    job = Terminal(box, command, gitlab(1)).process if on_terminal else box.start(command, gitlab(1))
    run.ready("root"), run.ready("without_evidence")
    waiting_guard(box).kill()
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    assert "".join(psutil.Process(run.pid("without_evidence")).parent().cmdline()) == "jobtrack anchor"
    assert box.reap(env=gitlab(1)).code == 0
    assert run.left() == set()
    wait_until(lambda: not box.processes())


def test_the_anchor_shows_nothing_of_the_job_and_holds_nothing_of_it(box):
    run = box.start_run(how="none", via=RUN, env={"RUNNER_TRACKING_ID": "cookie"}, stdout=subprocess.PIPE)
    anchor = anchor_of(run)
    assert "".join(anchor.cmdline()) == "jobtrack anchor"
    assert anchor.environ() == {}
    assert anchor.cwd() == "/"
    assert os.readlink(f"/proc/{anchor.pid}/fd/1") == "/dev/null"


def test_the_exit_code_survives_the_anchors_death(box):
    script = "kill -KILL $PPID; while [ $(ps -o ppid= $$) = $PPID ]; do :; done; exit 7"
    assert box.run([*RUN, "sh", "-c", script]).code == 7


def test_a_signal_to_the_commands_parent_still_cancels_the_run(box):
    assert box.run([*RUN, "sh", "-c", "kill -TERM $PPID; exec sleep 600"]).code == 143


def test_a_python_without_ctypes_runs_the_command_all_the_same(box):
    box.write("lib/ctypes.py", "raise ImportError")
    assert box.run([*RUN, "sh", "-c", "exit 7"], {"PYTHONPATH": box.path / "lib"}).code == 7


def test_orphans_that_end_leave_no_zombies(box):
    run = box.start_run(how="none", via=RUN, env={"ROOT_SCRIPT": "for _ in 1 2 3; do setsid -f true; done"})
    wait_until(lambda: len(anchor_of(run).children()) == 1)
    assert anchor_of(run).children()[0].pid == run.pid("root")


def test_ctrl_z_and_fg_work(box):
    with Terminal(box, ["bash", "--norc", "-i"], {"PS1": "prompt> "}) as terminal:
        terminal.answer("prompt> ", "jobtrack run -- sh -c 'echo $((6 * 7)); read code; exit $code'\n")
        terminal.answer("42")
        waiting_guard(box)
        terminal.suspend()
        terminal.answer("Stopped", "fg\n")
        terminal.answer("exit $code", "")
        terminal.answer("exit $code", "9\nexit\n")
        assert terminal.exit_code() == 9


def test_ctrl_z_stops_nothing_where_no_shell_could_continue_it(box):
    with Terminal(box, [*RUN, "sh", "-c", "echo $((6 * 7)); read code; exit $code"]) as terminal:
        terminal.answer("42")
        terminal.press(CTRL_Z)
        terminal.answer("^Z", "9\n")
        assert terminal.exit_code() == 9


def test_the_commands_use_of_resources_reaches_the_caller(box):
    wrapper = box.start([*RUN, sys.executable, "-c", "b'x' * (200 << 20)"])
    assert os.wait4(wrapper.pid, 0)[2].ru_maxrss > 200 << 10


def test_a_reap_says_so_when_the_anchor_was_killed_with_all_the_rest(box):
    box.start_run(how="none", via=RUN)
    waiting_guard(box)
    processes = box.processes()
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            # When its parent dies, the kernel may end a stopped process with SIGHUP.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signum)
    wait_until(lambda: not box.processes())
    assert "its anchor was killed" in box.jobtrack("reap").out


@pytest.mark.parametrize("via", [(), refusing("mark")], ids=["marked", "mark refused"])
def test_a_spared_commands_orphan_stays_and_the_anchor_goes(box, via):
    kept = box.workers()
    box.run([*via, *RUN, "sh", "-c", f"jobtrack spare -- {kept.script('double_fork')}"])
    wait_until(lambda: len(box.processes()) == 1)
    assert kept.left()


def test_an_orphan_without_evidence_that_a_spared_command_may_have_made_is_left_as_unknown(box):
    kept = box.workers()
    result = box.run([*RUN, "sh", "-c", f"jobtrack spare -- {kept.script('without_evidence')}"])
    assert "UNKNOWN" in result.err
    assert kept.left()


def test_a_nested_runs_anchor_is_no_leak_and_leads_to_its_workers(box):
    inner = box.workers()
    script = f"{' '.join((*RUN, *inner.root_command('none', 'without_evidence')))} &"
    outer = box.start_run(env={"ROOT_SCRIPT": f"JOBTRACK_OUTPUT_DIR=o JOBTRACK_STATE_DIR=s {script}"})
    inner.ready("root"), inner.ready("without_evidence")
    planned = box.reap("--dry-run").outcomes("process")
    assert planned[str(inner.pid("without_evidence"))] == "planned"
    assert str(anchor_of(inner).pid) not in planned
    assert alive(outer.pid("root"))


@pytest.mark.root
def test_a_child_that_hidepid_hides_makes_the_result_unknown(box):
    workers = box.workers()
    as_nobody = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"
    script = f'mount -t proc -o hidepid=2 proc /proc && exec {as_nobody} "$@"'
    env = {"JOBTRACK_OUTPUT_DIR": None, "JOBTRACK_STATE_DIR": box.folder()}
    result = box.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *RUN, "sh", "-c", workers.script("non_dumpable")], env
    )
    assert workers.left()
    assert "still has a child that this user cannot see" in result.err


def test_who_calls_an_adopted_worker_orphaned_and_the_command_not(box):
    run = box.start_run("double_fork", how="none", via=RUN)
    for kind, orphaned in (("double_fork", True), ("root", False)):
        assert box.jobtrack("who", "--json", run.pid(kind)).item(run.pid(kind))["orphaned"] is orphaned
