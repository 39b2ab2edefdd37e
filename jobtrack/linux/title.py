"""What `ps` shows for jobtrack's waiting processes. A script that ends stale Pythons by name must not end them."""

import contextlib

# Where the arguments and the environment lie in memory: fields 48 to 51 of /proc/PID/stat, counted after the name.
_MEMORY_FIELDS = slice(45, 49)


def show_as(role: str, *, hide_environment: bool = False) -> None:
    """The name becomes "jobtrack", and the command line "jobtrack ROLE". Where the kernel refuses, they stay."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb") as name:
        # With a space in it, Slurm's proctrack/linuxproc would lose this process and all below it.
        name.write(b"jobtrack")
    with contextlib.suppress(OSError, ValueError):
        with open("/proc/self/stat", "rb") as stat:
            addresses = stat.read().rpartition(b") ")[2].split()[_MEMORY_FIELDS]
        arguments, end_of_arguments, environment, end_of_environment = map(int, addresses)
        _overwrite(arguments, end_of_arguments, f"jobtrack {role}".encode())
        if hide_environment:
            _overwrite(environment, end_of_environment, b"")


def _overwrite(start: int, end: int, text: bytes) -> None:
    size = end - start
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(text[: size - 1].ljust(size, b"\0"))
