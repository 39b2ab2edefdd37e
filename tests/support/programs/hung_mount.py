"""hung_mount.py FOLDER COMMAND...: in a mount namespace of its own, runs a command while FOLDER never answers."""

import ctypes
import os
import subprocess
import sys

folder, *command = sys.argv[1:]
fuse = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={fuse},rootmode=40000,user_id=0,group_id=0,allow_other"
assert ctypes.CDLL(None).mount(b"hung", folder.encode(), b"fuse", 0, options.encode()) == 0
sys.exit(subprocess.call(command))
