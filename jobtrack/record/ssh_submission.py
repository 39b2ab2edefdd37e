"""Captures `ssh HOST sbatch`, as stand_ins/slurm.py does a local sbatch.

The remote command begins by announcing its session, in a line that is taken out of the output again.
"""

import os
import time

from jobtrack.record import keeper
from jobtrack.record.real_command import Command
from jobtrack.record.sbatch_output import SbatchOutput, clusters_in
from jobtrack.record.stand_in_ledger import Target, add_or_note_loss, owns_line
from jobtrack.ssh import prefixes
from jobtrack.ssh.remote_command import RemoteCommand
from jobtrack.ssh.route import Route

# A task's output may be a column of numbers without end.
_MOST_PRINTED = 10_000


def run(command: Command, command_begins: int, remote: RemoteCommand, route: Route, targets: list[Target]) -> int:
    """`command_begins` is the index of the remote command's first word."""
    token = f"jobtrack-{os.urandom(8).hex()}"
    command.argv_without_keeper = list(command.argv)
    command.argv.insert(command_begins, prefixes.announcing(token))
    return keeper.run(command, Submission(token.encode(), remote, route.id, targets))


class Submission(keeper.Listener):
    may_detach = True

    def __init__(self, token: bytes, remote: RemoteCommand, route_id: str, targets: list[Target]) -> None:
        self.names_its_job = any(os.path.basename(words[0]) == "sbatch" for words in remote.submissions)
        self._token = token
        self._submissions = remote.submissions
        self._only_sbatch_prints = remote.only_sbatch_prints
        self._printed: set[str] = set()
        self._route_id = route_id
        self._targets = targets
        self._output = SbatchOutput([word for words in remote.submissions for word in words])
        self._since = time.time()
        # What may be the start of the announcement.
        self._held = b""
        self._is_announced = False
        self._session: dict[str, object] = {}
        self._sid = 0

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
        if self.names_its_job and self._sid and (jobs := self._output.jobs_in(data)):
            self._heard_of(jobs)
        return of_start_up + data

    def _heard_of(self, jobs: list[tuple[str, str]]) -> None:
        if self._only_sbatch_prints:
            ids = (f"{number};{cluster}" if cluster else number for number, cluster in jobs)
            call: dict[str, object] = {"sid": self._sid, "since": self._since}
            self._write("".join(owns_line("job", f"{job}@{self._route_id}", call) for job in ids))
        else:
            self._note_as_printed([number for number, _ in jobs])
        self.has_job = True

    def _note_as_printed(self, numbers: list[str]) -> None:
        """They may be anyone's, so the reap takes only those whose job came from this session."""
        room = _MOST_PRINTED - len(self._printed)
        if new := [number for number in numbers if number not in self._printed][:room]:
            self._printed.update(new)
            self._write(owns_line("login", self._route_id, self._session | {"printed": new}))

    def succeeded(self) -> None:
        """The session stays to be searched: a pipe or a variable there may have taken some of the IDs."""
        if self._sid:
            self._write(owns_line("login", self._route_id, self._session | {"is_over": True}))

    def _around_announcement(self, data: bytes) -> tuple[bytes, bytes]:
        """What came before it and after it."""
        text, self._held = self._held + data, b""
        before, token, rest = text.partition(self._token)
        if not data:
            return before, b""
        if not token:
            lengths = range(len(self._token))
            kept = max(length for length in lengths if text.endswith(self._token[:length]))
            before, self._held = text[: len(text) - kept], text[len(text) - kept :]
            return before, b""
        announcement, newline, after = rest.partition(b"\n")
        if newline:
            self._announced(os.fsdecode(announcement).split())
        else:
            self._held = token + rest
        return before, after

    def _announced(self, words: list[str]) -> None:
        self._is_announced = self.may_stop_reading = True
        if len(words) == 2 and words[0].isdecimal():
            self._sid = int(words[0])
            clusters = sorted({"", *(cluster for argv in self._submissions for cluster in clusters_in(argv))})
            self._session = {"sid": self._sid, "host": words[1], "since": self._since, "clusters": clusters}
            self._write(owns_line("login", self._route_id, self._session))

    def _write(self, record: str) -> None:
        add_or_note_loss(self._targets, record)
