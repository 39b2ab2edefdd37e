"""How root looks at and reaps other users' runs: through a new jobtrack for each ledger, with only its user's rights.

So whatever a ledger names is signalled, cancelled, removed or run as that user, and root writes no file there.
"""

import io
import os
import sys
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from jobtrack import ci
from jobtrack.base import codec, helper_process, log, settings, text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.settings import Options
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import Directories, state_dir
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import search_path
from jobtrack.reap import choose
from jobtrack.reap.steps import reap, status
from jobtrack.results import Problem, Report
from jobtrack.rules import selection
from jobtrack.rules.selection import Policy, Reach
from jobtrack.supervise.sweep import sweep

_AT_ONCE = 16
_OVERTIME = 10.0
_MOST_WARNINGS = 10
# The user can read that process's environment, so it gets none of root's other variables.
_PASSED_ON = (
    *("LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER"),
    *(setting.variable for setting in (settings.DEV_DIR, settings.SHM_DIR, settings.SHARED_DAEMONS, settings.SSH_PATH)),
)


class UserTask(NamedTuple):
    """With neither a sweep nor runs, it asks for the status."""

    options: Options
    sweep: Reach | None = None
    runs: tuple[str, ...] = ()
    policy: Policy = selection.REAP
    verbose: bool = False


def for_all_users(task: UserTask, deadline: Deadline) -> Report:
    found = state_dirs.find(deadline)
    report = carry_out(dict.fromkeys(found.state_dirs, task), deadline)
    return report.joined_with(Report(items=tuple(problem.as_item() for problem in found.problems)))


def carry_out(tasks: Mapping[StateDir, UserTask], deadline: Deadline) -> Report:
    """All at once, so that one user's hung file system or slow workers hold up nobody else's."""

    timeout = Deadline(deadline.left + _OVERTIME + 1)
    reports = thread.for_each(lambda one: _send(one, tasks[one], deadline), list(tasks), _AT_ONCE, timeout)
    in_order = (reports[one] if one in reports else _failure(one, "time ran out") for one in tasks)
    return reduce(Report.joined_with, in_order, Report())


def _send(state_dir: StateDir, task: UserTask, deadline: Deadline) -> Report:
    task = task._replace(options=task.options._replace(deadline=deadline.left), verbose=log.is_verbose())
    try:
        child = _run_as(state_dir, codec.to_json(task).encode(), Deadline(deadline.left + _OVERTIME))
        report_line, *traces = os.fsdecode(child.output).split("\n")
        report = codec.from_json(Report, report_line)
    except TimeoutError as error:
        return _failure(state_dir, cause(error))
    except OSError as error:
        return _failure(state_dir, f"cannot start {sys.executable} as that user: {cause(error)}")
    except ValueError:
        return _failure(state_dir, child.complaint("its jobtrack"))
    for line in filter(None, traces):
        log.trace(f"user {state_dir.user.name}: {line.removeprefix('jobtrack: ')}")
    lines = os.fsdecode(child.errors).splitlines()[:_MOST_WARNINGS]
    notes = (f"user {state_dir.user.name}: {line.removeprefix('jobtrack: ')}" for line in lines)
    return report._replace(notes=(*report.notes, *notes))


def _run_as(state_dir: StateDir, task: bytes, deadline: Deadline) -> helper_process.Finished:
    """It has a session of its own and only pipes, so it cannot reach root's terminal."""
    user = state_dir.user
    identity = {"user": user.uid, "group": user.gid, "extra_groups": user.groups} if user.uid else {}
    argv = [sys.executable, "-I", "-m", __name__]
    return helper_process.run_command(argv, deadline, task, cwd="/", env=_environ(state_dir), **identity)


def _environ(state_dir: StateDir) -> dict[str, str]:
    user = state_dir.user
    environ = {name: value for name, value in os.environ.items() if name in _PASSED_ON or not user.uid}
    if user.uid:
        environ |= {"HOME": user.home or "/", "USER": user.name, "LOGNAME": user.name} | ci.OUTSIDE_ANY_JOB
        environ["PATH"] = search_path.without_stand_ins()
        if os.path.isdir(runtime_dir := f"/run/user/{user.uid}"):  # Rootless podman needs it.
            environ["XDG_RUNTIME_DIR"] = runtime_dir
    return environ | {settings.STATE_DIR.variable: state_dir.path}


def _failure(state_dir: StateDir, reason: str) -> Report:
    problem = Problem(state_dir.path, f"the runs of user {state_dir.user.name} were not checked: {text.masked(reason)}")
    return Report(items=(problem.as_item(),))


def _do(task: UserTask) -> Report:
    directories, deadline = Directories(None, state_dir()), Deadline(task.options.deadline)
    if task.sweep:
        return sweep(directories, task.options, deadline, task.sweep)
    if not task.runs:
        return status(directories, task.options, deadline)
    ledger = Ledger.read(directories, deadline)
    runs = [run for run in ledger.runs.values() if run.id in task.runs and run.uid == ledger.view.uid]
    return reap(choose.exactly(ledger, runs), task.options, deadline, task.policy)


def _answer(task: UserTask) -> None:
    """The lines of --verbose follow the report. Standard error is for warnings, which become its notes."""
    traces = io.StringIO()
    log.use_own_sink()
    if task.verbose:
        log.be_verbose(traces)
    print(codec.to_json(_do(task)), traces.getvalue(), sep="\n", flush=True)


if __name__ == "__main__":
    _answer(codec.from_json(UserTask, sys.stdin.read()))
    os._exit(0)  # Python's own exit would wait for a thread that the kernel blocks.
