"""Direct reads of /proc.

psutil is not used on this path: its start times move with the clock, it calls a process with live threads a zombie,
and importing it and asking it about every process would take longer than the rest of a reap.
"""

import errno
import os
import posix
import re
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from jobtrack.base.clock import Deadline
from jobtrack.base.groups import grouped
from jobtrack.base.thread import Task

TICKS = os.sysconf("SC_CLK_TCK")
# Anything else, such as running out of descriptors, must not pass for "no such process".
_GONE_OR_HIDDEN = (errno.ENOENT, errno.ESRCH, errno.EACCES, errno.EPERM, errno.EINVAL)
_PAGE, _CHUNK = 1 << 12, 1 << 16
_MEMORY_LOCK_TIMEOUT = 2.0
# Processes whose memory could not be read in time. Each further try would leave another thread behind.
_locked: set["Identity"] = set()


class Identity(NamedTuple):
    """Names one process for as long as the machine stays up."""

    pid: int
    start: int


class Moment(NamedTuple):
    """A point in the order of births. Start times count in ticks, and within one tick the PIDs give the order."""

    ticks: int
    last_pid: int = 0

    def is_before_birth_of(self, process: "Process") -> bool:
        return self < (process.start, process.pid)


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    state: str
    threads: int
    start: int
    name: str

    @property
    def identity(self) -> Identity:
        return Identity(self.pid, self.start)

    @property
    def dead(self) -> bool:
        # A process whose main thread ended shows Z while its other threads run.
        return self.state in "ZX" and self.threads <= 1


class ProcessStatus(NamedTuple):
    uid: int
    is_thread: bool
    ignored_signals: int
    caught_signals: int

    def ignores(self, signum: int) -> bool:
        return bool(self.ignored_signals >> (signum - 1) & 1)

    def catches(self, signum: int) -> bool:
        return bool(self.caught_signals >> (signum - 1) & 1)


def read(path: str, *, whole: bool = True) -> bytes:
    """Empty when the process is gone or may not be looked at."""
    try:
        fd = posix.open(path, os.O_RDONLY)  # A test may have mocked `os`.
        try:
            return b"".join(iter(lambda: posix.read(fd, _CHUNK), b"")) if whole else posix.read(fd, _PAGE)
        finally:
            posix.close(fd)
    except OSError as error:
        if error.errno in _GONE_OR_HIDDEN:
            return b""
        raise


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def inodes() -> dict[int, int]:
    """For each PID, the inode of its entry in /proc. It is new when the PID is reused."""
    with os.scandir("/proc") as entries:
        return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}


def _stat(pid: int) -> bytes:
    return read(f"/proc/{pid}/stat", whole=False)


def process(pid: int) -> Process | None:
    head, _, tail = _stat(pid).rpartition(b") ")
    if not head:
        return None
    fields = tail.split(b" ", 20)
    name = head.partition(b" (")[2].decode(errors="surrogateescape")
    state = fields[0].decode()
    parent, group, session = int(fields[1]), int(fields[2]), int(fields[3])
    threads, start = int(fields[17]), int(fields[19])
    return Process(pid, parent, group, session, state, threads, start, name)


def identity_of(pid: int) -> Identity | None:
    found = process(pid)
    return found.identity if found else None


def living(identity: Identity | None) -> Process | None:
    found = process(identity.pid) if identity else None
    return found if found and found.identity == identity and not found.dead else None


def ancestors(pid: int) -> Iterator[Process]:
    """From the parent upwards."""
    found = process(pid)
    while found and (found := process(found.parent)):
        yield found


def own_lineage() -> set[int]:
    """The PIDs of this process and of all that it runs under."""
    return {1, os.getpid(), *(ancestor.pid for ancestor in ancestors(os.getpid()))}


def everyone() -> Iterator[Process]:
    """All living processes that this user can see."""
    return (found for found in map(process, pids()) if found and not found.dead)


def descendants(pid: int) -> list[Process]:
    """Parents before their children."""
    children = grouped(filter(None, map(process, pids())), lambda found: found.parent)
    tree = children.pop(pid, [])
    for member in tree:
        tree.extend(children.pop(member.pid, ()))
    return tree


def children(pid: int) -> list[Process]:
    """Those of its first thread. Quicker than `descendants`, but empty where the kernel does not list them."""
    return list(filter(None, (process(int(child)) for child in read(f"/proc/{pid}/task/{pid}/children").split())))


