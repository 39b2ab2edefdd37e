"""`jobtrack hook`: what a runner does before and after each of its jobs.

Nothing of it may show in the job's log, fail the job or hang it. So all work is done in helper processes, which have
a time limit, and which write their warnings to a file.
"""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from jobtrack import ci
from jobtrack.base import clock, hung, log, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.helper_process import Helper
from jobtrack.base.log import never_raising
from jobtrack.base.settings import Options
from jobtrack.kinds.slurm.record import record_session
from jobtrack.ledger import log_files, updates
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import RUN_SESSION, RUNNER_SESSION, Ended, Seen
from jobtrack.ledger.run import id_of_hook
from jobtrack.linux import mark, place, procfs, programs
from jobtrack.linux.procfs import Process
from jobtrack.linux.signals import CANCELS
from jobtrack.reap import choose
from jobtrack.reap.steps import observe, reap
from jobtrack.record import capture, hooked, opening, runs
from jobtrack.record.capture import Exports, Following, usable_directories
from jobtrack.record.guards import start_guard_of_job
from jobtrack.record.runs import Recorded
from jobtrack.results import CiJob, RunEnd
from jobtrack.rules import selection
from jobtrack.supervise import sweep

T = TypeVar("T")
_RECORD_TIMEOUT = 10.0
_LOG_TIMEOUT = 1.0
_REAP_OVERTIME = 5.0


def before_job(*, observe: bool) -> str:
    """Returns the lines for the job's shell to evaluate."""
    job = ci.own_job()
    # A project's script may call the hook again after the runner has called it.
    has_been_called = mark.same_family(hooked.hook_run_id(), opening.carried(0, os.environ))
    if not job or has_been_called:
        return ""
    hook = _Hook(job)
    if settings.DISABLE.read():
        hook.log(log_files.DISABLED, log_files.JOBS)
        return ""
    # Before the sweep, which may take long. Until then the metrics would count the job as one without the hook.
    hook.log(log_files.OBSERVED if observe else log_files.PROTECTED, log_files.JOBS)
    earlier_step = hook.attempt(
        "sweep",
        partial(sweep.before_a_job, hook.directories, hook.options, observe=observe),
        hook.options.deadline + _REAP_OVERTIME,
    )
    exports = hook.attempt(
        "record the job",
        partial(_start, job, os.getpid(), hook.directories, hook.options, earlier_step or "", observe=observe),
        _RECORD_TIMEOUT,
    )
    return _as_shell(exports) if exports else ""


def after_job() -> None:
    job = ci.own_job()
    if job and not settings.DISABLE.read():
        hook = _Hook(job)
        finish = partial(_finish_from_inside, hook.directories, hook.options)
        hook.attempt("reap the job", finish, hook.options.deadline + _REAP_OVERTIME)


class _Hook:
    def __init__(self, job: CiJob) -> None:
        self._job = job
        complaints = [f"{complaint}. The default is used" for complaint in settings.drop_bad_variables()]
        # The output directory is the project's. A file of the hook's there could change what the job does.
        self.directories = usable_directories(None, complaints.append)._replace(output=None)
        for complaint in complaints:
            self.log(complaint)
        self.options = settings.options()

    def attempt(self, action: str, work: Callable[[], T], seconds: float) -> T | None:
        def with_log() -> T:
            sys.stderr = log_files.Writer(self.directories.state, self._job.title)
            if log.is_verbose():
                log.be_verbose(log_files.Writer(self.directories.state, self._job.title, log_files.VERBOSE))
            return work()

        helper = Helper(with_log, unsafe=True)
        return helper.result_or(Deadline(seconds), lambda failure: self.log(f"cannot {action}: {failure}"))

    def log(self, message: str, name: str = log_files.WARNINGS) -> None:
        writer = log_files.Writer(self.directories.state, self._job.title, name)
        Helper(partial(writer.write, message), unsafe=True).result_or(Deadline(_LOG_TIMEOUT), if_failed=str)


def _as_shell(exports: Exports) -> str:
    lines = [f"export {name}={shlex.quote(value)}" for name, value in exports.variables.items()]
    if exports.first_on_path:
        lines.append(f'export PATH={shlex.quote(exports.first_on_path)}"${{PATH:+:$PATH}}"')
    return "".join(f"{line}\n" for line in lines)


