"""GPU memory, through the real pynvml binding and a stand-in driver library."""

import os
import subprocess
import sys

import pytest

from tests.support.gpus import GIB, build_library
from tests.support.sandbox import PROGRAMS, alive, squeezed, unfolded, wait_until


def elsewhere(box, holding):
    return holding | {"JOBTRACK_OUTPUT_DIR": box.folder()}


@pytest.mark.parametrize("listed_as", ["compute", "graphics"])
def test_memory_is_named_and_confirmed_back_on_a_shared_card(box, gpus, listed_as):
    gpus.add_card(minor=0)
    holding = gpus.add_card(minor=3)
    run, neighbour = box.start_run("retitled", env=holding), box.start_run("retitled", env=elsewhere(box, holding))
    gpus.add_client(run, "retitled", 71 * GIB, card=1, listed_as=listed_as)
    gpus.add_client(neighbour, "retitled", 2 * GIB, card=1)
    assert "VLLM::Worker  GPU 1, 71 GiB" in box.jobtrack("status").out

    result = box.reap()

    assert result.item(run.pid("retitled"))["gpus"] == [{"gpu": "1", "memory": 71 * GIB}]
    (gpu,) = result.items("gpu")
    assert result.code == 0
    assert gpu["id"] == "1"
    assert gpu["outcome"] == "ended"
    assert gpu["memory"] == 71 * GIB
    assert gpu["detail"] == "card in use: 73.5 GiB before, 2.5 GiB now"
    assert neighbour.left() == {"retitled"}


def test_mps_clients_are_ended_with_a_warning_that_names_them_and_those_at_risk(box, gpus):
    holding = gpus.add_card()
    run = box.start_run("double_fork", "retitled", env=holding)
    neighbour = box.start_run("retitled", env=elsewhere(box, holding))
    gpus.add_client(run, "double_fork", GIB, listed_as="mps")
    gpus.add_client(run, "retitled", GIB)
    gpus.add_client(neighbour, "retitled", GIB, listed_as="mps")
    warning = f"warning: a signal to an MPS client (pid {run.pid('double_fork')})"

    planned = box.jobtrack("reap", "--dry-run")
    result = box.reap()

    assert warning in planned.out
    assert "terminate_client" in planned.out
    gpu = result.item(0, "gpu")
    assert result.code == 0
    assert gpu["outcome"] == "ended"
    assert gpu["memory"] == 2 * GIB
    assert warning in gpu["detail"]
    assert f"its other clients (pid {neighbour.pid('retitled')})" in gpu["detail"]
    assert "echo quit | nvidia-cuda-mps-control" in gpu["detail"]
    assert neighbour.left() == {"retitled"}


def test_in_a_container_the_warning_names_only_the_mps_client_that_was_the_runs(box, gpus):
    run = box.start_run("double_fork", env=gpus.add_card())
    neighbour = box.start_run("double_fork", env=elsewhere(box, {}))
    gpus.add_client(run, "double_fork", GIB, pid=4_000_000, listed_as="mps")
    gpus.add_client(neighbour, "double_fork", GIB, pid=4_000_001, listed_as="mps")
    detail = box.reap().item(0, "gpu")["detail"]
    assert "an MPS client (pid 4000000)" in detail
    assert "its other clients (pid 4000001)" in detail


def test_a_forked_child_that_pins_its_dead_parents_memory_is_named(box, gpus):
    run = box.start_run("forked_holder", env=gpus.add_card())
    child, parent = map(int, run.ready("forked_holder").split())
    gpus.add_client(run, "forked_holder", 5 * GIB, pid=parent)
    assert box.jobtrack("who", "--json").item(child)["gpus"] == [{"gpu": "0", "memory": 5 * GIB}]
    result = box.reap()
    assert result.item(child)["gpus"] == [{"gpu": "0", "memory": 5 * GIB}]
    assert result.code == 0
    assert result.item(0, "gpu")["outcome"] == "ended"
    assert result.item(0, "gpu")["memory"] == 5 * GIB


