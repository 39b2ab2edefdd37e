"""A small stand-in for GitLab's shell executor. It behaves as Runner 18.5 does: see docs/ci.md.

It pipes a script that exports the job's variables into a shell that leads a process group, and waits for the output
pipe to close. To cancel, it sends SIGTERM to the group, and SIGKILL after a grace if it is still waiting.

`SteppedJob` and its subclasses play the jobs of every CI system, as far as their processes and variables go.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import string
import subprocess
import threading

import yaml

from tests.support.sandbox import CHECKOUT, NOBODY, gitlab

_HIDDEN_JOBS = yaml.safe_load((CHECKOUT / "docs/recipes/jobtrack.gitlab-ci.yml").read_text())
TEMPLATE = _HIDDEN_JOBS[".jobtrack"] | _HIDDEN_JOBS[".jobtrack-with-scripts"]
# The runner's ten minutes.
KILL_GRACE = 20
(HOOK,) = re.findall(r"pre_build_script = '(.+)'", (CHECKOUT / "docs/recipes/runner-config.toml").read_text())


class Job:
    def __init__(self, box, number, *, su=False, trapping=False):
        """`trapping` is the script of later runners, whose shells put SIGTERM off until their command has ended."""
        self.trapping = trapping
        self.box, self.su, self.log = box, su, b""
        self.checkout = box.folder(f"builds-{number}")
        # Its after_script shows in every reap on the host, so a test that runs at the same time needs another job ID.
        self.id = f"{number}00{os.getpid()}"
        self.variables = gitlab(self.id, GITLAB_CI="true", CI_PROJECT_DIR=str(self.checkout), PATH=box.env["PATH"])
        for name, value in TEMPLATE["variables"].items():
            self.variables[name] = string.Template(value).substitute(self.variables)
        self.shell = self._reader = None

    def _start(self, lines, status="running"):
        exports = [
            f"export {name}={shlex.quote(value)}"
            for name, value in (self.variables | {"CI_JOB_STATUS": status}).items()
        ]
        body = "\n".join([*exports, f"cd {self.checkout}", *lines])
        script = f"set -o errexit -o pipefail\n: | eval {shlex.quote(body)}\nexit 0\n"
        if self.trapping:
            trap = "trap 'exit 1' TERM"
            script = f"{trap}\nset -o errexit -o pipefail\n({trap}; eval {shlex.quote(body)}) < /dev/null\nexit 0\n"
        argv = ["su", "-m", "-s", "/bin/bash", "-c", "bash", "nobody"] if self.su else ["bash"]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        self.shell = self.box.start(
            argv, {"JOBTRACK_OUTPUT_DIR": None}, start_new_session=False, own_group=True, **streams
        )
        self.shell.stdin.write(script.encode())
        self.shell.stdin.close()
        self._listening = True
        self._reader = threading.Thread(target=self._read, args=(self.shell.stdout,), daemon=True)
        self._reader.start()

    def _read(self, pipe):
        with contextlib.suppress(ValueError, OSError):
            while chunk := pipe.read(65536):
                if not self._listening:
                    return pipe.close()
                self.log += chunk

    def start(self, *script):
        self._start([*TEMPLATE["before_script"], *script])

    def wait(self, seconds=60):
        """Whether the output closed."""
        self._reader.join(seconds)
        if not self._reader.is_alive():
            self.shell.wait()
        return not self._reader.is_alive()

    def cancel(self, grace=KILL_GRACE):
        """Whether the output closed before the grace was over."""
        for signum, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, 0.1)):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.shell.pid, signum)
            if self.wait(seconds):
                return signum == signal.SIGTERM
        return False

    def kill_runner(self):
        """No signal reaches the job. Its log loses its reader."""
        self._listening = False

    def after_script(self, status):
        """Returns the reap's own exit code, which the template hides."""
        self._start([line.removesuffix(" || true") for line in TEMPLATE["after_script"]], status)
        assert self.wait()
        return self.shell.returncode

    def git_clean(self):
        user = {"user": NOBODY} if self.su else {}
        assert (
            self.box.shell("git init -q . && git -c safe.directory='*' clean -qffdx", cwd=self.checkout, **user).code
            == 0
        )


