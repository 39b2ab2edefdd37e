"""A seeded soak: many runs of two users at once, under faults, checked against an account that jobtrack has no part in.

The account is kept in three ways. Each run's processes hold a lock that shows whether any of them lives. Each job is
named after its run. And every process writes down each signal that it can catch, so that a signal to a run which the
soak has not doomed yet shows even when it is survived.
"""

import argparse
import contextlib
import fcntl
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support import slurm
from tests.support.sandbox import NOBODY, PROGRAMS, Sandbox, gitlab, wait_until

USERS = (1, NOBODY)  # daemon and nobody: Slurm wants users that exist.
PID_MAX = 1500
WAYS_TO_START = {"command": [], "api": [], "api-guard": [], "none": ["jobtrack", "run", "--"]}
ENDINGS = (
    "reap",
    "kill the root",
    "kill the group",
    "cancel",
    "kill the reaper",
    "kill the guard",
    "two reapers",
    "abandon",
)


class Soak:
    def __init__(self, box, cluster, seed):
        self.box, self.cluster, self.seed = box, cluster, seed
        self.violations, self.counts = [], Counter()
        self.finished = threading.Event()
        self.disk = box.folder("disk")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,mode=777", "none", self.disk], check=True)
        self.states = {user: box.folder() for user in USERS}
        self.folders = []
        # Held while the controller is stopped or frozen, so that the account can wait to ask it.
        self.controller = threading.Lock()

    def violation(self, number, what):
        self.violations.append(f"run {number}: {what}")
        print("VIOLATION", self.violations[-1], flush=True)

    def jobs_of(self, number):
        with self.controller:
            return self.cluster.call("squeue", "-h", "-o", "%i %T", f"--name=run{number}").splitlines()

    def one_run(self, number):
        chance = random.Random(f"{self.seed}/{number}")
        user, how, ending = chance.choice(USERS), chance.choice(list(WAYS_TO_START)), chance.choice(ENDINGS)
        folder = self.box.folder(f"run{number}")
        self.folders.append(folder)
        # Several runs, of both users, share each output directory.
        output = self.box.folder(f"disk/{number // 6}")
        env = gitlab(number, JOBTRACK_OUTPUT_DIR=output, JOBTRACK_STATE_DIR=self.states[user], JOBTRACK_GRACE="0.3")
        call = {"env": env | {"JOBTRACK_DEADLINE": "60"}, "user": user}
        tree = [sys.executable, PROGRAMS / "random_tree.py", folder, how, f"{self.seed}/{number}", f"run{number}"]
        job_shell = ["bash", "-c", '"$@"; exec sleep 600', "bash", *WAYS_TO_START[how], *tree]
        shell = self.box.start(job_shell, **call, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until((folder / "ready").exists, 300)
        time.sleep(chance.uniform(0, 1.5))  # Other runs are reaped meanwhile.
        self.check_untouched(number, folder)
        root = psutil.Process(int((folder / "ready").read_text()))

        self.counts[ending] += 1
        self.doom(ending, root, shell, chance, call)
        if ending != "abandon":
            reapers = [self.start_reaper(call)] if ending == "two reapers" else []
            result = self.box.jobtrack("reap", **call)
            self.counts[f"reap exited {result.code}"] += 1
            if result.code == 0 and (lives(folder) or self.jobs_of(number)):
                self.violation(
                    number, f"reap exited 0 ({how}, {ending}), but {lives(folder)=}, {self.jobs_of(number)}\n{result}"
                )
            if "Traceback" in result.err or result.code not in (0, 3):
                self.violation(number, f"reap failed ({how}, {ending}): {result}")
            for reaper in reapers:
                reaper.wait()
        shell.kill()
        shell.wait()

    def start_reaper(self, call):
        return self.box.start(["jobtrack", "reap"], **call, stdout=subprocess.DEVNULL)

    def check_untouched(self, number, folder):
        born = [line.split() for line in (folder / "born").read_text().splitlines()]
        states = {pid: state_of(int(pid), start) for pid, start in born}
        if (folder / "signals").exists() or set(states.values()) - {"R", "S", "D"}:
            self.violation(number, f"signalled before its time: {states}")
        submitted, queued = (folder / "jobs").read_text().split(), [line.split()[0] for line in self.jobs_of(number)]
        if set(submitted) - set(queued):
            self.violation(number, f"of its jobs {submitted} only {queued} are left before its time")
        self.counts["processes"] += len(born)
        self.counts["jobs"] += len(submitted)

    def doom(self, ending, root, shell, chance, call):
        if ending == "kill the guard":
            for process, command in self.box.command_lines().items():
                with contextlib.suppress(psutil.Error):
                    if "supervise.guard" in command and process.environ().get("CI_JOB_ID") == call["env"]["CI_JOB_ID"]:
                        process.kill()
        if ending in ("kill the root", "kill the guard", "abandon"):
            root.kill()
        elif ending in ("kill the group", "cancel"):
            os.killpg(shell.pid, signal.SIGKILL if ending == "kill the group" else signal.SIGTERM)
        elif ending == "kill the reaper":
            reaper = self.start_reaper(call)
            time.sleep(chance.uniform(0.1, 1.2))
            reaper.kill()
            reaper.wait()

    def cause_faults(self):
        chance = random.Random(self.seed)
        while not self.finished.wait(chance.uniform(1, 4)):
            fault = chance.choice(("controller stopped", "controller frozen", "disk full", "sweep", "sweep"))
            self.counts[fault] += 1
            if fault == "sweep":
                self.sweep(chance.choice(USERS))
            elif fault == "disk full":
                with contextlib.suppress(OSError), (self.disk / "filler").open("wb") as filler:
                    filler.write(bytes(64 << 20))
                self.finished.wait(chance.uniform(0.5, 2))
                (self.disk / "filler").unlink(missing_ok=True)
            else:
                with self.controller, self.cluster.down() if "stopped" in fault else self.cluster.frozen():
                    self.finished.wait(chance.uniform(0.5, 3))

    def count_wraps(self):
        last = 0
        while not self.finished.wait(0.1):
            with open("/proc/sys/kernel/ns_last_pid") as counter:
                last, before = int(counter.read()), last
            self.counts["PID wraps"] += last < before

    def sweep(self, user):
        env = {"JOBTRACK_OUTPUT_DIR": None, "JOBTRACK_STATE_DIR": self.states[user], "JOBTRACK_GRACE": "0.3"}
        return self.box.jobtrack("sweep", "--older-than=0", env=env, user=user, timeout=300)

    def check_nothing_left(self):
        wait_until(
            lambda: (
                not any(
                    "supervise.guard" in line or "jobtrack run" in line for line in self.box.command_lines().values()
                )
            ),
            120,
        )
        for user in USERS:
            if (result := self.sweep(user)).code:
                self.violation("-", f"the last sweep: {result}")
        for folder in filter(lives, self.folders):
            self.violation(folder.name, "a process is left after the last sweep")
        for what, left in [
            ("jobs", self.cluster.queue()),
            ("state", [p for s in self.states.values() for p in s.rglob("*") if p.is_file()]),
        ]:
            if left:
                self.violation("-", f"{what} left after the last sweep: {left}")


def lives(folder):
    with (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def state_of(pid, start):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        fields = stat.read().rpartition(") ")[2].split()
        return fields[0] if fields[19] == start else "gone"
    return "gone"


def make_pids_wrap(finished):
    """pid_max belongs to the whole machine on most kernels. The counter is this namespace's own."""
    while not finished.wait(0.05):
        with open("/proc/sys/kernel/ns_last_pid", "r+b", buffering=0) as counter:
            if int(counter.read()) > PID_MAX:
                os.pwrite(counter.fileno(), b"300", 0)


def soak(runs, at_once, seed):
    begin = time.monotonic()
    with slurm.Cluster(MessageTimeout=2, MinJobAge=10) as cluster, contextlib.closing(Sandbox()) as box:
        patient = cluster.conf.with_name("patient.conf")
        patient.write_text(cluster.conf.read_text().replace("MessageTimeout=2", "MessageTimeout=60"))
        box.env |= {"SLURM_CONF": cluster.conf, "PATIENT_SLURM_CONF": patient}
        test = Soak(box, cluster, seed)
        with ThreadPoolExecutor(3) as background, ThreadPoolExecutor(at_once) as pool:
            faults = [
                background.submit(test.cause_faults),
                background.submit(test.count_wraps),
                background.submit(make_pids_wrap, test.finished),
            ]
            try:
                list(pool.map(test.one_run, range(1, runs + 1)))
            finally:
                test.finished.set()
                pool.shutdown(cancel_futures=True)
        for fault in faults:
            fault.result()
        test.check_nothing_left()
        subprocess.run(["umount", "--lazy", test.disk], check=True)
    print(", ".join(f"{what}: {count}" for what, count in sorted(test.counts.items())))
    print(f"{runs} runs, seed {seed}, {time.monotonic() - begin:.0f} s: {len(test.violations)} violations")
    return bool(test.violations)


def main():
    parser = argparse.ArgumentParser("scripts/soak", description="Exits 1 when a promise was broken.")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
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
    return soak(given.runs, given.at_once, given.seed)


if __name__ == "__main__":
    sys.exit(main())
