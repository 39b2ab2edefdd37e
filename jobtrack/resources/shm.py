"""Removes the shared memory segments that a run's dead processes leave in /dev/shm, and names its other files there."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from jobtrack.base import clock
from jobtrack.base.errors import cause
from jobtrack.ledger.run import Run
from jobtrack.linux import file_identity, open_files, procfs
from jobtrack.linux.mounts import is_within
from jobtrack.linux.open_files import SHM
from jobtrack.linux.procfs import Process
from jobtrack.reap import recorded_things
from jobtrack.reap.interface import Request, Scene
from jobtrack.results import Evidence, Item, ItemKind, Outcome
from jobtrack.rules.permission import SPARED_ON_REQUEST, Finding, Ground, Objection, Permit

_IPC_NAMES = (
    *("nccl-*", "cuda.shm.*", "torch_*"),
    *("psm_*", "sem.mp-*"),  # Python's multiprocessing, and through it Dask.
    *("vllm_*", "VLLM_*", "kvcached_*"),
    *("sgl_shm*", "multi_tokenizer_args_*"),  # SGLang.
    *("vader_segment.*", "sm_segment.*", "osc_sm.*", "osc_rdma.*", "open_mpi.*"),
    *("sem.loky-*", "joblib_memmapping_folder_*/*"),
)
# podman makes these at its first call, and needs them for as long as it has containers.
_OF_PODMAN = "libpod_*lock*"
UNUSED = "kept: it appeared during the run and is unused, but nothing ties it to the run"
Key = tuple[int, int]


class Segment(NamedTuple):
    path: str
    info: os.stat_result
    run: Run


def findings(run_of: Mapping[Key, Run], doomed: Collection[int], scene: Scene, request: Request) -> list[Finding]:
    """`run_of` says whose processes had each segment. `doomed` are the processes that a dry run would end."""
    segments = [Segment(path, info, run_of[_key(info)]) for path, info in all_files() if _key(info) in run_of]
    names = (*_IPC_NAMES, *request.options.shm_names)
    of_others = dict(recorded_things.paths_of_other_runs(scene, request))
    spared = {run: recorded_things.spared_ids(scene, run, ItemKind.PATH) for run in set(run_of.values())}
    claims = {run: of_others | dict.fromkeys(paths, SPARED_ON_REQUEST.detail) for run, paths in spared.items()}
    reasons = [_reason_to_leave(*segment, names, claims[segment.run]) for segment in segments]
    users = _users_of({_key(one.info) for one, reason in zip(segments, reasons, strict=True) if not reason}, doomed)
    found = []
    for segment, reason in zip(segments, reasons, strict=True):
        user = users.get(_key(segment.info))
        finding = Finding(_item(*segment, Outcome.REMAINS, ""), tries=1, may_vanish=True, handle=segment)
        why = reason or (user and f"pid {user} uses it")
        found.append(finding.but(Objection(Ground.KEPT, f"kept: {why}")) if why else finding)
    return found


def _item(path: str, info: os.stat_result, run: Run, outcome: Outcome, detail: str) -> Item:
    evidence = Evidence.NONE if outcome is Outcome.UNTRACKED else Evidence.OPEN_OR_MAPPED
    return Item(
        kind=ItemKind.SHM, id=path, outcome=outcome, evidence=evidence, run=run.id, detail=detail, memory=info.st_size
    )


def still_there(runs: Iterable[Run], looked_at: Collection[str]) -> list[Item]:
    """The segments that an earlier reap could not remove. Their users are dead, so nothing else leads to them."""
    segments = (item for run in runs for item in run.remaining if item.kind == ItemKind.SHM)
    return [item for item in segments if item.id not in looked_at and os.path.lexists(item.id)]


def unused_newcomers(runs: Iterable[Run], looked_at: Collection[str]) -> list[Item]:
    """The files that appeared during a run, and that nothing uses. Whoever made them had let go before the reap."""
    unfinished = [run for run in runs if run.root and not run.finished]
    files = all_files() if unfinished else ()
    others = ((path, info) for path, info in files if path not in looked_at and not _matches(path, _OF_PODMAN))
    newcomers = [(path, info, run) for path, info in others if (run := _run_at_birth(path, info, unfinished))]
    users = _users_of({_key(info) for _, info, _ in newcomers}, ())
    return [
        _item(path, info, run, Outcome.UNTRACKED, UNUSED) for path, info, run in newcomers if _key(info) not in users
    ]


def made_since(process: Process, segments: Collection[Key]) -> list[Key]:
    start = procfs.wall_time(process.start + 1)  # Its true start is somewhere in that tick.
    return [_key(info) for path, info in all_files() if _key(info) in segments and _birth(path, info) >= start]


def _began(run: Run) -> float:
    """In seconds since the epoch, as a file's time would show it."""
    return (run.opened.time if run.opened.visited else procfs.wall_time(run.began)) - clock.FILE_TIME_LAG


