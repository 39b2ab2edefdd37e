"""Slurm through pyslurm. Each call runs in a child: it blocks with the GIL held, and ends a process with no config."""

import os
import re
import signal
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from jobtrack.base import log
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed, NoRoomForHelper
from jobtrack.kinds.slurm import config, ids
from jobtrack.kinds.slurm.client import (
    ENDED_STATES,
    QueuedJob,
    SlurmAbsent,
    SlurmError,
    SlurmNotCalled,
    has_log,
    require_config_file,
)
from jobtrack.kinds.slurm.ids import JobId

T = TypeVar("T")
_ALREADY_GONE = (2017, 2021)  # ESLURM_INVALID_JOB_ID and ESLURM_ALREADY_DONE


class PyslurmClient:
    def cluster_name(self, deadline: Deadline) -> str:
        return _call(lambda slurm: str(slurm.slurmctld.Config.load().cluster_name).lower(), "", deadline)

    def jobs_of(self, uids: Collection[int], cluster: str, deadline: Deadline, ended: bool = False) -> list[QueuedJob]:
        return _call(
            lambda slurm: [_job(job) for job in _queue(slurm, ended) if job.user_id in uids], cluster, deadline
        )

    def owners(self, numbers: Collection[int], cluster: str, deadline: Deadline) -> dict[int, int]:
        everyone = _call(
            lambda slurm: {job.array_id or job.id: job.user_id for job in _queue(slurm)}, cluster, deadline
        )
        return {number: uid for number, uid in everyone.items() if number in numbers}

    def steps_of(self, uids: Collection[int], cluster: str, deadline: Deadline) -> set[tuple[int, int]]:
        def steps(slurm: Any) -> set[tuple[int, int]]:
            running = (step for steps in slurm.JobSteps.load_all().values() for step in steps.values())
            return {(step.job_id, step.id) for step in running if step.user_id in uids and isinstance(step.id, int)}

        return _call(steps, cluster, deadline)

    def cancel(self, job_ids: Sequence[JobId], cluster: str, deadline: Deadline) -> None:
        if job_ids and (failure := _call(lambda slurm: _cancel_all(slurm, job_ids), cluster, deadline)):
            raise SlurmError(failure)


def _call(work: Callable[[Any], T], cluster: str, deadline: Deadline) -> T:
    require_config_file()
    if cluster:
        raise SlurmAbsent(f"pyslurm cannot reach cluster {cluster}: put squeue and scancel on PATH")

    def in_child() -> T:
        os.environ |= {"PYSLURM_DISABLE_AUTO_INIT": "1", "SLURM_BITSTR_LEN": "0"}
        import pyslurm

        pyslurm.slurm_init()
        return work(pyslurm)

    try:
        with log.timed("ask Slurm through pyslurm"):
            return Helper(in_child, unsafe=True).result(deadline)
    except NoRoomForHelper as error:
        raise SlurmNotCalled(f"pyslurm: {error}") from None
    except HelperFailed as error:
        if not config.configured():
            raise SlurmAbsent("pyslurm found no Slurm configuration") from None
        raise SlurmError(f"pyslurm: {error}") from None


def _queue(slurm: Any, ended: bool = False) -> list[Any]:
    return [job for job in slurm.Jobs.load().values() if (job.state in ENDED_STATES) == ended]


def _job(job: Any) -> QueuedJob:
    # pyslurm gives None for task 0 and for component 0.
    tasks = job.array_tasks_waiting or str(job.array_task_id or 0)
    waits_for = (str(one) for some in (job.dependencies or {}).values() if isinstance(some, list) for one in some)
    row = QueuedJob(
        number=job.id,
        uid=job.user_id,
        state=job.state,
        submitted=job.submit_time,
        array=job.array_id,
        tasks=ids.parse_tasks(tasks) if job.array_id else (),
        leader=job.heterogeneous_id,
        component=(job.heterogeneous_offset or 0) if job.heterogeneous_id else None,
        restarts=job.requeue_count,
        session=job.submit_session_id or 0,
        submit_host=job.submit_host or "",
        nodes=job.allocated_nodes or "",
        depends_on=tuple(int(match[0]) for one in waits_for if (match := re.match(r"\d+", one))),
        name=_text(job, "name"),
        directory=_text(job, "working_directory"),
        batch_host=job.batch_host or "",
        started=job.start_time or 0,
        ended=job.end_time or 0,
        reason=_text(job, "state_reason"),
    )
    output = _text(job, "standard_output") if job.is_batch_job else ""
    # pyslurm has filled the pattern in.
    return row._replace(log=os.path.join(row.directory, output)) if has_log(row, output) else row


def _text(job: Any, attribute: str) -> str:
    try:
        return str(getattr(job, attribute) or "")
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)


def _cancel_all(slurm: Any, job_ids: Sequence[JobId]) -> str:
    """The last failure, if there was one."""
    failure = ""
    # A JobStep that is made from numbers names component 0 of a heterogeneous step, so only a loaded one cancels.
    steps = slurm.JobSteps.load_all() if any(job.step is not None for job in job_ids) else {}
    for job in job_ids:
        try:
            if job.step is None:
                _cancel_by_name(slurm, str(job.local))
            elif step := steps.get(job.number, {}).get(job.step):
                step.cancel()
        except slurm.RPCError as error:
            if error.errno not in _ALREADY_GONE:
                failure = f"pyslurm: {error}"
    return failure


def _cancel_by_name(slurm: Any, name: str) -> None:
    """Job.cancel() takes only a number, and so a whole array. This is the call under scancel, in pyslurm's library."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).slurm_kill_job2(name.encode(), int(signal.SIGKILL), 0, None):
        raise slurm.RPCError(ctypes.get_errno())
