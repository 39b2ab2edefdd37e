"""unkillable.py FOLDER: prints the PID of a child that SIGKILL cannot end for as long as this process lives.

The child waits on a FUSE request that has been read and is never answered, in a mount namespace of its own.
"""

import ctypes
import os
import struct
import sys
import time

libc, folder = ctypes.CDLL(None), sys.argv[1]
NEW_MOUNT_NAMESPACE, PRIVATE_RECURSIVELY = 0x20000, ctypes.c_ulong(0x44000)
assert libc.unshare(NEW_MOUNT_NAMESPACE) == 0 and libc.mount(None, b"/", None, PRIVATE_RECURSIVELY, None) == 0
fuse = os.open("/dev/fuse", os.O_RDWR)
assert libc.mount(b"mute", folder.encode(), b"fuse", 0, f"fd={fuse},rootmode=40000,user_id=0,group_id=0".encode()) == 0
(init_request,) = struct.unpack_from("Q", os.read(fuse, 1 << 20), 8)
os.write(
    fuse, struct.pack("IiQ", 80, 0, init_request) + struct.pack("IIIIHHI", 7, 26, 0, 0, 0, 0, 4096).ljust(64, b"\0")
)
if (child := os.fork()) == 0:
    os.close(fuse)
    for path in filter(None, os.environ.get("WORKER_OPENS", "").split(":")):
        os.open(path, os.O_RDWR)
    os.stat(f"{folder}/anything")
os.read(fuse, 1 << 20)
print(child, flush=True)
time.sleep(600)
