"""A host with users of its own, for root's commands. From there they reach no process and no home of anyone else's."""

import os
import subprocess

import psutil

ANN, BOB, UNLISTED = 2001, 2002, 2003
NAMES = {0: "root", ANN: "ann", BOB: "bob"}
# PID 1 collects the orphans.
_INIT = 'mount --bind "$0" /etc/passwd; echo; sleep 600 & wait'


class Node:
    def __init__(self, box):
        self.box = box
        self.homes = {uid: box.folder(f"home/{uid}", 0o700) for uid in (*NAMES, UNLISTED)}
        for uid, home in self.homes.items():
            os.chown(home, uid, uid)
        accounts = (f"{name}:x:{uid}:{uid}::{self.homes[uid]}:/bin/sh\n" for uid, name in NAMES.items())
        passwd = box.write("passwd", "".join(accounts))
        box.env |= {"JOBTRACK_STATE_DIR": None, "JOBTRACK_OUTPUT_DIR": None, "HOME": self.homes[0]}
        enter = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        outer = box.start([*enter, "bash", "-ec", _INIT, passwd], stdout=subprocess.PIPE)
        outer.stdout.readline()
        (self._init,) = psutil.Process(outer.pid).children()

    def via(self, uid=0):
        """The words that run a command there as that user."""
        enter = ["nsenter", f"--target={self._init.pid}", "--pid", "--mount", f"--wd={self.box.path}"]
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        return [*enter, *become, "env", f"HOME={self.homes[uid]}"]

    def jobtrack(self, *words, uid=0, **how):
        return self.box.jobtrack(*words, via=self.via(uid), **how)

    def start_job(self, uid, *kinds, env=None):
        """Its shell ends with its root."""
        shell = ["setsid", "bash", "-c", '"$@"; exit', "bash"]
        return self.box.start_run(*kinds, via=[*self.via(uid), *shell], env=env)

    def abandoned_job(self, uid, *kinds, env=None):
        job = self.start_job(uid, *kinds, env=env)
        assert self.box.run([*self.via(uid), "kill", "-KILL", job.pid("root")]).code == 0
        job.process.wait()
        return job

    def state_of(self, uid):
        return self.homes[uid] / ".local/state/jobtrack"

    def files_of_root_in_homes(self):
        paths = (path for uid, home in self.homes.items() if uid for path in home.rglob("*"))
        return [path for path in paths if path.lstat().st_uid == 0]
