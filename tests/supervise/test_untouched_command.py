"""A command works under `jobtrack run` as it does from a script."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.guards import guards, waiting_guard
from tests.support.sandbox import RUN, alive, wait_until
from tests.support.slurm import HELD

NOT_PASSED_ON = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def test_the_command_leads_neither_its_session_nor_its_group_and_shares_neither_with_the_caller(box):
    run = box.start_run(how="none", via=RUN)
    root = run.pid("root")
    assert os.getsid(root) not in (root, os.getsid(run.process.pid))
    assert os.getpgid(root) not in (root, os.getpgid(run.process.pid), psutil.Process(root).ppid())


@pytest.mark.parametrize("call", ["setsid", "setpgrp"])
def test_it_can_begin_a_session_or_a_group(box, call):
    assert box.python(f"import os; os.{call}()", via=RUN).code == 0


def test_setsid_keeps_its_commands_exit_code(box):
    assert box.run([*RUN, "setsid", "sh", "-c", "exit 7"]).code == 7


def test_a_terminal_that_it_opens_does_not_become_its_own(box):
    code = """
        import os
        os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)
        os.open("/dev/tty", os.O_RDWR)
    """
    assert "No such device or address" in box.python(code, via=RUN).err


def test_killing_its_own_group_leaves_the_anchor_to_lead_to_the_rest(box):
    workers = box.workers()
    assert box.run([*RUN, "sh", "-c", f"{workers.script('without_evidence')}; kill -KILL 0"]).code == 137
    assert workers.left() == set()


def test_it_gets_every_signal_that_is_no_cancel(box):
    code = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})
        print("ready", flush=True)
        while True:
            print(int(signal.sigwait(signal.valid_signals() - {signal.SIGTERM})), flush=True)
    """
    job = box.start([*RUN, sys.executable, box.write("hear.py", code)], stdout=subprocess.PIPE)
    assert job.stdout.readline() == b"ready\n"
    for signum in sorted(signal.valid_signals() - NOT_PASSED_ON):
        os.kill(job.pid, signum)
        assert int(job.stdout.readline()) == signum


def test_under_nohup_a_hangup_cancels_nothing_and_reaches_a_command_that_asks_for_it(box):
    code = """
        import signal, sys, time
        signal.signal(signal.SIGHUP, lambda *_: sys.exit(9))
        print("ready", flush=True)
        time.sleep(600)
    """
    job = box.start(["nohup", *RUN, sys.executable, box.write("hear.py", code)], stdout=subprocess.PIPE)
    job.stdout.readline()
    job.send_signal(signal.SIGHUP)
    assert job.wait() == 9


def test_none_of_jobtracks_waiting_processes_shows_as_a_python(box, slurm):
    box.start([*RUN, "sh", "-c", f"sbatch --wait {HELD} | jobtrack record-job -"])
    wait_until(lambda: len(box.records("job")) == 2)
    shown = {f"{process.name()} / {line.strip()}" for process, line in box.command_lines().items()}
    own = {line for line in shown if line.startswith("jobtrack")}
    assert own == {f"jobtrack / jobtrack {role}" for role in ("run", "anchor", "guard", "keeper", "record-job")}
    assert not [line for line in shown if "python" in line]


def test_scancel_reaches_a_command_under_run_and_ends_its_job(box, slurm):
    # Slurm signals children first, so the script must outlast its child to get a signal at all.
    script = box.write("job.sh", "trap 'touch asked; exit' TERM; touch up; while :; do sleep 600 & wait; done")
    job = box.run(["sbatch", "--parsable", "--wrap", f"jobtrack run -- bash {script}"]).out.strip()
    wait_until((box.path / "up").exists)
    slurm.call("scancel", job)
    wait_until(lambda: not box.processes() and not slurm.queue())
    assert (box.path / "asked").exists()


@pytest.mark.parametrize(("how", "via"), [("api-guard", ()), ("none", RUN)], ids=["conftest", "run"])
def test_a_guards_pid_is_gone_at_sigterm_and_the_run_is_still_guarded(box, how, via):
    run = box.start_run("double_fork", how=how, via=via)
    first = waiting_guard(box)
    first.terminate()
    wait_until(lambda: not alive(first.pid) and not (via and os.path.exists(f"/proc/{first.pid}")))
    (second,) = guards(box)
    second.terminate()
    os.killpg(run.process.pid, signal.SIGKILL)
    wait_until(lambda: not box.processes())
    assert [earlier["by"] for earlier in box.reap().json["earlier"]] == ["guard"]


def test_run_dismisses_a_guard_that_has_a_new_pid(box):
    run = box.start_run(how="none", via=RUN)
    first = waiting_guard(box)
    first.terminate()
    wait_until(lambda: not alive(first.pid))
    run.process.terminate()
    wait_until(lambda: not box.processes())
    assert [record["by"] for record in box.records("reaped", box.output / ".jobtrack")] == ["run"]
