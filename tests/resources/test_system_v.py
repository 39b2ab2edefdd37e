"""Only the unused System V segments that the run has made are removed."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.root

# Its arguments are what it does: record itself, make a segment of that size, attach or detach an ID, or stay.
PROGRAM = """
    import ctypes, sys, time
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_void_p
    for step, _, number in (word.partition("=") for word in sys.argv[1:]):
        if step == "record":
            __import__("jobtrack").JobTracker.record_pid()
        elif step == "make":
            segment = libc.shmget(0, int(number), 0o1600)
        elif step == "attach":
            address = libc.shmat(int(number or segment), None, 0)
        elif step == "detach":
            libc.shmdt(ctypes.c_void_p(address))
        elif step == "stay":
            print(globals().get("segment"), flush=True)
            time.sleep(600)
"""


class Ipc:
    """An IPC namespace of the test's own."""

    def __init__(self, box):
        self._box, self.program = box, [sys.executable, box.write("segments.py", PROGRAM)]
        holder = box.start(["unshare", "--ipc", "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE)
        holder.stdout.readline()
        self.via = ["nsenter", f"--ipc=/proc/{holder.pid}/ns/ipc"]

    def start(self, *steps):
        process = self._box.start([*self.via, *self.program, *steps, "stay"], stdout=subprocess.PIPE, text=True)
        return process.stdout.readline().strip()

    def sizes(self):
        table = self._box.run([*self.via, "cat", "/proc/sysvipc/shm"]).out
        return {int(line.split()[3]) for line in table.splitlines()[1:]}


@pytest.fixture
def ipc(box):
    return Ipc(box)


def test_what_the_run_has_made_goes_unless_a_neighbour_uses_it(box, ipc):
    own = ipc.start("record", "make=1001", "attach")
    ipc.start(f"attach={ipc.start('record', 'make=1002')}")
    ipc.start(f"attach={ipc.start('record', 'make=1003')}", "detach")
    ipc.start("record", f"attach={ipc.start('make=1004')}")
    assert [item["id"] for item in box.reap("--all", "--dry-run", via=ipc.via).items("shm", "planned")] == [
        f"SysV {own}"
    ]
    assert len(ipc.sizes()) == 4

    result = box.reap("--all", via=ipc.via)

    assert result.code == 0
    assert ipc.sizes() == {1002, 1003, 1004}
    assert {item["memory"]: item["outcome"] for item in result.items("shm")} == {
        1001: "ended",
        1002: "spared",
        1003: "spared",
    }


def test_that_of_a_root_that_has_exited_goes_and_that_of_another_dead_maker_is_named(box, ipc):
    script = f'{" ".join(map(str, ipc.program))} make=1002; exec "$@" make=1001'
    result = box.jobtrack("run", "--", "sh", "-c", script, "sh", *ipc.program, via=ipc.via)
    assert ipc.sizes() == {1002}
    assert "ipcrm -m 0" in result.err


def test_a_spared_maker_keeps_its_segment(box, ipc):
    box.jobtrack("run", "--", "jobtrack", "spare", "--", *ipc.program, "make=1001", via=ipc.via)
    assert ipc.sizes() == {1001}


def test_a_leak_between_tests_takes_its_segment_along_and_not_that_of_pytest(box, ipc):
    test = f"""
        import ctypes, subprocess
        def test_leaks():
            ctypes.CDLL(None).shmget(0, 1002, 0o1600)
            subprocess.Popen({list(map(str, ipc.program))} + ["make=1001", "stay"], stdout=-1).stdout.readline()
    """
    assert box.run([*ipc.via, "pytest", "-p", "jobtrack", "--jobtrack-reap", box.write("test_it.py", test)]).code == 0
    assert ipc.sizes() == {1002}
