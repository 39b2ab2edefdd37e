"""What all runs of a soak share: two users, two hosts of one name, a disk, a Slurm, and the findings."""

import os
import subprocess
import threading
from collections import Counter

from tests.support.sandbox import NOBODY

USERS = (1, NOBODY)  # daemon and nobody: Slurm wants users that exist.
HOSTS = ("first", "twin")
TIMERS_FLAGS = (["--include-recent"], ["--older-than=0"])
# For an exit 3: a part of the detail of an unknown item, and the cause that it shows. Of several, the first counts.
CAUSES = {
    "newer format": "a newer line",
    "is torn or damaged": "a torn line",
    "journal is damaged": "a job that a damaged journal may have named",
    "lost its start": "a journal without its start, and no process with its mark",
    "no record of it is in reach": "a marked process that shows no job, and whose journal has lost its start",
    "no journal says whose it is": "a line of jobs.txt whose record is lost",
    "records are another user's": "a line of jobs.txt whose record is lost",
    "Unable to contact slurm controller": "the controller",
    "Socket timed out": "the controller",
    "did not answer in time": "the controller",
    "Zero Bytes were transmitted": "the controller",
    "Connection re": "the controller",
    "Unexpected missing socket": "the controller",
    "Transport endpoint": "the controller",
    "session": "a reused session ID",
    "came from the node": "a job from the node of one that was over",
}


class World:
    def __init__(self, box, cluster, python, *, with_faults):
        self.box, self.cluster, self.python, self.with_faults = box, cluster, python, with_faults
        self.violations, self.counts, self.causes = [], Counter(), Counter()
        self.disk = box.folder("disk")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,mode=777", "none", self.disk], check=True)
        self.states = {user: box.folder() for user in USERS}
        # Held while the controller is stopped or frozen, so that the account can wait to ask it.
        self.controller = threading.Lock()
        self._twins_ids = (
            box.write("boot_id", "11111111-2222-3333-4444-555555555555\n"),
            box.write("machine-id", "1" * 32),
        )

    def via(self, host, user):
        """The words that run a command there. The twin has the first host's name, and another boot and machine."""
        as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        if host == HOSTS[0]:
            return as_user
        script = 'mount --bind "$1" /proc/sys/kernel/random/boot_id'
        if os.path.exists("/etc/machine-id"):
            script += ' && mount --bind "$2" /etc/machine-id'
        return ["unshare", "--mount", "sh", "-c", f'{script} && shift 2 && exec "$@"', "sh", *self._twins_ids, *as_user]

    def settings(self, user, output=None):
        folders = {"JOBTRACK_OUTPUT_DIR": output, "JOBTRACK_STATE_DIR": self.states[user]}
        return folders | {"JOBTRACK_GRACE": "0.3", "JOBTRACK_DEADLINE": "60"}

    def sweep(self, host, user, flags=("--all", "--older-than=0")):
        """From outside any job."""
        result = self.box.jobtrack("sweep", *flags, via=self.via(host, user), env=self.settings(user), timeout=300)
        self.counts[f"sweep exited {result.code}"] += 1
        if "Traceback" in result.err:
            self.violation("a sweep", "a sweep crashed", result)
        return result

    def jobs_of(self, name):
        with self.controller:
            return self.cluster.call("squeue", "-h", "-o", "%i", f"--name={name}").split()

    def fate_of(self, job):
        """Tells a cancel from a failure inside Slurm, for as long as the controller remembers the job."""
        with self.controller:
            fate = self.cluster.call("squeue", "-h", "--states=all", "-j", job, "-o", "%T (%r)", check=False)
        return f"job {job} is {fate or 'forgotten'}"

    def violation(self, who, kind, detail=""):
        self.violations.append(kind)
        print(f"VIOLATION {who}: {kind}: {detail}", flush=True)

    def note_exit(self, who, result):
        """Of a reap with --json."""
        self.counts[f"reap exited {result.code}"] += 1
        if "Traceback" in result.err or result.code not in (0, 2, 3):
            self.violation(who, "a reap failed", result)
        elif result.code == 2:
            undecided = [run for run in result.json["runs"] if run["left"] == "needs a choice"] if result.out else []
            if not undecided or any(run["ci"] for run in undecided):
                self.violation(who, "exit 2 without a run that names no CI job", result)
        elif result.code == 3:
            causes = {_cause_of(item["detail"]) for item in result.items(outcome="unknown")}
            self.causes[next((cause for cause in CAUSES.values() if cause in causes), "unknown")] += 1
            if None in causes or not causes:
                self.violation(who, "exit 3 of no known cause", result)
            elif not self.with_faults:
                self.violation(who, "exit 3 without a fault", result)


def _cause_of(detail):
    return next((cause for words, cause in CAUSES.items() if words in detail), None)
