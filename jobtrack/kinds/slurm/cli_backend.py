"""Slurm through its commands, unaffected by the user's own settings for them."""

import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence

from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Finished, run_command
from jobtrack.kinds.slurm import config, ids
from jobtrack.kinds.slurm.client import (
    ENDED_STATES,
    QueuedJob,
    SlurmAbsent,
    SlurmError,
    SlurmNotCalled,
    SlurmUnreachable,
    log_path,
    require_config_file,
)
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.linux import search_path

# The users' own variables turn scancel into a no-op or a prompt, hide rows from squeue and reshape an srun.
_STEERING = ("SCANCEL_", "SQUEUE_", "SCONTROL_", "SRUN_", "SLURM_", "JOBTRACK_RUN", "JOBTRACK_LABEL")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
# Lmod and Environment Modules both print the lines for a shell.
_LOADING_THE_MODULE = 'lines=$("$0" sh load slurm) && eval "$lines" >&2 && /usr/bin/env -0'
_MODULE_TIMEOUT = 10.0
_FORMATS = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}

# Causes that Slurm's exit codes do not tell apart, by a part of what Slurm prints for each.
NO_CONFIGURATION = b"configuration source"
_ANY_ERROR, _UNKNOWN_USER, _UNKNOWN_JOB = b"error", b"Invalid user", b"Invalid job id"
_JOB_IS_OVER, _NEEDS_COMPONENT = b"xpired", b"any available hetjob components"

