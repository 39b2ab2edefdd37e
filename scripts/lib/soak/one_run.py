"""One run of the soak, from its start to the reap of its job."""

import contextlib
import fcntl
import os
import random
import shutil
import signal
import subprocess
import time

import psutil

from scripts.lib.soak.world import HOSTS, USERS
from tests.support.sandbox import PROGRAMS, gitlab, wait_until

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
TWISTS = (*["none"] * 4, "stripped variables", "no CI job", "twin host", "restored files", "shared daemon", "requeue")
DAMAGES = ("empty journal", "torn journal", "newer line")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class OneRun:
    def __init__(self, world, seed, number):
        self.world, self.box, self.number = world, world.box, number
        self.name, self.seed = f"run{number}", f"{seed}/{number}"
        self.chance = chance = random.Random(self.seed)
        self.user, self.how, self.ending = (chance.choice(some) for some in (USERS, list(WAYS_TO_START), ENDINGS))
        self.twist = chance.choice(TWISTS + DAMAGES if world.with_faults else TWISTS)
        self.via = world.via(HOSTS[self.twist == "twin host"], self.user)
        self.folder = self.box.folder(self.name)
        # Several runs, of both users, share each output directory.
        self.output = self.box.folder(f"disk/{number // 6}")
        job = {} if self.twist == "no CI job" else gitlab(number)
        self.env = job | world.settings(self.user, self.output) | {"SOAK_RUN": self.name}

    def __str__(self):
        return f"{self.name} ({self.how}, {self.twist}, {self.ending})"

    @property
    def run_id(self):
        return (self.folder / "id").read_text()

    def play(self):
        shell = self._start()
        self.world.counts.update((self.ending, self.twist))
        with contextlib.ExitStack() as neighbours:
            if self.twist == "restored files":
                self._reap_restored_files()
            elif self.twist == "requeue":
                self._requeue()
            elif self.twist == "shared daemon":
                neighbours.enter_context(self._neighbour_using_the_daemon())
            time.sleep(self.chance.uniform(0, 1.5))  # Other runs are reaped meanwhile.
            self._check_untouched()
            self._doom(shell)
            if self.ending != "abandon":
                self._reap()
        shell.kill()
        shell.wait()

    def _start(self):
        tree = [self.world.python, PROGRAMS / "random_tree.py", self.folder, self.how, self.seed, self.name, self.twist]
        strip = ["env", *(f"--unset={name}" for name in gitlab(0))] if self.twist == "stripped variables" else []
        job_shell = ["bash", "-c", '"$@"; exec sleep 600', "bash", *strip, *WAYS_TO_START[self.how], *tree]
        shell = self.box.start([*self.via, *job_shell], self.env, **QUIET)
        wait_until((self.folder / "ready").exists, 300)
        with contextlib.suppress(psutil.Error):
            self.root = psutil.Process(int((self.folder / "ready").read_text()))
        return shell

    def _reap_restored_files(self):
        """Another job gets this run's plain files from a cache, and reaps them."""
        restored = self.box.folder(f"{self.name}-restored")
        shutil.copy(self.folder / "ready", restored / "pytest.pid")
        shutil.copy(self.folder / "jobs", restored / "jobs.txt")
        for path in restored.iterdir():
            os.chown(path, self.user, self.user)
        env = gitlab(f"{self.number}-later") | self.world.settings(self.user, restored)
        self.world.note_exit(self, self.box.reap(via=self.via, env=env))

    def _requeue(self):
        time.sleep(2.5)  # Slurm keeps whole seconds, and the new submit time is to differ from the first.
        for job in (self.folder / "jobs").read_text().split():
            with self.world.controller:
                if self.world.cluster.call("squeue", "-h", "-j", job, "-o", "%T", check=False) == "RUNNING":
                    self.world.cluster.call("scontrol", "requeue", job, check=False)
                    self.world.counts["jobs requeued"] += 1

    @contextlib.contextmanager
    def _neighbour_using_the_daemon(self):
        """A run of another job has the daemon work for it, until this run has been reaped."""
        client = [self.world.python, PROGRAMS / "daemon.py", "use", self.folder]
        env = gitlab(f"{self.number}-neighbour") | self.world.settings(self.user)
        time.sleep(0.02)  # Start times count in ticks, and the neighbour is to be younger than all of this run.
        neighbour = self.box.start([*self.via, "jobtrack", "run", "--", *client], env, **QUIET)
        wait_until((self.folder / "work.pid").exists, 300)
        yield
        (self.folder / "enough").touch()
        if neighbour.wait():
            self.world.violation(self, "a neighbour was signalled", "its daemon did not finish the work")

    def _check_untouched(self):
        born = [line.split() for line in (self.folder / "born").read_text().splitlines()]
        states = {pid: _state_of(int(pid), start) for pid, start in born}
        if (self.folder / "signals").exists() or set(states.values()) - {"R", "S", "D"}:
            self.world.violation(self, "a neighbour was signalled", states)
        submitted, queued = (self.folder / "jobs").read_text().split(), self.world.jobs_of(self.name)
        for job in set(submitted) - set(queued):
            self.world.violation(self, "a neighbour's job was cancelled", self.world.fate_of(job))
        self.world.counts.update({"processes": len(born), "jobs": len(submitted)})

    def _doom(self, shell):
        if self.ending == "kill the guard":
            for process, command in self.box.command_lines().items():
                with contextlib.suppress(psutil.Error):
                    if "jobtrack guard" in command and process.environ().get("SOAK_RUN") == self.name:
                        process.kill()
        if self.ending in ("kill the root", "kill the guard", "abandon"):
            with contextlib.suppress(psutil.Error, AttributeError):  # Someone has wrongly ended it.
                self.root.kill()
        elif self.ending in ("kill the group", "cancel"):
            os.killpg(shell.pid, signal.SIGKILL if self.ending == "kill the group" else signal.SIGTERM)
        elif self.ending == "kill the reaper":
            reaper = self._start_reaper()
            time.sleep(self.chance.uniform(0.1, 1.2))
            reaper.kill()
            reaper.wait()

    def _choice(self):
        return ["--run", self.run_id] if self.twist == "no CI job" else []

    def _start_reaper(self):
        return self.box.start([*self.via, "jobtrack", "reap", *self._choice()], self.env, **QUIET)

    def _reap(self):
        others = [self._start_reaper()] if self.ending == "two reapers" else []
        result = self.box.reap(*self._choice(), via=self.via, env=self.env)
        self.world.note_exit(self, result)
        if result.code == 0 and (is_held(self.folder / "lock") or self.world.jobs_of(self.name)):
            self.world.violation(self, "exit 0 while something was left", result)
        for reaper in others:
            reaper.wait()


def is_held(lock_file):
    with lock_file.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _state_of(pid, start):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        fields = stat.read().rpartition(") ")[2].split()
        return fields[0] if fields[19] == start else "gone"
    return "gone"
