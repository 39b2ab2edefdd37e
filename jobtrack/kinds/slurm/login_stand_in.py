"""Captures `ssh HOST sbatch`, as stand_in.py does a local sbatch.

The remote command begins by announcing its session, in a line that is taken out of the output again.
"""

import os
import time

from jobtrack.kinds.slurm.record import JobCall, LoginSession
from jobtrack.kinds.slurm.stand_in import SbatchOutput, clusters_in
from jobtrack.kinds.ssh.remote_command import RemoteCommand, announcing_prefix
from jobtrack.kinds.ssh.route import Route
from jobtrack.record import keeper
from jobtrack.record.stand_in import RealCommand, Target, add_for_all, owns
from jobtrack.results import ItemKind
from jobtrack.table import LOGIN

# A task's output may be a column of numbers without end.
_MOST_PRINTED = 10_000


def capture_submission(
    command: RealCommand, command_begins: int, remote: RemoteCommand, route: Route, targets: list[Target]
) -> int:
    """`command_begins` is the index of the remote command's first word."""
    token = f"jobtrack-{os.urandom(8).hex()}"
    command.argv_without_keeper = list(command.argv)
    command.argv.insert(command_begins, announcing_prefix(token))
    return keeper.run(command, LoginSubmission(token.encode(), remote, route.id, targets))


class LoginSubmission(keeper.Listener):
    may_detach = True

    def __init__(self, token: bytes, remote: RemoteCommand, route_id: str, targets: list[Target]) -> None:
        self.names_its_job = any(os.path.basename(words[0]) == "sbatch" for words in remote.submissions)
        self._token = token
        self._remote = remote
        self._printed: set[str] = set()
        self._route_id = route_id
        self._targets = targets
        self._output = SbatchOutput([word for words in remote.submissions for word in words])
        # What may be the start of the announcement.
        self._unfinished = b""
        self._is_announced = False
        self._session = LoginSession(sid=0, host="", since=time.time())

    def begin(self) -> None:
        """ssh may have to ask for a password, so it stays with its terminal if it has one."""
        try:
            os.close(os.open("/dev/tty", os.O_RDONLY))
        except OSError:
            os.setsid()

    def heard(self, data: bytes) -> bytes:
        of_start_up = b""
        if not self._is_announced:
            of_start_up, data = self._around_announcement(data)
        if self.names_its_job and self._session.sid and (jobs := self._output.jobs_in(data)):
            self._heard_of(jobs)
        return of_start_up + data

    def _heard_of(self, jobs: list[tuple[str, str]]) -> None:
        if self._remote.only_sbatch_prints:
            ids = (f"{number};{cluster}" if cluster else number for number, cluster in jobs)
            call = JobCall(self._session.sid, self._session.since)
            add_for_all(self._targets, *(owns(ItemKind.JOB, f"{job}@{self._route_id}", call) for job in ids))
        else:
            self._note_as_printed([number for number, _ in jobs])
        self.has_job = True

    def _note_as_printed(self, numbers: list[str]) -> None:
        """They may be anyone's, so the reap takes only those whose job came from this session."""
        room = _MOST_PRINTED - len(self._printed)
        if new := [number for number in numbers if number not in self._printed][:room]:
            self._printed.update(new)
            add_for_all(self._targets, owns(LOGIN, self._route_id, self._session._replace(printed=tuple(new))))

    def succeeded(self) -> None:
        """The session stays to be searched: a pipe or a variable there may have taken some of the IDs."""
        if self._session.sid:
            add_for_all(self._targets, owns(LOGIN, self._route_id, self._session._replace(is_over=True)))

    def _around_announcement(self, data: bytes) -> tuple[bytes, bytes]:
        """What came before it and after it."""
        text, self._unfinished = self._unfinished + data, b""
        before, token, rest = text.partition(self._token)
        if not data:
            return before, b""
        if not token:
            beginnings = (self._token[:length] for length in range(len(self._token)))
            self._unfinished = max(filter(text.endswith, beginnings), key=len)
            return text.removesuffix(self._unfinished), b""
        announcement, newline, after = rest.partition(b"\n")
        if newline:
            self._announced(os.fsdecode(announcement).split())
        else:
            self._unfinished = token + rest
        return before, after

    def _announced(self, words: list[str]) -> None:
        self._is_announced = self.may_stop_reading = True
        if len(words) == 2 and words[0].isdecimal():
            clusters = sorted({"", *(cluster for argv in self._remote.submissions for cluster in clusters_in(argv))})
            self._session = self._session._replace(sid=int(words[0]), host=words[1], clusters=tuple(clusters))
            add_for_all(self._targets, owns(LOGIN, self._route_id, self._session))
