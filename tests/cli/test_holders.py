"""`reap --port` and `reap --gpu`, the command that `who` ends with, and the questions."""

import os
import shutil
import socket
import sys

import pytest

from tests.support.gpus import GIB
from tests.support.sandbox import JOB_SHELL, gitlab, wait_until
from tests.support.terminal import Terminal

JOB = gitlab(f"88{os.getpid()}")


def listening(box, **how):
    run = box.start_run("listening", "double_fork", **how)
    return run, int(run.ready("listening").split()[1])


def next_command(result):
    return result.out.splitlines()[-1].removeprefix("Next: ")


def tells_whose(text):
    facts = ("user ", "project a/b", JOB["CI_JOB_URL"], "the job is still running")
    return all(fact in text for fact in facts)


def test_the_abandoned_run_on_a_port_is_taken_whole_and_no_other(box):
    (run, port), (other, _) = listening(box, env=JOB), listening(box, env=gitlab(2))
    run.kill_root(), other.kill_root()
    assert box.jobtrack("reap", "--port", port, "--dry-run").code == 0
    assert run.left()
    assert box.jobtrack("reap", "--port", port).code == 0
    assert run.left() == set()
    assert other.left() == {"listening", "double_fork"}
    assert box.jobtrack("reap", "--port", port).out == f"Nothing listens on port {port}.\n"


def test_the_last_line_of_who_frees_the_port(box):
    run, port = listening(box, env=JOB)
    run.kill_root()
    assert box.shell(next_command(box.jobtrack("who", "--port", port))).code == 0
    assert run.left() == set()


@pytest.mark.parametrize("how", ["api", "none"], ids=["a live run", "untracked"])
def test_any_other_holder_is_shown_and_needs_a_yes(box, how):
    run, port = listening(box, how=how, env=JOB, via=JOB_SHELL)
    assert next_command(box.jobtrack("who", "--port", port)).startswith(f"jobtrack reap --port {port}  # asks first")
    result = box.jobtrack("reap", "--port", port)
    assert result.code == 2
    assert "project a/b" in result.err
    assert JOB["CI_JOB_URL"] in result.err
    assert "add --yes" in result.out
    with Terminal(box, ["jobtrack", "reap", "--port", str(port)]) as terminal:
        terminal.answer("[y/N]", "n\n")
        assert terminal.exit_code() == 2
    assert "listening" in run.left()

    assert box.jobtrack("reap", "--port", port, "--yes").code == 0
    assert run.left() == (set() if how == "api" else {"double_fork"})


@pytest.mark.parametrize("flag", ["--pid", "--port", "none"])
def test_every_question_says_whose_it_is_and_that_the_job_is_running(box, flag):
    run, port = listening(box, env=JOB, via=JOB_SHELL)
    words = {"--pid": ["--pid", run.pid("listening")], "--port": ["--port", port], "none": []}[flag]
    with Terminal(box, ["jobtrack", "reap", *map(str, words)]) as terminal:
        terminal.answer("[y/N]")
        assert tells_whose(terminal.screen), terminal.screen
        terminal.answer("", "y\n")
        assert terminal.exit_code() == 0
    assert "listening" not in run.left()


@pytest.mark.parametrize("rest", ["its after_script", "another run"])
def test_a_run_whose_job_goes_on_is_not_abandoned(box, rest):
    run, port = listening(box, env=JOB)
    run.kill_root()
    if rest == "its after_script":
        box.start(["sleep", "600"], JOB | {"CI_JOB_STATUS": "success"})
    else:
        box.start_run(env=JOB)
    result = box.jobtrack("reap", "--port", port)
    assert result.code == 2
    assert tells_whose(result.err)


def test_a_spared_holder_of_an_abandoned_run_needs_a_yes_and_goes_alone(box):
    run, port = listening(box, env=JOB)
    box.jobtrack("spare", "--pid", run.pid("listening"))
    run.kill_root()
    assert box.jobtrack("reap", "--port", port).code == 2
    assert box.jobtrack("reap", "--port", port, "--yes").code == 0
    assert run.left() == {"double_fork"}


def test_a_port_that_is_taken_again_at_once_is_not_called_clean(box):
    server = """
        import os, signal, socket, subprocess, sys, time
        def hand_over(*_):
            holder.close()
            open("ask", "w").close()
            while not os.path.exists("taken"):
                time.sleep(0.01)
            sys.exit()
        signal.signal(signal.SIGTERM, hand_over)
        holder = socket.create_server(("127.0.0.1", 0))
        print(holder.getsockname()[1], flush=True)
        time.sleep(600)
    """
    port = int(box.start([sys.executable, box.write("server.py", server)], stdout=-1).stdout.readline())
    reap = box.start(["jobtrack", "reap", "--port", port, "--yes", "--grace=60"], stdout=-1)
    wait_until((box.path / "ask").exists)
    with socket.create_server(("127.0.0.1", port)):
        (box.path / "taken").touch()
        assert f"it holds port {port} now" in reap.communicate()[0].decode()
    assert reap.returncode == 1


