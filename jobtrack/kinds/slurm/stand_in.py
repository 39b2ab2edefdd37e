"""Stands in for sbatch, srun or salloc.

The command runs under a keeper, in a session of its own. The keeper writes its session ID down before the command
starts, and the job ID as soon as sbatch prints it. The session ID finds the job when even the keeper is killed or
sbatch times out.
"""

import contextlib
import os
import re
import time

from jobtrack.kinds.slurm import config, ids
from jobtrack.ledger.records import SHARED_SESSION, SUBMIT_SESSION, Job, Record, SessionEnd
from jobtrack.linux import label, mark, procfs, search_path
from jobtrack.record import keeper
from jobtrack.record.stand_in import RealCommand, Target, add_for_all, copy_for_other_nodes

_LONGEST_LINE = 4096
_PARSABLE = r"(\d+)(?:;(\S*))?"
_FIRST_PAUSE = 0.5


def follow(command: RealCommand, targets: list[Target]) -> None:
    """Returns only if the command is yet to be run."""
    name = command.argv[0]
    if not command.may_be_a_wrapper:
        command.search_path = _path_for_other_nodes(targets)
    is_step = name == "srun" and config.own_job()  # In an allocation that is already there.
    if is_step or not targets:
        return
    submission = Submission(command, targets)
    if name != "sbatch" and os.isatty(0) and "--no-shell" not in command.argv:  # It needs the terminal's session.
        submission.session(os.getsid(0), SHARED_SESSION)
        return
    os._exit(keeper.run(command, submission))


def _path_for_other_nodes(targets: list[Target]) -> str:
    """A job inherits PATH, and its node does not have this host's stand-ins."""
    copies = {}
    for target in targets:
        with contextlib.suppress(OSError):
            if os.pathsep not in target.journal.file():
                copies[target.stand_ins] = copy_for_other_nodes(target.stand_ins)
    kept = (folder for folder in os.get_exec_path() if folder in copies or not search_path.holds_stand_ins(folder))
    return os.pathsep.join(copies.get(folder, folder) for folder in kept)


class Submission(keeper.Listener):
    def __init__(self, command: RealCommand, targets: list[Target]) -> None:
        self.reads_output = self.names_its_job = command.argv[0] == "sbatch"
        self._command = command
        self._targets = targets
        self._output = SbatchOutput(command.argv)
        self._since = time.time()
        self._sessions: list[int] = []
        self._pause = _FIRST_PAUSE

    def begin(self) -> None:
        os.setsid()
        self.session(os.getpid(), SUBMIT_SESSION)
        if self.names_its_job and self._command.may_be_a_wrapper:
            self.next_look = time.monotonic() + self._pause

    def heard(self, data: bytes) -> bytes:
        if not self.has_job and (jobs := self._output.jobs_in(data)):
            self._submitted(*jobs[0])
            self.has_job = True
            self.next_look = None  # With the ID, no session is needed to find the job.
        return data

    def look_around(self) -> None:
        """For sessions that a site's wrapper begins. Each look reads all of /proc, so the pauses double."""
        if self.next_look is not None and time.monotonic() >= self.next_look:
            self.next_look = time.monotonic() + self._pause
            self._pause *= 2
            for sid in _sessions_below().difference(self._sessions):
                self.session(sid, SUBMIT_SESSION)

    def ended(self, *, has_succeeded: bool) -> None:
        if has_succeeded and not self.has_job:
            self._add(*self._endings(job=False))

    def session(self, sid: int, kind: str) -> None:
        """Each counts from the start of the call."""
        self._sessions.append(sid)
        session = config.new_session(sid, kind, self._since)._replace(label=label.for_a_record()[0])
        clusters = {session.cluster, *clusters_in(self._command.argv, config.named_clusters())}
        self._add(*(session._replace(cluster=cluster) for cluster in clusters))

    def _submitted(self, number: str, cluster: str) -> None:
        job = Job(
            time.time(),
            number,
            cluster or config.submit_cluster(),
            label.for_a_record()[0],
            sid=os.getpid(),
            since=self._since,
            last_pid=procfs.last_pid(),
        )
        add_for_all(self._targets, job, *self._endings(job=True))
        # Nested runs may share one jobs.txt.
        by_folder = {journal.directories.plain_files(journal.run_id): journal for _, journal in self._targets}
        for journal in by_folder.values():
            journal.add_plain_jobs([config.plain_id(number, cluster)])

    def _endings(self, *, job: bool) -> list[SessionEnd]:
        return [SessionEnd(time.time(), sid, self._since, job) for sid in self._sessions]

    def _add(self, *added: Record) -> None:
        for _, journal in self._targets:
            journal.add(*added)


class SbatchOutput:
    def __init__(self, argv: list[str]) -> None:
        # A bare number counts only when it was asked for: wrappers print others.
        self._forms = [ids.SUBMITTED, _PARSABLE] if any(word.startswith("--pars") for word in argv) else [ids.SUBMITTED]
        self._unfinished = b""

    def jobs_in(self, data: bytes) -> list[tuple[str, str]]:
        """The number and the cluster of each, from the lines that this data completes."""
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        self._unfinished = unfinished[-_LONGEST_LINE:]
        texts = (line.decode("ascii", "replace").strip() for line in lines)
        matches = (re.fullmatch(form, text) for text in texts for form in self._forms)
        return [(match[1], match[2] or "") for match in matches if match]


def clusters_in(argv: list[str], by_default: str = "") -> list[str]:
    """Those named with -M, before the user's own script or program and its arguments begin."""
    named = by_default
    for index, word in enumerate(argv[1:]):
        previous = argv[index]
        if previous in ("-M", "--cluster", "--clusters"):
            named = word
        elif word.startswith(("-M", "--cluster=", "--clusters=")):
            named = word[2:] if word.startswith("-M") else word.partition("=")[2]
        elif not word.startswith("-") and (not previous.startswith("-") or "=" in previous):
            break
    return [cluster for cluster in named.split(",") if cluster]


def _sessions_below() -> set[int]:
    """The command must not fail for this."""
    try:
        below = procfs.descendants(os.getpid())
        return {process.session for process in below if not mark.is_left_alone(process.pid)}
    except OSError:
        return set()
