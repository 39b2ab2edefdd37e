"""Every command gives the same answer about the same run, in each state and on each CI system."""

import itertools
import os
import shlex
import signal
import sys

import pytest

from tests.support.guards import waiting_guard
from tests.support.runner import HOOK, BuildkiteJob, GitHubJob, GitLabJob, JenkinsJob, SteppedJob
from tests.support.sandbox import alive, wait_until

CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "bash", "-c"]
RENAME = f"{sys.executable} -IS -c 'import _socket; _socket.sethostname(\"gpu07\")'"


class Case:
    """A job, and its one run. That starts a server, and never stops it."""

    def __init__(self, job):
        self.box, self.job, self.run = job.box, job, job.box.workers()
        # The words that take a command to where everyone but the job itself is.
        self.elsewhere = []
        self.hooks_deadline = "120"

    def start_tests(self, *before):
        self.job.begin_step(*before, f"{shlex.join(self.run.root_command('api', 'listening'))} &")
        self.root, self.port = self.run.pid("root"), self.run.ready("listening").split()[1]
        (self.journal,) = [path for path in self.box.journals() if self._root_in(path) == self.root]

    def _root_in(self, journal):
        return self.box.records_in(journal)[0]["root"]["pid"]

    def end_tests(self):
        os.kill(self.root, signal.SIGKILL)
        wait_until(lambda: not alive(self.root))

    def finish_step(self):
        self.start_tests()
        self.end_tests()
        self.job.end_step()


def its_tests_are_running(case):
    case.start_tests()


def between_two_steps(case):
    case.finish_step()
    case.box.env["JOBTRACK_OLDER_THAN"] = "10m"  # After so long without a record, a Jenkins build counts as over.


def in_a_later_step(case):
    case.finish_step()
    case.job.begin_step()


def in_after_script(case):
    case.finish_step()
    case.job.begin_step(CI_JOB_STATUS="success")


def between_two_commands_of_after_script(case):
    case.finish_step()
    case.job.begin_step(CI_JOB_STATUS="success", between_commands=True)


def its_guard_is_yet_to_reap(case):
    case.start_tests(HOOK)
    waiting_guard(case.box).suspend()
    case.end_tests()
    case.job.end_step()
    case.job.end()
    case.hooks_deadline = "3"  # The next job waits for that guard for half of this.


def the_run_around_it_goes_on(case):
    case.start_tests("jobtrack record-pid $$")
    case.end_tests()


def its_job_has_ended(case):
    case.finish_step()
    case.job.end()


def seen_from_another_pid_namespace(case):
    case.start_tests()
    case.elsewhere = [*CONTAINER, '"$@"; exit $?', "bash"]


def seen_from_another_host(case):
    case.start_tests()
    case.elsewhere = [*CONTAINER, f'{RENAME}; "$@"; exit $?', "bash"]


GITLAB, GITHUB, BUILDKITE, JENKINS, NO_CI = GitLabJob, GitHubJob, BuildkiteJob, JenkinsJob, SteppedJob
# Reports call a run that is winding up "running" too.
RUNNING, WINDING_UP, OVER, UNKNOWN = "running", "running", "abandoned", "unseen"

# fmt: off
TABLE = [
    # state                                answer      systems
    (its_tests_are_running,                RUNNING,    [GITLAB, GITHUB, BUILDKITE, JENKINS, NO_CI]),
    (between_two_steps,                    RUNNING,    [GITHUB, BUILDKITE]),
    (in_a_later_step,                      RUNNING,    [GITHUB, BUILDKITE]),
    (in_a_later_step,                      WINDING_UP, [GITLAB, JENKINS]),
    (in_after_script,                      WINDING_UP, [GITLAB]),
    (between_two_commands_of_after_script, WINDING_UP, [GITLAB]),
    (its_guard_is_yet_to_reap,             WINDING_UP, [GITLAB, GITHUB, BUILDKITE]),
    (the_run_around_it_goes_on,            WINDING_UP, [NO_CI]),
    (its_job_has_ended,                    OVER,       [GITLAB, GITHUB, BUILDKITE, JENKINS, NO_CI]),
    (between_two_steps,                    UNKNOWN,    [JENKINS]),
    (seen_from_another_pid_namespace,      UNKNOWN,    [GITLAB, BUILDKITE, JENKINS, NO_CI]),
    (seen_from_another_host,               UNKNOWN,    [GITLAB, GITHUB]),
]
# fmt: on
NEEDS_ROOT = (seen_from_another_pid_namespace, seen_from_another_host)


