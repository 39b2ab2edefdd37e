"""Prints the PID of a process. After a line of input, that process begins to exit and never finishes. Needs root.

The first process of a PID namespace cannot finish its exit until all others there have been waited for.
"""

import ctypes
import os
import signal
import sys

CLONE_NEWPID = 0x20000000

assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
if not (first := os.fork()):
    sys.stdin.readline()
    os._exit(0)
if not os.fork():
    signal.pause()
print(first, flush=True)
signal.pause()