_FIELDS = (
    *("JobID", "UserID", "State", "SubmitTime", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset"),
    *("RestartCnt", "AllocSID", "AllocNodes", "NodeList", "Dependency", "Name", "WorkDir"),
    *("BatchHost", "StartTime", "EndTime", "BatchFlag", "StdOut", "UserName", "Reason"),
)
_SINGLE_REQUEST_FROM = (24, 5)
_FIRST_FEDERATED_ID = 1 << 26
_IDS_PER_CALL = 10_000
# Before this release --overlap shares only the CPUs, so a step would wait for the memory and the GPUs that others hold.
# From it on the step takes the GPUs too, since without them a node's cgroups may hide them from it.
_OVERLAP_SHARES_ALL_FROM = (22, 5)


class UnknownJob(SlurmError):
    """The controller has no job with that ID."""


class CommandClient:
    def __init__(self) -> None:
        self._versions: dict[str, tuple[int, ...]] = {}

    def cluster_name(self, deadline: Deadline) -> str:
        printed = self._printed(["scontrol", "show", "config"], deadline)
        match = re.search(r"^ClusterName\s*=\s*(\S+)", printed, re.MULTILINE)
        return match[1].lower() if match else ""

    def jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline, ended: bool = False) -> list[QueuedJob]:
        """All that is in the queue, in hidden partitions too.

        With `ended`, instead the jobs that have left it. By default the controller remembers those for five minutes.
        """
        filters = ["--states=all", self._of(uids)] if ended else [self._of(uids)]
        rows = self._table(filters, _FIELDS, cluster, deadline)
        try:
            jobs = [_job(*row) for row in rows]
        except ValueError as error:
            raise SlurmError(f"squeue printed something unexpected: {error}") from None
        return [job for job in jobs if job.state in ENDED_STATES] if ended else jobs

    def owners(self, numbers: Collection[int], cluster: str, deadline: Deadline) -> dict[int, int]:
        """The user of each of these jobs that is in the queue."""
        try:
            rows = self._table([f"--jobs={_listed(numbers)}"], ("ArrayJobID", "UserID"), cluster, deadline)
        except UnknownJob:  # For a single unknown ID. For several, squeue prints nothing.
            return {}
        return {int(number): int(uid) for number, uid in rows}

    def steps_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> set[tuple[int, int]]:
        """Running steps, as the job's own number and the step's."""
        rows = self._table(["--steps", self._of(uids)], ("JobID", "StepID"), cluster, deadline)
        steps = ((number, step.rpartition(".")[2].partition("+")[0]) for number, step in rows)
        return {(int(number), int(step)) for number, step in steps if step.isdigit()}

    def cancel(self, job_ids: Sequence[JobId], cluster: str, deadline: Deadline) -> None:
        """In this order. Returning proves nothing: only the queue does."""
        # Never with a filter: on 22.05 `--me 1_2` takes the whole array, and a filter with no IDs takes all it matches.
        steps = [word for job in job_ids if job.step is not None for word in _words(job)]
        jobs = [word for job in job_ids if job.step is None for word in _words(job)]
        # --ctld does not pass a federation's jobs on to their origin, and with --quiet it complains of ended ones.
        in_federation = any(job.number >= _FIRST_FEDERATED_ID for job in job_ids)
        single_request = jobs and not in_federation and self._version_of("scancel", deadline) >= _SINGLE_REQUEST_FROM
        failure = None
        for mode, words in (("--quiet", steps), ("--ctld" if single_request else "--quiet", jobs)):
            for start in range(0, len(words), _IDS_PER_CALL):
                argv = ["scancel", mode, *_on(cluster), *words[start : start + _IDS_PER_CALL]]
                try:
                    self._printed(argv, deadline, failing=_ANY_ERROR)
                except SlurmError as error:
                    failure = error
        if failure:
            raise failure

    def run_on_node(
        self, job: str, node: str, command: Sequence[str], deadline: Deadline, stdin: bytes = b""
    ) -> Finished:
        """Runs a command on one node of a job, beside what is running there.

        `job` is the SLURM_JOB_ID of the tasks there. In a heterogeneous job that is the leader's, on every node.
        """
        srun = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
        srun += ["--chdir=/", "--mpi=none"]
        if self._version_of("srun", deadline) < _OVERLAP_SHARES_ALL_FROM:
            srun += ["--mem=0", "--gres=none"]
        job_is_over = SlurmUnreachable(f"its job {job} is over there. Reap on that node")
        reply = self._run([*srun, *command], deadline, stdin)
        if _NEEDS_COMPONENT in reply.errors:
            if (component := self._component_on(job, node, deadline)) is None:
                raise job_is_over
            reply = self._run([*srun, f"--het-group={component}", *command], deadline, stdin)
        if not reply.output and _JOB_IS_OVER in reply.errors:
            raise job_is_over
        return reply

    def _component_on(self, leader: str, node: str, deadline: Deadline) -> int | None:
        """Which component of a heterogeneous job has the node. Slurm never starts two of them on the same one."""
        rows = self._table([f"--jobs={leader}", f"--nodelist={node}"], ("HetJobOffset", "State"), "", deadline)
        return next((int(offset) for offset, state in rows if offset.isdigit() and state != "COMPLETING"), None)

    def _version_of(self, command: str, deadline: Deadline) -> tuple[int, ...]:
        if command not in self._versions:
            numbers = re.findall(r"\d+", self._printed([command, "--version"], deadline))
            self._versions[command] = tuple(map(int, numbers[:2]))
        return self._versions[command]

    def _of(self, uids: Collection[int]) -> str:
        return "--me" if set(uids) == {os.getuid()} else f"--user={_listed(uids)}"

    def _table(
        self, filters: Sequence[str], fields: Sequence[str], cluster: str, deadline: Deadline
    ) -> Iterator[list[str]]:
        # Names and directories can hold any character, so cells and rows end in words that nobody can guess.
        cell_end, row_end = (f"|{os.urandom(4).hex()}|" for _ in range(2))
        layout = ",".join([*(f"{field}:{cell_end}" for field in fields[:-1]), f"{fields[-1]}:{row_end}"])
        printed = self._printed(
            ["squeue", "--all", "--noheader", *filters, *_on(cluster), f"--Format={layout}"], deadline
        )
        *rows, rest = printed.split(row_end)
        is_other_text = not rows and re.sub(r"CLUSTER: \S+", "", rest).strip()
        if is_other_text or printed.count(cell_end) != len(rows) * (len(fields) - 1):
            raise SlurmError("squeue printed something unexpected")
        cells = (row.split(cell_end) for row in rows)
        # The first comes after the last row's newline, or the heading that --clusters adds.
        return ([first.rpartition("\n")[2], *others] for first, *others in cells)

    def _printed(self, argv: Sequence[str], deadline: Deadline, failing: bytes = _UNKNOWN_USER) -> str:
        """Some failures exit 0: squeue's when it cannot look a user up and lists nothing, and scancel's with --ctld."""
        reply = self._run(argv, deadline)
        if not reply.code and failing not in reply.errors:
            return os.fsdecode(reply.output)
        if NO_CONFIGURATION in reply.errors:
            raise SlurmAbsent(reply.complaint(argv[0]))
        if _UNKNOWN_JOB in reply.errors:
            raise UnknownJob(reply.complaint(argv[0]))
        raise SlurmError(reply.complaint(argv[0]))

    def _run(self, argv: Sequence[str], deadline: Deadline, stdin: bytes = b"") -> Finished:
        require_config_file()
        given = module_environ() or {**os.environ, "PATH": search_path.without_stand_ins()}
        environ = {name: value for name, value in given.items() if name in _NEEDED or not name.startswith(_STEERING)}
        try:
            return run_command(argv, deadline, stdin, env=environ | _FORMATS)
        except TimeoutError:
            raise SlurmError(f"{argv[0]} did not answer in time") from None
        except OSError as error:
            failure = SlurmNotCalled if isinstance(error, BlockingIOError) else SlurmAbsent
            raise failure(f"cannot run {argv[0]}: {cause(error)}") from None


