"""Nothing of a run is left, however its workers hide."""

import shutil
import socket
import subprocess
import sys

import pytest

from tests.support.sandbox import HARD_WORKERS, alive, refusing, wait_until

HOPPER = """
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
int main(int count, char **words) {
    flock(open(words[1], O_CREAT | O_RDWR, 0644), LOCK_SH);
    close(open(words[2], O_CREAT | O_RDWR, 0644));
    for (int left = 300000; left && access(words[2], F_OK) == 0; left--) if (fork()) _exit(0); else setsid();
}
"""


@pytest.mark.parametrize(
    ("how", "root_killed", "via"),
    [
        ("api", False, ()),
        ("api", True, refusing("pidfds")),
        ("command", True, ()),
        ("command", False, refusing("pidfds")),
    ],
    ids=["api", "api, root killed, no pidfds", "command, root killed", "command, no pidfds"],
)
def test_no_hard_worker_is_left(box, how, root_killed, via):
    run = box.start_run(*HARD_WORKERS, how=how)
    if root_killed:
        run.kill_root()
    assert run.left() == set(HARD_WORKERS)

    result = box.reap(via=via)

    assert result.code == 0, result
    assert run.left() == set(), result
    assert not alive(run.process.pid), result
    assert result.item(run.process.pid)["outcome"] == ("gone" if root_killed else "ended")
    assert result.item(run.pid("retitled"))["evidence"] == "marked"
    assert box.journals() == []


@pytest.mark.parametrize("kind", HARD_WORKERS)
def test_each_is_ended_when_it_is_all_that_is_left(box, kind):
    run = box.start_run(kind)
    run.kill_root()
    assert run.left() == {kind}
    assert box.reap("--grace", "0").code == 0
    assert run.left() == set()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("grace", ["0", "1"])
def test_a_compiled_process_that_forks_and_exits_is_caught(box, grace):
    subprocess.run(["cc", "-O2", "-o", box.path / "hopper", box.write("hopper.c", HOPPER)], check=True)
    workers = box.workers()
    files = f"{workers.folder}/forking_and_exiting"
    box.start_run(env={"ROOT_SCRIPT": f"./hopper {files}.lock {files}.ready"}).kill_root()
    assert workers.left()
    assert box.reap("--grace", grace).code == 0
    assert workers.left() == set()


def test_without_the_mark_the_variable_and_the_tree_still_reach(box):
    run = box.start_run(*HARD_WORKERS, via=refusing("mark"))
    run.kill_root()

    result = box.reap()

    assert run.left() <= {"emptied_environment", "retitled", "non_dumpable"}
    assert result.item(run.pid("double_fork"))["evidence"] == "environment"
    assert result.item(run.pid("early_child"))["evidence"] == "descendant"
    assert "the mark was refused" in result.json["notes"][0]


def test_without_mark_and_variable_the_tree_still_reaches(box):
    run = box.start_run("plain_child", "setsid", "double_fork", how="command", via=refusing("mark"))
    result = box.jobtrack("reap")
    assert run.left() == {"double_fork"}
    assert "there was only the process tree to go on" in result.out
    assert "Clean, as far as could be traced." in result.out


def test_workers_that_a_subreaper_adopted_are_found(box):
    inner = box.workers()
    script = " ".join(inner.root_command("api", "double_fork", "plain_child")) + " &"
    outer = box.start_run(how="none", env={"ROOT_IS_SUBREAPER": "1", "ROOT_SCRIPT": script})
    inner.ready("double_fork"), inner.ready("plain_child")
    assert box.reap().code == 0
    assert inner.left() == set()
    assert alive(outer.process.pid)


def test_the_port_of_a_detached_server_is_free_and_named(box):
    run = box.start_run("listening")
    pid, port = map(int, run.ready("listening").split())
    assert box.reap("--dry-run").item(pid)["ports"] == [port]
    assert f"freed port {port}" in box.jobtrack("reap").out
    socket.create_server(("127.0.0.1", port)).close()


def test_a_worker_is_asked_before_it_is_forced(box):
    run = box.start_run("stopped", "ignores_sigterm")
    result = box.reap("--grace", "2")
    assert result.item(run.pid("stopped"))["detail"] == "SIGTERM"
    assert result.item(run.pid("ignores_sigterm"))["detail"] == "SIGKILL"


