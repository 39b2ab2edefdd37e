"""Slurm through its commands, unaffected by the user's own settings for them."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Finished, run_command
from jobtrack.kinds.slurm import ids
from jobtrack.kinds.slurm.client import (
    ENDED_STATES,
    QueuedJob,
    SlurmAbsent,
    SlurmError,
    SlurmNotCalled,
    log_path,
    require_config_file,
)
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.linux import search_path

# The users' own variables turn scancel into a no-op or a prompt, hide rows from squeue and reshape an srun.
_STEERING = ("SCANCEL_", "SQUEUE_", "SCONTROL_", "SRUN_", "SLURM_", "JOBTRACK_RUN", "JOBTRACK_LABEL")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_FORMATS = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}


# Causes that Slurm's exit codes do not tell apart, by a part of what Slurm prints for each.
NO_CONFIGURATION = b"configuration source"
_ANY_ERROR, _UNKNOWN_USER, _UNKNOWN_JOB = b"error", b"Invalid user", b"Invalid job id"
_JOB_IS_OVER, _NEEDS_COMPONENT = b"xpired", b"any available hetjob components"


def run_here(argv: Sequence[str], deadline: Deadline, stdin: bytes = b"") -> Finished:
    require_config_file()
    environ = {name: value for name, value in os.environ.items() if name in _NEEDED or not name.startswith(_STEERING)}
    environ |= _FORMATS | {"PATH": search_path.without_stand_ins()}
    try:
        return run_command(argv, deadline, stdin, env=environ)
    except TimeoutError:
        raise SlurmError(f"{argv[0]} did not answer in time") from None
    except OSError as error:
        failure = SlurmNotCalled if isinstance(error, BlockingIOError) else SlurmAbsent
        raise failure(f"cannot run {argv[0]}: {cause(error)}") from None


def preparing_script() -> str:
    """Gives an `sh` on another host the variables that a command gets here."""
    names = r"env | sed -n 's/^\([A-Z0-9_]*\)=.*/\1/p'"
    steering = "|".join(f"{start}*" for start in _STEERING)
    unsetting = f"for name in $({names}); do case $name in {'|'.join(_NEEDED)}) ;; {steering}) unset $name;; esac; done"
    return "; ".join((unsetting, *(f"export {name}={value}" for name, value in _FORMATS.items())))


# Slurm through squeue and scancel.

_FIELDS = (
    *("JobID", "UserID", "State", "SubmitTime", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset"),
    *("RestartCnt", "AllocSID", "AllocNodes", "NodeList", "Dependency", "Name", "WorkDir"),
    *("BatchHost", "StartTime", "EndTime", "BatchFlag", "StdOut", "UserName"),
)
_SINGLE_REQUEST_FROM = (24, 5)
_FIRST_FEDERATED_ID = 1 << 26
_IDS_PER_CALL = 10_000

# Runs one of Slurm's commands, here or on a login host.
Runner = Callable[[Sequence[str], Deadline], Finished]


class UnknownJob(SlurmError):
    """The controller has no job with that ID."""


def _printed(run: Runner, argv: Sequence[str], deadline: Deadline, failing: bytes = _UNKNOWN_USER) -> str:
    """Some failures exit 0: squeue's when it cannot look a user up and so lists nothing, and scancel's with --ctld."""
    reply = run(argv, deadline)
    if not reply.code and failing not in reply.errors:
        return os.fsdecode(reply.output)
    if NO_CONFIGURATION in reply.errors:
        raise SlurmAbsent(reply.complaint(argv[0]))
    if _UNKNOWN_JOB in reply.errors:
        raise UnknownJob(reply.complaint(argv[0]))
    raise SlurmError(reply.complaint(argv[0]))


class CommandClient:
    def __init__(self, run: Runner = run_here) -> None:
        self._run = run
        self._version: tuple[int, ...] | None = None

    def cluster_name(self, deadline: Deadline) -> str:
        printed = _printed(self._run, ["scontrol", "show", "config"], deadline)
        match = re.search(r"^ClusterName\s*=\s*(\S+)", printed, re.MULTILINE)
        return match[1].lower() if match else ""

    def jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> list[QueuedJob]:
        return _jobs(self._run, [_of(uids)], cluster, deadline)

    def ended_jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> list[QueuedJob]:
        jobs = _jobs(self._run, ["--states=all", _of(uids)], cluster, deadline)
        return [job for job in jobs if job.state in ENDED_STATES]

    def owners(self, numbers: Collection[int], cluster: str, deadline: Deadline) -> dict[int, int]:
        try:
            rows = _table(self._run, [f"--jobs={_listed(numbers)}"], ("ArrayJobID", "UserID"), cluster, deadline)
        except UnknownJob:  # For a single unknown ID. For several, squeue prints nothing.
            return {}
        return {int(number): int(uid) for number, uid in rows}

    def steps_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> set[tuple[int, int]]:
        rows = _table(self._run, ["--steps", _of(uids)], ("JobID", "StepID"), cluster, deadline)
        steps = ((number, step.rpartition(".")[2].partition("+")[0]) for number, step in rows)
        return {(int(number), int(step)) for number, step in steps if step.isdigit()}

    def cancel(self, job_ids: Sequence[JobId], cluster: str, deadline: Deadline) -> None:
        # Never with a filter: on 22.05 `--me 1_2` takes the whole array, and a filter with no IDs takes all it matches.
        steps = [word for job in job_ids if job.step is not None for word in _words(job)]
        jobs = [word for job in job_ids if job.step is None for word in _words(job)]
        # --ctld does not pass a federation's jobs on to their origin, and with --quiet it complains of ended ones.
        in_federation = any(job.number >= _FIRST_FEDERATED_ID for job in job_ids)
        single_request = jobs and not in_federation and self._has_single_request(deadline)
        failure = None
        for mode, words in (("--quiet", steps), ("--ctld" if single_request else "--quiet", jobs)):
            for start in range(0, len(words), _IDS_PER_CALL):
                argv = ["scancel", mode, *_on(cluster), *words[start : start + _IDS_PER_CALL]]
                try:
                    _printed(self._run, argv, deadline, failing=_ANY_ERROR)
                except SlurmError as error:
                    failure = error
        if failure:
            raise failure

    def _has_single_request(self, deadline: Deadline) -> bool:
        if self._version is None:
            self._version = version_of("scancel", deadline, self._run)
        return self._version >= _SINGLE_REQUEST_FROM


def version_of(command: str, deadline: Deadline, run: Runner = run_here) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _printed(run, [command, "--version"], deadline))[:2]))


def component_on(leader: str, node: str, deadline: Deadline) -> int | None:
    """Which component of a heterogeneous job has the node. Slurm never starts two of them on the same one."""
    rows = _table(run_here, [f"--jobs={leader}", f"--nodelist={node}"], ("HetJobOffset", "State"), "", deadline)
    return next((int(offset) for offset, state in rows if offset.isdigit() and state != "COMPLETING"), None)


def _words(job: JobId) -> Iterator[str]:
    """scancel knows no stride, and no throttle."""
    if not job.tasks:
        yield str(job.local)
    for tasks in job.tasks:
        pieces = [tasks] if tasks.step == 1 else (range(task, task + 1) for task in tasks)
        for piece in pieces:
            yield str(JobId(job.number, (piece,)))


def _listed(numbers: Collection[int]) -> str:
    assert numbers, "an empty filter would match every job"
    return ",".join(map(str, sorted(numbers)))


def _of(uids: Collection[int]) -> str:
    return "--me" if set(uids) == {os.getuid()} else f"--user={_listed(uids)}"


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _table(
    run: Runner, filters: Sequence[str], fields: Sequence[str], cluster: str, deadline: Deadline
) -> Iterator[list[str]]:
    # Names and directories can hold any character, so cells and rows end in words that nobody can guess.
    cell_end, row_end = (f"|{os.urandom(4).hex()}|" for _ in range(2))
    layout = ",".join([*(f"{field}:{cell_end}" for field in fields[:-1]), f"{fields[-1]}:{row_end}"])
    printed = _printed(run, ["squeue", "--all", "--noheader", *filters, *_on(cluster), f"--Format={layout}"], deadline)
    *rows, rest = printed.split(row_end)
    is_other_text = not rows and re.sub(r"CLUSTER: \S+", "", rest).strip()
    if is_other_text or printed.count(cell_end) != len(rows) * (len(fields) - 1):
        raise SlurmError("squeue printed something unexpected")
    return (_cells(row, cell_end) for row in rows)


def _cells(row: str, cell_end: str) -> list[str]:
    first, *others = row.split(cell_end)
    return [first.rpartition("\n")[2], *others]  # After the last row's newline, or the heading that --clusters adds.


def _jobs(run: Runner, filters: Sequence[str], cluster: str, deadline: Deadline) -> list[QueuedJob]:
    rows = _table(run, filters, _FIELDS, cluster, deadline)
    try:
        return [_job(*row) for row in rows]
    except ValueError as error:
        raise SlurmError(f"squeue printed something unexpected: {error}") from None


def _job(*cells: str) -> QueuedJob:
    number, uid, state, submitted, array, tasks, leader, component, restarts, session, host, nodes, *rest = cells
    dependency, name, directory, batch_host, started, ended, batch_flag, output, user = rest
    in_array = tasks != "N/A"
    in_heterogeneous = leader.isdigit() and leader != "0"
    job = QueuedJob(
        number=int(number),
        uid=int(uid),
        state=state,
        submitted=int(submitted),
        array=int(array) if in_array else None,
        tasks=ids.parse_tasks(tasks) if in_array else (),
        leader=int(leader) if in_heterogeneous else None,
        component=int(component) if in_heterogeneous else None,
        restarts=int(restarts),
        session=int(session),
        submit_host=host,
        nodes=nodes,
        depends_on=tuple(map(int, re.findall(r":(\d+)", dependency))) if ":" in dependency else (),
        name=name,
        directory=directory,
        batch_host="" if batch_host == "n/a" else batch_host,
        started=int(started) if started.isdigit() else 0,
        ended=int(ended) if ended.isdigit() else 0,
    )
    log = "" if batch_flag == "0" or output == "(null)" else log_path(job, output, user)
    return job._replace(log=log) if log else job


# Runs a command on one node of a job, beside what is running there.

# Before this release --overlap shares only the CPUs, so a step would wait for the memory and the GPUs that others hold.
# From it on the step takes the GPUs too, since without them a node's cgroups may hide them from it.
_OVERLAP_SHARES_ALL_FROM = (22, 5)


class JobIsOver(SlurmError):
    """The job no longer has that node."""


def run_on_node(job: str, node: str, command: Sequence[str], deadline: Deadline, stdin: bytes = b"") -> Finished:
    """`job` is the SLURM_JOB_ID of the tasks there. In a heterogeneous job that is the leader's, on every node."""
    srun = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
    srun += ["--chdir=/", "--mpi=none"]
    if version_of("srun", deadline) < _OVERLAP_SHARES_ALL_FROM:
        srun += ["--mem=0", "--gres=none"]
    reply = run_here([*srun, *command], deadline, stdin)
    if _NEEDS_COMPONENT in reply.errors:
        if (component := component_on(job, node, deadline)) is None:
            raise JobIsOver(f"no component of job {job} runs on {node}")
        reply = run_here([*srun, f"--het-group={component}", *command], deadline, stdin)
    if not reply.output and _JOB_IS_OVER in reply.errors:
        raise JobIsOver(reply.complaint("srun"))
    return reply