def test_the_hosts_pids_in_a_container_give_a_true_report_and_no_signal(box, gpus):
    holding = gpus.add_card()
    run, neighbour = box.start_run("double_fork", env=holding), box.start_run("double_fork", env=elsewhere(box, {}))
    namesake = box.start(["sleep", "600"])
    gpus.add_client(run, "double_fork", 7 * GIB, pid=namesake.pid)
    gpus.add_client(neighbour, "double_fork", 2 * GIB, pid=4_000_000)
    result = box.reap()
    assert result.code == 0
    assert result.item(0, "gpu")["memory"] == 7 * GIB
    assert alive(namesake.pid)
    assert result.item(run.pid("double_fork"))["gpus"] == [{"gpu": "0", "memory": None}]
    assert str(namesake.pid) not in result.outcomes("process")


def test_mig_instances_and_unknown_sizes(box, gpus):
    run = box.start_run("double_fork", "retitled", env=gpus.add_card(state="mig"))
    gpus.add_client(run, "double_fork", 10 * GIB, slot=0)
    gpus.add_client(run, "retitled", -1, slot=1)
    result = box.reap()
    assert {item["id"]: (item["outcome"], item["memory"]) for item in result.items("gpu")} == {
        "0/mig0": ("ended", 10 * GIB),
        "0/mig1": ("ended", None),
    }


def test_a_holder_that_is_not_dumpable_is_still_named(box, gpus):
    run = box.start_run("non_dumpable", env=gpus.add_card())
    gpus.add_client(run, "non_dumpable", GIB)
    assert box.reap().item(0, "gpu")["memory"] == GIB


@pytest.mark.parametrize("state", ["lost", "hang", "no library"])
def test_when_nvml_fails_or_hangs_all_is_ended_and_the_gpu_is_unknown(box, gpus, state):
    run = box.start_run("double_fork", "ignores_sigterm", env=gpus.add_card(state=state))
    if state == "no library":
        box.write("broken/libnvidia-ml.so.1", "not a library")
        box.env["LD_LIBRARY_PATH"] = box.path / "broken"
    reaper = box.start(["jobtrack", "reap", "--deadline", "3"], stdout=subprocess.PIPE)
    report = unfolded(reaper.communicate(timeout=30)[0].decode())
    assert reaper.returncode == 3
    assert run.left() == set()
    assert "UNKNOWN  GPU nvidia0  memory unknown: NVML" in report
    assert box.reap("--deadline", "3").code == 3, "it stays unknown for as long as NVML does not answer"
    assert "FAIL  nvml" in box.jobtrack("doctor", timeout=30).out


def test_memory_that_something_outside_the_run_still_pins_remains(box, gpus):
    run, outsider = box.start_run("double_fork", env=gpus.add_card()), box.start_run("double_fork", how="none")
    gpus.add_client(outsider, "double_fork", 3 * GIB, pid=run.pid("double_fork"))
    result = box.reap("--deadline", "3")
    assert result.code == 1
    assert result.item(0, "gpu")["outcome"] == "remains"
    assert len(box.journals()) == 1
    assert box.reap().item(0, "gpu")["memory"] == 3 * GIB, "the next reap looks again"
    assert box.reap().code == 1, "the next reap looks again"
    box.reap("--pid", outsider.pid("double_fork"), "--yes")
    assert box.reap().code == 0
    assert box.journals() == []


def test_with_no_gpu_nothing_is_loaded_and_nothing_is_said(box, gpus):
    box.start_run("double_fork", "non_dumpable")
    assert "GPU" not in box.jobtrack("reap").out
    assert not gpus.nvml_was_loaded


def test_memory_with_no_holder_in_sight_is_never_called_free(box, gpus):
    gpus.add_card(state="reserving")
    gpus.add_card(minor=1)
    gpus.add_client(box.start_run("double_fork", how="none"), "double_fork", 70 * GIB, listed_as="unlisted")
    for command in (["who"], ["who", "--gpu", 0], ["reap", "--gpu", 0, "--yes"]):
        result = box.jobtrack(*command)
        assert result.code == 3
        assert "GPU 0 has 70 GiB in use by something out of sight" in result.out + result.err
    assert box.jobtrack("who", "--gpu", 1).code == 0


