"""Reads pytest.pid and jobs.txt, which people and other trackers write too."""

import contextlib
import io
import re
from collections.abc import Iterator

from jobtrack.base.errors import WrongCall
from jobtrack.ledger import files
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId

_LARGEST_PID = 1 << 22


def lines(data: bytes) -> Iterator[str]:
    text = data.decode(files.text_encoding(data), errors="replace").removeprefix("\ufeff")
    return (line.rstrip("\n") for line in io.StringIO(text.removesuffix("\x1a"), newline=None))


def read_jobs(data: bytes) -> tuple[list[JobId], list[tuple[int, str]]]:
    """The IDs, each once, and the lines that were not understood, with their numbers."""
    found: dict[JobId, None] = {}
    refused = []
    for number, line in enumerate(lines(data), 1):
        try:
            found.update(dict.fromkeys(ids.parse_line(line)))
        except WrongCall as error:
            refused.append((number, str(error)))
    return list(found), refused


def read_spares(data: bytes, changed: float) -> Iterator[tuple[JobId, float]]:
    """Each with its time, which a comment may give. IDs start over, and an old line must not spare a new job."""
    for line in lines(data):
        comment = line.partition("#")[2].strip()
        time = min(int(comment), changed) if re.fullmatch(r"[0-9]{1,12}", comment) else changed
        with contextlib.suppress(WrongCall):
            yield from ((job, time) for job in ids.parse_line(line))


def read_pid(data: bytes) -> int | None:
    """None for a file with nothing in it."""
    words = {word for line in lines(data) for word in line.partition("#")[0].split()}
    if not words:
        return None
    match = re.fullmatch(r"""(["']?)([0-9]{1,9})\1""", words.pop())
    if words or not match or not 1 < int(match[2]) <= _LARGEST_PID:
        raise WrongCall("it does not hold one PID above 1")
    return int(match[2])
