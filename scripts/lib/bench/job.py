"""What a job pays."""

import shutil
import statistics
import subprocess
import sys
import time
from functools import partial

import psutil

from jobtrack.base.clock import Deadline
from jobtrack.linux import procfs, signals
from scripts.lib.bench.measure import Cost, compare, cost, report, sandbox, side_by_side
from tests.support import hangs
from tests.support.guards import guards
from tests.support.sandbox import RUN, gitlab, wait_until

LEAKING_TESTS = """
    import subprocess, pytest
    @pytest.mark.parametrize("n", range(30))
    def test_it(n):
        subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""
TIDY_TESTS = """
    import pytest
    @pytest.mark.parametrize("n", range(1000))
    def test_it(n, monkeypatch): pass
"""
WORKERS = "for _ in $(seq 200); do setsid sleep 600 >/dev/null 2>&1 & done; echo; wait"
JOB = 'begin=$EPOCHREALTIME; eval "$(jobtrack hook)"; echo "$begin $EPOCHREALTIME $JOBTRACK_RUN"'


def _python_with_click(box):
    return cost(box, sys.executable, "-c", "import click")


def commands():
    with sandbox() as box:

        def run():
            box.env["JOBTRACK_OUTPUT_DIR"] = box.folder()
            return cost(box, *RUN, "true")

        def record_job():
            return cost(box, "jobtrack", "record-job", "12", env=gitlab(1))

        bare, of_run, of_record = side_by_side(41, lambda: _python_with_click(box), run, record_job)
    compare("run -- true, beside starting Python and importing click", of_run, bare, most=3)
    compare("record-job, beside the same", of_record, bare, most=1.4)


def _cancel(box):
    box.env["JOBTRACK_OUTPUT_DIR"] = box.folder()
    run = box.start([*RUN, "sh", "-c", WORKERS], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    run.stdout.readline()
    time.sleep(1)  # By then the guard has loaded its code, as in any real job.
    workers = [process.identity for process in procfs.descendants(run.pid) if process.name == "sleep"]
    assert len(workers) == 200
    return _time_to_end(workers, run)


def _time_to_end(workers, run):
    begin = time.perf_counter()
    run.terminate()
    assert signals.wait_for_all(workers, Deadline(30))
    seconds = time.perf_counter() - begin
    run.wait()
    return Cost(seconds, 0)


def cancel():
    with sandbox() as box:
        ours, bare = side_by_side(15, lambda: _cancel(box), lambda: _python_with_click(box))
    compare("from a cancel of run until 200 workers are gone, beside the same", ours, bare, most=3)


def _cancel_of_a_hang(ranks, env=None, py_spy=""):
    with sandbox() as box:
        box.write("rank.py", hangs.RANK)
        if py_spy:
            hangs.replace_py_spy(box, py_spy)
        script = f"for _ in $(seq {ranks}); do {sys.executable} -S rank.py & done; wait"
        run = box.start([*RUN, "sh", "-c", script], env, stderr=subprocess.DEVNULL)
        workers = list(map(procfs.identity_of, hangs.wait_for_ranks(box, ranks)))
        time.sleep(1)
        measured = _time_to_end(workers, run)
        assert env or py_spy or (box.output / "stacks.txt").read_text().count("all_reduce") == ranks
    return measured


def stacks():
    for what, ranks, py_spy in (("4", 4, ""), ("200", 200, ""), ("200, if py-spy hangs", 200, "exec sleep 600")):
        without = partial(_cancel_of_a_hang, ranks, {"JOBTRACK_NO_STACKS": "1"})
        ours, bare = side_by_side(3, partial(_cancel_of_a_hang, ranks, py_spy=py_spy), without)
        report(f"stacks put a cancel off, with so many Pythons: {what}", ours.seconds - bare.seconds, "s", most=2.5)


def _started_by_run(box):
    """Threads take PIDs too, and nothing else starts any in the benchmark's PID namespace."""
    before = procfs.last_pid()
    assert (
        box.start([*RUN, "setsid", "-f", "sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait()
        == 0
    )
    run_and_command_and_leak = 3
    return procfs.last_pid() - before - run_and_command_and_leak


def footprint():
    with sandbox() as box:
        started = statistics.median(_started_by_run(box) for _ in range(5))
        report("processes and threads that one run with one leak starts", started, "", most=12)
        box.start([*RUN, "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE).stdout.readline()
        time.sleep(1)
        own = [process for process in psutil.process_iter() if process.name() == "jobtrack"]
        memory = sum(process.memory_full_info().pss for process in own) / 2**20
        report(f"proportional memory of jobtrack's {len(own)} processes while a job runs", memory, "MB", most=32)


def leaking_tests():
    def whole_pytest(*flags):
        with sandbox() as box:
            box.write("test_leaking.py", LEAKING_TESTS)
            return cost(box, *_pytest(box), *flags)

    ours, bare = side_by_side(5, lambda: whole_pytest("--jobtrack"), whole_pytest)
    compare("30 tests that each leak a process, beside no --jobtrack", ours, bare, most=5)


def reaping_tests():
    def whole_pytest(tests, flag):
        with sandbox() as box:
            box.write("test_it.py", tests)
            return cost(box, *_pytest(box), flag)

    def both_ways(times, tests):
        return side_by_side(times, *(partial(whole_pytest, tests, flag) for flag in ("--jobtrack-reap", "--jobtrack")))

    compare("1,000 tidy tests under --jobtrack-reap, beside --jobtrack", *both_ways(9, TIDY_TESTS), most=1.05)
    reaping, naming = both_ways(3, LEAKING_TESTS)
    # Under --jobtrack only the last leak's half second is waited for.
    beyond = (reaping.seconds - naming.seconds - 29 * 0.5) / 30
    report("--jobtrack-reap adds to a leaked process's half second", beyond, "s", most=0.2)


def _pytest(box):
    return [shutil.which("pytest", path=box.env["PATH"]), "-q", "-p", "jobtrack", "-p", "no:cacheprovider"]


def _hook_time(box, number):
    """From inside the job's shell. The state directory has seen the jobs before it."""
    result = box.run(["bash", "-eu", box.write("job.sh", JOB)], gitlab(number, JOBTRACK_AFTER_SCRIPT_WAIT=0))
    begin, end, _ = result.out.split()
    wait_until(lambda: not guards(box))
    return float(end) - float(begin)


def hook():
    with sandbox() as box:
        report("the hook adds to a job", statistics.median(_hook_time(box, number) for number in range(1, 16)), "s")
