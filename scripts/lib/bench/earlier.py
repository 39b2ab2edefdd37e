"""The everyday commands, beside those of an earlier commit."""

import shutil
import subprocess
import sys
from functools import partial

from scripts.lib.bench.measure import compare, cost, sandbox, side_by_side, start_sleepers
from tests.support.sandbox import CHECKOUT, gitlab

# Repeated runs of the same code differ by this much.
NO_SLOWER = 1.05


def _run(box, command):
    return cost(box, *command, "run", "--", "true")


def _record_pid(box, command):
    return cost(box, *command, "record-pid", box.start(["sleep", "600"]).pid)


def _reap_workers(box, command):
    start_sleepers(box, 8, "plain", gitlab(1))
    return cost(box, *command, "reap", env=gitlab(1))


def _reap_nothing(box, command):
    return cost(box, *command, "reap")


WORK = {"run": _run, "record-pid": _record_pid, "reap 8 workers": _reap_workers, "reap nothing": _reap_nothing}


def _in_new_directories(work, box, command):
    box.env |= {"JOBTRACK_OUTPUT_DIR": box.folder(), "JOBTRACK_STATE_DIR": box.folder()}
    return work(box, command)


def _command_in(folder):
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-m", "jobtrack"]


def against(revision):
    with sandbox() as box:
        now, then = box.folder(), box.folder()
        shutil.copytree(CHECKOUT / "jobtrack", now / "jobtrack")
        archive = subprocess.check_output(["git", "archive", revision, "jobtrack"], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", then], input=archive, check=True)
        commands = [_command_in(now), _command_in(then)]
        for name, work in WORK.items():
            ours, theirs = side_by_side(41, *(partial(_in_new_directories, work, box, one) for one in commands))
            compare(f"{name}, beside {revision}", ours, theirs, most=NO_SLOWER)
