"""`jobtrack wait`."""

import os
import subprocess

import pytest

from tests.support.gpus import GIB, MIB
from tests.support.sandbox import JOB_SHELL, NOBODY, gitlab
from tests.support.terminal import Terminal

DEAD_JOB, LIVE_JOB, OWN_JOB = (gitlab(f"6{number}{os.getpid()}") for number in range(3))


def on_a_card(box, gpus, env, card=0, **how):
    run = box.start_run("double_fork", env=env, **how)
    gpus.add_client(run, "double_fork", 70 * GIB, card=card)
    return run


def listening(box, **how):
    run = box.start_run("listening", **how)
    return run, int(run.ready("listening").split()[1])


def test_it_reaps_the_holders_of_dead_jobs_and_no_other_run(box, gpus):
    cards = gpus.add_card(), gpus.add_card(minor=1)
    holder = on_a_card(box, gpus, cards[0] | DEAD_JOB, via=JOB_SHELL)
    server, port = listening(box, env=DEAD_JOB, via=JOB_SHELL)
    elsewhere = on_a_card(box, gpus, cards[1] | DEAD_JOB, card=1, via=JOB_SHELL)
    for run in (holder, server, elsewhere):
        os.killpg(run.process.pid, 9)
        run.process.wait()

    result = box.jobtrack("wait", "--gpu", "all", "--port", port, "--json", env=OWN_JOB | {"CUDA_VISIBLE_DEVICES": 0})

    assert (result.code, result.json["result"], result.err) == (0, "clean", "")
    assert holder.left() == server.left() == set()
    assert elsewhere.left() == {"double_fork"}
    ended = {item["id"] for item in result.json["reaped"]["items"] if item["outcome"] == "ended"}
    assert ended == {"0", str(holder.pid("double_fork")), str(server.pid("listening"))}


def test_at_the_deadline_it_names_each_holder_with_its_job_and_has_ended_none(box, gpus):
    card = gpus.add_card()
    live, stranger = on_a_card(box, gpus, card | LIVE_JOB, via=JOB_SHELL), on_a_card(box, gpus, card, how="none")
    by_hand, port = listening(box)
    by_hand.kill_root()

    result = box.jobtrack("wait", "--gpu", 0, "--port", port, "--deadline", 0, env=OWN_JOB)

    assert result.code == 1
    assert result.out.startswith(f"Still taken: GPU 0 (140.5 GiB in use), port {port}.\n")
    lines = {int(line.split()[1]): line for line in result.out.splitlines() if line.startswith("pid ")}
    assert LIVE_JOB["CI_JOB_URL"] in lines[live.pid("double_fork")]
    assert "untracked" in lines[stranger.pid("double_fork")]
    assert "abandoned" in lines[by_hand.pid("listening")]
    assert all(run.left() for run in (live, stranger, by_hand))


def test_it_says_once_what_it_waits_for_and_reaps_a_job_that_dies_meanwhile(box):
    run, port = listening(box, env=LIVE_JOB, via=JOB_SHELL)
    stranger, other_port = listening(box, how="none")
    command = ["jobtrack", "wait", "--port", port, "--port", other_port]
    waiter = box.start(command, OWN_JOB, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert waiter.stderr.readline().endswith(f" s for port {port}, port {other_port}\n")
    os.killpg(run.process.pid, 9)
    run.process.wait()
    os.kill(stranger.pid("listening"), 9)

    out, err = waiter.communicate()

    assert (waiter.returncode, err) == (0, "")
    assert out.endswith(f"Free: port {port}, port {other_port}.\n")
    assert run.left() == set()


def test_a_terminal_shows_progress(box):
    stranger, port = listening(box, how="none")
    with Terminal(box, ["jobtrack", "wait", "--port", str(port)]) as terminal:
        terminal.answer(f"for port {port}")
        terminal.answer("\x1b[2K")  # The spinner draws its line anew.
        os.kill(stranger.pid("listening"), 9)
        assert terminal.exit_code() == 0


def test_a_display_server_and_the_mps_server_leave_a_card_free_unless_the_flag_is_strict(box, gpus):
    run = box.start_run("double_fork", "retitled", how="none", env=gpus.add_card() | {"WORKER_NAME": "nvidia-cuda-mps"})
    gpus.add_client(run, "double_fork", 600 * MIB, listed_as="graphics")
    gpus.add_client(run, "retitled", 150 * MIB)
    assert box.jobtrack("wait").out == "Free: GPU 0.\n"
    assert box.jobtrack("wait", "--max-used", "1 GiB", "--deadline", 0).code == 1
    assert box.jobtrack("wait", env={"JOBTRACK_MAX_USED": "1.5g"}).code == 0


def test_memory_with_no_holder_in_sight_keeps_a_card_taken(box, gpus):
    gpus.add_card(state="reserving")
    gpus.add_client(box.start_run("double_fork", how="none"), "double_fork", 70 * GIB, listed_as="unlisted")
    result = box.jobtrack("wait", "--deadline", 0, "--json")
    assert (result.code, result.json["result"]) == (1, "remains")
    assert "70 GiB in use by something out of sight" in result.json["notes"][0]


def test_a_mig_instance_is_free_beside_a_taken_one(box, gpus):
    gpus.add_client(
        box.start_run("double_fork", how="none", env=gpus.add_card(state="mig")), "double_fork", GIB, slot=0
    )
    for uuid, code in (("MIG-01abc-def", 1), ("MIG-02abc-def", 0), ("GPU-00abc", 1)):
        assert box.jobtrack("wait", "--deadline", 0, env={"CUDA_VISIBLE_DEVICES": uuid}).code == code


@pytest.mark.parametrize("fault", ["no card", "lost", "no library"])
def test_it_exits_3_at_once_if_it_cannot_see(box, gpus, fault):
    if fault != "no card":
        gpus.add_card(state=fault.replace(" ", "-"))
    if fault == "no library":
        box.env["LD_LIBRARY_PATH"] = box.write("broken/libnvidia-ml.so.1", "not a library").parent
    result = box.jobtrack("wait", "--deadline", "1h")
    assert (result.code, result.out) == (3, "")
    assert "unknown: " in result.err


@pytest.mark.root
def test_a_port_of_another_user_is_taken(box):
    _, port = listening(box, how="none")
    result = box.jobtrack(
        "wait", "--port", port, "--deadline", 0, user=NOBODY, env={"JOBTRACK_STATE_DIR": box.folder()}
    )
    assert result.code == 1
    assert "may not look at" in result.err


@pytest.mark.parametrize("words", ["--gpu 0,1", "--gpu 1", "--max-used 500", "--max-used nanG"])
def test_a_wrong_call_names_its_cause(box, gpus, words):
    gpus.add_card()
    result = box.jobtrack("wait", *words.split())
    assert result.code == 2
    assert words.split()[1] in result.err
