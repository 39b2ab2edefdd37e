"""Chooses a backend, and calls it for one reap: a failed call is tried again, and then its cluster is given up."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from typing import TypeVar

from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.slurm import config, ids
from jobtrack.kinds.slurm.cli_backend import CommandClient, module_environ
from jobtrack.kinds.slurm.client import (
    QueuedJob,
    SlurmAbsent,
    SlurmError,
    SlurmNotCalled,
    SlurmUnreachable,
)
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.pyslurm_backend import PyslurmClient
from jobtrack.linux import search_path

T = TypeVar("T")
SlurmClient = CommandClient | PyslurmClient
_GLANCE_TIMEOUT = 5.0
_RETRY_PAUSE = 0.3


def connect(backend: str) -> SlurmClient:
    if backend != "pyslurm" and (all(map(search_path.which, ("squeue", "scancel"))) or module_environ()):
        return CommandClient()
    if backend != "cli" and find_spec("pyslurm"):
        return PyslurmClient()
    missing = {"cli": "squeue and scancel are not on PATH", "pyslurm": "pyslurm is not installed"}
    raise SlurmAbsent(missing.get(backend) or ", and ".join(missing.values()))


class SlurmConnection:
    def __init__(self, options: Options, deadline: Deadline, login: CommandClient | None = None) -> None:
        """With `login`, that host's Slurm is the local one."""
        self.login = login
        self.deadline = deadline
        self._options = options
        self._client: SlurmClient | None = login
        self._local_cluster: str | None = None
        self._given_up: dict[str, SlurmError] = {}

    def target(self, cluster: str) -> str:
        """Empty for the local cluster: naming even that one fails where there is no slurmdbd."""
        if cluster and self._local_cluster is None:
            try:
                configured = "" if self.login else config.local_cluster()
                self._local_cluster = configured or self._ask("", lambda slurm, by: slurm.cluster_name(by))
            except SlurmError as error:
                self._given_up[""] = error  # So that no job of another cluster is looked for on this one.
                return ""
        return "" if cluster.lower() == self._local_cluster else cluster

    def jobs_of(
        self, uids: Collection[int], cluster: str, *, glance: bool = False, ended: bool = False
    ) -> list[QueuedJob]:
        """A glance is for a run that is not known to have submitted anything: it is brief, and made once."""
        if glance and not config.configured() and not module_environ():  # squeue would ask DNS, and die.
            raise SlurmAbsent("no Slurm configuration was found")
        return self._ask(cluster, lambda slurm, by: slurm.jobs_of(uids, cluster, by, ended), glance=glance)

    def steps_of(self, uids: Collection[int], cluster: str) -> set[tuple[int, int]]:
        return self._ask(cluster, lambda slurm, by: slurm.steps_of(uids, cluster, by))

    def owners(self, numbers: Collection[int], cluster: str) -> dict[int, int]:
        return self._once(lambda slurm, by: slurm.owners(numbers, cluster, by), _GLANCE_TIMEOUT)

    def cancel(self, job_ids: Sequence[JobId], cluster: str) -> None:
        self._ask(cluster, lambda slurm, by: slurm.cancel(job_ids, cluster, by))

    def cancel_once(self, job_ids: Sequence[JobId], cluster: str) -> None:
        self._once(lambda slurm, by: slurm.cancel(job_ids, cluster, by))

    def _once(self, call: Callable[[SlurmClient, Deadline], T], timeout: float = math.inf) -> T:
        self._client = self._client or connect(self._options.slurm_backend)
        return call(self._client, self.deadline.within(timeout, at_least=0.5))

    def _ask(self, cluster: str, call: Callable[[SlurmClient, Deadline], T], *, glance: bool = False) -> T:
        if cluster and not ids.is_cluster(cluster):
            raise SlurmAbsent(f"{cluster[:60]!r} is not the name of one cluster")
        tries = 1 if glance else self._options.slurm_tries
        attempt = 0
        while cluster not in self._given_up:
            attempt += 1
            try:
                return self._once(call, _GLANCE_TIMEOUT if glance else math.inf)
            except SlurmNotCalled:
                raise
            except SlurmError as error:
                if attempt == tries or self.deadline.over or isinstance(error, SlurmAbsent | SlurmUnreachable):
                    self._given_up[cluster] = error
                else:
                    time.sleep(min(_RETRY_PAUSE * attempt, self.deadline.left))
        raise self._given_up[cluster]
