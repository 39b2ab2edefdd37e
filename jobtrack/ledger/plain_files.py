"""Reads pytest.pid and jobs.txt, which people and other trackers write too."""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobtrack.base.errors import WrongCall
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.ledger import files
from jobtrack.ledger.records import LINES_NAMED_OF_OTHER_TEXT, MOST_BAD_LINES

_LARGEST_PID = 1 << 22
_MOST_LINES_OF_A_PID_FILE = 1000
_MOST_LINES_OR_JOBS = 100_000


class JobList(NamedTuple):
    # Each once, with the comment on its last line.
    jobs: dict[JobId, str]
    # What is wrong, with the number of the line. Number 0 comes last, and says why the rest was not read.
    refused: list[tuple[int, str]]

    @property
    def is_whole(self) -> bool:
        return all(number for number, _ in self.refused)


def _lines(data: bytes) -> Iterator[str]:
    """One that is too long for a list of IDs is cut just above that length."""
    for line in io.TextIOWrapper(io.BytesIO(data), files.text_encoding(data), errors="replace"):
        # A byte order mark, and DOS's end of file.
        yield line[: ids.LONGEST_LINE + 1].rstrip("\n").removeprefix("\ufeff").removesuffix("\x1a")


def read_jobs(data: bytes) -> JobList:
    found = JobList({}, [])
    before_first_bad_line: dict[JobId, str] = {}
    for number, line in enumerate(_lines(data), 1):
        try:
            found.jobs.update(dict.fromkeys(ids.parse_line(line), line.partition("#")[2].strip()[:20]))
        except WrongCall as error:
            if not found.refused:
                before_first_bad_line = dict(found.jobs)
            found.refused.append((number, f"is not understood: {error}"))
        if len(found.refused) > MOST_BAD_LINES:  # A number in such a file is not meant as a job.
            reason = f"holds other text than job IDs, and is not used from line {found.refused[0][0]} on"
            return JobList(before_first_bad_line, [*found.refused[:LINES_NAMED_OF_OTHER_TEXT], (0, reason)])
        if max(number, len(found.jobs)) > _MOST_LINES_OR_JOBS:
            return JobList({}, [(0, f"is not used: it has more than {_MOST_LINES_OR_JOBS:,} lines or job IDs")])
    return found


def time_of_spare(comment: str, changed: float) -> float:
    """IDs start over, and an old line of spared.txt must not spare a new job."""
    return min(int(comment), changed) if re.fullmatch(r"[0-9]{1,12}", comment) else changed


def read_pid(data: bytes) -> int | None:
    """None for a file with nothing in it."""
    words: set[str] = set()
    for number, line in enumerate(_lines(data), 1):
        words.update(line.partition("#")[0].split())
        if len(words) > 1:
            break
        if number > _MOST_LINES_OF_A_PID_FILE:
            raise WrongCall(f"it has more than {_MOST_LINES_OF_A_PID_FILE:,} lines")
    if not words:
        return None
    match = re.fullmatch(r"""(["']?)([0-9]{1,9})\1""", words.pop())
    if words or not match or not 1 < int(match[2]) <= _LARGEST_PID:
        raise WrongCall("it does not hold one PID above 1")
    return int(match[2])
