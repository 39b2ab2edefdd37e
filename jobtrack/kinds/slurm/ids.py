"""Job IDs as Slurm prints them and as people type them."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobtrack.base.errors import WrongCall
from jobtrack.base.text import QUOTES

# Slurm's tools wrap at 2**32, and the top values are markers. Federated IDs use all the bits below.
_LARGEST = 0xFFFFFFF0
LONGEST_LINE = 1 << 20
# To Slurm, the cluster "all" means every cluster.
_CLUSTER = r"(?!(?i:all)$)[A-Za-z0-9][\w.-]{0,63}"
_ID = rf"(\d{{1,12}})(?:_(\d{{1,12}})|_\[([\d,:%-]+)\]|\+(\d{{1,6}}))?(?:\.(\d{{1,12}}))?(?:;({_CLUSTER}))?"
SUBMITTED = rf"(?i)Submitted\s+batch\s+job\s+(\d+)(?:\s+on\s+cluster\s+({_CLUSTER}))?"
# Only lines about an allocation that the command has asked for. Others may name one that it merely runs in.
_ALLOCATED = (
    r"(?:srun|salloc): +(?:job (\d+) (?:queued and waiting for resources|has been allocated resources)"
    r"|(?:Pending|Granted) job allocation (\d+))"
)

Tasks = tuple[range, ...]


class JobId(NamedTuple):
    number: int
    tasks: Tasks = ()
    component: int | None = None
    step: int | None = None
    cluster: str = ""

    def __str__(self) -> str:
        text = str(self.number)
        if self.tasks:
            ranges = ",".join(map(_range_text, self.tasks))
            text += f"_{ranges}" if ranges.isdigit() else f"_[{ranges}]"
        if self.component is not None:
            text += f"+{self.component}"
        if self.step is not None:
            text += f".{self.step}"
        return f"{text};{self.cluster}" if self.cluster else text

    @property
    def local(self) -> "JobId":
        return self._replace(cluster="")


def parse(text: str) -> JobId:
    if not (match := re.fullmatch(_ID, text, re.ASCII)):
        raise WrongCall(f"{text[:60]!r} is not a job ID such as 12, 12_4, 12_[1-3], 12+1, 12.0 or 12;cluster")
    number, task, ranges, component, step, cluster = match.groups()
    if not 0 < int(number) < _LARGEST or int(step or 0) >= _LARGEST:
        raise WrongCall(f"{text[:60]!r} is outside the range of job IDs")
    if ranges and step:
        raise WrongCall(f"{text[:60]!r} names a step of several tasks: name one task")
    tasks = parse_tasks(task or ranges) if task or ranges else ()
    return JobId(int(number), tasks, int(component) if component else None, int(step) if step else None, cluster or "")


def from_record(text: str, cluster: str = "") -> JobId | None:
    """None for what no release would have written."""
    try:
        job = parse(text)
    except WrongCall:
        return None
    if not cluster:
        return job
    return job._replace(cluster=cluster) if is_cluster(cluster) else None


def number_in(text: str) -> int:
    """Of a recorded ID. It is 0, which no job has, if the text is no ID."""
    job = from_record(text)
    return job.number if job else 0


def is_cluster(name: str) -> bool:
    return bool(re.fullmatch(_CLUSTER, name, re.ASCII))


def parse_tasks(text: str) -> Tasks:
    """Tasks such as 1-9:2,12%4 as ranges, never as their members."""
    tasks = []
    for part in re.sub(r"%\d+$", "", text).split(","):
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?", part)
        if match:
            first, last, stride = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if not (match and first <= last < _LARGEST and stride):
            raise WrongCall(f"{part[:60]!r} is not a range of array tasks")
        tasks.append(range(first, last + 1, stride))
    return tuple(tasks)


def parse_line(line: str) -> list[JobId]:
    """All the IDs of a line, or WrongCall: no number is picked out of a line that is not understood as a whole."""
    if len(line) > LONGEST_LINE:
        raise WrongCall("the line is longer than 1 MiB")
    text = re.sub("[\ufeff\u200b]", "", line).partition("#")[0].strip()
    if submitted := re.fullmatch(SUBMITTED, _unquoted(text)):
        return [parse(";".join(filter(None, submitted.groups())))]
    if allocated := re.fullmatch(_ALLOCATED, text):
        return [parse(allocated[1] or allocated[2])]
    if re.search(r"(?<![\d_\[,:-])\d{1,3}(?:,\d{3})+(?![\d\],:%-])", text):
        raise WrongCall(f"{text[:60]!r} may be one ID with a thousands separator or several: use spaces between IDs")
    # A word has commas only in brackets. No ID has nine parts, and without a bound a long line would take much memory.
    words = (match[0] for match in re.finditer(r"(?:[^\s,\[]+|\[[^\]\[]*\]|\[){1,9}", _unquoted(text)))
    return [parse(word) for word in map(_unquoted, words) if word]


class Output:
    """Finds the jobs in what sbatch, srun or salloc prints, a line at a time."""

    def __init__(self, *, has_tasks_output: bool = False) -> None:
        self._has_tasks_output = has_tasks_output
        self.found: set[JobId] = set()
        # The IDs before the first "Submitted batch job", which a login shell may have printed. None until that line.
        self.numbers_before_sbatch: list[JobId] | None = None

    def new_jobs_in(self, line: str) -> list[JobId]:
        """Raises WrongCall as `parse_line` does. After a line of srun's or salloc's, a bare number is a task's."""
        text = line.strip()
        self._has_tasks_output |= text.startswith(("srun: ", "salloc: "))
        if self._has_tasks_output and not (re.fullmatch(_ALLOCATED, text) or re.fullmatch(SUBMITTED, text)):
            raise WrongCall(f"{text[:60]!r} is not a line in which sbatch, srun or salloc names its job")
        jobs = parse_line(line)
        if self.numbers_before_sbatch is None and re.fullmatch(SUBMITTED, text):
            self.numbers_before_sbatch = [] if self._has_tasks_output else sorted(self.found - set(jobs), key=str)
        new = [job for job in jobs if job not in self.found]
        self.found.update(new)
        return new


