"""random_tree.py FOLDER HOW SEED JOB_NAME: a run of the soak. It grows a random process tree and submits some jobs."""

import ctypes
import fcntl
import os
import random
import signal
import subprocess
import sys
import time

folder, how, seed, job_name = sys.argv[1:]
chance = random.Random(seed)
fcntl.flock(lock := os.open(f"{folder}/lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
os.set_inheritable(lock, True)


def note(name, text):
    with open(f"{folder}/{name}", "a") as file:
        file.write(text)


def on_signal(signum, _frame):
    note("signals", f"{os.getpid()} {signum}\n")
    if signum != signal.SIGCONT and not stubborn:
        os._exit(1)


def grow(depth):
    """Returns once this process's subtree stands."""
    global stubborn
    for _ in range(chance.randint(0, 3 - depth)):
        manner, child_seed = (
            chance.choice(["plain", "setsid", "daemon", "stubborn", "non-dumpable", "env -i"]),
            chance.random(),
        )
        standing, stands = os.pipe()
        if os.fork() == 0:
            chance.seed(child_seed)
            stubborn = manner == "stubborn"
            if manner != "plain":
                os.setsid()
            if manner in ("daemon", "env -i") and os.fork():
                os._exit(0)
            if manner == "non-dumpable":
                ctypes.CDLL(None).prctl(4, 0)
            grow(depth + 1)
            os.write(stands, b".")
            if manner == "env -i":
                os.execve("/bin/sleep", ["sleep", "3000"], {})
            time.sleep(3000)
        os.close(stands)
        os.read(standing, 1)
    with open("/proc/self/stat") as stat:
        note("born", f"{os.getpid()} {stat.read().rpartition(') ')[2].split()[19]}\n")


stubborn = False
for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
    signal.signal(signum, on_signal)
if how == "command":
    subprocess.run(["jobtrack", "record-pid"], check=True)
elif how != "none":
    from jobtrack import JobTracker

    JobTracker.record_pid(guard=how == "api-guard")
grow(0)
note("jobs", "")
for _ in range(chance.choice([0, 0, 1, 2])):
    sbatch = ["sbatch", "--parsable", f"--job-name={job_name}", "--output=/dev/null", *chance.choice([[], ["--hold"]])]
    if how != "none":
        # Without capture, an sbatch that times out makes a job that nobody can record. So these wait for their answer.
        sbatch = ["env", f"SLURM_CONF={os.environ['PATIENT_SLURM_CONF']}", *sbatch]
    if job := subprocess.run([*sbatch, "--wrap", "sleep 3000"], stdout=subprocess.PIPE, text=True).stdout.strip():
        note("jobs", f"{job}\n")
        if how != "none":
            subprocess.run(["jobtrack", "record-job", job], check=True)
note("starting", str(os.getpid()))
os.rename(f"{folder}/starting", f"{folder}/ready")
time.sleep(3000)
