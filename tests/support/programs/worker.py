"""worker.py KIND FOLDER: becomes one kind of hard worker.

It and all its forks hold a lock on FOLDER/KIND.lock, which shows that one of them lives without a look at any PID.
Many tests start it, so each kind imports only what it needs.
"""

import fcntl
import os
import resource
import sys
import time

kind, folder = sys.argv[1:3]
LIFETIME = 600
lock = os.open(f"{folder}/{kind}.lock", os.O_CREAT | os.O_RDWR)
fcntl.flock(lock, fcntl.LOCK_SH)
os.set_inheritable(lock, True)
for path in filter(None, os.environ.get("WORKER_OPENS", "").split(":")):
    os.open(path, os.O_RDWR | os.O_CREAT)


def ready(text=None):
    with open(f"{folder}/{kind}.tmp", "w") as file:
        file.write(str(text or os.getpid()))
    os.rename(f"{folder}/{kind}.tmp", f"{folder}/{kind}.ready")


def libc():
    import ctypes

    return ctypes.CDLL(None)


def ignore_sigterm():
    import signal

    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def detach():
    if os.fork():
        os._exit(0)
    os.setsid()
    if os.fork():
        os._exit(0)


if kind == "setsid":
    os.setsid()
elif kind.startswith("double_fork"):
    detach()
elif kind in ("emptied_environment", "without_evidence"):
    detach()
    if kind == "without_evidence":  # As pam_limits leaves it.
        resource.setrlimit(10, (resource.getrlimit(10)[1],) * 2)
    script = 'echo $$ > "$0.tmp"; /bin/mv "$0.tmp" "$0.ready"; exec /bin/sleep 600'
    os.execve("/bin/sh", ["sh", "-c", script, f"{folder}/{kind}"], {})
elif kind == "retitled":
    import setproctitle

    detach()
    setproctitle.setproctitle(os.environb.get(b"WORKER_TITLE", b"VLLM::Worker").decode(errors="ignore"))
    if title := os.environb.get(b"WORKER_NAME"):
        libc().prctl(15, title)
elif kind == "non_dumpable":
    detach()
    libc().prctl(4, 0)
elif kind == "main_thread_ended":
    import threading

    detach()

    def outlive_main_thread():
        while open(f"/proc/{os.getpid()}/stat").read().rpartition(") ")[2][0] != "Z":  # noqa: SIM115
            time.sleep(0.005)
        ready()
        time.sleep(LIFETIME)

    threading.Thread(target=outlive_main_thread).start()
    libc().syscall({"x86_64": 60}.get(os.uname().machine, 93), 0)
elif kind == "ignores_sigterm":
    detach()
    ignore_sigterm()
elif kind == "forked_holder":
    os.setsid()
    if os.fork():
        os._exit(0)
    while os.getppid() == os.getsid(0):
        time.sleep(0.005)
    ready(f"{os.getpid()} {os.getsid(0)}")
    time.sleep(LIFETIME)
elif kind == "stopped":
    import signal

    detach()
    ready()
    os.kill(os.getpid(), signal.SIGSTOP)
elif kind == "respawning":
    import signal
    import subprocess

    detach()
    ignore_sigterm()
    ready()
    while True:
        subprocess.run(["sleep", str(LIFETIME)], pass_fds=[lock], preexec_fn=lambda: signal.signal(15, signal.SIG_DFL))
elif kind == "forking_and_exiting":
    detach()
    ready()
    end = time.monotonic() + 60
    while time.monotonic() < end and os.path.exists(f"{folder}/{kind}.ready"):
        if os.fork():
            os._exit(0)
    os._exit(0)
elif kind == "listening":
    import socket

    detach()
    server = socket.create_server(("127.0.0.1", 0))
    ready(f"{os.getpid()} {server.getsockname()[1]}")
    time.sleep(LIFETIME)
ready()
time.sleep(LIFETIME)
