"""A small stand-in for GitLab's shell executor. It behaves as Runner 18.5 does: see docs/ci.md.

It pipes a script that exports the job's variables into a shell that leads a process group, and waits for the output
pipe to close. To cancel, it sends SIGTERM to the group, and SIGKILL after a grace if it is still waiting.
"""

import contextlib
import os
import re
import shlex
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
