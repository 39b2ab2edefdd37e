"""`jobtrack doctor`: checks what would make clean-up fail here."""

import os
import tempfile
from collections.abc import Callable
from functools import partial

from jobtrack import ci, table
from jobtrack.base import settings, text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import NO_ANSWER, Helper
from jobtrack.ledger import journal, log_files
from jobtrack.ledger.directories import Directories, local_dir
from jobtrack.linux import open_files
from jobtrack.linux.mounts import is_within
from jobtrack.record import hooked
from jobtrack.resources import gpu_watch
from jobtrack.results import Health, Status

_CHECK_TIMEOUT = 6.0
_DAY = 86400
# What recording needs is shown first.
_FIRST = ("proc", "mark", "pidfd", "output directory", "state directory", "local directory")


def examine(directories: Directories) -> dict[str, Health]:
    """All checks at once, under one deadline. One that returns None does not apply here."""
    deadline = Deadline(_CHECK_TIMEOUT)
    settings.options()  # It refuses a wrong variable.
    of_kinds = (getattr(row.load(), "CHECKS", {}) for row in table.KINDS)
    checks: dict[str, Callable[[], Health | None]] = {
        **{name: partial(check, deadline) for its_checks in of_kinds for name, check in its_checks.items()},
        "output directory": partial(_output, directories, deadline),
        "state directory": partial(_state, directories, deadline),
        "local directory": _local,
        "nvml": partial(_nvml, deadline),
        "hook": partial(_hook, directories.state, deadline),
        **{name: check for system in ci.SYSTEMS for name, check in system.checks.items()},
    }
    names = list(dict.fromkeys((*_FIRST, *checks)))
    results = thread.for_each(lambda name: checks[name](), names, len(names), Deadline(_CHECK_TIMEOUT + 1))
    silence = Health(Status.FAIL, NO_ANSWER, "look for processes in state D")
    return {name: health for name in names if (health := results.get(name, silence))}


def _output(directories: Directories, deadline: Deadline) -> Health:
    if not directories.output_journals:
        return Health(Status.WARN, "none is set, so only the state directory is written", "set JOBTRACK_OUTPUT_DIR")
    return _writable(directories.output_journals, "JOBTRACK_OUTPUT_DIR", deadline)


def _state(directories: Directories, deadline: Deadline) -> Health:
    checkout = ci.checkout_of(os.environ)
    if checkout and is_within(directories.state, os.path.normpath(checkout)):
        return Health(
            Status.FAIL, f"{directories.state} is erased by the next checkout", "move JOBTRACK_STATE_DIR out of it"
        )
    return _writable(directories.state_journals, "JOBTRACK_STATE_DIR", deadline)


def _local() -> Health:
    try:
        return Health(Status.OK, f"stand-ins go to {local_dir()}")
    except OSError as error:
        return Health(Status.WARN, "there is none, so no call of sbatch, docker or ssh is seen", cause(error))


def _writable(folder: str, variable: str, deadline: Deadline) -> Health:
    def write() -> None:
        with journal.opened_folder(folder, create=True), tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"\n")

    if failure := Helper(write).result_or(deadline, if_failed=str):
        remedy = f"set {variable} to a directory that can be written"
        return Health(Status.FAIL, f"cannot write {folder}: {failure}", remedy)
    return Health(Status.OK, f"{os.path.dirname(folder)} can be written")


def _hook(state: str, deadline: Deadline) -> Health:
    def check() -> Health:
        health = _this_job(state)
        if not (warnings := log_files.recent_warnings(state, _DAY)):
            return health
        problem = f"The hook has logged for {warnings[-1].job}: {warnings[-1].message}"
        return Health(Status.WARN, f"{health.detail}. {problem}", f"see {warnings[-1].path}")

    return Helper(check).result_or(
        deadline, lambda failure: Health(Status.WARN, f"cannot read its logs: {failure}", f"check {state}")
    )


def _this_job(state: str) -> Health:
    if not (job := ci.own_job()):
        return Health(Status.OK, "not in a CI job: run doctor in one to check this")
    # The log also knows it in after_script, and the variable also if the job has moved its state directory since.
    said = [line.message for line in log_files.read(state, log_files.JOBS) if line.job == text.inert(job.title)]
    if said or hooked.hook_run_id():
        return Health(Status.OK, f"this job {said[-1] if said else log_files.PROTECTED}")
    if not ci.system_of(job).spanning_process:
        return Health(Status.OK, f"this job is not under the hook, which does not work on {job.provider}")
    remedy = 'have the runner call eval "$(jobtrack hook)" before each job. A job that uses jobtrack itself needs none'
    return Health(Status.WARN, "this job is not under the hook", remedy)


def _nvml(deadline: Deadline) -> Health:
    if not open_files.has_gpu():
        return Health(Status.OK, "no NVIDIA or AMD GPU")
    reading = gpu_watch.read_cards(deadline.left)
    if reading.timed_out:
        remedy = "check `nvidia-smi`. If that is only slow, turn persistence mode on: `nvidia-smi -pm 1`"
        return Health(Status.FAIL, f"{reading.error}; GPU memory may be unknown", remedy)
    if reading.errors:
        return Health(
            Status.FAIL, f"{reading.errors[0]}; GPU memory will be unknown", "check `nvidia-smi` and libnvidia-ml.so.1"
        )
    if not all(card.lists_clients for card in reading.cards):
        return Health(Status.WARN, "AMD's driver has no files in sight, so GPU memory is not measured", "mount /sys")
    return Health(Status.OK, f"answers for GPU {', '.join(card.name for card in reading.cards) or 'none'}")
