"""Timing whole processes, and printing a figure beside its goal."""

import contextlib
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from tests.support.sandbox import Sandbox, wait_until

# It is small, so the peak memory that a child inherits across exec is not the benchmark's own.
TIMER = """
import os, sys, time
begin = time.perf_counter()
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(pid, 0)
print(time.perf_counter() - begin, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))
"""
missed = []


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost(box, *argv, code=0, **how):
    result = box.run([sys.executable, "-I", "-S", "-c", TIMER, *argv], timeout=900, **how)
    seconds, megabytes, exit_code = result.out.split()
    assert int(exit_code) == code, result.err[-2000:]
    return Cost(float(seconds), float(megabytes))


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def side_by_side(times, *measures):
    """Taken in turns, so that a change in the machine's load meets all alike."""
    return [median(column) for column in zip(*([measure() for measure in measures] for _ in range(times)), strict=True)]


def report(what, value, unit, *, most=None, detail=""):
    goal = "" if most is None else f"goal: at most {most}"
    met = most is None or value <= most
    if not met:
        missed.append(what)
    print(f"{what:<66} {value:8.3g} {unit:<5} {goal:<19} {'' if met else 'MISSED':<6} {detail}".rstrip(), flush=True)


def compare(what, ours, theirs, most=None):
    detail = f"{ours.seconds * 1000:.0f} ms beside {theirs.seconds * 1000:.0f} ms"
    report(what, ours.seconds / theirs.seconds, "times", most=most, detail=detail)


@contextlib.contextmanager
def sandbox(cluster=None):
    with contextlib.closing(Sandbox()) as box:
        box.env |= {"JOBTRACK_GRACE": None, "JOBTRACK_SHM_DIR": None}
        if cluster:
            box.env["SLURM_CONF"] = cluster.conf
        yield box


def start_sleepers(box, count, record=False, env=None):
    """One process and `count` children of it, which it collects."""
    code = f"""
import os, signal, time
{"from jobtrack import JobTracker; JobTracker.record_pid()" if record else ""}
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range({count}): os.posix_spawn("/bin/sleep", ["sleep", "3000"], os.environ, setsid=True)
print(flush=True)
time.sleep(3000)
"""
    root = box.start([sys.executable, "-c", code], env, stdout=subprocess.PIPE)
    root.stdout.readline()
    return root


@contextlib.contextmanager
def crowd(count):
    """Other processes of the same user, with an environment of the usual size for CI."""
    with sandbox() as box:
        start_sleepers(box, count, env={f"CI_VARIABLE_{number}": "x" * 30 for number in range(60)})
        time.sleep(1)  # So that they are older than any run.
        yield
    wait_until(lambda: not box.processes())
