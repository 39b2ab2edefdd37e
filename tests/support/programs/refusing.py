"""refusing.py pidfds|file-identity|mark COMMAND...: runs a command on a kernel that really refuses one of those."""

import ctypes
import errno
import os
import resource
import struct
import sys

SYSTEM_CALLS = {
    "pidfds": (424, 434),  # pidfd_send_signal and pidfd_open.
    "file-identity": (291, 264) if os.uname().machine == "aarch64" else (332, 303),  # statx and name_to_handle_at.
}

what, *command = sys.argv[1:]
if what == "mark":
    resource.setrlimit(10, (1000, 1000))
else:
    load_number, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.ENOSYS
    first, second = SYSTEM_CALLS[what]
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, first),
        (jump_if_equal, 1, 0, second),
        (give, 0, 0, allow),
        (give, 0, 0, fail),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, zero = ctypes.CDLL(None), ctypes.c_ulong(0)
    assert libc.prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    assert libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0  # A filter.
os.execvp(command[0], command)