def _run_at_birth(path: str, info: os.stat_result, runs: Sequence[Run]) -> Run | None:
    # The last change is no earlier than the birth, and costs nothing to read.
    possible = [run for run in runs if run.uid == info.st_uid and _began(run) <= info.st_ctime]
    birth = _birth(path, info) if possible else 0
    return next((run for run in possible if was_going(run, birth)), None)


def was_going(run: Run, time: float, grain: float = 0) -> bool:
    """At this time in seconds since the epoch, which may have been rounded down by as much as `grain`."""
    has_ended = run.root_ended is not None and procfs.wall_time(run.root_ended) + clock.FILE_TIME_LAG < time
    return _began(run) <= time + grain and not has_ended


def _key(info: os.stat_result) -> Key:
    return info.st_dev, info.st_ino


def all_files() -> Iterator[tuple[str, os.stat_result]]:
    for folder, _, names in os.walk(SHM):
        for path in (os.path.join(folder, name) for name in sorted(names)):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((info := os.lstat(path)).st_mode):
                    yield path, info


def _reason_to_leave(path: str, info: os.stat_result, run: Run, names: Sequence[str], claims: Mapping[str, str]) -> str:
    for claimed, words in claims.items():
        if is_within(os.path.realpath(path), claimed):
            return words
    if not any(_matches(path, name) for name in names):
        return "not a known IPC name. JOBTRACK_SHM_NAMES adds one"
    if info.st_uid != run.uid:
        return "another user's"
    if _birth(path, info) < _began(run):
        return "made before the run"
    return "" if run.root or run.opened.visited else "it is not known when the run began"


def _matches(path: str, pattern: str) -> bool:
    """As in a shell, a star does not reach into a folder."""
    parts = os.path.relpath(path, SHM).split("/")
    patterns = pattern.removeprefix(f"{SHM}/").lstrip("/").split("/")
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def _birth(path: str, info: os.stat_result) -> float:
    """Before Linux 5.18 tmpfs has no birth time: then the oldest other."""
    with contextlib.suppress(OSError):
        if birth := file_identity.of_path(path).birth:
            return birth / 1e9
    return min(info.st_atime, info.st_mtime, info.st_ctime)


def _users_of(segments: Collection[Key], ignored: Collection[int]) -> dict[Key, int]:
    """One user of each. The newest processes are asked first, since they are the likeliest."""
    users: dict[Key, int] = {}
    for pid in reversed(procfs.pids()) if segments else ():
        if pid not in ignored and (process := procfs.process(pid)):
            used = open_files.of(process, with_segments=True).segments
            users |= dict.fromkeys(used.intersection(segments), pid)
        if len(users) == len(segments):
            break
    return users


def remove(permit: Permit) -> str:
    """Returns what stood in the way, if anything did."""
    path, info, run = permit.finding.handle
    try:
        if _key(os.lstat(path)) == _key(info):
            os.unlink(path)
    except OSError as error:
        return f"cannot be removed: {cause(error)}"
    with contextlib.suppress(OSError):  # joblib keeps its segments in a folder of their own.
        folder = os.path.dirname(path)
        info = os.lstat(folder)
        if folder != SHM and info.st_uid == run.uid and _birth(folder, info) >= _began(run):
            os.rmdir(folder)
    return ""
