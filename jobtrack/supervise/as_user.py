"""How root looks at and reaps other users' runs: through a new jobtrack for each ledger, with only its user's rights.

So whatever a ledger names is signalled, cancelled, removed or run as that user, and root writes no file there.
"""

import os
import sys
from collections.abc import Mapping
from functools import reduce

from jobtrack import ci
from jobtrack.base import codec, helper_process, log, settings, text, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.ledger import state_dirs
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import search_path
from jobtrack.record.handover import FAR_END, Errand, answer_in
from jobtrack.results import Report, unchecked

_AT_ONCE = 16
_OVERTIME = 10.0
_MOST_WARNINGS = 10
# The user can read that process's environment, so it gets none of root's other variables.
_PASSED_ON = (
    *("LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER"),
    *(setting.variable for setting in (settings.DEV_DIR, settings.SHM_DIR, settings.SHARED_DAEMONS, settings.SSH_PATH)),
    settings.AFTER_SCRIPT_WAIT.variable,
)


def for_all_users(task: Errand, deadline: Deadline) -> Report:
    found = state_dirs.find(deadline)
    report = carry_out(dict.fromkeys(found.state_dirs, task), deadline)
    return Report(items=tuple(found.problems), dry_run=task.options.dry_run).joined_with(report)


def carry_out(tasks: Mapping[StateDir, Errand], deadline: Deadline) -> Report:
    """All at once, so that one user's hung file system or slow workers hold up nobody else's."""

    timeout = Deadline(deadline.left + _OVERTIME + 1)
    reports = thread.for_each(lambda one: _send(one, tasks[one], deadline), list(tasks), _AT_ONCE, timeout)
    in_order = (reports[one] if one in reports else _failure(one, "time ran out") for one in tasks)
    return reduce(Report.joined_with, in_order, Report())


def _send(state_dir: StateDir, task: Errand, deadline: Deadline) -> Report:
    task = task._replace(options=task.options._replace(deadline=deadline.left), verbose=log.is_verbose())
    try:
        child = _run_as(state_dir, codec.to_json(task).encode(), Deadline(deadline.left + _OVERTIME))
        report, traces = answer_in(os.fsdecode(child.output))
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
    return report.with_notes(*notes)


def _run_as(state_dir: StateDir, task: bytes, deadline: Deadline) -> helper_process.Finished:
    """It has a session of its own and only pipes, so it cannot reach root's terminal."""
    user = state_dir.user
    identity = {"user": user.uid, "group": user.gid, "extra_groups": user.groups} if user.uid else {}
    argv = [sys.executable, "-I", *FAR_END]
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
    problem = unchecked(
        state_dir.path, f"the runs of user {state_dir.user.name} were not checked: {text.masked(reason)}"
    )
    return Report(items=(problem,))
