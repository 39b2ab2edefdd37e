"""Notes where a run's processes are, without pausing any. A stack has functions, files and lines, and nothing else.

py-spy reads a process's memory. Yama, at Ubuntu's default, lets only an ancestor do that. Two ways are left there:
`run`'s anchor can become one py-spy for all that is below it, and a pytest prints its own stacks when it is asked.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Sequence

from jobtrack.base import helper_process, text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.groups import by_first
from jobtrack.kinds.processes.ownership import OTHER_USER, Claim
from jobtrack.linux import procfs, programs, signals
from jobtrack.linux.procfs import Process
from jobtrack.linux.programs import ASK_FOR_STACKS, PYTEST_RESULT, PYTEST_STACKS
from jobtrack.reap.interface import Locating
from jobtrack.results import REFUSED, Frame, Health, Item, Stack, Status, Whereabouts
from jobtrack.rules.permission import Finding

# A process that is not paused may change while it is read.
_TRIES = 3
# So many that a few processes on which py-spy hangs do not hold up the others.
_AT_ONCE = 16
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# A file in the memory of `run`, for the py-spy that its anchor becomes.
SAMPLES = "jobtrack-samples"
_MOST_FRAMES, _LONGEST_NAME = 200, 300
_PYTEST_TIMEOUT = 0.5
# Each waits for its command, and exits as that did.
_RUN_ONE_COMMAND = ("uv", "uvx", "timeout", "time")


def locate(findings: Sequence[Finding], locating: Locating) -> None:
    """Each step notes what it has learnt at once, since time may run out in the next."""
    _, deadline, note, from_above = locating
    claims: dict[int, Claim] = {one.handle.process.pid: one.handle for one in findings if _is_to_be_shown(one)}
    found = {int(one.item.id): _state_of(one.handle, one.item) for one in findings if _is_to_be_shown(one)}
    note(found.values())

    def add(pid: int, threads: Sequence[Stack] = (), problem: str = "") -> None:
        found[pid] = found[pid]._replace(threads=tuple(threads), problem=problem)
        note([found[pid]])

    def read(pid: int) -> None:
        if _has_python(claims[pid].process, claims[pid].details.argv):
            add(pid, problem="time ran out")
            add(pid, *_by_py_spy(pid, deadline))

    thread.for_each(read, [pid for pid in claims if claims[pid].is_to_be_ended], _AT_ONCE, deadline)
    for pid in [pid for pid in found if found[pid].problem]:
        if threads := _from_pytest(claims[pid].process, deadline):
            add(pid, threads)
    refused = {pid for pid in found if found[pid].problem == REFUSED}
    sampled = from_above(deadline) if from_above and refused and not deadline.over else {}
    for pid in refused.intersection(sampled):
        add(pid, sampled[pid])


def _is_to_be_shown(finding: Finding) -> bool:
    """Nothing that is spared or that may be someone else's, and none of jobtrack's own."""
    return (finding.handle.is_to_be_ended or finding.handle.objection is OTHER_USER) and not finding.item.is_helper


def _state_of(claim: Claim, item: Item) -> Whereabouts:
    ranks = (claim.details.environ.get(name, "") for name in _RANK_VARIABLES)
    kernel_function = procfs.read(f"{procfs.directory(claim.process)}/wchan").decode()
    return Whereabouts(
        item.kind,
        item.id,
        item.run,
        item.command or item.name,
        claim.process.state,
        waits_for="" if kernel_function == "0" else kernel_function,
        host=item.host,
        rank=next((rank for rank in ranks if rank.isdecimal() and len(rank) < 7), ""),
    )


@functools.cache
def _py_spy() -> str:
    """The one that was installed with jobtrack, whose folder need not be on PATH."""
    from importlib import metadata  # Slow to load, and a run that ends by itself has no use for it.

    files = (file for package in metadata.distributions(name="py-spy") for file in package.files or ())
    return next((str(file.locate()) for file in files if file.name == "py-spy"), "py-spy")


def _stack(frames: Iterable[tuple[str, str, int]], *, is_main: bool) -> Stack:
    secrets = text.secret_values()

    def public(name: str) -> str:
        return text.shortened(text.without(secrets, name), _LONGEST_NAME)

    named = [Frame(public(function), public(file), line) for function, file, line in frames]
    return Stack(tuple(named[:_MOST_FRAMES]), is_main)


def _stacks_of(threads: Sequence[Iterable[tuple[str, str, int]]]) -> tuple[Stack, ...]:
    """Python lists its newest thread first, and so the main one last."""
    return tuple(_stack(frames, is_main=number == 0) for number, frames in enumerate(reversed(threads)))


def _has_python(process: Process, argv: Sequence[str]) -> bool:
    executable = procfs.link(f"{procfs.directory(process)}/exe")
    return programs.is_python(argv, executable) or b"/libpython3" in procfs.read_memory(process, "maps")


def _by_py_spy(pid: int, deadline: Deadline) -> tuple[tuple[Stack, ...], str]:
    """The stacks, or else why there are none."""
    for _ in range(_TRIES):
        try:
            spy = helper_process.run_command([_py_spy(), "dump", "--nonblocking", "--json", f"--pid={pid}"], deadline)
        except OSError as error:
            return (), f"py-spy: {cause(error)}"
        with contextlib.suppress(ValueError):  # It prints nothing when it fails.
            threads = (one["frames"] for one in json.loads(spy.output))
            return _stacks_of([[(one["name"], one["filename"], one["line"]) for one in its] for its in threads]), ""
        if spy.errors.startswith(b"Permission Denied"):
            return (), REFUSED
    return (), "py-spy could not read it"  # Its own words may quote the process's memory.


def sampling_command() -> list[str]:
    """For all that is below the anchor. `dump` would stop at the first process that is no Python."""
    output = _files_in_memory(os.getppid())[SAMPLES]
    what = ["--subprocesses", "--idle", "--nonblocking", "--rate=20", "--duration=1"]
    return [_py_spy(), "record", *what, "--full-filenames", "--format=speedscope", f"-o{output}", f"-p{os.getpid()}"]


def in_samples(recording: bytes) -> dict[int, tuple[Stack, ...]]:
    """By PID, the last sample of each thread."""
    speedscope = json.loads(recording)
    frames = [(one["name"], one["file"], one["line"]) for one in speedscope["shared"]["frames"]]
    found = []
    for profile in speedscope["profiles"]:
        _, pid, _, _, *name = profile["name"].split(" ")
        # py-spy adds a frame without a file for each process on the way. It has that process's arguments.
        last = (frames[index] for index in reversed(profile["samples"][-1]) if frames[index][1])
        found.append((int(pid), _stack(last, is_main=name == ['"MainThread"'])))
    # A Python that has not imported `threading` has no name for its one thread.
    return {
        pid: tuple(stack._replace(is_main=stack.is_main or len(stacks) == 1) for stack in stacks)
        for pid, stacks in by_first(found).items()
    }


def _files_in_memory(pid: int) -> dict[str, str]:
    """The path of each, by its name."""
    paths = (f"/proc/{pid}/fd/{fd}" for fd in procfs.listing(f"/proc/{pid}/fd") or ())
    return {name[1]: path for path in paths if (name := re.match(r"/memfd:(\S+)", procfs.link(path)))}


def result_of_pytest(command: Process | None) -> int | None:
    """The exit code of a pytest whose session is over. Not of one in a script, which would have had more to do."""
    while command and programs.target_of(procfs.argv(command))[0] in _RUN_ONE_COMMAND:
        command = next(iter(procfs.descendants(command.pid)), None)
    names = _files_in_memory(command.pid) if command else ()
    return next((int(name.removeprefix(PYTEST_RESULT)) for name in names if name.startswith(PYTEST_RESULT)), None)


def _from_pytest(process: Process, deadline: Deadline) -> tuple[Stack, ...]:
    """Empty unless it is a pytest with the plugin, or a fork of one. Those share one file, so ask one at a time."""
    path = _files_in_memory(process.pid).get(PYTEST_STACKS)
    if not path or deadline.over or _has_another_thread_at_work(process):
        return ()
    before, printed = len(procfs.read(path)), b""
    signals.send(process.identity, ASK_FOR_STACKS)
    for _ in deadline.within(_PYTEST_TIMEOUT).polls(0.02, 0.02):
        earlier, printed = printed, procfs.read(path)[before:]
        if printed.endswith(b"\n") and printed == earlier:
            break
    threads = (re.findall(r'File "(.*)", line (\d+) in (.*)', one) for one in os.fsdecode(printed).split("\n\n"))
    return _stacks_of([[(function, file, int(line)) for file, line, function in its] for its in threads if its])


def _has_another_thread_at_work(process: Process) -> bool:
    """faulthandler reads the other threads' frames without a lock, and can crash on one that changes meanwhile."""
    threads = map(int, procfs.listing(f"/proc/{process.pid}/task") or ())
    return any(one and one.state == "R" and one.pid != process.pid for one in map(procfs.process, threads))


def check(deadline: Deadline) -> Health:
    """For `doctor`. As in a reap, py-spy is no ancestor of what it reads."""
    if problem := _by_py_spy(os.getpid(), deadline)[1]:
        remedy = "on Ubuntu: sysctl kernel.yama.ptrace_scope=0" if problem == REFUSED else "pip install -U py-spy"
        return Health(Status.WARN, f"{problem}, so the report of a hang may have only pytest's stack", remedy)
    return Health(Status.OK, "py-spy can read them")
