"""A run gets to clean up after itself: its traps' commands finish, and so do the helpers that wait for its death."""

import contextlib
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import psutil
import pytest

from tests.support.sandbox import CHECKOUT, RUN, alive, gitlab, wait_until

PATIENT = {"JOBTRACK_GRACE": "60"}
# It takes longer than the pause between two scans, so that a scan is sure to find it.
SLOW_COMMAND = "sleep 1.5 && touch first"
TRAPS = {
    "in the trap": f"trap 'sh -c \"{SLOW_COMMAND}\" && touch second; exit' TERM INT HUP",
    "at exit": f"trap 'sh -c \"{SLOW_COMMAND}\" && touch second' EXIT; trap exit TERM INT HUP",
    "detached": f"trap 'setsid -f sh -c \"{SLOW_COMMAND} && touch second\"; exit' TERM INT HUP",
}


def start_job(box, trap, via=RUN, record="", **how):
    """Returns once the job has been waiting for a while, so that nothing of it is newly born."""
    script = box.write("job.sh", f"{record}\n{trap}\n(sleep 0.3; touch up; exec sleep 600) & wait")
    job = box.start([*via, "bash", script], **how)
    wait_until((box.path / "up").exists)
    return job


def has_cleaned_up(box):
    return (box.path / "first").exists() and (box.path / "second").exists()


@pytest.mark.parametrize("trap", TRAPS)
def test_the_commands_of_a_trap_finish_when_run_is_cancelled(box, trap):
    job = start_job(box, TRAPS[trap], env=PATIENT)
    job.terminate()
    job.wait()
    assert has_cleaned_up(box)


def test_the_commands_of_a_trap_are_not_reported_as_killed(box):
    job = start_job(box, TRAPS["in the trap"], via=(), record="jobtrack record-pid $$")
    result = box.reap(env=PATIENT)
    assert has_cleaned_up(box)
    assert result.code == 0
    assert {item["command"] for item in result.items(outcome="ended")} == {f"bash {job.args[-1]}", "sleep 600"}


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGHUP], ids=["SIGINT", "SIGHUP"])
def test_a_trap_that_run_has_set_off_is_not_interrupted_by_the_reap(box, signum):
    job = start_job(box, TRAPS["in the trap"].replace(" TERM", ""), env=PATIENT)
    job.send_signal(signum)
    job.wait()
    assert has_cleaned_up(box)


def signal_every_process(box, job, is_cleaning_up):
    """As Slurm or systemd does. `run` comes first, and its reap waits at its lock while the others are signalled."""
    others = [process for process in box.processes() if process.pid != job.pid]
    run_id = box.journals()[0].name.partition(".")[0]
    with socket.create_server(f"\0jobtrack/reap/{run_id}", family=socket.AF_UNIX) as lock:
        job.terminate()
        assert select.select([lock], [], [], 30)[0]
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_until(is_cleaning_up)
    job.wait()


def test_a_trap_finishes_when_every_process_is_signalled_as_by_slurm_or_systemd(box):
    job = start_job(box, TRAPS["at exit"], env=PATIENT)
    signal_every_process(box, job, lambda: "sleep 1.5" in box.command_lines().values())
    assert has_cleaned_up(box)