def _root_of(job: CiJob, hook: int) -> Process:
    """`hook` is the PID of the hook's command. Raises WrongCall where no process spans the job."""
    system = ci.system_of(job)
    if not system.spanning_process:
        raise WrongCall(f"no process spans a {job.provider} build: use `jobtrack run` in its steps")
    if not system.after_script:
        if not (worker := ci.job_shell(job, hook)):
            raise WrongCall(f"the process that runs this {job.provider} job is not among the hook's ancestors")
        return runs.own_process(worker.pid)
    shell = _reader_of_output(hook)
    if not shell or not programs.is_shell(procfs.argv(shell)) or programs.is_interactive_shell(shell):
        raise WrongCall('the job\'s shell has to call it, as in: eval "$(jobtrack hook)"')
    return runs.own_process(shell.pid)


def _reader_of_output(hook: int) -> Process | None:
    """The shell that will evaluate it. A subshell or a wrapper in between has the same output as the hook."""
    output = procfs.link(f"/proc/{hook}/fd/1")
    return next((one for one in procfs.ancestors(hook) if procfs.link(f"/proc/{one.pid}/fd/1") != output), None)


def _start(
    job: CiJob, hook: int, directories: Directories, options: Options, earlier_step: str, *, observe: bool
) -> Exports:
    """Makes the whole job a run: records the process that its commands come from, and gives it capture and a guard."""
    root = _root_of(job, hook)
    recorded = _record(root, directories, earlier_step, observe=observe)
    variables = dict.fromkeys((settings.RUN_VARIABLE, settings.HOOK_VARIABLE), recorded.run_id) | hung.variables()
    captured = None
    with never_raising("capture what the job starts"):
        captured = hung.give_up_in_time("capture what the job starts", partial(_capture, recorded, root))
    with never_raising("start the guard"):
        start_guard_of_job(recorded, options, root, CANCELS if ci.system_of(job).after_script else ())
    exports = Exports(variables | captured.variables, captured.first_on_path) if captured else Exports(variables)
    ci.system_of(job).hand_to_later_steps(*exports)
    return exports


def _record(root: Process, directories: Directories, earlier_step: str, *, observe: bool) -> Recorded:
    """What the root has started before, such as an agent of the runner's own set-up, gets no mark.

    GitLab calls the hook again for a job's `release:` step. That step's run goes with the run of the earlier step.
    """
    enclosing = opening.unless_of_another_job(opening.enclosing_run(root), directories)
    run_id = id_of_hook(place.here(), root.identity, enclosing)
    mark.write(root.pid, mark.RUN, run_id)
    opened = opening.of_root(root, run_id, enclosing, directories)
    opened = opened._replace(exported=True, hooked=True, observed=observe, parent=earlier_step or opened.parent)
    journal = Journal(directories, run_id, opened)
    return Recorded(journal, opened, journal.add(opened))


def _capture(recorded: Recorded, root: Process) -> Exports:
    slurm, shell = not settings.NO_CAPTURE.read(), recorded.opened.shell
    ssh: Sequence[str] = ()
    with never_raising("follow ssh"):
        ssh = capture.ssh_patterns()
    tmp = settings.TMP.read() and not recorded.opened.observed
    exports = capture.set_up(recorded, Following(slurm, settings.CONTAINERS.read(), ssh, tmp))
    if slurm and shell and root.session == shell.pid:  # As under `su`.
        record_session(recorded.journal, root.session, RUN_SESSION)
    elif slurm:
        checkout = os.path.realpath(ci.checkout_of(ci.own_environ()))
        record_session(recorded.journal, root.session, RUNNER_SESSION, directory=checkout)
    return exports


def _finish_from_inside(directories: Directories, options: Options) -> None:
    """For the last hook of a job, while the process that spans the job still lives."""
    deadline = Deadline(options.deadline)
    ledger = Ledger.read(directories, deadline)
    view = ledger.view
    runs = [run for run in ledger.runs.values() if run.opened.hooked and view.in_this_job(run) and view.root_lives(run)]
    if not runs or not view.ci:
        return
    if (ending := ci.ending_of_job(ci.own_environ())) is not RunEnd.UNKNOWN:
        updates.add(ledger, [(run, Ended(clock.now(), ending)) for run in runs], deadline)
    if not ci.system_of(view.ci).kills_after_last_hook:  # The project's own hooks may come next.
        return
    if runs[0].opened.observed:
        observe(ledger, runs, options, deadline, selection.GUARD)
    else:
        seen = Seen(clock.now(), procfs.now())  # The job's sessions have lasted until now.
        reap(choose.exactly(ledger, [run.plus([seen]) for run in runs]), options, deadline, selection.GUARD)
