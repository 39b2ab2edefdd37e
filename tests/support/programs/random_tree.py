"""random_tree.py FOLDER HOW SEED JOB_NAME TWIST: a run of the soak, with a random process tree and some jobs."""

import contextlib
import ctypes
import fcntl
import glob
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

folder, how, seed, job_name, twist = sys.argv[1:]
chance = random.Random(seed)
MARK = 10
# Only `jobtrack run` promises to find a worker that has lost both the mark and the variable.
MANNERS = ["plain", "setsid", "daemon", "stubborn", "non-dumpable", "env -i", *["no mark"] * (how == "none")]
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
        manner, child_seed = chance.choice(MANNERS), chance.random()
        standing, stands = os.pipe()
        if os.fork() == 0:
            chance.seed(child_seed)
            stubborn = manner == "stubborn"
            if manner != "plain":
                os.setsid()
            if manner in ("daemon", "env -i", "no mark") and os.fork():
                os._exit(0)
            if manner == "non-dumpable":
                ctypes.CDLL(None).prctl(4, 0)
            grow(depth + 1)
            if manner == "no mark":
                resource.setrlimit(MARK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
            os.write(stands, b".")
            if manner in ("env -i", "no mark"):
                os.execve("/bin/sleep", ["sleep", "3000"], {})
            time.sleep(3000)
        os.close(stands)
        os.read(standing, 1)
    with open("/proc/self/stat") as stat:
        note("born", f"{os.getpid()} {stat.read().rpartition(') ')[2].split()[19]}\n")


def damage(journal):
    if twist == "empty journal":
        os.truncate(journal, 0)
    elif twist == "torn journal":
        os.truncate(journal, min(os.path.getsize(journal), tear))
    elif twist == "newer line":
        with contextlib.suppress(OSError), open(journal, "a") as file:  # The disk may be full.
            file.write('{"v":99,"type":"from the future","time":1}\n')


stubborn = False
for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
    signal.signal(signum, on_signal)
if how == "command":
    subprocess.run(["jobtrack", "record-pid"], check=True)
elif how != "none":
    from jobtrack import JobTracker

    JobTracker.record_pid(guard=how == "api-guard")
run_id, tear = f"{resource.getrlimit(MARK)[0] & (1 << 60) - 1:015x}", chance.randint(1, 200)
note("id", run_id)
for journals in (f"{os.environ['JOBTRACK_STATE_DIR']}/runs", f"{os.environ['JOBTRACK_OUTPUT_DIR']}/.jobtrack"):
    for journal in glob.glob(f"{journals}/{run_id}.*"):
        damage(journal)
grow(0)
daemon = [sys.executable, os.path.join(os.path.dirname(__file__), "daemon.py")]
if twist in ("shared daemon", "client without jobtrack"):
    protocol = chance.choice([{}, {"DAEMON_TCP": "1"}])
    subprocess.run([*daemon, "serve", folder], env=os.environ | protocol, check=True)
elif twist == "job below a runner":  # As a service, the runner gets none of this job's variables. It has the mark.
    subprocess.run([*daemon, "runner", folder], env={"PATH": os.defpath}, check=True)
note("jobs", "")
if twist == "requeue":  # A site's wrapper, behind the stand-ins, that submits from a session of its own.
    os.mkdir(f"{folder}/bin")
    real = shutil.which("sbatch", path=os.defpath)
    note("bin/sbatch", f'#!/bin/sh\nexec setsid -w {real} "$@"\n')
    os.chmod(f"{folder}/bin/sbatch", 0o755)
    path = os.get_exec_path()
    has_the_real_one = [os.path.realpath(f"{one}/sbatch") == os.path.realpath(real) for one in path]
    path.insert(has_the_real_one.index(True), f"{folder}/bin")
    os.environ["PATH"] = ":".join(path)
for _ in range(1 if twist == "requeue" else chance.choice([0, 0, 1, 2])):
    state = ["--requeue"] if twist == "requeue" else chance.choice([[], ["--hold"]])
    sbatch = ["sbatch", "--parsable", f"--job-name={job_name}", "--output=/dev/null", *state]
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
