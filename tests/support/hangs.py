"""Programs that hang, and a py-spy that misbehaves."""

import sys
from pathlib import Path

from tests.support.sandbox import wait_until

# A quarter of it is the longest that a reap ever looks for stacks. Workers that obey SIGTERM never use it up.
PATIENT = {"JOBTRACK_GRACE": "12", "PYTEST_PLUGINS": "jobtrack.pytest_plugin"}
RANK = """
    import ctypes, os, pathlib, time

    def arrive():
        pathlib.Path(__file__).with_name(f"{os.getpid()}.up").touch()

    def all_reduce():
        arrive(); ctypes.PyDLL(None).pause()

    def load_weights(token="Hunter" + "11"):
        arrive(); time.sleep(600)  # Source

    load_weights() if os.environ.get("RANK") == "3" else all_reduce()
"""
TEST = """
    import os, subprocess, sys

    def test_serve():
        start = lambda rank: subprocess.Popen(
            [sys.executable, "rank.py", "--password", "x1y2z3"], env=os.environ | {"RANK": rank}, start_new_session=True
        )
        for rank in list(map(start, "0123")):
            rank.wait()
"""
# What `innermost` gives for that job.
ALL = ["all_reduce"] * 3 + ["load_weights", "test_serve"]
REMEDY = "sysctl kernel.yama.ptrace_scope=0"
# As Yama answers a py-spy that is no ancestor. The one that the anchor becomes is the only one that records.
AS_UNDER_YAMA = '[ "$1" = record ] && exec "$real" "$@"; echo "Permission Denied" >&2; exit 1'


def write_job(box):
    box.env |= PATIENT
    box.write("rank.py", RANK), box.write("test_it.py", TEST)


def wait_for_ranks(box, count=4):
    """Until each is in its place. Returns their PIDs."""
    wait_until(lambda: len(list(box.path.glob("*.up"))) == count, 300)
    pids = [int(path.stem) for path in box.path.glob("*.up")]
    wait_until(lambda: all(") S " in Path(f"/proc/{pid}/stat").read_text() for pid in pids))
    return pids


def replace_py_spy(box, script):
    """`$real` is the installed one."""
    real = Path(sys.executable).with_name("py-spy")
    box.write("site/py-spy", f"#!/bin/sh\nreal={real}\n{script}\n").chmod(0o755)
    box.write("site/py_spy-9.dist-info/METADATA", "Name: py-spy\nVersion: 9\n")
    box.write("site/py_spy-9.dist-info/RECORD", "py-spy,,\n")
    box.env["PYTHONPATH"] = box.path / "site"


def innermost(whereabouts):
    """Of each process with a stack: the first function of its main thread that is the job's own."""
    mains = (stack["frames"] for one in whereabouts for stack in one["threads"] if stack["is_main"])
    own = ([frame["function"] for frame in frames if "jobtrack-test-" in frame["file"]] for frames in mains)
    return sorted(functions[0] for functions in own if functions)