class HookedJob(Job):
    """A job of a project that has no template, on a runner that has the hook."""

    def __init__(self, box, number, *, hook=HOOK, su=False, trapping=False, **variables):
        super().__init__(box, number, su=su, trapping=trapping)
        del self.variables["JOBTRACK_OUTPUT_DIR"]
        self.variables |= {"JOBTRACK_AFTER_SCRIPT_WAIT": "0"} | variables
        self._hook = hook

    def start(self, *script):
        self._start([self._hook, *script])

    def start_after_script(self, status, *script):
        self._start(script, status)


class SteppedJob:
    """A job that stays in each step until the test ends that. This one is of no CI system, as under cron."""

    name = "no CI"

    def __init__(self, box, number, *, checkout=None, via=()):
        self.box, self.via = box, via
        self.id = f"{number}00{os.getpid()}"
        self.checkout = checkout or box.folder(f"builds-{number}")
        self.variables = self._variables()
        self._log = box.folder() / "log"
        self._process = None

    def _variables(self):
        return {}

    def begin_step(self, *lines, between_commands=False, **variables):
        """Returns once the lines have succeeded. The step then waits in one more command, or else in its shell."""
        wait = "echo begun; read _"
        body = "\n".join([f"cd {self.checkout}", *lines])
        last = wait if between_commands else f"sh -c '{wait}'"
        self._launch(f"set -e\n{{ {body}\n}} </dev/null >>{self._log} 2>&1\n{last}; exit\n", self.variables | variables)
        assert self._process.stdout.readline() == b"begun\n", self._log.read_text()

    def launch(self, script):
        """Begins a step, and does not wait for it."""
        self._launch(script, self.variables)

    @property
    def pid(self):
        """Of the process that spans the job, or else of the latest step's shell."""
        return self._process.pid

    def _launch(self, script, variables):
        self._start(["bash", "-c", script], variables)

    def _start(self, argv, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = self.box.start([*self.via, *argv], variables, start_new_session=False, own_group=True, **pipes)

    def end_step(self):
        self._process.stdin.write(b"\n")
        self._process.wait()

    def step(self, *lines, **variables):
        self.begin_step(*lines, **variables)
        self.end_step()

    def end(self):
        """For a job whose last step is over."""


class GitLabJob(SteppedJob):
    name = "GitLab"
    _is_logging_in = False

    def _variables(self):
        return gitlab(self.id, CI_PROJECT_DIR=self.checkout, CI_JOB_STATUS="running")

    def _launch(self, script, variables):
        exports = "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items())
        if not self._is_logging_in:
            self.begin_login()
        self._is_logging_in = False
        self._process.stdin.write(f"{exports}{script}".encode())

    def begin_login(self):
        """Starts the shell of the next step, which gets the job's variables only with its script."""
        self._start(["bash"], {})
        self._is_logging_in = True


class JenkinsJob(SteppedJob):
    name = "Jenkins"

    def _variables(self):
        return {"JENKINS_URL": "https://ci.example/", "BUILD_TAG": f"jenkins-a-{self.id}", "WORKSPACE": self.checkout}


class _SpannedJob(SteppedJob):
    """One process lives as long as the job, and starts each step."""

    program = ""

    def _launch(self, script, variables):
        if not self._process:
            (program := self.box.folder() / self.program).symlink_to(shutil.which("bash"))
            self._start([program, "-s", "bootstrap"], {})
        step = ["env", *(f"{name}={value}" for name, value in variables.items()), "bash", "-c", script]
        self._process.stdin.write(f"{shlex.join(step)}; echo ended\n".encode())

    def end_step(self):
        self._process.stdin.write(b"\n")
        assert self._process.stdout.readline() == b"ended\n"

    def end(self):
        self._process.stdin.close()
        self._process.wait()


class GitHubJob(_SpannedJob):
    name, program = "GitHub", "Runner.Worker"

    def _variables(self):
        files = self.box.folder()
        of_the_job = {"GITHUB_RUN_ID": self.id, "GITHUB_WORKSPACE": self.checkout}
        return of_the_job | {"GITHUB_ENV": files / "env", "GITHUB_PATH": files / "path"}


class BuildkiteJob(_SpannedJob):
    name, program = "Buildkite", "buildkite-agent"

    def _variables(self):
        return {"BUILDKITE_JOB_ID": self.id, "BUILDKITE_BUILD_CHECKOUT_PATH": self.checkout}
