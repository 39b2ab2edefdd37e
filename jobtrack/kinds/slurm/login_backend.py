"""Slurm through squeue and scancel on a login host, over one ssh connection.

The user there may have another ID, and the clock another time. Both are turned into this host's, so that the proof of
ownership is the same as for a local Slurm.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from jobtrack.base import clock
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Finished
from jobtrack.kinds.slurm.cli_backend import NO_CONFIGURATION, CommandClient, preparing_script
from jobtrack.kinds.slurm.client import QueuedJob, SlurmError, SlurmUnreachable
from jobtrack.kinds.ssh.connections import ConnectionLost, Shell, Unreachable
from jobtrack.kinds.ssh.record import FAR_PATH, Route

# A smaller difference may come from the time that the answer took.
_SMALLEST_CLOCK_OFFSET = 1.0
_ANOTHER_USER = -1
_LONGEST_LOGIN, _WAY_BACK = 120.0, 5.0
_WAITS_FOR_ITS_JOB = r"(?:\S*/)?(?:srun|salloc|sbatch.* (?:--wait|-W))(?: |$)"


class NoSlurmThere(SlurmUnreachable):
    """The host has let the reap in."""


class LoginClient(CommandClient):
    """It lists the jobs of the user who logs in there, whichever users it is asked for."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        # The IDs of the run's sessions there, each with the host's own name.
        self.sessions: Mapping[int, str] = {}
        # Each the ID of one of them, and a job ID that it has printed.
        self.printed: Collection[tuple[int, str]] = ()
        self.route = route
        self._shell = Shell(route)
        # The user's ID there, and how far the clock there is ahead.
        self._uid = _ANOTHER_USER
        self._clock_offset = 0.0
        # One refused login is enough: a site may lock an account out after a few.
        self.refusal: SlurmUnreachable | None = None
        self._addresses: dict[str, set[bytes]] = {}

    def jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline, ended: bool = False) -> list[QueuedJob]:
        return [self._as_here(job, deadline) for job in super().jobs_of(uids, cluster, deadline, ended)]

    def owners(self, numbers: Collection[int], cluster: str, deadline: Deadline) -> dict[int, int]:
        owners = super().owners(numbers, cluster, deadline)
        return {number: self._user_here(uid) for number, uid in owners.items()}

    def still_submitting(self, began: Mapping[int, float], deadline: Deadline) -> set[int]:
        """A remote command outlives its client. `began` has the IDs of sessions there, and when each call began."""
        argv = ["ps", "-ww", "-o", "sid=", "-o", "etimes=", "-o", "args=", "-s", ",".join(map(str, began))]
        listed = re.findall(r"^ *(\d+) +(\d+) (.*)", os.fsdecode(self._run(argv, deadline).output), re.MULTILINE)
        starts = ((int(sid), clock.now() - int(age)) for sid, age, _ in listed)
        # With only later processes, the ID has been reused.
        alive = {sid for sid, start in starts if start <= began.get(sid, 0) + _LONGEST_LOGIN}
        waiting = {int(sid) for sid, _, args in listed if re.match(_WAITS_FOR_ITS_JOB, args)}
        return alive - waiting

    def close(self) -> None:
        """A later call connects again."""
        self._shell.close()

    def _of(self, uids: Collection[int]) -> str:
        return "--me"

    def _user_here(self, uid: int) -> int:
        return os.geteuid() if uid == self._uid else _ANOTHER_USER

    def _as_here(self, job: QueuedJob, deadline: Deadline) -> QueuedJob:
        offset = self._clock_offset
        return job._replace(
            uid=self._user_here(job.uid),
            submitted=job.submitted - offset,
            started=job.started and job.started - offset,
            ended=job.ended and job.ended - offset,
            submit_host=self._submit_host_of(job, deadline),
        )

    def _submit_host_of(self, job: QueuedJob, deadline: Deadline) -> str:
        """The controller names a host after its address. Such a name may mean something only inside the cluster."""
        host = self.sessions.get(job.session, job.submit_host)
        if host == job.submit_host or (job.session, str(job.whole)) in self.printed:
            return host
        is_same = self._addresses_of(host, deadline) & self._addresses_of(job.submit_host, deadline)
        return host if is_same else job.submit_host

    def _addresses_of(self, host: str, deadline: Deadline) -> set[bytes]:
        if host not in self._addresses:
            listing = self._run(["getent", "ahosts", "--", host], deadline).output
            self._addresses[host] = {line.partition(b" ")[0] for line in listing.splitlines()}
        return self._addresses[host]

    def _run(self, argv: Sequence[str], deadline: Deadline, stdin: bytes = b"") -> Finished:
        if self.refusal:
            raise self.refusal
        host = self.route.host
        if argv[0] == "srun":  # A node that hangs must not cost the connection, which the cancel still needs.
            argv, deadline = (
                ["timeout", "-k1", f"{deadline.left + 0.1:.1f}", *argv],
                Deadline(deadline.left + _WAY_BACK),
            )
        try:
            if not self._shell.is_open:
                self._connect(deadline)
            reply = self._shell.run(argv, deadline, stdin.decode())
        except ConnectionLost as error:
            raise SlurmError(f"the connection to {host} was lost: {error}") from None
        except Unreachable as error:
            self._refuse(f"{host} cannot be reached: {error}")
        if reply.code and NO_CONFIGURATION in reply.errors:  # The run's own command may have had one.
            self._refuse(f"on {host}: {reply.complaint(argv[0])}", NoSlurmThere)
        return reply

    def _refuse(self, reason: str, failure: type[SlurmUnreachable] = SlurmUnreachable) -> NoReturn:
        self.close()
        self.refusal = failure(reason)
        raise self.refusal

    def _connect(self, deadline: Deadline) -> None:
        host = self.route.host
        if not self._shell.open("squeue", deadline, module="slurm"):
            self._refuse(f"squeue is not on PATH on {host}: name its folder in {FAR_PATH}", NoSlurmThere)
        # With SLURM_CONF naming a missing file, every client waits a minute for it.
        if missing := self._shell.run_script('[ -f "${SLURM_CONF-}" ] || printf %s "${SLURM_CONF-}"', deadline).output:
            self._refuse(f"on {host}, SLURM_CONF names {os.fsdecode(missing)}, which does not exist", NoSlurmThere)
        asked = clock.now()
        reply = self._shell.run_script(f"{preparing_script()}; id -u; date +%s.%N", deadline)
        try:
            uid, time_there = reply.output.split()
            offset = float(time_there.removesuffix(b"%N")) - (asked + clock.now()) / 2
            self._uid = int(uid)
            self._clock_offset = offset if abs(offset) >= _SMALLEST_CLOCK_OFFSET else 0
        except ValueError:
            self._refuse(f"`id` and `date` printed something unexpected on {host}")
