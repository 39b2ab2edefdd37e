"""daemon.py serve|use|runner FOLDER: a build daemon that several runs share, its client, and a CI runner.

It listens on FOLDER/daemon.sock, or with DAEMON_TCP set on loopback. For each client it starts a worker, which stays
until FOLDER/enough exists. The client exits 0 once that work is done. With DAEMON_LEAVES the worker goes on.

The runner pipes FOLDER/job.sh into a shell, and stays when that job is over. The job holds FOLDER/job.lock.
"""

import fcntl
import os
import socket
import subprocess
import sys
import time

role, folder = sys.argv[1:]


def publish(name, text):
    with open(f"{folder}/{name}.tmp", "w") as file:
        file.write(str(text))
    os.rename(f"{folder}/{name}.tmp", f"{folder}/{name}")


def detach():
    if os.fork():
        while not os.path.exists(f"{folder}/daemon.pid"):
            time.sleep(0.005)
        os._exit(0)
    os.setsid()


def hold(name):
    lock = os.open(f"{folder}/{name}", os.O_CREAT | os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


def serve():
    if "DAEMON_STAYS_ATTACHED" not in os.environ:
        detach()
    hold("daemon.lock")
    for path in filter(None, os.environ.get("WORKER_OPENS", "").split(":")):
        os.open(path, os.O_RDWR)
    if "DAEMON_TCP" in os.environ:
        listener = socket.create_server(("127.0.0.1", 0))
        publish("daemon.port", listener.getsockname()[1])
    else:
        listener = socket.create_server(f"{folder}/daemon.sock", family=socket.AF_UNIX)
    publish("daemon.pid", os.getpid())
    while True:
        with listener.accept()[0] as client:
            work(client)


def work(client):
    leaves = "DAEMON_LEAVES" in os.environ
    script = "exec sleep 600" if leaves else 'until [ -e "$0/enough" ]; do sleep 0.05; done'
    worker = subprocess.Popen(["sh", "-c", script, folder], start_new_session=True)
    publish("work.pid", worker.pid)
    while not os.path.exists(f"{folder}/enough"):
        time.sleep(0.02)
    if leaves or worker.wait() == 0:
        print("built", flush=True)
        client.sendall(b"done")


def use():
    if os.path.exists(f"{folder}/daemon.port"):
        with open(f"{folder}/daemon.port") as port:
            connection = socket.create_connection(("127.0.0.1", int(port.read())))
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"{folder}/daemon.sock")
    sys.exit(connection.recv(4) != b"done")


def runner():
    detach()
    hold("daemon.lock")
    jobs_lock = hold("job.lock")
    shell = subprocess.Popen(["bash"], stdin=subprocess.PIPE, pass_fds=[jobs_lock], preexec_fn=os.setpgrp)
    os.close(jobs_lock)
    publish("daemon.pid", os.getpid())
    with open(f"{folder}/job.sh", "rb") as script:
        shell.communicate(script.read())
    time.sleep(3000)


{"serve": serve, "use": use, "runner": runner}[role]()