def status(case):
    report = case.box.jobtrack("status", "--json", via=case.elsewhere).json
    assert report["result"] != "clean"
    return next(run["state"] for run in report["runs"] if run["pid"] == case.root)


def who(case):
    result = case.box.jobtrack("who", "--json", "--port", case.port, via=case.elsewhere)
    return UNKNOWN if result.json["result"] == "unknown" else result.items()[0]["detail"]


def next_job(case):
    system = GITLAB if type(case.job) is NO_CI else type(case.job)
    return system(case.box, 9, via=case.elsewhere)


def another_jobs_reap(case):
    result = case.box.reap(env=next_job(case).variables, via=case.elsewhere)
    may_be_its_own = type(case.job) is NO_CI and case.run.left()
    assert result.code == (2 if may_be_its_own else 0)


def a_sweep(case):
    assert case.box.jobtrack("sweep", "--all", "--include-recent", via=case.elsewhere).code == 0


def a_persons_reap(case):
    result = case.box.reap(via=case.elsewhere)
    assert result.code == (2 if case.run.left() else 0), "it asks for a yes to what it leaves"


def the_next_jobs_hook(case):
    next_job(case).begin_step(HOOK, JOBTRACK_DEADLINE=case.hooks_deadline)
    log = case.box.state / "hook.log"
    assert not log.exists() or "cannot sweep" not in log.read_text()


def its_own_jobs_reap(case):
    assert case.box.reap(env=case.job.variables).code == 0


def expected(answer, system):
    """Whether each ends the run. That follows from the answer, and from whether the run is a CI job's."""
    is_over = answer == OVER
    if system is NO_CI:
        # Whoever reaps its directory counts as its job. It may be a person's work, so no hook takes it.
        return {the_next_jobs_hook: False, another_jobs_reap: is_over, a_sweep: is_over, its_own_jobs_reap: True}
    return {
        another_jobs_reap: False,
        a_sweep: is_over,
        a_persons_reap: is_over,
        the_next_jobs_hook: is_over,
        its_own_jobs_reap: True,
    }


def effect_of(command, case):
    """From elsewhere no signal reaches the server. There only the journal shows that a run was taken."""
    before = case.journal.read_bytes()
    command(case)
    if not case.run.left():
        return "ends it"
    return "leaves it" if case.journal.exists() and case.journal.read_bytes() == before else "takes it, and fails"


def rows():
    for state, answer, systems in TABLE:
        marks = [pytest.mark.root] if state in NEEDS_ROOT else []
        for system in systems:
            yield pytest.param(state, answer, system, id=f"{state.__name__}, {system.name}", marks=marks)


@pytest.mark.parametrize(("state", "answer", "system"), list(rows()))
def test_all_commands_agree(box, state, answer, system):
    box.env["JOBTRACK_OLDER_THAN"] = "0"  # So that a run's youth protects it from nobody.
    numbers = itertools.count(1)

    def new_case():
        case = Case(system(box, next(numbers)))
        state(case)
        return case

    case = new_case()
    seen = {"status": status(case), "who": who(case)}
    wanted = {"status": answer, "who": answer}
    for command, ends_it in expected(answer, system).items():
        case = case if case.run.left() else new_case()
        seen[command.__name__] = effect_of(command, case)
        wanted[command.__name__] = "ends it" if ends_it else "leaves it"
    assert seen == wanted
