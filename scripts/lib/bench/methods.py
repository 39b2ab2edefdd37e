"""What the usual ways to clean up leave."""

import contextlib
import os
import signal
import time

import psutil

from scripts.lib.bench.measure import sandbox
from tests.support.sandbox import HARD_WORKERS


def _by_variable(run, box):
    for process in box.processes():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("COOKIE") == str(run.folder):
                process.kill()


def _by_tree(run, box):
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(run.process.pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()


METHODS = {
    "kill the recorded PID": lambda run, box: run.process.kill(),
    "kill the process group": lambda run, box: os.killpg(run.process.pid, signal.SIGKILL),
    "a psutil tree walk": _by_tree,
    "an environment variable, as Jenkins and GitHub use": _by_variable,
    "jobtrack reap": lambda run, box: box.reap("--grace", "0"),
}


def methods():
    print(f"Of {len(HARD_WORKERS)} hard workers, left with the root alive / already killed, as user {os.getuid()}:")
    for name, method in METHODS.items():
        counts = []
        for root_killed in (False, True):
            with sandbox() as box:
                run = box.workers()
                run.process = box.start(run.root_command("api", *HARD_WORKERS), {"COOKIE": run.folder})
                for kind in ("root", *HARD_WORKERS):
                    run.ready(kind)
                if root_killed:
                    run.kill_root()
                method(run, box)
                time.sleep(0.5)
                counts.append(len(run.left()))
        print(f"  {name:<64} {counts[0]:2} / {counts[1]}", flush=True)
