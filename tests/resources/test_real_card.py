"""On a real NVIDIA card that nothing else uses: scripts/test-gpu."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import real_gpu
from tests.support.real_gpu import GIB, SLACK
from tests.support.sandbox import CHECKOUT, JOB_SHELL, PROGRAMS, alive, gitlab, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


def freed(result):
    assert result.code == 0, result
    assert {item["outcome"] for item in result.items("gpu")} == {"ended"}, result
    return sum(item["memory"] or 0 for item in result.items("gpu"))


def test_four_ranks_whose_launcher_is_killed(box):
    idle = real_gpu.used_memory()
    torchrun = real_gpu.start_ranks(box, 4)
    os.killpg(torchrun.pid, signal.SIGKILL)
    torchrun.wait()
    assert real_gpu.used_memory() > idle + 4 * GIB

    result = box.reap()

    assert freed(result) >= 4 * GIB
    assert real_gpu.used_memory() < idle + SLACK
    assert all(result.item(pid, "process")["gpus"] for pid in real_gpu.workers_of(torchrun))


def test_a_forked_child_that_pins_its_dead_parents_memory(box):
    idle = real_gpu.used_memory()
    parent = real_gpu.start(box, [sys.executable], "fork")
    parent.kill()
    parent.wait()
    (child,) = real_gpu.workers_of(parent)
    assert real_gpu.used_memory() > idle + GIB
    assert box.jobtrack("who", "--json").item(child, "process")["gpus"]

    result = box.reap()

    assert freed(result) >= GIB
    assert real_gpu.used_memory() < idle + SLACK
    assert result.item(child, "process")["gpus"]


def test_of_two_runs_on_one_card_the_other_goes_on_computing(box):
    ours, theirs = real_gpu.start_ranks(box, 1), real_gpu.start_ranks(box, 1, {"JOBTRACK_OUTPUT_DIR": box.folder()})
    before = real_gpu.used_memory()

    assert freed(box.reap()) >= GIB

    assert GIB < real_gpu.used_memory() < before - GIB
    assert not any(map(alive, real_gpu.workers_of(ours)))
    steps = real_gpu.steps_of(theirs)
    wait_until(lambda: real_gpu.steps_of(theirs) > steps + 5)


def test_an_idle_card_is_free_by_its_number_and_by_its_uuid(box):
    real_gpu.use_the_driver(box)
    query = ["nvidia-smi", "--id=0", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    uuid, used = subprocess.check_output(query, text=True).strip().split(", ")
    assert box.jobtrack("wait", "--gpu", 0, "--deadline", 0).code == 0
    assert box.jobtrack("wait", "--deadline", 0, env={"CUDA_VISIBLE_DEVICES": uuid}).out == "Free: GPU 0.\n"
    as_nvidia_smi_counts = f"{int(used) + 16}MiB"
    assert box.jobtrack("wait", "--gpu", 0, "--deadline", 0, "--max-used", as_nvidia_smi_counts).code == 0


def test_wait_leaves_a_live_jobs_worker_and_reaps_it_once_that_job_is_dead(box):
    idle = real_gpu.used_memory()
    shell = real_gpu.start(box, ["setsid", "--fork", "--wait", sys.executable], via=JOB_SHELL, env=gitlab(1))
    (worker,) = real_gpu.workers_of(shell)
    result = box.jobtrack("wait", "--deadline", 2, "--json", env=gitlab(2))
    assert result.code == 1
    assert result.item(worker, "process")["ci"]["job"] == "1"
    os.killpg(shell.pid, signal.SIGKILL)
    shell.wait()

    assert box.jobtrack("wait", env=gitlab(2)).code == 0

    assert real_gpu.used_memory() < idle + SLACK


def test_from_another_pid_namespace_a_card_in_use_is_not_called_free(box):
    container = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"]
    if box.run([*container, "true"]).code:
        pytest.skip("no PID namespace can be made here")
    real_gpu.start_ranks(box, 2)
    result = box.jobtrack("wait", "--deadline", 0, via=container)
    assert result.code == 1
    assert "out of sight" in result.err or "another namespace's" in result.out, "by the driver's release"


def test_the_test_after_a_leak_finds_the_memory_back(box):
    real_gpu.use_the_driver(box)
    tests = f"""
        import glob, subprocess, sys, time
        from tests.support.real_gpu import used_memory

        IDLE = used_memory()

        def test_leaks():
            subprocess.Popen([sys.executable, "{PROGRAMS}/cuda_worker.py", "."], start_new_session=True)
            while not glob.glob("*.steps"): time.sleep(0.1)
            assert used_memory() > IDLE + {GIB}

        def test_next(): assert used_memory() < IDLE + {SLACK}
    """
    command = ["pytest", "-p", "jobtrack", "--jobtrack-reap", box.write("test_it.py", tests)]
    result = box.run(command, {"PYTHONPATH": CHECKOUT}, timeout=300)
    assert result.code == 0, result
    assert re.search(r"cuda_worker.py.*  GPU \d.*  killed  from test_it.py::test_leaks", result.out)
