"""What a CI job's reap finds without a record, what it says of earlier jobs, and runs that have left nothing."""

import os
import shlex
import sys
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.runner import HOOK, BuildkiteJob, GitHubJob, GitLabJob, JenkinsJob
from tests.support.sandbox import gitlab, unfolded, wait_until
from tests.support.slurm import HELD

SYSTEMS = pytest.mark.parametrize("system", [GitLabJob, GitHubJob, BuildkiteJob, JenkinsJob], ids=lambda one: one.name)


@pytest.fixture(autouse=True)
def with_default_directories(box):
    del box.env["JOBTRACK_OUTPUT_DIR"], box.env["JOBTRACK_STATE_DIR"]


def leaking(workers, kind="double_fork", first="true", then="true"):
    """A line that records a process, which leaves a worker and exits."""
    script = shlex.quote(f"{first}; {workers.script(kind)}; {then}")
    code = "import os, sys; from jobtrack import JobTracker; JobTracker.record_pid(); os.system(sys.argv[1])"
    return f"{sys.executable} -c '{code}' {script}"


def reap_in(job, *flags, **variables):
    job.step(f"jobtrack reap {' '.join(flags)} >report || echo exit $? >>report", **variables)
    return unfolded((job.checkout / "report").read_text())


@SYSTEMS
@pytest.mark.parametrize("home", ["$PWD/../another-home", "/proc/read-only"])
def test_its_marked_processes_are_ended_and_another_jobs_stay(box, system, home):
    ours, theirs, job, neighbour = box.workers(), box.workers(), system(box, 1), system(box, 2)
    neighbour.begin_step(f"HOME={home} {leaking(theirs)}")
    job.step(f"HOME={home} {leaking(ours, then=ours.script('retitled'))}")
    report = reap_in(job)
    assert ours.left() == set(), report
    assert theirs.left() == {"double_fork"}
    assert report.endswith("Clean, as far as could be traced.\n")
    assert reap_in(job) == "Nothing was recorded.\n"


@pytest.mark.parametrize("accident", ["a read-only home", "the same after a recorded run", "a full disk"])
def test_one_that_shows_no_job_is_unknown_and_the_step_that_is_offered_ends_it(box, accident):
    workers, job = box.workers(), GitLabJob(box, 1)
    if accident == "the same after a recorded run":
        job.step("jobtrack record-pid $$")
    if accident == "a full disk":  # A file can still be made, and stays empty.
        job.step(f"(ulimit -S -f 0; {leaking(workers, 'retitled', first='ulimit -S -f unlimited')}) >/dev/null 2>&1")
        assert [path.read_text() for path in box.journals(box.path / ".local/state/jobtrack/runs")] == [""]
    else:
        job.step(f"HOME=/proc/read-only {leaking(workers, 'retitled')}")
    report = reap_in(job)
    assert "did not start it" not in report
    assert report.endswith("Not known to be clean.\nexit 3\n")
    assert workers.left()
    assert box.shell(report.partition("If it is this job's: ")[2].partition("\n")[0]).code == 0
    assert not workers.left()


def test_of_a_run_with_a_torn_journal_only_the_processes_are_named_as_doubtful(box):
    workers, job = box.workers(), GitLabJob(box, 1)
    job.step(leaking(workers, "retitled"))
    (journal,) = box.journals(box.path / ".local/state/jobtrack/runs")
    journal.write_text(journal.read_text()[:30])
    (line,) = [line for line in reap_in(job).splitlines() if "may be this job's" in line]
    assert f"pid {workers.pid('retitled')} " in line


@pytest.mark.parametrize("why", ["it is older than the job", "its starter lives"])
def test_a_neighbours_that_shows_no_job_makes_no_reap_unknown(box, why):
    elsewhere, job = {"HOME": box.folder()}, GitLabJob(box, 1)
    theirs = box.start_run("retitled", env=elsewhere)
    if why != "its starter lives":
        theirs.kill_root()
    started = datetime.now(timezone.utc) + timedelta(seconds=100 if why == "it is older than the job" else -100)
    assert "exit" not in reap_in(job, CI_JOB_STARTED_AT=started.isoformat())
    assert theirs.left() == {"retitled"}