@functools.cache
def module_environ() -> dict[str, str]:
    """The variables after `module load slurm`, which a run may have done for itself. Empty where that adds nothing."""
    loader = os.environ.get("LMOD_CMD") or os.environ.get("MODULES_CMD")
    if not loader or (search_path.which("squeue") and config.configured()):
        return {}
    argv = ["/bin/sh", "-c", _LOADING_THE_MODULE, loader]
    try:
        reply = run_command(
            argv, Deadline(_MODULE_TIMEOUT), env={**os.environ, "PATH": search_path.without_stand_ins()}
        )
    except OSError as error:
        raise SlurmError(f"module load slurm: {cause(error)}") from None
    entries = (entry.partition("=") for entry in os.fsdecode(reply.output).split("\0") if entry)
    return {name: value for name, _, value in entries}


def preparing_script() -> str:
    """Gives an `sh` on another host the variables that a command gets here."""
    names = r"env | sed -n 's/^\([A-Z0-9_]*\)=.*/\1/p'"
    steering = "|".join(f"{start}*" for start in _STEERING)
    unsetting = f"for name in $({names}); do case $name in {'|'.join(_NEEDED)}) ;; {steering}) unset $name;; esac; done"
    return "; ".join((unsetting, *(f"export {name}={value}" for name, value in _FORMATS.items())))


def _words(job: JobId) -> Iterator[str]:
    """scancel knows no stride, and no throttle."""
    if not job.tasks:
        yield str(job.local)
    for tasks in job.tasks:
        pieces = [tasks] if tasks.step == 1 else (range(task, task + 1) for task in tasks)
        yield from (str(JobId(job.number, (piece,))) for piece in pieces)


def _listed(numbers: Collection[int]) -> str:
    assert numbers, "an empty filter would match every job"
    return ",".join(map(str, sorted(numbers)))


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _job(*cells: str) -> QueuedJob:
    number, uid, state, submitted, array, tasks, leader, component, restarts, session, host, nodes, *rest = cells
    dependency, name, directory, batch_host, started, ended, batch_flag, output, user, reason = rest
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
        depends_on=tuple(map(int, re.findall(r":(\d+)", dependency))),
        name=name,
        directory=directory,
        batch_host="" if batch_host == "n/a" else batch_host,
        started=int(started) if started.isdigit() else 0,
        ended=int(ended) if ended.isdigit() else 0,
        reason=reason,
    )
    return job if batch_flag == "0" or output == "(null)" else job._replace(log=log_path(job, output, user))