def test_a_clean_up_without_commands_gets_no_second_sigterm_when_every_process_is_signalled(box):
    code = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        time.sleep(0.3)  # A newly born process would count as younger than the signal.
        try:
            open("up", "w")
            time.sleep(600)
        finally:
            open("saving", "w")
            time.sleep(1.5)
            open("saved", "w")
    """
    job = box.start([*RUN, sys.executable, box.write("job.py", code)], PATIENT)
    wait_until((box.path / "up").exists)
    signal_every_process(box, job, (box.path / "saving").exists)
    assert (box.path / "saved").exists()


def test_a_command_is_still_asked_to_stop_when_only_jobtracks_processes_are_signalled(box):
    job = start_job(box, "trap 'touch first second; exit' TERM", env={"JOBTRACK_GRACE": "4"})
    (anchor,) = [process for process, line in box.command_lines().items() if line.startswith("jobtrack anchor")]
    anchor.terminate()
    job.terminate()
    job.wait()
    assert has_cleaned_up(box)


def test_a_guard_lets_the_trap_finish_that_the_cancel_has_set_off(box):
    shell = ["bash", "-c", '"$@"; true', "bash"]
    job = start_job(box, TRAPS["at exit"], shell, "jobtrack record-pid --guard $$; sleep 1", env=gitlab(1, **PATIENT))
    os.killpg(job.pid, signal.SIGTERM)
    wait_until(lambda: not box.processes())
    assert has_cleaned_up(box)


def test_a_command_of_a_pytests_teardown_outlasts_the_half_of_the_grace_that_pytest_gets(box):
    test = """
        import pathlib, subprocess, time, pytest

        @pytest.fixture
        def service():
            yield
            subprocess.run(["sh", "-c", "while kill -0 $PPID; do sleep 0.1; done; sleep 1.2 && touch stopped"])

        def test_it(service):
            pathlib.Path("up").touch()
            time.sleep(600)
    """
    job = box.start([*RUN, "pytest", box.write("test_it.py", test)], {"JOBTRACK_GRACE": "8"})
    wait_until((box.path / "up").exists)
    job.terminate()
    job.wait()
    assert (box.path / "stopped").exists()


def test_a_command_that_outlasts_the_grace_is_killed(box):
    start_job(box, "trap 'sleep 601' TERM", via=(), record="jobtrack record-pid $$")
    result = box.reap("--grace", "2")
    assert result.code == 0
    assert [item["detail"] for item in result.items() if item["command"] == "sleep 601"] == ["SIGKILL"]
    assert box.processes() == []


TALKING_TRAP = "trap 'sleep 1.2; echo cleaning; echo cleaned; touch first second; exit' TERM"
FILTERS = {
    "both streams": "exec > >(cat >log) 2>&1",
    "output only": 'exec > >(while read -r line; do echo "$line"; done >log)',
    "two filters": "exec > >(cat | cat >log)",
}
PIPELINES = ["| tee log", "2>&1 | cat | cat >log"]


@pytest.mark.parametrize("redirection", FILTERS)
def test_a_trap_can_still_write_to_the_scripts_log_filter(box, redirection):
    job = start_job(box, f"{FILTERS[redirection]}; {TALKING_TRAP}", env=PATIENT)
    job.terminate()
    job.wait()
    assert has_cleaned_up(box)
    assert (box.path / "log").read_text().endswith("cleaning\ncleaned\n")


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_trap_can_still_write_to_the_filter_that_the_script_is_piped_into(box, pipeline):
    shell = ["bash", "-c", f'jobtrack record-pid $$; "$@" {pipeline}', "bash"]
    start_job(box, TALKING_TRAP, via=shell)
    assert box.reap(env=PATIENT).code == 0
    assert has_cleaned_up(box)
    assert (box.path / "log").read_text().endswith("cleaning\ncleaned\n")


def test_the_reader_of_a_pipe_of_data_does_not_live_to_see_the_end_of_its_input(box):
    shell = ["bash", "-c", 'jobtrack record-pid $$; "$@" | { cat; touch published; }', "bash"]
    start_job(box, "trap 'sleep 1.2; exit' TERM", via=shell)
    assert box.reap(env=PATIENT).code == 0
    assert not (box.path / "published").exists()


def start_with_janitor(box, work, then="sleep 600"):
    """As torch_shm_manager, the janitor has a session of its own, dies of SIGTERM, and waits for its client's end."""
    shutil.copy("/bin/bash", box.path / "torch_shm_manager")
    janitor = f'exec setsid ./torch_shm_manager -c "echo \\$\\$ >janitor; read; {work}"'
    script = f"exec 9> >({janitor}); until [ -s janitor ]; do sleep 0.01; done; touch up; {then}"
    job = box.start([*RUN, "bash", "-c", script], gitlab(1))
    wait_until((box.path / "up").exists)
    return job


@pytest.mark.parametrize("client", ["true", "kill -KILL $$", "trap '' TERM; kill $PPID; exec sleep 600"])
def test_a_janitor_finishes_after_its_client_however_short_the_grace(box, client):
    start_with_janitor(box, "sleep 2 && touch swept; true", then=client).wait()
    assert (box.path / "swept").exists()


@pytest.mark.parametrize("work", ["sleep 1; true", "kill -STOP \\$\\$; read -t 600 <> <(:)"], ids=["works", "hangs"])
def test_a_janitor_is_no_leak(box, work):
    start_with_janitor(box, work, then="true").wait()
    result = box.reap("--fail-on-leak", "--junit", "leaks.xml", env=gitlab(1))
    assert not alive(int((box.path / "janitor").read_text()))
    assert result.code == 0
    assert ElementTree.parse(box.path / "leaks.xml").find(".//failure") is None


@pytest.mark.parametrize(("workers", "code"), [(0, 0), (1, 1)], ids=["alone", "with a worker"])
def test_a_fork_server_that_is_slow_to_exit_is_no_leak_but_its_workers_are(box, workers, code):
    box.write("slow_to_exit.py", "import atexit, time; atexit.register(time.sleep, 600)")
    program = f"""
        import multiprocessing, os, time
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["slow_to_exit"])
            context = multiprocessing.get_context("forkserver")
            (finished := context.Process(target=os.getpid)).start()
            finished.join()
            for _ in range({workers}):
                context.Process(target=time.sleep, args=[600]).start()
            os._exit(0)
    """
    job = shlex.join([*map(str, RUN), sys.executable, str(box.write("job.py", program))])
    ran = box.run(["sh", "-c", f"{job}; true"], gitlab(1))
    assert f"killed {1 + workers} process" in ran.err
    assert box.reap("--fail-on-leak", env=gitlab(1)).code == code


def test_lokys_resource_tracker_removes_the_folder_of_a_killed_joblib(box):
    code = """
        import os, signal
        from joblib.externals.loky.backend import resource_tracker
        os.mkdir("memmaps")
        resource_tracker.register(os.path.abspath("memmaps"), "folder")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = box.run([*RUN, sys.executable, box.write("job.py", code)], {"JOBTRACK_GRACE": "0"})
    assert result.code == 128 + signal.SIGKILL
    assert not (box.path / "memmaps").exists()


@pytest.mark.root
def test_a_process_that_is_already_exiting_is_no_leak(box):
    """A janitor in that state has no command line left to be known by."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    parent = box.start([sys.executable, CHECKOUT / "tests/support/programs/slow_exit.py"], **pipes)
    pid = int(parent.stdout.readline())
    box.jobtrack("record-pid", pid)
    assert box.reap("--dry-run", "--fail-on-leak", "--all").code == 1

    parent.stdin.write(b"\n")
    wait_until(lambda: not psutil.Process(pid).cmdline())

    result = box.reap("--dry-run", "--fail-on-leak", "--all")
    assert result.item(pid)["outcome"] == "planned"
    assert result.code == 0
