import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.lib.soak import faults
from scripts.lib.soak.one_run import DAMAGES, OneRun, is_held
from scripts.lib.soak.world import HOSTS, USERS, World
from tests.support import slurm
from tests.support.sandbox import Sandbox, wait_until


def play(world, runs, at_once, seed):
    finished = threading.Event()
    with ThreadPoolExecutor(3) as background, ThreadPoolExecutor(at_once) as pool:
        disturbances = [
            background.submit(faults.disturb, world, seed, finished),
            background.submit(faults.sweep_as_a_timer, world, seed, finished),
            background.submit(faults.make_pids_wrap, world, finished),
        ]
        try:
            list(pool.map(OneRun.play, runs))
        finally:
            finished.set()
            pool.shutdown(cancel_futures=True)
    for disturbance in disturbances:
        disturbance.result()


def sweep_at_last(world):
    """Twice, since the first sweep to meet a torn line reports it. Every job's shell is gone by now."""

    def is_reaping(command):
        return "jobtrack guard" in command or "jobtrack run" in command

    try:
        wait_until(lambda: not any(map(is_reaping, world.box.command_lines().values())), 60)
    except AssertionError:
        world.violation("the end", "a run or a guard did not end")
    for journal in (path for state in world.states.values() for path in state.glob("runs/*")):
        # This stands for an upgrade to the release that knows the newer lines.
        if b'"v":99' in (data := journal.read_bytes()):
            journal.write_bytes(data.replace(b'"v":99', b'"v":1'))
    places = list(itertools.product(HOSTS, USERS))
    for place in places:
        world.sweep(*place)
    for place in places:
        if (result := world.sweep(*place)).code:
            world.violation("the end", "the last sweep failed", result)


def check_nothing_left(world, runs):
    for run in runs:
        if any(map(is_held, run.folder.glob("*lock"))) or world.jobs_of(run.name):
            world.violation(run, "left after the last sweep")
    # With neither a first record nor a process, nothing tells where a run was. Its journal rightly stays.
    damaged = {run.run_id for run in runs if run.twist in DAMAGES[:2]}
    for path in (path for state in world.states.values() for path in world.box.files_apart_from_history(state)):
        if not any(run_id in str(path) for run_id in damaged):
            world.violation("the end", "a file of the state directory was left", path)
        elif path.suffix == ".jsonl":
            world.counts["journals kept as unknown"] += 1


def listed(counts):
    return ", ".join(f"{what}: {count}" for what, count in sorted(counts.items())) or "none"


def soak(given):
    begin = time.monotonic()
    with slurm.Cluster(MessageTimeout=2, MinJobAge=10) as cluster, contextlib.closing(Sandbox()) as box:
        patient = cluster.conf.with_name("patient.conf")
        patient.write_text(cluster.conf.read_text().replace("MessageTimeout=2", "MessageTimeout=60"))
        box.env |= {"SLURM_CONF": cluster.conf if given.faults else patient, "PATIENT_SLURM_CONF": patient}
        box.env["PATH"] = f"{Path(given.python).parent}:{box.env['PATH']}"
        world = World(box, cluster, given.python, with_faults=given.faults)
        runs = [OneRun(world, given.seed, number) for number in range(1, given.runs + 1)]
        play(world, runs, given.at_once, given.seed)
        sweep_at_last(world)
        check_nothing_left(world, runs)
        subprocess.run(["umount", "--lazy", world.disk], check=True)
    print(listed(world.counts))
    print(f"Causes of exit 3: {listed(world.causes)}")
    print(f"Violations: {listed(Counter(world.violations))}")
    print(f"{given.runs} runs, seed {given.seed}, {time.monotonic() - begin:.0f} s: {len(world.violations)} violations")
    return bool(world.violations)


def main():
    parser = argparse.ArgumentParser("scripts/soak", description="Exits 1 when a promise was broken.")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-faults", dest="faults", action="store_false", help="then any exit 3 is a violation")
    parser.add_argument("--python", default=sys.executable, help="of a virtual environment with another release")
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if os.getuid():
        parser.error("it needs root, for two users and a PID namespace")
    if not (given.confined and os.getppid() == 1):  # It moves the PID counter, so the namespace must be its own.
        script = 'hostname localhost; "$@"; exit $?'
        enter = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "bash", "-c", script, "bash"]
        os.execvp("unshare", [*enter, sys.executable, "-m", "scripts.lib.soak", "--confined", *sys.argv[1:]])
    if reason := slurm.missing():
        parser.error(reason)
    return soak(given)


if __name__ == "__main__":
    sys.exit(main())
