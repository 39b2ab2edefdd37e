"""Confines a test to its own directories, environment and processes."""

import contextlib
import fcntl
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

PROGRAMS = Path(__file__).parent / "programs"
CHECKOUT = Path(__file__).parents[2]
NOBODY = 65534
WHOLE_HOST = 0xEFFFFFFC  # The inode of the host's own PID namespace.
WITHOUT_SLURM = {"PATH": Path(sys.executable).parent, "JOBTRACK_SLURM_BACKEND": "cli"}
# A CI job's shell, which outlives the command that it is given.
JOB_SHELL = ["bash", "-c", '"$@"; sleep 600', "bash"]
RUN = ["jobtrack", "run", "--"]
# Any process with its tag keeps a build going, so tests that run at the same time need different ones.
JENKINS = {
    "JENKINS_URL": "https://ci.example/",
    "BUILD_TAG": f"jenkins-a-{os.getpid()}",
    "BUILD_URL": "https://ci.example/job/a/7/",
}
IGNORED_SIGNALS = [signum for signum in signal.valid_signals() if signal.getsignal(signum) is signal.SIG_IGN]
HARD_WORKERS = (
    *("plain_child", "setsid", "double_fork", "emptied_environment", "retitled", "non_dumpable"),
    *("main_thread_ended", "ignores_sigterm", "stopped", "respawning", "forking_and_exiting", "early_child"),
)


def wait_until(condition, seconds=30):
    """Returns the first true value. For conditions that offer no descriptor to wait on.

    A costly condition, such as a call of squeue, is asked less often, so that it leaves the CPU to the other tests.
    """
    end = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < end, f"waited {seconds} s in vain"
        cost = time.monotonic() - asked
        time.sleep(0.01 + min(3 * cost, 0.1))


def alive(pid):
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def gitlab(job, **more):
    variables = {
        "CI_SERVER_HOST": "gitlab.example",
        "CI_JOB_ID": str(job),
        "CI_PIPELINE_ID": "1",
        "CI_PROJECT_PATH": "a/b",
    }
    return variables | {"CI_JOB_URL": f"https://gitlab.example/a/b/-/jobs/{job}"} | more


def refusing(what):
    return [sys.executable, PROGRAMS / "refusing.py", what]


def gist(report):
    """The first sentence of a text report that says what jobtrack did, and its verdict."""
    lines = report.splitlines()
    return f"{next(line for line in lines if line.startswith('jobtrack '))} {lines[-1]}"


def unfolded(report):
    """Without the breaks in long lines. Where they fall depends on the length of paths, PIDs and the host's name."""
    with_whole_lists = re.sub(r"(?<=[,;])\n +\.\.\. ", " ", report)
    return re.sub(r"\n +\.\.\. ", "  ", with_whole_lists)


def squeezed(report):
    """Unfolded, and without the spaces that line its columns up."""
    return re.sub(r"  +", "  ", unfolded(report))


class Result:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, unfolded(out), unfolded(err)
        self.out_as_printed, self.err_as_printed = out, err

    def __repr__(self):
        return f"exit {self.code}\n{self.out}\n{self.err}"

    @property
    def json(self):
        return json.loads(self.out)

    def items(self, kind=None, outcome=None):
        return [
            item for item in self.json["items"] if kind in (None, item["kind"]) and outcome in (None, item["outcome"])
        ]

    def item(self, name, kind=None):
        (found,) = [item for item in self.items(kind) if item["id"] == str(name)]
        return found

    def outcomes(self, kind):
        return {item["id"]: item["outcome"] for item in self.items(kind)}


