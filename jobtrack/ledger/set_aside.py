"""Keeps one job's reap quick in a state directory that a whole fleet shares.

The journals of other jobs are read, but parsed only when they may have a claim on something that the reap has found.
A search of their bytes tells that. It may find too much, and never too little.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from jobtrack.base.ci import CiJob
from jobtrack.linux import mark

# With no more journals than this, all are parsed, and a report can list them.
FEW = 200
_LARGEST = 1 << 16
_USUAL_START = b'{"v":1,"type":"run",'
# These hold against every run.
_ALWAYS_NEEDED = (b'"spared"', b'"keeps"', b'"superseded"')


class Focus(NamedTuple):
    """What the runs that a reap may take have in their journals."""

    signs: tuple[bytes, ...]
    run_ids: tuple[str, ...] = ()
    # It may also take the runs of any job that has timed out by then.
    timed_out_by: float = 0

    @classmethod
    def on_host(cls, host: str, now: float) -> "Focus":
        """For a sweep."""
        return cls((_as_written("host", host),), timed_out_by=now)

    @classmethod
    def on(cls, job: CiJob | None, output: str | None, run_ids: Iterable[str] = ()) -> "Focus":
        return cls(
            tuple(_as_written(key, value) for key, value in (("job", job and job.job), ("output", output)) if value),
            tuple(run_ids),
        )


def _as_written(key: str, value: str) -> bytes:
    if not (value.isascii() and value.isprintable()) or '"' in value or "\\" in value:
        import json  # A reap that finds no journal has no other use for it.

        return f'"{key}":{json.dumps(value)}'.encode()
    return f'"{key}":"{value}"'.encode()


def read(names: Iterable[str], folder: int, focus: Focus) -> dict[str, bytes]:
    """By name, the journals that are plainly other jobs'. Whatever is odd in any way is left to the careful reader."""
    uid, signs, found = os.geteuid(), (*focus.signs, *_ALWAYS_NEEDED), {}
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    for name in names:
        try:
            fd = os.open(name, flags, dir_fd=folder)
            try:
                info = os.fstat(fd)
                is_usual = stat.S_ISREG(info.st_mode) and info.st_uid == uid and info.st_size < _LARGEST
                data = os.read(fd, info.st_size) if is_usual and info.st_nlink == 1 else b""
            finally:
                os.close(fd)
        except OSError:
            continue
        if _says_whose_it_is(data) and not any(map(data.__contains__, signs)) and not _has_timed_out(data, focus):
            found[name] = data
    return found


def _has_timed_out(data: bytes, focus: Focus) -> bool:
    found = re.search(rb'"times_out":(\d+)', data) if focus.timed_out_by else None
    return found is not None and float(found[1]) <= focus.timed_out_by


def _says_whose_it_is(data: bytes) -> bool:
    first_line = data[: data.find(b"\n") + 1]
    is_whole = first_line.startswith(_USUAL_START) and first_line.endswith(b"}\n")
    return is_whole and (b'"ci":{' in first_line or b'"root":{' in first_line)


def relatives(names: Iterable[str], journals: Iterable[tuple[str, bytes]], focus: Focus) -> list[str]:
    """Of these names, those that go with one of the journals: its other copies, its family, and what it has adopted."""
    run_ids = list(focus.run_ids)
    for run_id, data in journals:
        adopted = b"".join(re.findall(rb'"runs": ?\[[^\]]*', data))
        run_ids += [run_id, *map(bytes.decode, re.findall(rb"[0-9a-f]{15}", adopted))]
    families = {run_id[mark.FAMILY_DIGITS] for run_id in run_ids}
    return [name for name in names if name[mark.FAMILY_DIGITS] in families]


class Index:
    """Says which runs' journals may have something."""

    def __init__(self, journals: Mapping[str, bytes]) -> None:
        self._journals = journals

    @cached_property
    def names_of(self) -> dict[str, list[str]]:
        """By a run's ID."""
        found = defaultdict(list)
        for name in self._journals:
            found[name.partition(".")[0]].append(name)
        return found

    @cached_property
    def with_owns_records(self) -> set[str]:
        return {name.partition(".")[0] for name, data in self._journals.items() if b'"owns"' in data}

    def naming(self, numbers: Collection[int]) -> set[str]:
        """As a Slurm job, or as a session."""
        return {name.partition(".")[0] for number in numbers for name in self._by_number.get(b"%d" % number, ())}

    @cached_property
    def _by_number(self) -> dict[bytes, list[str]]:
        numbers_in = re.compile(rb'"(?:id|sid|slurm_job)": ?"?0*(\d+)').findall
        found = defaultdict(list)
        for name, data in self._journals.items():
            for number in numbers_in(data):
                found[number].append(name)
        return found
