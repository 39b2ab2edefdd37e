"""Chooses a backend, and calls it for one reap: a failed call is tried again, and then its cluster is given up."""

import time
from collections.abc import Callable
from typing import TypeVar

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.slurm import config, ids
from jobtrack.slurm.client import Client, SlurmAbsent, SlurmError, SlurmNotCalled

T = TypeVar("T")
_GLANCE_SECONDS = 5.0
_RETRY_PAUSE = 0.3


def connect(backend: str) -> Client:
    if backend != "pyslurm" and config.which("squeue") and config.which("scancel"):
        from jobtrack.slurm.cli_backend import CommandClient

        return CommandClient()
    from importlib.util import find_spec

    if backend != "cli" and find_spec("pyslurm"):
        from jobtrack.slurm.pyslurm_backend import PyslurmClient

        return PyslurmClient()
    missing = {"cli": "squeue and scancel are not on PATH", "pyslurm": "pyslurm is not installed"}
    raise SlurmAbsent(missing.get(backend) or ", and ".join(missing.values()))


class Connection:
    def __init__(self, options: Options, deadline: Deadline) -> None:
        self._options = options
        self._deadline = deadline
        self._client: Client | None = None
        self._local: str | None = None
        self._given_up: dict[str, SlurmError] = {}

    def target(self, cluster: str) -> str:
        """Empty for the local cluster: naming even that one fails where there is no slurmdbd."""
        if cluster and self._local is None:
            try:
                self._local = config.local_cluster() or self.ask("", lambda slurm, by: slurm.cluster_name(by))
            except SlurmError:
                return ""  # Whatever is asked next fails with the same error.
        return "" if cluster.lower() == self._local else cluster

    def once(self, call: Callable[[Client, Deadline], T], seconds: float = float("inf")) -> T:
        self._client = self._client or connect(self._options.slurm_backend)
        return call(self._client, self._deadline.within(seconds, at_least=0.5))

    def ask(self, cluster: str, call: Callable[[Client, Deadline], T], *, glance: bool = False) -> T:
        """A glance is for a run that is not known to have submitted anything: it is brief, and made once."""
        if cluster and not ids.is_cluster(cluster):
            raise SlurmAbsent(f"{cluster[:60]!r} is not the name of one cluster")
        for attempt in range(1, self._options.slurm_tries + 1):
            if cluster in self._given_up:
                break
            try:
                return self.once(call, _GLANCE_SECONDS) if glance else self.once(call)
            except SlurmNotCalled:
                raise
            except SlurmError as error:
                if (
                    glance
                    or isinstance(error, SlurmAbsent)
                    or attempt == self._options.slurm_tries
                    or self._deadline.over
                ):
                    self._given_up[cluster] = error
                else:
                    time.sleep(min(_RETRY_PAUSE * attempt, self._deadline.left))
        raise self._given_up[cluster]
