"""`jobtrack hook`: what a runner does before and after each of its jobs.

Nothing of it may show in the job's log, fail the job or hang it. So all work is done in helper processes, which have
a time limit, and which write their warnings to a file.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from jobtrack.base import ci, log, settings
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.ledger import hook_log
from jobtrack.linux import callers, mark
from jobtrack.record import hooked, opening
from jobtrack.record.directories import usable_directories
from jobtrack.supervise import hook_guard, hook_start, sweep
from jobtrack.supervise.hook_start import Exports

T = TypeVar("T")
_RECORD_TIMEOUT = 10.0
_LOG_TIMEOUT = 1.0
_REAP_OVERTIME = 5.0


def before_job(*, observe: bool) -> str:
    """Returns the lines for the job's shell to evaluate."""
    job = callers.ci_job()
    if not job or settings.DISABLE.read() or _has_been_called():
        return ""
    hook = _Hook(job)
    hook.attempt("sweep", partial(hook.sweep, observe=observe), hook.options.deadline + _REAP_OVERTIME)
    exports = hook.attempt("record the job", partial(hook.start, observe=observe), _RECORD_TIMEOUT)
    return _as_shell(Exports(*exports)) if exports else ""


def after_job() -> None:
    job = callers.ci_job()
    if job and not settings.DISABLE.read():
        hook = _Hook(job)
        finish = partial(hook_guard.finish_from_inside, hook.directories, hook.options)
        hook.attempt("reap the job", finish, hook.options.deadline + _REAP_OVERTIME)


def _has_been_called() -> bool:
    """A project's script may call the hook again after the runner has called it."""
    return mark.same_family(hooked.run_id(), opening.carried(0, os.environ))


class _Hook:
    def __init__(self, job: ci.CiJob) -> None:
        self._job = job
        self._pid = os.getpid()
        complaints = [f"{complaint}. The default is used" for complaint in settings.drop_bad_variables()]
        # The output directory is the project's. A file of the hook's there could change what the job does.
        self.directories = usable_directories(None, complaints.append)._replace(output=None)
        for complaint in complaints:
            self._log(complaint)
        self.options = settings.options()

    def sweep(self, *, observe: bool) -> None:
        sweep.before_a_job(self.directories, self.options, observe=observe)

    def start(self, *, observe: bool) -> tuple[dict[str, str], str | None]:
        root = hook_start.root_of(self._job, self._pid)
        exports = hook_start.start(root, self.directories, self.options, observe=observe)
        if self._job.provider == ci.GITHUB:
            _hand_to_later_steps(exports)
        return exports.variables, exports.first_on_path

    def attempt(self, action: str, work: Callable[[], T], seconds: float) -> T | None:
        def with_log() -> T:
            sys.stderr = hook_log.Writer(self.directories.state, self._job.title)
            if log.is_verbose():
                log.be_verbose(hook_log.Writer(self.directories.state, self._job.title, hook_log.VERBOSE))
            return work()

        try:
            return Helper(with_log, unsafe=True).result(Deadline(seconds))
        except HelperFailed as error:
            self._log(f"cannot {action}: {error}")
            return None

    def _log(self, message: str) -> None:
        writer = hook_log.Writer(self.directories.state, self._job.title)
        with contextlib.suppress(HelperFailed):
            Helper(partial(writer.write, message), unsafe=True).result(Deadline(_LOG_TIMEOUT))


def _hand_to_later_steps(exports: Exports) -> None:
    """GitHub reads these files when its hook has ended. It puts the second's line in front of PATH."""
    lines = {
        "GITHUB_ENV": [f"{name}={value}" for name, value in exports.variables.items()],
        "GITHUB_PATH": [exports.first_on_path] if exports.first_on_path else [],
    }
    for variable, its_lines in lines.items():
        if any("\n" in line for line in its_lines):
            raise WrongCall(f"{variable} cannot take a path with a line break in it")
        with open(os.environ[variable], "ab") as file:
            file.write(os.fsencode("".join(f"{line}\n" for line in its_lines)))


def _as_shell(exports: Exports) -> str:
    lines = [f"export {name}={shlex.quote(value)}" for name, value in exports.variables.items()]
    if exports.first_on_path:
        lines.append(f'export PATH={shlex.quote(exports.first_on_path)}"${{PATH:+:$PATH}}"')
    return "".join(f"{line}\n" for line in lines)
