"""root.py FOLDER HOW KIND...: stands for a test run. It records itself as HOW says, starts workers, and waits."""

import ctypes
import os
import subprocess
import sys
import time

folder, how, *kinds = sys.argv[1:]
script, is_subreaper = os.environ.pop("ROOT_SCRIPT", ""), os.environ.pop("ROOT_IS_SUBREAPER", "")


def start(kind):
    subprocess.Popen([sys.executable, os.path.join(os.path.dirname(__file__), "worker.py"), kind, folder])


if is_subreaper:
    ctypes.CDLL(None).prctl(36, 1)
if "early_child" in kinds:
    start("early_child")
if how in ("api", "api-guard"):
    from jobtrack import JobTracker

    JobTracker.record_pid(guard=how == "api-guard")
elif how in ("command", "command-guard"):
    subprocess.run(["jobtrack", "record-pid", *["--guard"] * (how == "command-guard")], check=True)
for kind in set(kinds) - {"early_child"}:
    start(kind)
if script:
    subprocess.run(["bash", "-ec", script], check=True)
with open(f"{folder}/root.tmp", "w") as file:
    file.write(str(os.getpid()))
os.rename(f"{folder}/root.tmp", f"{folder}/root.ready")
time.sleep(600)