class Workers:
    """The workers that report to one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.process = None

    def ready(self, kind):
        wait_until((self.folder / f"{kind}.ready").exists)
        return (self.folder / f"{kind}.ready").read_text()

    def pid(self, kind):
        return int(self.ready(kind).split()[0])

    def left(self):
        kinds = set()
        for path in self.folder.glob("*.lock"):
            with path.open() as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    kinds.add(path.stem)
        return kinds

    def command(self, kind):
        return [sys.executable, str(PROGRAMS / "worker.py"), kind, str(self.folder)]

    def script(self, kind):
        """A line of shell that starts a worker and waits until it is ready."""
        return f"{' '.join(self.command(kind))} & until [ -e {self.folder}/{kind}.ready ]; do sleep 0.01; done"

    def root_command(self, how, *kinds):
        return [sys.executable, str(PROGRAMS / "root.py"), str(self.folder), how, *kinds]

    def kill_root(self):
        self.process.kill()
        self.process.wait()


class Sandbox:
    def __init__(self):
        # Not under pytest's tmp_path, which only its owner may enter: some tests have a second user.
        self.path = Path(tempfile.mkdtemp(prefix="jobtrack-test-"))
        self.path.chmod(0o755)
        self.output, self.state = self.path / "out", self.path / "state"
        # All that is started here inherits both tags. They are not jobtrack's, so clean-up does not rest on it.
        self._limit = random.SystemRandom().randrange(400_000, 800_000)
        self._since = time.time() - 2
        self._numbers = itertools.count()
        self._children = []
        self.env = {
            "TEST_SANDBOX": str(self.path),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.path),
            "LANG": "C.UTF-8",
            "CI_JOB_ID": "",  # Else the CI job that runs this suite would be found among the ancestors.
            "JOBTRACK_OUTPUT_DIR": str(self.output),
            "JOBTRACK_STATE_DIR": str(self.state),
            "JOBTRACK_LOCAL_DIR": str(self.folder("local", 0o1777)),
            "JOBTRACK_DEV_DIR": str(self.path / "dev"),
            # Else a reap would name the segments of a test that runs at the same time.
            "JOBTRACK_SHM_DIR": str(self.path / "shm"),
            # No test may reach an engine that it has not started.
            "DOCKER_HOST": f"unix://{self.path}/no-engine.sock",
            "CONTAINER_HOST": f"unix://{self.path}/no-engine.sock",
            "JOBTRACK_GRACE": "0.5",
            "JOBTRACK_IDLE_WAIT": "1",
            "JOBTRACK_AFTER_SCRIPT_WAIT": "0.25",
            "SLURM_CONF": str(self.path / "no-slurm.conf"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def start(self, argv, env=None, user=None, own_group=False, **popen):
        """A variable that is None in `env` is unset."""
        environ = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        if user is not None:
            popen |= {"user": user, "group": user, "extra_groups": []}
        popen = {"stdin": subprocess.DEVNULL, "cwd": self.path, "start_new_session": True} | popen
        child = subprocess.Popen(
            [str(word) for word in argv], env=environ, preexec_fn=lambda: self._prepare(own_group), **popen
        )
        self._children.append(child)
        return child

    def _prepare(self, own_group):
        if own_group:
            os.setpgid(0, 0)
        resource.setrlimit(resource.RLIMIT_MSGQUEUE, (self._limit, resource.getrlimit(resource.RLIMIT_MSGQUEUE)[1]))
        # The suite itself may be a tracked run, or ignore signals, as in a background job or under perf.
        for limit in (10, resource.RLIMIT_RTTIME):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
        for signum in IGNORED_SIGNALS:
            signal.signal(signum, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def run(self, argv, env=None, stdin=b"", timeout=120, **popen):
        """Output goes to files, which an orphan cannot keep anyone waiting on."""
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            child = self.start(argv, env, stdin=subprocess.PIPE, stdout=out, stderr=err, **popen)
            child.communicate(stdin, timeout=timeout)
            texts = [os.pread(file.fileno(), 1 << 28, 0).decode(errors="surrogateescape") for file in (out, err)]
        return Result(child.returncode, *texts)

    def jobtrack(self, *words, via=(), **how):
        return self.run([*via, "jobtrack", *words], **how)

    def reap(self, *words, **how):
        return self.jobtrack("reap", "--json", *words, **how)

    def shell(self, script, **how):
        return self.run(["bash", "-ec", textwrap.dedent(script)], **how)

    def python(self, code, via=(), **how):
        return self.run([*via, sys.executable, "-c", textwrap.dedent(code)], **how)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def folder(self, name=None, mode=0o777):
        path = self.path / (name or f"folder{next(self._numbers)}")
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(mode)
        return path

    def workers(self):
        return Workers(self.folder())

    def start_run(self, *kinds, how="api", via=(), **popen):
        """Returns once the root is recorded and all its workers are what they should be."""
        workers, earlier = self.workers(), time.monotonic()
        wait_until(
            lambda: time.monotonic() > earlier + 0.01
        )  # Start times count in ticks, and the run is to be younger.
        workers.process = self.start([*via, *workers.root_command(how, *kinds)], **popen)
        for kind in ("root", *kinds):
            workers.ready(kind)
        return workers

    def start_run_with_trap(self, on_sigterm):
        """A recorded shell that runs this line when it gets SIGTERM. With an empty line it ignores the signal."""
        root = self.start(
            ["bash", "-c", f"jobtrack record-pid $$; trap '{on_sigterm}' TERM; touch up; sleep 600 & wait"]
        )
        wait_until((self.path / "up").exists)
        return root

    def journals(self, where=None):
        return sorted((where or self.state / "runs").glob("*.jsonl"))

    def files_apart_from_history(self, where=None):
        found = (path for path in (where or self.state).rglob("*") if path.is_file())
        return [path for path in found if path.parent.name != "history"]

    def records(self, kind, where=None):
        return [record for path in self.journals(where) for record in self.records_in(path) if record["type"] == kind]

    def records_in(self, journal):
        return [json.loads(line) for line in journal.read_text().splitlines()]

    def rewrite_journals(self, change):
        for path in (*self.journals(), *self.journals(self.output / ".jobtrack")):
            records = self.records_in(path)
            for record in records:
                change(record)
            path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))

    def processes(self):
        """All that was started here and still lives."""
        return [process for process in psutil.process_iter() if self._started_here(process) and alive(process.pid)]

    def command_lines(self):
        """By process, for all that was started here and still lives."""
        found = {}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found[process] = " ".join(process.cmdline())
        return found

    def _started_here(self, process):
        try:
            if process.create_time() < self._since:
                return False
            limits = Path(f"/proc/{process.pid}/limits").read_text()
            if limits.partition("Max msgqueue size")[2].split()[:1] == [str(self._limit)]:
                return True
            variables = Path(f"/proc/{process.pid}/environ").read_bytes().split(b"\0")
            return f"TEST_SANDBOX={self.path}".encode() in variables
        except (psutil.Error, OSError):
            return False

    def close(self):
        for ready in self.path.glob("*/forking_and_exiting.ready"):
            ready.unlink()
        for _ in range(50):
            if not (left := self.processes()):
                break
            for signum in (signal.SIGSTOP, signal.SIGKILL):
                for process in left:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signum)
            time.sleep(0.01)
        # Behind su a retitled worker has neither tag. Left alive, it would be unknown to the reaps of later tests.
        for workers in (Workers(ready.parent) for ready in self.path.glob("*/retitled.ready")):
            with contextlib.suppress(OSError, psutil.Error):
                worker = psutil.Process(workers.pid("retitled"))
                if Path(worker.cwd()).is_relative_to(self.path):
                    worker.kill()
        for child in self._children:
            child.poll()
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                pipe.close()
        shutil.rmtree(self.path, ignore_errors=True)
        if self.path.exists():  # The test has taken its own rights away.
            subprocess.run(["chmod", "-R", "u+rwX", self.path], stderr=subprocess.DEVNULL)
            shutil.rmtree(self.path, ignore_errors=True)


def over(box, target, text):
    """The words that run a command in a mount namespace of its own, where a file has another content. Needs root."""
    source = box.write(f"over/{os.urandom(4).hex()}", text)
    return ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"', source, target]