def test_only_holders_born_during_the_run_and_of_no_run_are_untracked(box, gpus):
    holding = gpus.add_card()
    older = box.start_run("double_fork", how="none", env=holding)
    box.start_run()
    loose, tracked = (
        box.start_run("double_fork", how="none", env=holding),
        box.start_run("double_fork", env=elsewhere(box, holding)),
    )
    for workers in (older, loose, tracked):
        gpus.add_client(workers, "double_fork", GIB)
    result = box.reap()
    assert [item["id"] for item in result.items(outcome="untracked")] == [str(loose.pid("double_fork"))]
    assert result.code == 0
    assert all(workers.left() for workers in (older, loose, tracked))


def test_a_holder_that_is_spared_only_by_default_remains(box, gpus):
    run = box.start_run("retitled", env=gpus.add_card() | {"WORKER_TITLE": "sccache"})
    gpus.add_client(run, "retitled", GIB)
    result = box.reap()
    assert result.code == 1
    assert result.item(run.pid("retitled"))["outcome"] == "remains"
    assert run.left() == {"retitled"}
    box.jobtrack("spare", "--pid", run.pid("retitled"))
    assert box.reap().code == 0


@pytest.mark.root
@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs FUSE")
def test_a_process_that_outlives_sigkill_is_reported_with_state_gpu_and_host_and_holds_up_no_job(box, gpus, slurm):
    holding = gpus.add_card()
    server = box.start([sys.executable, PROGRAMS / "unkillable.py", box.folder()], holding, stdout=subprocess.PIPE)
    pid = int(server.stdout.readline())
    box.jobtrack("record-pid", pid)
    box.jobtrack("record-job", slurm.submit("--hold"))

    result = box.jobtrack("reap", "--deadline", "4")

    assert result.code == 1
    assert slurm.queue() == {}
    (line,) = [line for line in squeezed(result.out).splitlines() if f"REMAINS  pid {pid}" in line]
    assert all(word in line for word in ("in state D", "GPU 0", f"drain {os.uname().nodename}"))
    assert "Try again" not in result.out
    server.kill()
    assert box.reap().code == 0


def test_an_older_driver_answers_and_a_card_that_is_fenced_off_is_no_fault(box, gpus):
    run = box.start_run("double_fork", env=gpus.add_card(state="old"))
    gpus.add_card(minor=1, state="fenced")
    gpus.add_client(run, "double_fork", GIB)
    assert box.jobtrack("who").code == 0
    assert box.reap().item(0, "gpu")["memory"] == GIB


def test_a_card_that_only_the_reaper_is_fenced_off_from_is_named_as_not_measured(box, gpus):
    box.start_run("double_fork", env=gpus.add_card(state="fenced"))
    result = box.reap()
    assert result.code == 0
    assert result.item("nvidia0", "gpu")["detail"] == "closed; memory is not measured"


@pytest.mark.parametrize("driver", ["525.85", "535.54", "535.98"])
def test_every_process_is_read_right_whatever_the_length_of_the_drivers_records(box, gpus, driver):
    # With this allocator, Python aborts when it frees a buffer that was overrun.
    box.env |= {"LD_LIBRARY_PATH": build_library(box.folder(), driver), "PYTHONMALLOC": "debug"}
    run = box.start_run("double_fork", "retitled", "setsid", env=gpus.add_card())
    neighbour = box.start_run("double_fork", how="none")
    for pid in range(4_000_000, 4_000_020):
        gpus.add_client(neighbour, "double_fork", GIB, pid=pid)
    gpus.add_client(run, "double_fork", 2 * GIB)
    gpus.add_client(run, "retitled", 5 * GIB)
    gpus.add_client(run, "setsid", -1)

    result = box.reap()

    assert result.code == 0, result
    assert result.item(run.pid("double_fork"))["gpus"] == [{"gpu": "0", "memory": 2 * GIB}]
    assert result.item(run.pid("retitled"))["gpus"] == [{"gpu": "0", "memory": 5 * GIB}]
    assert result.item(run.pid("setsid"))["gpus"] == [{"gpu": "0", "memory": None}]
    assert result.item(0, "gpu")["memory"] == 7 * GIB


