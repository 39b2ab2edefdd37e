"""AMD's cards, through files that are laid out as the kernel's are."""

import json
import os
import subprocess

import pytest

from tests.support.gpus import GIB, MIB, AmdCards
from tests.support.sandbox import gitlab, unfolded, wait_until


@pytest.fixture
def amd(box):
    return AmdCards(box)


def holding(box, amd, env, minor=128):
    run = box.start_run("double_fork", env=env)
    amd.add_client(run.pid("double_fork"), 70 * GIB, minor)
    amd.set(minor, mem_info_vram_used=70 * GIB + 284 * MIB)
    return run, run.pid("double_fork")


def test_cards_are_numbered_in_the_topologys_order_without_those_out_of_reach(box, amd):
    amd.add_card(136, in_reach=False)
    amd.add_card(152)
    _, pid = holding(box, amd, amd.add_card(144), 144)
    amd.add_client(pid, 0, 152)
    assert box.jobtrack("who", "--gpu", 1, "--json").item(pid)["gpus"] == [{"gpu": "1", "memory": 70 * GIB}]
    assert box.jobtrack("who", "--gpu", 0).out == "No process is seen to hold GPU 0.\n"
    assert box.jobtrack("who", "--gpu", 2).code == 2
    assert "answers for GPU 0, 1" in box.jobtrack("doctor").out
    assert box.jobtrack("wait", "--deadline", 0, env={"ROCR_VISIBLE_DEVICES": "0"}).code == 0
    assert box.jobtrack("wait", "--deadline", 0, env={"ROCR_VISIBLE_DEVICES": "GPU-0000000000abc090"}).code == 1


def test_reap_gpu_ends_the_abandoned_holder_and_sees_its_memory_come_back(box, amd):
    run, pid = holding(box, amd, amd.add_card() | gitlab(f"71{os.getpid()}"))
    run.kill_root()
    reaper = box.start(["jobtrack", "reap", "--gpu", 0, "--json"], stdout=subprocess.PIPE)
    wait_until(lambda: not run.left())
    amd.remove_client(pid)
    amd.set(128, mem_info_vram_used=284 * MIB)
    (gpu,) = [item for item in json.loads(reaper.communicate()[0])["items"] if item["kind"] == "gpu"]
    assert reaper.returncode == 0
    assert (gpu["id"], gpu["outcome"], gpu["memory"]) == ("0", "ended", 70 * GIB)


def test_memory_that_is_still_in_use_after_its_holder_has_left_the_list_is_not_called_back(box, amd):
    run, pid = holding(box, amd, amd.add_card())
    reaper = box.start(["jobtrack", "reap", "--deadline", 3], stdout=subprocess.PIPE, text=True)
    wait_until(lambda: not run.left())
    amd.remove_client(pid)
    assert "its holders are dead, but 70.3 GiB is still in use" in unfolded(reaper.communicate()[0])
    assert reaper.returncode == 3


@pytest.mark.parametrize("files", [{"mem_info_vram_total": 0}, {"current_compute_partition": "CPX"}])
def test_the_memory_in_use_is_not_asked_of_a_card_without_its_own_or_of_a_partition(box, amd, files):
    amd.add_card(mem_info_vram_used=70 * GIB, **files)
    assert box.jobtrack("wait").out == "Free: GPU 0.\n"


def test_a_size_that_has_wrapped_is_unknown(box, amd):
    pid = box.start_run("double_fork", env=amd.add_card()).pid("double_fork")
    amd.add_client(pid, 2**64 - 4096)
    assert box.jobtrack("who", "--json").item(pid)["gpus"] == [{"gpu": "0", "memory": None}]


def test_without_the_drivers_files_holders_are_named_and_no_card_is_called_free(box, gpus):
    run = box.start_run("double_fork", env={"WORKER_OPENS": f"{gpus.device('kfd')}:{gpus.device('dri/renderD129')}"})
    assert f"pid {run.pid('double_fork')}  GPU 0" in box.jobtrack("who").out
    result = box.reap()
    assert result.code == 0
    assert result.item(0, "gpu")["detail"] == "closed; memory is not measured"
    assert box.jobtrack("who").code == box.jobtrack("wait").code == 3
    assert not gpus.nvml_was_loaded


def test_files_that_make_no_sense_cost_only_the_confirmation(box, amd):
    run = box.start_run("double_fork", env=amd.add_card(mem_info_vram_used="garbage"))
    assert box.reap().item(0, "gpu")["outcome"] == "unknown"
    assert run.left() == set()


def test_beside_nvidias_cards_they_go_by_their_files(box, gpus):
    gpus.add_card()
    amd = AmdCards(box)
    _, pid = holding(box, amd, amd.add_card())
    assert box.jobtrack("who", "--json").item(pid)["gpus"] == [{"gpu": "renderD128", "memory": 70 * GIB}]
    assert box.jobtrack("wait", "--gpu", 0).code == 0
