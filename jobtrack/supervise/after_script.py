"""What a GitLab job still does when its script is over. It may use what the script has left running."""

import os
from collections.abc import Mapping

from jobtrack.base import ci, settings
from jobtrack.base.deadline import Deadline
from jobtrack.ledger.run import Run
from jobtrack.linux import callers, mark, procfs, programs, signals
from jobtrack.linux.mounts import is_within
from jobtrack.linux.procfs import Moment, Process
from jobtrack.linux.scan import Scanner
from jobtrack.supervise.background import log_of

# GitLab's defaults.
_KILL_AFTER_CANCEL = 600.0
_AFTER_SCRIPT_TIMEOUT = 300.0
# For a job that has set a limit of its own.
_LONGEST_AFTER_SCRIPT = 86400.0


def wait_for_last_output(run: Run, log: set[str], group: int, deadline: Deadline) -> None:
    """From the cancelled group's processes, such as a filter behind `exec > >(ts)`, or a trap."""
    scanner = Scanner(run.began)

    def writers() -> list[procfs.Identity]:
        marked = (seen.process for seen in scanner.scan().processes.values() if mark.same_family(seen.run, run.id))
        awaited = (process for process in marked if process.group == group)
        return [process.identity for process in awaited if log & log_of(process.pid)]

    while log and (found := writers()) and signals.wait_for_all(found, deadline):
        pass


def wait_for_traps(run: Run, log: set[str], group: int, cancel: Moment) -> None:
    """A shell that has started a command since the cancel is cleaning up. It gets as long as the runner gives it."""
    everyone = {pid: seen.process for pid, seen in Scanner(run.began).scan().processes.items()}
    young = (process for process in everyone.values() if cancel.is_before_birth_of(process))
    starters = (everyone[pid] for pid in {process.parent for process in young} if pid in everyone)
    waited_for = (process for process in starters if process.group == group and log & log_of(process.pid))
    shells = [process.identity for process in waited_for if programs.is_shell(procfs.argv(process))]
    signals.wait_for_all(shells, Deadline(_KILL_AFTER_CANCEL))


def wait_for(run: Run) -> Mapping[str, str]:
    """Returns the environment of a command of the after_script, once that is over. Empty if none was seen.

    The runner gives no sign of whether there is one, and the shell of one shows no variables. So this polls.
    """
    assert run.ci
    scanner, to_begin = Scanner(run.began), Deadline(settings.AFTER_SCRIPT_WAIT.read())
    # The process groups that have shown the variables of another job, or of another part of this one.
    other_groups: set[int] = set()
    for _ in Deadline(to_begin.left + _timeout(os.environ)).polls(0.02, 0.1):
        unmarked = [seen.process for seen in scanner.scan().processes.values() if not seen.run]
        for process in unmarked:
            environ = procfs.environ(process)
            if shell := _shell_of_after_script(process, environ, run.ci):
                signals.wait_for_any([shell.identity], Deadline(_timeout(environ)))
                return environ
            if ci.job_of(environ) and not ci.is_after_script(environ):
                other_groups.add(process.group)
        if to_begin.over and not any(_may_be_after_script(one) for one in unmarked if one.group not in other_groups):
            break
    return {}


def _may_be_after_script(process: Process) -> bool:
    """A script at work in the job's checkout. Its command may show no variables, as under sudo or `env -i`."""
    checkout = ci.checkout_of(os.environ)
    if not checkout or not programs.is_shell((process.name,)) or callers.is_interactive_shell(process):
        return False
    leader = procfs.process(process.group)
    is_runners = leader is not None and callers.is_runners_shell(leader)
    return is_runners and is_within(procfs.link(f"/proc/{process.pid}/cwd"), os.path.realpath(checkout))


def _shell_of_after_script(process: Process, environ: Mapping[str, str], job: ci.CiJob) -> Process | None:
    if not ci.is_after_script(environ) or not ci.same_job(ci.job_of(environ), job):
        return None
    return callers.job_shell(job, process.pid)


def _timeout(environ: Mapping[str, str]) -> float:
    """The runner ends the script at its own limit, so this only has to be no less."""
    return _LONGEST_AFTER_SCRIPT if environ.get("RUNNER_AFTER_SCRIPT_TIMEOUT") else _AFTER_SCRIPT_TIMEOUT