def test_a_gpu_loses_its_abandoned_run_and_keeps_a_live_one_and_a_monitor(box, gpus):
    first, second = gpus.add_card(0), gpus.add_card(1)
    abandoned, elsewhere = (box.start_run("double_fork", env=gitlab(1) | card) for card in (first, second))
    live, monitor = box.start_run("double_fork", env=JOB | first), box.start_run("listening", how="none", env=first)
    for run, card in ((abandoned, 0), (elsewhere, 1), (live, 0)):
        gpus.add_client(run, "double_fork", GIB, card=card)
    abandoned.kill_root(), elsewhere.kill_root()

    assert [item["id"] for item in box.jobtrack("who", "--gpu", 1, "--json").items()] == [
        str(elsewhere.pid("double_fork"))
    ]
    assert box.jobtrack("reap", "--gpu", 0).code == 2
    assert abandoned.left() == set()
    assert live.left()
    assert box.jobtrack("reap", "--gpu", 0, "--yes").code == 0
    assert live.left() == set()
    assert monitor.left()
    assert elsewhere.left()
    assert "lists no GPU 2" in box.jobtrack("reap", "--gpu", 2).err


def test_a_run_whose_ledger_is_gone_is_reaped_by_its_mark(box):
    run, neighbour = box.start_run("double_fork"), box.start_run("double_fork")
    shutil.rmtree(box.state), shutil.rmtree(box.output / ".jobtrack")
    named = box.jobtrack("who", run.pid("double_fork"), "--json").items()[0]["run"]
    result = box.jobtrack("reap", "--run", named[:8])
    assert result.out.endswith("Clean, as far as could be traced.\n")
    assert run.left() == set()
    assert neighbour.left()


def test_who_answers_for_a_slurm_job(box, slurm):
    submit = "jobtrack record-job $(sbatch --hold --parsable --wrap true)"
    run = box.start_run(
        env=JOB | {"ROOT_SCRIPT": submit, "PYTEST_CURRENT_TEST": "t.py::test_a[--token=hunter2] (call)"}
    )
    (job,), stranger = slurm.queue(), slurm.submit("--hold")
    (holder,) = box.jobtrack("who", "--job", job, "--json").items("job")
    assert (holder["ci"]["url"], holder["detail"]) == (JOB["CI_JOB_URL"], "running")
    assert holder["test"] == "t.py::test_a[--token=***]"
    assert "untracked" in (answer := box.jobtrack("who", "--job", stranger)).out
    assert next_command(answer).startswith(f"scancel {stranger}")

    run.kill_root()
    assert box.shell(next_command(box.jobtrack("who", "--job", job))).code == 0
    assert list(slurm.queue()) == [stranger]
    assert box.jobtrack("who", "--job", job).out == f"Job {job} is not in the queue.\n"


def test_without_slurm_a_job_is_unknown_and_two_questions_at_once_are_refused(box):
    assert box.jobtrack("who", "--job", "12").code == 3
    assert box.jobtrack("who", "--job", "twelve").code == 2
    assert box.jobtrack("who", "--job", "12", "--port", "80").code == 2
    assert box.jobtrack("reap", "--gpu", "0", "--all").code == 2


def test_every_port_and_gpu_that_is_named_is_freed(box, gpus):
    (first, one), (second, other) = listening(box, how="none"), listening(box, how="none")
    cards = [box.start_run("plain_child", how="none", env=gpus.add_card(minor)) for minor in range(3)]
    for number, run in enumerate(cards):
        gpus.add_client(run, "plain_child", GIB, card=number)
    flags = ("--port", one, "--port", other, "--gpu", 0, "--gpu", 2, "--port", one)
    assert len(box.jobtrack("who", *flags, "--json").items()) == 4

    asked = box.jobtrack("reap", *flags)
    assert (asked.code, asked.err.count("A yes ends this process, and any processes below it.")) == (2, 4)
    result = box.jobtrack("reap", *flags, "--yes")
    assert result.code == 0, result
    assert "--pid" not in result.out
    assert first.left() == second.left() == {"double_fork"}
    assert [bool(run.left()) for run in cards] == [False, True, False]
