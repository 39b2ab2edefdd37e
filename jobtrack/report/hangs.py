"""Where a run hung, as lines of text: a few for the report, and all for a file."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from jobtrack.base import settings, text
from jobtrack.base.groups import by_first, grouped
from jobtrack.report.words import listed
from jobtrack.results import REFUSED, Frame, ItemKind, Whereabouts

FILE = "stacks.txt"
_MOST_FRAMES, _MOST_GROUPS = 4, 6
_INSTALLED = r".*/(site|dist)-packages/"
_STANDARD = r".*/lib(64)?/python3[\d.t]*/(?!(site|dist)-packages/)"
# A file in angle brackets is a frozen module, or the code with which multiprocessing and xdist start their workers.
_PLUMBING = rf"{_STANDARD}|<|.*/bin/py\.?test$|{_INSTALLED}(_?pytest|pluggy|xdist|execnet)[/_]"
_STATES = {"R": "running", "S": "sleeping", "D": "in uninterruptible sleep", "T": "stopped", "t": "held by a debugger"}
_REMEDY = "The kernel refused to show some stacks. On Ubuntu, `sudo sysctl kernel.yama.ptrace_scope=0` allows all."


def summary(found: Sequence[Whereabouts], host: str) -> Iterator[str]:
    """`host` is the run's own, which the lines do not name."""
    stacks = by_first(((is_main, _own(frames) or frames), one) for one in found for frames, is_main in one.threads)
    peers = Counter(_sort_of(one) for one in found if one.threads)

    def oddest_first(place: tuple[bool, tuple[Frame, ...]]) -> tuple[bool, bool, float, int]:
        """First the job's own code, then main threads, then the stack that the fewest like processes share.

        Among equals the younger process comes first, since a parent mostly just waits for its child.
        """
        (is_main, frames), there = place, stacks[place]
        share = len(set(there)) / sum(peers[sort] for sort in set(map(_sort_of, there)))
        return not _own(frames), not is_main, share, -found.index(there[0])

    groups = [
        [f"{'' if is_main else 'a thread of '}{_who(stacks[is_main, frames], host)}", *_few(frames)]
        for is_main, frames in sorted(stacks, key=oddest_first)
        if _own(frames) or (is_main and frames)
    ]
    yield from _first_of(groups)
    for kind in (ItemKind.PROCESS, ItemKind.JOB):
        others = (one for one in found if one.kind == kind and not one.threads)
        alike = grouped(others, lambda one: (_sort_of(one), one.state, one.waits_for, one.nodes, one.problem))
        yield from _first_of([[text.columns(_who(group, host), _state(group))] for group in alike.values()])
    if any(one.problem == REFUSED for one in found):
        yield _REMEDY


def in_full(found: Sequence[Whereabouts]) -> Iterator[str]:
    for one in found:
        yield text.columns(_who([one], ""), _state([one]))
        for stack in one.threads:
            yield "  main thread" if stack.is_main else "  thread"
            yield from (f"    {frame.function}  {frame.file}:{frame.line}" for frame in stack.frames)


def _first_of(groups: Sequence[Sequence[str]]) -> Iterator[str]:
    yield from (f"  {line}" for group in groups[:_MOST_GROUPS] for line in group)
    if len(groups) > _MOST_GROUPS:
        yield f"  and {len(groups) - _MOST_GROUPS} more"


def _own(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Without those of pytest and the standard library."""
    return tuple(frame for frame in frames if not re.match(_PLUMBING, frame.file))


def _few(frames: Sequence[Frame]) -> list[str]:
    """The innermost ones. Deep inside a library, the project's own line says most, so that comes last."""
    shown = list(frames[:_MOST_FRAMES])
    of_project = [frame for frame in frames if not re.match(f"{_PLUMBING}|{_INSTALLED}|.*/bin/", frame.file)]
    shown += [frame for frame in of_project[:1] if frame not in shown]
    shortening = f"^({_INSTALLED}|{_STANDARD}|{re.escape(os.path.join(settings.working_directory(), ''))})"
    return [f"    {frame.function}  {re.sub(shortening, '', frame.file)}:{frame.line}" for frame in shown]


def _sort_of(one: Whereabouts) -> str:
    """Ranks differ only in a number, if at all."""
    return re.sub(r"\d+", "*", one.name)


def _who(group: Sequence[Whereabouts], host: str) -> str:
    """Such as "pids 11, 12  python train.py  ranks 0, 1  on gpu07"."""
    names, hosts = {one.name for one in group}, {one.host for one in group}
    return text.columns(
        listed("pid" if group[0].kind == ItemKind.PROCESS else "Slurm job", [one.id for one in dict.fromkeys(group)]),
        listed("", list(names) if len(names) == 1 else sorted(set(map(_sort_of, group)))),
        listed("rank", sorted({one.rank for one in group if one.rank}, key=lambda rank: (len(rank), rank))),
        "" if hosts <= {host, ""} else f"on {listed('', sorted(hosts))}",
    )


def _state(group: Sequence[Whereabouts]) -> str:
    one = group[0]
    if one.kind == ItemKind.JOB:
        nodes, reason = one.nodes and f" on {one.nodes}", one.waits_for and f": {one.waits_for}"
        return f"{one.state}{nodes} for {text.age(max(job.seconds for job in group))}{reason}"
    state = _STATES.get(one.state, f"in state {one.state}") + (one.waits_for and f" in {one.waits_for}")
    return text.columns(state, one.problem and f"no stack: {one.problem}")