def status(pid: int) -> ProcessStatus | None:
    fields = dict(re.findall(rb"\n(Uid|Tgid|SigIgn|SigCgt):\t(\w+)", read(f"/proc/{pid}/status")))
    if not fields:
        return None
    ignored, caught = (int(fields.get(name, b"0"), 16) for name in (b"SigIgn", b"SigCgt"))
    return ProcessStatus(int(fields[b"Uid"]), int(fields[b"Tgid"]) != pid, ignored, caught)


def with_user(pid: int) -> tuple[Process, int] | None:
    """For a PID that someone has named. None unless it is a living process, and not one of its threads."""
    found, its_status = process(pid), status(pid)
    if not found or not its_status or found.dead or its_status.is_thread:
        return None
    return found, its_status.uid


def directory(found: Process) -> str:
    """Where the memory and the open files show: under a thread that lives, once the main thread has ended."""
    path = f"/proc/{found.pid}"
    if found.state == "Z" and found.threads > 1:
        for thread in listing(f"{path}/task") or ():
            if thread != str(found.pid):
                return f"{path}/task/{thread}"
    return path


def listing(path: str) -> list[str] | None:
    try:
        return os.listdir(path)
    except OSError as error:
        if error.errno in _GONE_OR_HIDDEN:
            return None
        raise


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def read_memory(found: Process, name: str, *, whole: bool = True) -> bytes:
    """cmdline, environ or maps. These wait for the process's memory lock, which a thread stuck in a driver keeps."""
    path = f"{directory(found)}/{name}"
    # A new thread takes a PID, and a scan during which one was taken proves nothing.
    if found.pid == os.getpid() or (found.state != "D" and found.threads == 1):
        return read(path, whole=whole)
    if found.identity not in _locked:
        if (data := Task(lambda: read(path, whole=whole)).result(Deadline(_MEMORY_LOCK_TIMEOUT))) is not None:
            return data
        _locked.add(found.identity)
    return b""


def argv(found: Process) -> tuple[str, ...]:
    data = read_memory(found, "cmdline", whole=False).rstrip(b"\0")
    return tuple(os.fsdecode(data).split("\0")) if data else ()


def parents_argv(found: Process) -> tuple[str, ...]:
    parent = process(found.parent)
    return argv(parent) if parent else ()


def raw_environ(found: Process) -> bytes:
    return b"\0" + read_memory(found, "environ")


def variable(raw: bytes, name: str) -> str:
    start = raw.find(b"\0" + name.encode() + b"=")
    return "" if start < 0 else os.fsdecode(raw[start + len(name) + 2 :].partition(b"\0")[0])


def environ(found: Process) -> dict[str, str]:
    """Of a variable that is there twice the first counts, as in the process itself."""
    entries = (entry.partition("=") for entry in os.fsdecode(read_memory(found, "environ")).split("\0"))
    pairs = [(name, value) for name, equals, value in entries if name and equals]
    return dict(pairs) | dict(reversed(pairs))


def own_environ() -> dict[str, str]:
    """As this process got it, for a command to inherit. In the C locale Python adds LC_CTYPE to os.environ."""
    found = process(os.getpid())
    return (environ(found) if found else {}) or dict(os.environ)


def has_collected_a_child(pid: int) -> bool:
    """The kernel adds a child's page faults to its parent's count. One that ignores SIGCHLD may have had any."""
    fields, its_status = _stat(pid).rpartition(b") ")[2].split(), status(pid)
    if not fields or not its_status or its_status.ignores(signal.SIGCHLD):
        return True
    page_faults_of_children = int(fields[8])
    return page_faults_of_children > 0


def work_done(pid: int) -> tuple[bytes, ...]:
    """Counts that change when it, or a child that it has collected, computes, reads or writes."""
    page_faults_and_cpu_times = _stat(pid).rpartition(b") ")[2].split()[7:15]
    return (*page_faults_and_cpu_times, read(f"/proc/{pid}/io"))


def last_pid() -> int:
    """The PID that this namespace handed out last, or 0 where the kernel does not say."""
    text = read("/proc/sys/kernel/ns_last_pid", whole=False) or read("/proc/loadavg", whole=False)
    return int(text.split()[-1]) if text else 0


def now() -> int:
    """In the ticks that start times are counted in."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS)


def moment() -> Moment:
    return Moment(now(), last_pid())


def wall_time(ticks: int) -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / TICKS
