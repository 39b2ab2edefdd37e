"""named_workers.py SEGMENT: a recorded root and four workers with fixed titles, started in a fixed order.

It prints their PIDs and the server's port as JSON.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import time

import setproctitle

from jobtrack import JobTracker


def hold_gpu_and_segment():
    for path in (*os.environ["WORKER_OPENS"].split(":"), sys.argv[1]):
        os.open(path, os.O_RDWR | os.O_CREAT)
    os.truncate(sys.argv[1], 4096)
    fcntl.flock(os.open("engine.lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_SH)


def listen():
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    server.detach()
    return port


def ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def start(title, prepare):
    """Returns the worker's PID, and what `prepare` returned there."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        setproctitle.setproctitle(title)
        os.write(writer, json.dumps(prepare()).encode())
        time.sleep(600)
    return pid, json.loads(os.read(reader, 100))


setproctitle.setproctitle("launcher")
JobTracker.record_pid()
facts = {"root": os.getpid()}
facts["engine"], _ = start("engine --api-key hunter2", hold_gpu_and_segment)
facts["server"], facts["port"] = start("server", listen)
facts["stubborn"], _ = start("stubborn", ignore_sigterm)
facts["cache"], _ = start("cache", lambda: None)
print(json.dumps(facts), flush=True)
time.sleep(600)
