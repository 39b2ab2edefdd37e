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

from scripts.lib.soak import shells
from scripts.lib.soak.world import HOSTS, TIMERS_FLAGS, USERS
from tests.support.sandbox import PROGRAMS, Result, gitlab, wait_until

WAYS_TO_START = {"command": [], "api": [], "api-guard": [], "none": ["jobtrack", "run", "--"]}
# The other ways have a guard or `jobtrack run`, which reap as soon as the root is gone.
WAYS_THAT_LEAVE_THE_REAP_TO_THE_JOB = ("command", "api")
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
ENDINGS_IN_CI = (*ENDINGS, *["after_script"] * 2)
TWISTS = (
    *["none"] * 4,
    "stripped variables",
    "no CI job",
    "twin host",
    "restored files",
    "shared daemon",
    "client without jobtrack",
    "job below a runner",
    "requeue",
)
DAMAGES = ("empty journal", "torn journal", "newer line")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# The command of the job below a runner. It fails when it or its child gets any signal.
WORK = 'trap "exit 1" CONT; : >"$0/working"; until [ -e "$0/enough" ]; do sleep 0.2 || exit; done'


class OneRun:
    def __init__(self, world, seed, number):
        self.world, self.box, self.number = world, world.box, number
        self.name, self.seed = f"run{number}", f"{seed}/{number}"
        self.chance = chance = random.Random(self.seed)
        self.user, self.how = chance.choice(USERS), chance.choice(list(WAYS_TO_START))
        self.twist = chance.choice(TWISTS + DAMAGES if world.with_faults else TWISTS)
        self.ending = chance.choice(ENDINGS if self.twist == "no CI job" else ENDINGS_IN_CI)
        self.login_seconds = chance.choice([0, chance.uniform(1, 2)]) if self.ending == "after_script" else 0
        self.host = HOSTS[self.twist == "twin host"]
        self.via = world.via(self.host, self.user)
        self.folder = self.box.folder(self.name)
        # Several runs, of both users, share each output directory.
        self.output = self.box.folder(f"disk/{number // 6}")
        self.job = {} if self.twist == "no CI job" else gitlab(number)
        self.settings = world.settings(self.user, self.output) | {"SOAK_RUN": self.name}
        self.env = self.job | self.settings

    def __str__(self):
        return f"{self.name} ({self.how}, {self.twist}, {self.ending})"

    @property
    def run_id(self):
        return (self.folder / "id").read_text()

    def play(self):
        if self.twist == "job below a runner":
            self._write_job_for_the_runner()
        shell = self._start()
        if not (self.folder / "ready").exists():
            self._give_up(shell)
            return
        self.world.counts.update((self.ending, self.twist))
        with contextlib.ExitStack() as neighbours:
            if self.twist == "restored files":
                self._reap_restored_files()
            elif self.twist == "requeue":
                self._requeue()
            elif self.twist == "shared daemon":
                neighbours.enter_context(self._neighbour_using_the_daemon())
            elif self.twist == "client without jobtrack":
                neighbours.enter_context(self._client_without_jobtrack())
            elif self.twist == "job below a runner":
                neighbours.enter_context(self._job_below_the_runner())
            time.sleep(self.chance.uniform(0, 1.5))  # Other runs are reaped meanwhile.
            self._check_untouched()
            self.shows_its_job = self._would_show_its_job_without_root()
            self._doom(shell)
            if self.ending == "after_script":
                self._after_script(shell)
            elif self.ending != "abandon":
                self._reap()
            shell.kill()
            shell.wait()

    def _start(self):
        """Returns the job's shell or, where the job has an after_script, the runner that starts both of its shells."""
        tree = [self.world.python, PROGRAMS / "random_tree.py", self.folder, self.how, self.seed, self.name, self.twist]
        strip = ["env", *(f"--unset={name}" for name in gitlab(0))] if self.twist == "stripped variables" else []
        command = [*strip, *WAYS_TO_START[self.how], *tree]
        if self.ending == "after_script":
            shell = self._start_runner(command)
        else:
            job_shell = ["bash", "-c", '"$@"; exec sleep 600', "bash", *command]
            shell = self.box.start([*self.via, *job_shell], self.env, **QUIET)
        wait_until(lambda: (self.folder / "ready").exists() or (self.folder / "signals").exists(), 300)
        with contextlib.suppress(psutil.Error, FileNotFoundError):
            self.root = psutil.Process(int((self.folder / "ready").read_text()))
        return shell

    def _give_up(self, shell):
        """Lets the job end, so that the last sweeps find nothing of it alive."""
        self.world.violation(self, "a run was signalled while it started", self._signs_of_signals({}))
        (self.folder / "enough").touch()
        if self.ending == "after_script":
            shell.stdin.close()
        else:
            shell.kill()
        shell.wait(300)

    def _start_runner(self, command):
        # These need a parent that shows the job's variables. As with tox, the process that strips them has them itself.
        # And unlike a real host, the twin sees this one's processes, but not which is the root of a lost journal.
        if self.twist in ("stripped variables", "empty journal", "torn journal"):
            command = ["bash", "-c", '"$@"; exit $?', "bash", *command]
        script = shells.exporting(self.job | {"CI_JOB_STATUS": "running"}, shells.line(*command))
        login = [shells.line("touch", self.folder / "login"), f"sleep {self.login_seconds:.1f}"]
        after_script = shells.exporting(
            self.job | {"CI_JOB_STATUS": "failed"},
            shells.line("touch", self.folder / "after_script"),
            "cat <&3",  # Until the soak closes the runner's input.
            "jobtrack reap --json || exit",  # Under errexit, this eval would turn any code into 1.
        )
        if self.login_seconds:
            after_script = "\n".join([*login, after_script])
        runner = [*self.via, *shells.runner(script, after_script)]
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            return self.box.start(runner, self.settings, stdin=subprocess.PIPE, stdout=out, stderr=err)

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
        for job in self._submitted():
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

    def _script_without_jobtrack(self, *command):
        """Its shell notes that the job has finished, so a signal to that shell alone shows too."""
        script_of = self.chance.choice([shells.exporting, shells.inheriting])
        note = f": >{shells.line(self.folder / 'finished')}"
        return script_of(gitlab(f"{self.number}-neighbour"), shells.line(*command), at_last=note)

    @contextlib.contextmanager
    def _client_without_jobtrack(self):
        """A job that has no run has the daemon work for it, until this run has been reaped and swept."""
        script = self._script_without_jobtrack(self.world.python, PROGRAMS / "daemon.py", "use", self.folder)
        time.sleep(0.02)  # Start times count in ticks, and the neighbour is to be younger than all of this run.
        shell = self.box.start([*self.via, "bash"], stdin=subprocess.PIPE, **QUIET)
        with shell.stdin:
            shell.stdin.write(script.encode())
        wait_until((self.folder / "work.pid").exists, 300)
        yield
        self._sweep()
        (self.folder / "enough").touch()
        if shell.wait():
            self.world.violation(self, "a job without jobtrack lost its daemon", f"it exited {shell.returncode}")

    def _write_job_for_the_runner(self):
        script = self._script_without_jobtrack("sh", "-c", WORK, self.folder)
        (self.folder / "job.sh").write_text(script)

    @contextlib.contextmanager
    def _job_below_the_runner(self):
        """The job has this run's mark, and works until this run has been reaped and swept."""
        wait_until((self.folder / "working").exists, 300)
        yield
        self._sweep()
        (self.folder / "enough").touch()
        wait_until(lambda: not is_held(self.folder / "job.lock"), 300)
        if not (self.folder / "finished").exists():
            self.world.violation(self, "a job below a runner was signalled", "it did not finish its work")

    def _sweep(self):
        for flags in self.chance.sample(TIMERS_FLAGS, len(TIMERS_FLAGS)):
            self.world.sweep(self.host, self.user, flags)

    def _born(self):
        """The start of each process, by its PID."""
        lines = (line.split() for line in (self.folder / "born").read_text().splitlines())
        return {int(pid): start for pid, start in lines}

    def _submitted(self):
        return (self.folder / "jobs").read_text().split()

    def _signs_of_signals(self, born):
        states = {pid: _state_of(pid, start) for pid, start in born.items()}
        signs = [f"{pid} is {state}" for pid, state in states.items() if state not in ("R", "S", "D")]
        with contextlib.suppress(FileNotFoundError):
            signs += [f"caught: {line}" for line in (self.folder / "signals").read_text().splitlines()]
        return signs

    def _fates_of_lost_jobs(self):
        lost = set(self._submitted()) - set(self.world.jobs_of(self.name))
        return [self.world.fate_of(job) for job in lost]

    def _check_untouched(self):
        if signs := self._signs_of_signals(self._born()):
            self.world.violation(self, "a neighbour was signalled", signs)
        for fate in self._fates_of_lost_jobs():
            self.world.violation(self, "a neighbour's job was cancelled", fate)
        self.world.counts.update({"processes": len(self._born()), "jobs": len(self._submitted())})

    def _would_show_its_job_without_root(self):
        """If not, it is like a run outside CI, which `sweep --all --older-than=0` takes once its root is gone."""
        if self.twist not in DAMAGES[:2] or self._submitted():  # record-job writes the first record anew.
            return True
        workers = self._born().keys() - {int((self.folder / "ready").read_text())}
        return not workers or any(_shows_a_job_to(self.user, pid) for pid in workers)

    def _after_script(self, runner):
        """Sweeps begin in each stage of the new shell, beside those of the timer."""
        is_to_stay = self.how in WAYS_THAT_LEAVE_THE_REAP_TO_THE_JOB and self.shows_its_job
        for stage in ("login", "after_script") if self.login_seconds else ("after_script",):
            wait_until((self.folder / stage).exists, 300)
            if is_to_stay:
                self.world.counts[f"swept in {stage}"] += 1
                self._sweep()
                is_to_stay = self._is_untouched_in(stage)
        runner.stdin.close()
        code = runner.wait(300)
        self._check_reap(Result(code, (self.folder / "out").read_text(), (self.folder / "err").read_text()))

    def _is_untouched_in(self, stage):
        workers = self._born()
        del workers[int((self.folder / "ready").read_text())]  # The soak has ended the root.
        if signs := self._signs_of_signals(workers):
            self.world.violation(self, "a run was signalled before its job was over", f"in {stage}: {signs}")
        if fates := self._fates_of_lost_jobs():
            self.world.violation(self, "a Slurm job was cancelled before its CI job was over", f"in {stage}: {fates}")
        return not signs and not fates

    def _doom(self, shell):
        if self.ending == "kill the guard":
            for process, command in self.box.command_lines().items():
                with contextlib.suppress(psutil.Error):
                    if "jobtrack guard" in command and process.environ().get("SOAK_RUN") == self.name:
                        process.kill()
        if self.ending in ("kill the root", "kill the guard", "abandon", "after_script"):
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
        self._check_reap(self.box.reap(*self._choice(), via=self.via, env=self.env))
        for reaper in others:
            reaper.wait()

    def _check_reap(self, result):
        self.world.note_exit(self, result)
        if result.code == 0 and (is_held(self.folder / "lock") or self.world.jobs_of(self.name)):
            self.world.violation(self, "exit 0 while something was left", result)


def is_held(lock_file):
    with lock_file.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _shows_a_job_to(user, pid):
    """The files of a process that is not dumpable are root's."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environ:
        return os.fstat(environ.fileno()).st_uid == user and b"CI_JOB_ID=" in environ.read()
    return False


def _state_of(pid, start):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        fields = stat.read().rpartition(") ")[2].split()
        return fields[0] if fields[19] == start else "gone"
    return "gone"
