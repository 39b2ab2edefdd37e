"""A `jobtrack run` that has done a few things and goes on, until a test cuts it off."""

import os
import signal

from tests.support.sandbox import alive, wait_until


class LiveRun:
    def __init__(self, box, env, lines, flags=(), via=()):
        self._box, ready = box, box.folder() / "ready"
        script = "\n".join([*lines, f"echo $$ >{ready}.draft", f"mv {ready}.draft {ready}", "exec sleep 600"])
        command = ["jobtrack", "run", "--no-watch-shell", *flags, "--", "bash", "-ec", script]
        # The job's shell, which a sweep has to see dead.
        self._shell = box.start([*via, "bash", "-c", '"$@"; exit $?', "bash", *command], env)
        wait_until(lambda: ready.exists() or self._shell.poll() is not None, seconds=600)  # As under qemu.
        assert ready.exists(), f"the script has failed: {script}"
        self.root = int(ready.read_text())

    def abandon(self):
        """As when the runner is killed with all that could have reaped."""
        guards = [record["guard"]["pid"] for record in self._records_of_own_run() if record["type"] == "guarded"]
        for pid in guards:
            os.kill(pid, signal.SIGKILL)
        os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.wait()
        os.kill(self.root, signal.SIGKILL)
        wait_until(lambda: not any(map(alive, (*guards, self.root))))

    def _records_of_own_run(self):
        journals = map(self._box.records_in, self._box.journals())
        return next(records for records in journals if records[0].get("root", {}).get("pid") == self.root)