def test_the_wait_for_a_hung_nvml_is_not_taken_out_of_the_grace(box, gpus):
    run = box.start_run("double_fork", env=gpus.add_card(state="hang"))
    result = box.reap("--grace", "2", "--deadline", "5")
    assert result.item(run.pid("double_fork"), "process")["detail"] == "SIGTERM"


TEARDOWN_THAT_STARTS_A_HOLDER = """
    import os, subprocess, sys, time
    from jobtrack import JobTracker

    JobTracker.record_pid()
    worker = subprocess.Popen(["sleep", "600"])
    try:
        print(worker.pid, flush=True)
        time.sleep(600)
    finally:
        subprocess.Popen(["sleep", "600"], pass_fds=[os.open(sys.argv[1], os.O_RDWR)])
"""


def test_nvml_that_hangs_during_the_grace_leaves_time_for_sigterm(box, gpus):
    gpus.add_card(state="hang")
    program = box.write("pytest", TEARDOWN_THAT_STARTS_A_HOLDER)
    root = box.start([sys.executable, program, gpus.device("nvidia0")], stdout=subprocess.PIPE)
    worker = int(root.stdout.readline())
    result = box.reap("--grace", "2.9", "--deadline", "10")
    assert result.item(worker, "process")["detail"] == "SIGTERM"
    assert result.outcomes("gpu") == {"nvidia0": "unknown"}


def test_a_driver_that_unloads_with_its_last_client_gets_time_to_confirm(box, gpus):
    run = box.start_run("double_fork", env=gpus.add_card(state="drowsy"))
    gpus.add_client(run, "double_fork", GIB)
    result = box.reap()
    assert result.code == 0
    assert result.item(0, "gpu")["detail"] == "card in use: 1.5 GiB before, 480 MiB now"


def test_a_driver_that_is_too_slow_to_wait_for_before_the_signals_is_asked_after_them(box, gpus):
    run = box.start_run("double_fork", env=gpus.add_card(state="slow"))
    gpus.add_client(run, "double_fork", GIB)
    result = box.reap("--grace", "119")
    assert result.code == 0
    assert result.outcomes("gpu") == {"0": "ended"}
    assert result.item(0, "gpu")["memory"] is None, "the signal did not wait for the size"


def test_a_late_answer_still_shows_memory_that_did_not_come_back(box, gpus):
    run = box.start_run("double_fork", env=gpus.add_card(state="hang"))
    outsider = box.start_run("double_fork", how="none")
    gpus.add_client(outsider, "double_fork", 3 * GIB, pid=run.pid("double_fork"))
    reaper = box.start(["jobtrack", "reap", "--grace", "119"], stdout=subprocess.PIPE, text=True)
    wait_until(lambda: not run.left())
    gpus.recover()
    report = unfolded(reaper.communicate()[0])
    assert reaper.returncode == 1
    assert f"3 GiB  still listed under dead pid {run.pid('double_fork')}" in report


def test_a_warning_from_importing_pynvml_is_no_error(box, gpus):
    """PyPI's pynvml 13 installs a finder that warns like this."""
    gpus.add_card()
    program = """
        import sys, warnings
        class Finder:
            def find_spec(self, name, *_):
                if name == "pynvml":
                    warnings.warn("The pynvml package is deprecated", FutureWarning)
        sys.meta_path.insert(0, Finder())
        warnings.simplefilter("error")
        from jobtrack.resources import nvml
        print(len(nvml.read(10).cards))
    """
    assert box.python(program).out == "1\n"
