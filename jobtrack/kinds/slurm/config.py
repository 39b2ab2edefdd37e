"""What can be known of the local Slurm without calling it."""

import contextlib
import functools
import os
import re

from jobtrack import ci
from jobtrack.base import settings
from jobtrack.ledger.records import Session
from jobtrack.linux import mounts, place, procfs, search_path

_USUAL_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_LARGEST_FILE = 1 << 22


def config_file() -> str | None:
    if named := os.environ.get("SLURM_CONF"):
        return named if os.path.isfile(named) else None
    candidates = list(_USUAL_FILES)
    if squeue := search_path.which("squeue"):  # A build from source keeps it under its prefix.
        prefix = os.path.dirname(os.path.dirname(os.path.realpath(squeue)))
        candidates += [f"{prefix}/etc/slurm.conf", f"{prefix}/etc/slurm/slurm.conf"]
    return next(filter(os.path.isfile, candidates), None)


def configured() -> bool:
    return bool(config_file() or os.environ.get("SLURM_CONF_SERVER"))


def local_cluster() -> str:
    """Empty when no configuration file names it."""
    return _cluster_in(path) if (path := config_file()) else ""


@functools.cache
def _cluster_in(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        if named := re.search(r"(?m)^[ \t]*clustername[ \t]*=[ \t]*([^\s#]+)", file.read(_LARGEST_FILE).lower()):
            return named[1].strip('"')
    return ""


def plain_id(job: str, cluster: str) -> str:
    """For jobs.txt. scancel refuses "12;lab", so older scripts get the bare number wherever that means the same."""
    return job if not cluster or cluster.lower() == local_cluster() else f"{job};{cluster}"


def named_clusters() -> str:
    return os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")


def submit_cluster() -> str:
    """Where a plain sbatch goes from this environment."""
    if named := named_clusters():
        return "" if "," in named or named == "all" else named
    return local_cluster()


def own_job() -> str:
    """The allocation that this process runs in."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if job.isascii() and job.isdigit() else ""


def new_session(sid: int, kind: str, since: float) -> Session:
    return Session(
        since,
        place.hostname(),
        sid,
        kind,
        submit_cluster(),
        directory=settings.working_directory() if place.is_in_a_namespace() else "",
        repeats=_session_ids_repeat(),
    )


def _session_ids_repeat() -> bool:
    """They do in containers, since the PIDs of each count from 1. Nothing that Slurm keeps tells two of those apart.

    One that boots an init system is a host of its own. So is a bare PID namespace, which lies over the host's /proc
    and shares its state directory, unless it was made for this CI job.
    """
    init = procfs.process(1)
    if not init or not place.is_in_a_namespace() or init.name in ("systemd", "init"):
        return False
    has_own_root = sum(mount.target == "/proc" for mount in mounts.seen_by(os.getpid())) == 1
    return has_own_root or ci.same_job(ci.job_of(procfs.environ(init)), ci.own_job())
