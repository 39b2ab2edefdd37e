"""On a real NVIDIA card that nothing else uses: scripts/test-gpu."""

import os
import signal
import sys

import pytest

from tests.support import real_gpu
from tests.support.real_gpu import GIB, SLACK
from tests.support.sandbox import alive, wait_until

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