def test_what_an_earlier_reap_has_left_on_purpose_stays(box):
    workers, job = box.workers(), GitHubJob(box, 1)
    job.variables["RUNNER_TRACKING_ID"] = "github_1"
    job.step(leaking(box.workers(), then=f"RUNNER_TRACKING_ID=kept {workers.script('double_fork')}"))
    assert "spared" in reap_in(job)
    assert reap_in(job) == "Nothing was recorded.\n"
    assert workers.left()


def test_a_project_with_its_own_state_directory_does_not_end_what_the_hook_observes(box):
    workers, job = box.workers(), GitLabJob(box, 1)
    job.step("export JOBTRACK_OBSERVE=1", HOOK, workers.script("double_fork"))
    assert "exit" not in reap_in(job, JOBTRACK_STATE_DIR=box.folder())
    assert workers.left()


@pytest.mark.parametrize("recording", ["JobTracker.record_job(job)", "os.system(f'jobtrack record-job {job}')"])
@pytest.mark.parametrize("change", ["os.environ['HOME'] = elsewhere", "os.environ['XDG_STATE_HOME'] = elsewhere"])
def test_a_test_that_changes_its_home_records_where_the_run_began(box, slurm, recording, change):
    lines = ["import os", "from jobtrack import JobTracker", "JobTracker.record_pid()"]
    lines += [f"elsewhere, job = '{box.folder()}', {slurm.submit('--hold')}", change, recording]
    job = GitLabJob(box, 1)
    job.step(f"{sys.executable} {box.write('tests.py', chr(10).join(lines))}")
    assert "cancelled 1 Slurm job" in reap_in(job)
    assert slurm.queue() == {}


def test_a_reap_names_the_sweep_while_an_earlier_job_has_left_something(box):
    abandoned, alive, job = box.workers(), box.workers(), GitLabJob(box, 4)
    GitLabJob(box, 1).step("jobtrack record-pid $$")
    GitLabJob(box, 2).begin_step(leaking(alive))
    assert "note" not in reap_in(job)
    (earlier := GitLabJob(box, 3)).step(leaking(abandoned))

    (note,) = [line for line in reap_in(job).splitlines() if "sweep" in line]

    assert note.startswith(f"note: GitLab job {earlier.id} has left something on this host")
    assert abandoned.left()
    job.step(note.partition("To end it: ")[2])
    assert not abandoned.left()
    assert alive.left()
    assert "note" not in reap_in(job)


@pytest.mark.parametrize("has_output", [False, True])
def test_runs_outside_ci_that_have_left_nothing_are_finished_and_do_not_pile_up(box, slurm, has_output):
    box.env |= {"JOBTRACK_OUTPUT_DIR": box.output} if has_output else {}
    for line in ("true", f"job=$(sbatch --parsable {HELD}); jobtrack record-job $job; scancel $job", "true"):
        box.shell(f"jobtrack record-pid $$; {line}; true")
    wait_until(lambda: not slurm.queue())
    assert [run["state"] for run in box.jobtrack("status", "--json").json["runs"]] == ["finished"]

    box.shell(leaking(workers := box.workers()))

    assert sorted(run["state"] for run in box.jobtrack("status", "--json").json["runs"]) == ["abandoned", "finished"]
    result = box.reap()
    assert result.code == (0 if has_output else 2)
    assert len([run for run in result.json["runs"] if run["left"]]) == len(workers.left()) == (not has_output)
    assert len(box.journals(box.path / ".local/state/jobtrack/runs")) == (not has_output)


def test_a_neighbour_that_records_itself_while_the_reap_begins_is_not_taken_for_unrecorded(box):
    neighbour = box.workers()
    program = f"""
        import subprocess
        from jobtrack.base import clock, settings
        from jobtrack.ledger.directories import Directories
        from jobtrack.ledger.reader import Ledger
        from jobtrack.reap import choose, unrecorded

        choice = choose.by_rules(Ledger.read(Directories.from_settings(), clock.Deadline(30)))
        subprocess.run(["env", "CI_JOB_ID=", "sh", "-c", {leaking(neighbour)!r}], check=True)
        print(unrecorded.added_to(choice, settings.options(), clock.Deadline(30)).items)
    """
    job = gitlab(f"52{os.getpid()}", CI_JOB_STARTED_AT=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"))
    result = box.python(program, env=job)
    assert result.code == 0, result
    assert f"id='{neighbour.pid('double_fork')}'" not in result.out
