"""Slurm through squeue and scancel."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator, Sequence

from jobtrack.base import helper_process
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.slurm import config, ids
from jobtrack.slurm.client import QueuedJob, SlurmAbsent, SlurmError, SlurmNotCalled, require_config_file
from jobtrack.slurm.ids import JobId

_FIELDS = (
    *("JobID", "UserID", "State", "SubmitTime", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset"),
    *("RestartCnt", "AllocSID", "AllocNodes", "NodeList", "Dependency", "Name", "WorkDir"),
)
# The users' own variables turn scancel into a no-op or a prompt, hide rows from squeue and reshape an srun.
_STEERING = ("SCANCEL_", "SQUEUE_", "SCONTROL_", "SRUN_", "SLURM_", "JOBTRACK_RUN", "JOBTRACK_LABEL")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_SINGLE_REQUEST_FROM = (24, 5)
_FIRST_FEDERATED_ID = 1 << 26
_IDS_PER_CALL = 10_000


def run(argv: Sequence[str], deadline: Deadline, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    require_config_file()
    environ = {name: value for name, value in os.environ.items() if name in _NEEDED or not name.startswith(_STEERING)}
    environ |= {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "PATH": config.path_without_stand_ins()}
    pipe = subprocess.PIPE
    try:
        child = helper_process.start_command(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=environ)
    except BlockingIOError as error:
        raise SlurmNotCalled(f"cannot run {argv[0]}: {cause(error)}") from None
    except OSError as error:
        raise SlurmAbsent(f"cannot run {argv[0]}: {cause(error)}") from None
    try:
        output, errors = child.communicate(stdin, timeout=min(deadline.left, 86400))
    except subprocess.TimeoutExpired:
        child.kill()  # And no wait: it may be in state D.
        raise SlurmError(f"{argv[0]} did not answer in time") from None
    return subprocess.CompletedProcess(argv, child.returncode, output, errors)


def complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    lines = os.fsdecode(done.stderr).strip().splitlines()
    return lines[-1][:300] if lines else f"{done.args[0]} exited with {done.returncode}"


def _output(argv: Sequence[str], deadline: Deadline) -> str:
    done = run(argv, deadline)
    # Both exit 0 all the same: scancel with --ctld, and squeue when it cannot look a user up and so lists nothing.
    if done.returncode or (b"error" if argv[0] == "scancel" else b"Invalid user") in done.stderr:
        raise (SlurmAbsent if b"configuration source" in done.stderr else SlurmError)(complaint(done))
    return os.fsdecode(done.stdout)


class CommandClient:
    def __init__(self) -> None:
        self._version: tuple[int, ...] | None = None

    def cluster_name(self, deadline: Deadline) -> str:
        match = re.search(r"^ClusterName\s*=\s*(\S+)", _output(["scontrol", "show", "config"], deadline), re.MULTILINE)
        return match[1].lower() if match else ""

    def jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> list[QueuedJob]:
        rows = _table([_of(uids)], _FIELDS, cluster, deadline)
        try:
            return [_job(*row) for row in rows]
        except ValueError as error:
            raise SlurmError(f"squeue printed something unexpected: {error}") from None

    def owners(self, numbers: Collection[int], cluster: str, deadline: Deadline) -> dict[int, int]:
        try:
            rows = _table([f"--jobs={_listed(numbers)}"], ("ArrayJobID", "UserID"), cluster, deadline)
        except SlurmError as error:
            if "Invalid job id" in str(error):  # For a single unknown ID. For several, squeue prints nothing.
                return {}
            raise
        return {int(number): int(uid) for number, uid in rows}

    def steps_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> set[tuple[int, int]]:
        rows = _table(["--steps", _of(uids)], ("JobID", "StepID"), cluster, deadline)
        steps = ((number, step.rpartition(".")[2].partition("+")[0]) for number, step in rows)
        return {(int(number), int(step)) for number, step in steps if step.isdigit()}

    def cancel(self, job_ids: Sequence[JobId], cluster: str, deadline: Deadline) -> None:
        # Never with a filter: on 22.05 `--me 1_2` takes the whole array, and a filter with no IDs takes all it matches.
        failure = None
        for are_steps in (True, False):
            words = [word for job in job_ids if (job.step is not None) is are_steps for word in _words(job)]
            # --ctld does not pass a federation's jobs on to their origin, and with --quiet it complains of ended ones.
            suits = words and not are_steps and all(job.number < _FIRST_FEDERATED_ID for job in job_ids)
            mode = "--ctld" if suits and self._has_single_request(deadline) else "--quiet"
            for start in range(0, len(words), _IDS_PER_CALL):
                try:
                    batch = words[start : start + _IDS_PER_CALL]
                    _output(["scancel", mode, *_on(cluster), *batch], deadline)
                except SlurmError as error:
                    failure = error
        if failure:
            raise failure

    def _has_single_request(self, deadline: Deadline) -> bool:
        if self._version is None:
            self._version = tuple(map(int, re.findall(r"\d+", _output(["scancel", "--version"], deadline))[:2]))
        return self._version >= _SINGLE_REQUEST_FROM


def _words(job: JobId) -> Iterator[str]:
    """scancel knows no stride, and no throttle."""
    if not job.tasks:
        yield str(job.local)
    for tasks in job.tasks:
        for piece in [tasks] if tasks.step == 1 else (range(task, task + 1) for task in tasks):
            yield str(JobId(job.number, (piece,)))


def _listed(numbers: Collection[int]) -> str:
    assert numbers, "an empty filter would match every job"
    return ",".join(map(str, sorted(numbers)))


def _of(uids: Collection[int]) -> str:
    return "--me" if set(uids) == {os.getuid()} else f"--user={_listed(uids)}"


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _table(filters: Sequence[str], fields: Sequence[str], cluster: str, deadline: Deadline) -> list[list[str]]:
    # Names and directories can hold any character, so the separator is one that nobody can guess.
    separator = f"|{os.urandom(4).hex()}|"
    layout = ",".join(f"{field}:{separator}" for field in fields)
    printed = _output(["squeue", "--all", "--noheader", *filters, *_on(cluster), f"--Format={layout}"], deadline)
    cells = printed.split(separator)[:-1]
    if len(cells) % len(fields) or (not cells and re.sub(r"CLUSTER: \S+", "", printed).strip()):
        raise SlurmError("squeue printed something unexpected")
    rows = [cells[start : start + len(fields)] for start in range(0, len(cells), len(fields))]
    for row in rows:
        row[0] = row[0].rpartition("\n")[2]  # After the last row's newline, or the heading that --clusters adds.
    return rows


def _job(*cells: str) -> QueuedJob:
    number, uid, state, submitted, array, tasks, leader, component, restarts, session, host, nodes, *rest = cells
    dependency, name, directory = rest
    in_array, in_heterogeneous = tasks != "N/A", leader.isdigit() and leader != "0"
    return QueuedJob(
        int(number),
        int(uid),
        state,
        int(submitted),
        int(array) if in_array else None,
        ids.parse_tasks(tasks) if in_array else (),
        int(leader) if in_heterogeneous else None,
        int(component) if in_heterogeneous else None,
        int(restarts),
        int(session),
        host,
        nodes,
        tuple(map(int, re.findall(r":(\d+)", dependency))) if ":" in dependency else (),
        name,
        directory,
    )