def parse_given(text: str) -> list[JobId]:
    """As `parse_line`, where something has to be named."""
    return parse_line(text) or [parse(text)]


def is_output(text: str) -> bool:
    """What somebody has typed is one line of IDs, with no other word."""
    return bool(re.search(r"\n|(?<!\S)[A-Za-z]", text))


def _unquoted(text: str) -> str:
    wholly = len(text) > 1 and text[0] in QUOTES and text[-1] in QUOTES
    return text[1:-1].strip() if wholly and not any(quote in text[1:-1] for quote in QUOTES) else text


def _range_text(tasks: range) -> str:
    if len(tasks) == 1:
        return str(tasks[0])
    return f"{tasks[0]}-{tasks[-1]}" + (f":{tasks.step}" if tasks.step > 1 else "")


def common(some: Tasks, others: Tasks) -> Tasks:
    return tuple(both for one in some for other in others if (both := _common_range(one, other)))


def _common_range(one: range, other: range) -> range:
    """An array can have millions of tasks, so only the first that both have is searched for."""
    low, high = max(one.start, other.start), min(one.stop, other.stop)
    stride = math.lcm(one.step, other.step)
    shared = (task for task in range(low, min(high, low + stride)) if task in one and task in other)
    return range(next(shared, high), high, stride)


def without(tasks: Tasks, others: Tasks) -> Tasks:
    for other in others:
        tasks = tuple(piece for one in tasks for piece in _range_without(one, other) if piece)
    return tasks


def _range_without(one: range, other: range) -> Iterator[range]:
    if not (both := _common_range(one, other)):
        yield one
        return
    yield range(one.start, both[0], one.step)
    if len(both) > 1:
        yield from (range(start, both[-1], both.step) for start in range(both[0] + one.step, both[1], one.step))
    yield range(both[-1] + one.step, one.stop, one.step)
