"""A place for one job, with a /dev/shm and a temporary directory of its own, and no network but loopback."""

import os
import subprocess
from pathlib import Path

from tests.support.sandbox import Sandbox, gitlab

# The host name is one that resolves without a network.
SET_UP = "mount -t tmpfs -o mode=1777 none /dev/shm; ip link set lo up; hostname localhost; echo ready; exec sleep 3600"


class NoNamespaces(Exception):
    pass


class Node:
    def __init__(self):
        self.box = Sandbox()
        self.temporary = self.box.folder("tmp")
        self.box.env |= gitlab(1, TMPDIR=self.temporary)
        # No launcher ignores SIGTERM for good, so a long grace costs nothing, and is enough on a loaded machine.
        self.box.env["JOBTRACK_GRACE"] = "30"
        self.box.env["OPENBLAS_NUM_THREADS"] = "1"  # Else each import of NumPy keeps all cores busy for a while.
        del self.box.env["JOBTRACK_SHM_DIR"]
        self._holder = None
        self.enter = []

    def open(self):
        """Afterwards, `enter` is the words that run a command here."""
        make = enter = ["--mount", "--net", "--uts"]
        if os.getuid() != 0:
            make = [*make, "--user", "--map-current-user", "--keep-caps"]
            enter = [*enter, "--user", "--preserve-credentials"]
        path = f"{self.box.env['PATH']}:/usr/sbin:/sbin"
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._holder = self.box.start(["unshare", *make, "sh", "-ec", SET_UP], {"PATH": path}, **output)
        if (answer := self._holder.stdout.readline()) != "ready\n":
            raise NoNamespaces(answer)
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--wd", *enter]

    def processes(self):
        """The command line of each."""
        return [line for process, line in self.box.command_lines().items() if process.pid != self._holder.pid]

    def files(self):
        """Files and folders at any depth, as `shm/NAME` and `tmp/NAME`."""
        found = []
        for top in (Path(f"/proc/{self._holder.pid}/root/dev/shm"), self.temporary):
            for folder, folders, files in os.walk(top):
                found += [os.path.relpath(f"{folder}/{name}", top.parent) for name in folders + files]
        return sorted(found)
