"""What a GitLab job still does when its script is over. It may use what the script has left running."""

from collections.abc import Mapping

from jobtrack.base import ci, settings
from jobtrack.base.deadline import Deadline
from jobtrack.ledger.run import Run
from jobtrack.linux import callers, mark, procfs, signals
from jobtrack.linux.procfs import Process
from jobtrack.linux.scan import Scanner

# GitLab's default.
_AFTER_SCRIPT_TIMEOUT = 300.0
_LONGEST_AFTER_SCRIPT = 86400.0


def log_of(shell_pid: int) -> set[str]:
    """The pipes that the runner reads. It goes on only when they have no writer left."""
    targets = (procfs.link(f"/proc/{shell_pid}/fd/{fd}") for fd in (1, 2))
    return {target for target in targets if target.startswith("pipe:")}


def wait_for_last_output(run: Run, log: set[str], deadline: Deadline, *, only_group: int | None = None) -> None:
    """As from a filter behind `exec > >(ts)`, a command in the background that is nearly done, or a trap."""
    scanner = Scanner(run.began)

    def writers() -> list[procfs.Identity]:
        marked = (seen.process for seen in scanner.scan().processes.values() if mark.same_family(seen.run, run.id))
        awaited = (process for process in marked if only_group in (None, process.group))
        return [process.identity for process in awaited if log & log_of(process.pid)]

    while log and (found := writers()) and signals.wait_for_all(found, deadline):
        pass


def wait_for(run: Run) -> Mapping[str, str]:
    """Returns the environment of a command of the after_script, once that is over. Empty if none has begun in time.

    The runner gives no sign of whether there is one, and the shell of one shows no variables. So this polls.
    """
    assert run.ci
    scanner = Scanner(run.began)
    for _ in Deadline(settings.AFTER_SCRIPT_WAIT.read()).polls(0.02, 0.1):
        unmarked = (seen.process for seen in scanner.scan().processes.values() if not seen.run)
        for process in unmarked:
            environ = procfs.environ(process)
            if shell := _shell_of_after_script(process, environ, run.ci):
                signals.wait_for_any([shell.identity], Deadline(_timeout(environ)))
                return environ
    return {}


def _shell_of_after_script(process: Process, environ: Mapping[str, str], job: ci.CiJob) -> Process | None:
    if not ci.is_after_script(environ) or not ci.same_job(ci.job_of(environ), job):
        return None
    return callers.job_shell(job, process.pid)


def _timeout(environ: Mapping[str, str]) -> float:
    """The runner ends the script at its own limit, so this only has to be no less."""
    return _LONGEST_AFTER_SCRIPT if environ.get("RUNNER_AFTER_SCRIPT_TIMEOUT") else _AFTER_SCRIPT_TIMEOUT
