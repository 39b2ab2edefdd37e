"""Stands in for sbatch, srun or salloc.

The command runs under a keeper, in a session of its own. The keeper writes its session ID down before the command
starts, and the job ID as soon as sbatch prints it. The session ID finds the job when even the keeper is killed or
sbatch times out.
"""

import contextlib
import os
import time

from jobtrack.ledger import files
from jobtrack.linux import procfs, search_path
from jobtrack.record import keeper, stand_in_folder
from jobtrack.record.real_command import Command
from jobtrack.record.sbatch_output import SbatchOutput, clusters_in
from jobtrack.record.stand_in_ledger import Target, line, own_label
from jobtrack.record.wrapper_sessions import WrapperSessions
from jobtrack.slurm import config

_INITIAL_NAMESPACE = "pid:[4026531836]"


def record(command: Command, targets: list[Target]) -> None:
    """Returns only if the command is yet to be run."""
    name = command.argv[0]
    if not command.may_be_a_wrapper:
        command.search_path = _path_for_other_nodes(targets)
    is_step = name == "srun" and config.own_job()  # In an allocation that is already there.
    if is_step or not targets:
        return
    submission = Submission(command, targets)
    if name != "sbatch" and os.isatty(0) and "--no-shell" not in command.argv:  # It needs the terminal's session.
        submission.session(os.getsid(0), "shared")
        return
    os._exit(keeper.run(command, submission))


def _path_for_other_nodes(targets: list[Target]) -> str:
    """A job inherits PATH, and its node does not have this host's stand-ins."""
    copies = {}
    for target in targets:
        with contextlib.suppress(OSError):
            if os.pathsep not in target.files:
                copies[target.stand_ins] = stand_in_folder.copy_for_other_nodes(target.stand_ins)
    kept = (folder for folder in os.get_exec_path() if folder in copies or not search_path.holds_stand_ins(folder))
    return os.pathsep.join(copies.get(folder, folder) for folder in kept)


class Submission(keeper.Listener):
    def __init__(self, command: Command, targets: list[Target]) -> None:
        self.reads_output = self.names_its_job = command.argv[0] == "sbatch"
        self._command = command
        self._targets = targets
        self._output = SbatchOutput(command.argv)
        self._since = time.time()
        self._sessions: list[int] = []
        self._wrapper: WrapperSessions | None = None

    def begin(self) -> None:
        os.setsid()
        self.session(os.getpid(), "submit")
        if self.names_its_job and self._command.may_be_a_wrapper:
            self._wrapper = WrapperSessions()
            self.next_look = self._wrapper.next_look

    def heard(self, data: bytes) -> bytes:
        if not self.has_job and (jobs := self._output.jobs_in(data)):
            self._submitted(*jobs[0])
            self.has_job = True
            self._wrapper = self.next_look = None  # With the ID, no session is needed to find the job.
        return data

    def look_around(self) -> None:
        if self._wrapper:
            for sid in self._wrapper.new_ones():
                self.session(sid, "submit")
            self.next_look = self._wrapper.next_look

    def succeeded(self) -> None:
        if not self.has_job:
            self._write(self._ending(job=False))

    def session(self, sid: int, kind: str) -> None:
        """Each counts from the start of the call."""
        self._sessions.append(sid)
        try:
            directory = "" if os.readlink("/proc/self/ns/pid") == _INITIAL_NAMESPACE else os.getcwd()
        except OSError:
            directory = "/"
        fields = {"host": os.uname().nodename, "sid": sid, "kind": kind, "directory": directory, "label": own_label()}
        clusters = {config.submit_cluster(), *clusters_in(self._command.argv, config.named_clusters())}
        self._write("".join(line("session", self._since, fields | {"cluster": cluster}) for cluster in clusters))

    def _submitted(self, number: str, cluster: str) -> None:
        usual = config.submit_cluster()
        call = {"sid": os.getpid(), "since": self._since, "last_pid": procfs.last_pid(), "label": own_label()}
        job = line("job", time.time(), {"id": number, "cluster": cluster or usual, **call})
        self._write(job + self._ending(job=True), config.plain_id(number, cluster))

    def _ending(self, *, job: bool) -> str:
        fields = {"since": self._since, "job": job}
        return "".join(line("session_end", time.time(), {"sid": sid, **fields}) for sid in self._sessions)

    def _write(self, lines: str, plain: str = "") -> None:
        for target in self._targets:
            if not target.add(lines) and plain:
                target.note_loss()
        for path in {target.plain_files for target in self._targets if plain and target.plain_files}:
            with contextlib.suppress(OSError):
                files.append(os.path.join(path, files.JOBS_FILE), f"{plain}\n")
