"""Reaping processes."""

import contextlib
import os
import signal
import statistics
import sys
import time

import psutil

from jobtrack.base.clock import Deadline
from jobtrack.linux import procfs, signals
from scripts.lib.bench.measure import compare, cost, crowd, median, report, sandbox, side_by_side, start_sleepers
from tests.support.sandbox import HARD_WORKERS, gitlab


def reap_workers(box, count=200):
    box.env["JOBTRACK_OUTPUT_DIR"] = box.folder()
    start_sleepers(box, count, "plain", gitlab(1))
    return cost(box, "jobtrack", "reap", env=gitlab(1))


def reaping():
    with crowd(5000), sandbox() as box:

        def pgrep():
            start_sleepers(box, 200, "plain", gitlab(1))
            measured = cost(box, "pgrep", "-f", "^no such command", code=1)
            box.reap(env=gitlab(1))
            return measured

        ours, theirs = side_by_side(9, lambda: reap_workers(box), pgrep)
        compare("reap 200 workers among 5,000 processes, beside one pgrep -f", ours, theirs, most=1.5)
        report("  its peak memory", ours.megabytes, "MB", most=60)


def crowded_run():
    """The crowd cannot come and go for each run, so the turns are of five runs each."""
    crowded, empty, crowded_control, empty_control = [], [], [], []
    with sandbox() as box:

        def leaking_run():
            box.env["JOBTRACK_OUTPUT_DIR"] = box.folder()
            measured = cost(box, "jobtrack", "run", "--", "setsid", "-f", "sleep", "600")
            assert not box.processes()
            return measured

        def control():
            """On some hosts the crowd slows down every start of a program."""
            return cost(box, "sh", "-c", "for _ in $(seq 100); do /bin/true; done")

        for _ in range(3):
            empty += [leaking_run() for _ in range(5)]
            empty_control += [control() for _ in range(5)]
            with crowd(5000):
                crowded += [leaking_run() for _ in range(5)]
                crowded_control += [control() for _ in range(5)]
    what = "run with one leak among 5,000 processes, beside an empty host"
    compare(what, median(crowded), median(empty), most=None)
    compare("  the same for 100 /bin/true, without jobtrack", median(crowded_control), median(empty_control), most=None)


def gpu_overhead():
    """What looking for GPUs, ports and segments costs where there are none."""
    timed = """
import sys, time
from jobtrack import cli
from jobtrack.kinds.processes import held
from jobtrack.linux import open_files
spent = 0
def timed(method):
    def call(*arguments, **named):
        global spent
        begin = time.perf_counter()
        try: return method(*arguments, **named)
        finally: spent += time.perf_counter() - begin
    return call
for name in ("note", "with_ports", "release", "untracked_holders"):
    setattr(held.Held, name, timed(getattr(held.Held, name)))
open_files.of = timed(open_files.of)
code = cli.run_command()
open("spent", "w").write(str(spent))
sys.exit(code)
"""
    shares = []
    with crowd(5000), sandbox() as box:
        for _ in range(7):
            box.env["JOBTRACK_OUTPUT_DIR"] = box.folder()
            start_sleepers(box, 200, "plain")
            whole = cost(box, sys.executable, "-c", timed, "reap").seconds
            spent = float((box.path / "spent").read_text())
            shares.append(100 * spent / (whole - spent))
    report("GPUs, ports and /dev/shm add to that reap, with no GPU", statistics.median(shares), "%", most=5)


def guard():
    delays = []
    with sandbox() as box:
        for _ in range(7):
            root = start_sleepers(box, 8, "guard")
            workers = [procfs.process(child.pid).identity for child in psutil.Process(root.pid).children()]
            (waiting,) = [one for one, command in box.command_lines().items() if "jobtrack guard" in command]
            time.sleep(1)
            switches, memory = sum(waiting.num_ctx_switches()), waiting.memory_info().rss / 2**20
            time.sleep(0.5)
            switches = sum(waiting.num_ctx_switches()) - switches
            begin = time.perf_counter()
            root.kill()
            assert signals.wait_for_all(workers, Deadline(30))
            delays.append(time.perf_counter() - begin)
            waiting.wait(30)
    report(
        "with a guard, from SIGKILL of the root to the last of 8 workers gone", statistics.median(delays), "s", most=0.5
    )
    report("  a waiting guard's memory", memory, "MB", most=20)
    report("  its wake-ups in half a second", switches, "", most=0)


def _by_variable(run, box):
    for process in box.processes():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("COOKIE") == str(run.folder):
                process.kill()


def _by_tree(run, box):
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(run.process.pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()


METHODS = {
    "kill the recorded PID": lambda run, box: run.process.kill(),
    "kill the process group": lambda run, box: os.killpg(run.process.pid, signal.SIGKILL),
    "a psutil tree walk": _by_tree,
    "an environment variable, as Jenkins and GitHub use": _by_variable,
    "jobtrack reap": lambda run, box: box.reap("--grace", "0"),
}


def methods():
    print(f"Of {len(HARD_WORKERS)} hard workers, left with the root alive / already killed, as user {os.getuid()}:")
    for name, method in METHODS.items():
        counts = []
        for root_killed in (False, True):
            with sandbox() as box:
                run = box.workers()
                run.process = box.start(run.root_command("api", *HARD_WORKERS), {"COOKIE": run.folder})
                for kind in ("root", *HARD_WORKERS):
                    run.ready(kind)
                if root_killed:
                    run.kill_root()
                method(run, box)
                time.sleep(0.5)
                counts.append(len(run.left()))
        print(f"  {name:<64} {counts[0]:2} / {counts[1]}", flush=True)