def test_a_grace_longer_than_the_deadline_still_ends_in_a_kill(box):
    run = box.start_run("ignores_sigterm")
    assert box.reap("--grace", "1h", "--deadline", "3").code == 0
    assert run.left() == set()


def test_a_dry_run_and_status_end_nothing(box):
    run = box.start_run("double_fork")
    before = [path.read_bytes() for path in box.journals()]
    for result in (box.reap("--dry-run"), box.jobtrack("status", "--json")):
        assert result.code == 0
        assert result.json["result"] == "remains"
        assert result.json["runs"][0]["state"] == "running"
        assert result.outcomes("process") == {str(run.process.pid): "planned", str(run.pid("double_fork")): "planned"}
    assert run.left() == {"double_fork"}
    assert [path.read_bytes() for path in box.journals()] == before


def test_reap_is_safe_twice_and_twice_at_once(box):
    run = box.start_run("double_fork", "ignores_sigterm", "respawning")
    reapers = [box.start(["jobtrack", "reap"], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [reaper.wait() for reaper in reapers] == [0, 0]
    assert run.left() == set()
    again = box.reap()
    assert again.code == 0
    assert again.items(outcome="ended") == []


@pytest.mark.parametrize("via", [(), refusing("mark")], ids=["marked", "tree only"])
def test_reap_finishes_what_a_killed_reap_began(box, via):
    stubborn = box.workers()
    script = f"trap '' TERM; {' '.join(stubborn.command('plain_child'))}"
    root = box.start([*via, "bash", "-c", f'jobtrack record-pid $$; bash -c "{script}" & wait'])
    stubborn.ready("plain_child")
    reaper = box.start(["jobtrack", "reap", "--grace", "60"])
    root.wait()
    reaper.kill()
    assert stubborn.left()
    assert box.reap().code == 0
    assert stubborn.left() == set()


def test_1000_processes_are_reaped_with_256_open_files(box):
    spawner = "import os\nfor _ in range(1000): os.posix_spawn('/bin/sleep', ['sleep', '600'], {})"
    box.write("spawn.py", spawner)
    workers = box.workers()
    workers.process = box.start(workers.root_command("api"), {"ROOT_SCRIPT": f"{sys.executable} spawn.py"})
    wait_until((workers.folder / "root.ready").exists, 120)

    result = box.reap("--grace", "10", via=["prlimit", "--nofile=256"])

    assert result.code == 0
    assert len(result.items(outcome="ended")) == 1001
    assert box.processes() == []


def test_the_resource_tracker_is_ended_last_and_cleans_up(box):
    code = """
        import multiprocessing, signal, time
        from jobtrack import JobTracker
        JobTracker.record_pid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        lock = multiprocessing.get_context("spawn").Lock()
        print("ready", flush=True)
        time.sleep(600)
    """
    root = box.start([sys.executable, box.write("job.py", code)], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    root.stdout.readline()
    assert box.reap("--grace", "0").code == 0
    assert b"leaked semaphore" in root.stderr.read()


def test_a_process_whose_memory_is_locked_holds_up_no_other(box):
    run = box.start_run("main_thread_ended", "double_fork")
    reap_with_a_blocked_read = f"""
        import threading
        from jobtrack import cli
        from jobtrack.linux import procfs
        real = procfs.read
        def read(path, **how):
            if path.startswith("/proc/{run.pid("main_thread_ended")}/") and path.endswith(("cmdline", "maps")):
                threading.Event().wait()
            return real(path, **how)
        procfs.read = read
        cli.main()
    """
    result = box.run([sys.executable, box.write("reap.py", reap_with_a_blocked_read), "reap"], timeout=60)
    assert result.code == 0
    assert run.left() == set()


def test_a_dry_run_does_not_call_a_process_that_keeps_forking_clean(box):
    run = box.start_run("forking_and_exiting")
    run.kill_root()
    assert [box.reap("--dry-run").json["result"] for _ in range(5)] == ["remains"] * 5
    assert run.left()


def test_a_python_that_was_built_without_pidfds_uses_them_all_the_same(box):
    run = box.start_run("double_fork", "ignores_sigterm")
    code = """
        import os, signal
        from jobtrack import cli
        vars(os).pop("pidfd_open", None), vars(signal).pop("pidfd_send_signal", None), vars(os).pop("kill")
        cli.main()
    """
    result = box.run([sys.executable, box.write("reap.py", code), "reap", "--json"])
    assert result.code == 0
    assert run.left() == set()
    assert result.json["notes"] == []
