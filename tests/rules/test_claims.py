"""What another live job or run claims, uses or has started is left, whatever a mark or a record says."""

import json
import shlex
import shutil
import sys

import pytest

from tests.support.guards import guards
from tests.support.runner import HOOK, BuildkiteJob, GitHubJob, GitLabJob, JenkinsJob
from tests.support.sandbox import PROGRAMS, RUN, alive, gitlab, wait_until

DAEMON = f"{sys.executable} {PROGRAMS}/daemon.py"

on_each_system = pytest.mark.parametrize(
    "system", [GitLabJob, GitHubJob, BuildkiteJob, JenkinsJob], ids=lambda system: system.name
)


def sweep(box):
    result = box.jobtrack("sweep", "--json", "--older-than=0")
    assert result.code == 0, result
    return result


def text_of(path):
    return wait_until(lambda: path.exists() and path.read_text())


@pytest.mark.parametrize(
    ("system", "through"),
    [(GitLabJob, ""), (GitLabJob, "env -i"), (GitHubJob, "env -i"), (BuildkiteJob, ""), (JenkinsJob, "env -i")],
)
def test_a_daemon_stays_while_a_job_without_jobtrack_is_connected_to_it(box, system, through):
    starter, client = GitLabJob(box, 1), system(box, 2)
    starter.begin_step("jobtrack record-pid $$", f"{DAEMON} serve {box.path}")
    client.begin_step(f"({through} {DAEMON} use {box.path} && echo built >result || echo failed >result) &")
    text_of(box.path / "work.pid")
    pid = int(text_of(box.path / "daemon.pid"))
    starter.end_step()

    assert box.reap(env=starter.variables).item(pid)["outcome"] == "spared"
    sweep(box)
    (box.path / "enough").touch()
    assert text_of(client.checkout / "result") == "built\n"

    client.end_step()
    client.end()
    assert sweep(box).item(pid)["outcome"] == "ended"
    assert not alive(pid)
    assert box.journals() == []


@pytest.mark.parametrize("first_line", ["true", HOOK], ids=["without jobtrack", "with the hook"])
def test_the_job_of_a_runner_that_the_run_has_started_stays_with_its_subtree(box, first_line):
    """All of it has the run's mark, and one of its workers has none of its job's variables."""
    leak, theirs = box.workers(), box.workers()
    script = [
        *(f"export {name}={value}" for name, value in gitlab(GitLabJob(box, 2).id).items()),
        first_line,
        theirs.script("plain_child"),
        f"env -i {theirs.script('setsid')}",
        f"sh -c 'until [ -e {box.path}/go ]; do sleep 0.05; done'",
        f"echo passed >{box.path}/result",
    ]
    box.write("script", "\n".join(script))
    (runner := box.path / "gitlab-runner").symlink_to(shutil.which("bash"))
    without_the_job = shlex.join(["env", "-i", *(f"{name}={value}" for name, value in box.env.items())])
    maintenance = GitLabJob(box, 1)
    maintenance.begin_step(
        "export JOBTRACK_AFTER_SCRIPT_WAIT=0",
        HOOK,
        leak.script("double_fork"),
        f"{without_the_job} setsid -f {runner} -c 'setsid bash <{box.path}/script; sleep 600'",
    )
    theirs.ready("setsid")
    first_guard = min(box.records("guarded"), key=lambda record: record["time"])["guard"]
    maintenance.end_step()
    wait_until(lambda: not alive(first_guard["pid"]))

    assert leak.left() == set()
    assert theirs.left() == {"plain_child", "setsid"}
    sweep(box)
    assert theirs.left() == {"plain_child", "setsid"}
    (box.path / "go").touch()
    assert text_of(box.path / "result") == "passed\n"


def test_two_jobs_that_differ_only_in_their_workspaces_leave_each_other(box):
    """Gitea runs the cells of a matrix like that."""
    cells = [GitHubJob(box, 1, checkout=box.folder()).variables for _ in range(2)]
    own, other = (box.start_run("double_fork", env=cell) for cell in cells)
    assert box.reap(env=cells[0]).code == 0
    assert own.left() == set()
    assert other.left()
    assert alive(other.pid("root"))


@pytest.mark.parametrize("env", [{}, {"TF_BUILD": "True"}], ids=["cron", "an unknown CI system"])
@pytest.mark.parametrize("first", ["has left a worker", "has cleaned up"])
def test_of_a_run_that_is_over_and_a_live_one_a_reap_without_a_terminal_takes_only_the_first(box, env, first):
    live, over = box.start_run("double_fork", env=env), box.workers()
    script = over.script("double_fork")
    command = ["sh", "-c", f"jobtrack record-pid $$; {script}"]
    assert box.run([*RUN, "sh", "-c", script] if first == "has cleaned up" else command, env).code == 0

    result = box.reap(env=env)

    assert over.left() == set()
    assert live.left()
    assert alive(live.pid("root"))
    assert [run["pid"] for run in result.json["runs"] if run["left"]] == [live.pid("root")]


@pytest.mark.parametrize("recording", ["true", "jobtrack record-pid $$"], ids=["outside any run", "in a run"])
def test_the_next_leg_of_a_matrix_on_one_runner_is_another_job(box, recording):
    first = GitHubJob(box, 1)
    first.step(recording, "mkdir build", "jobtrack record-path build", "jobtrack defer -- touch undone")
    first.end()
    second = GitHubJob(box, 1, checkout=first.checkout)
    second.step(
        "mkdir own", "jobtrack record-path own", "jobtrack sweep --json --include-recent >swept", "jobtrack reap"
    )

    swept = json.loads((first.checkout / "swept").read_text())
    assert sorted(run["state"] for run in swept["runs"]) == ["abandoned", "running"]
    assert {path.name for path in first.checkout.iterdir()} == {"build", "swept"}


@pytest.mark.parametrize("reaper", ["a sweep", "the guard"])
def test_a_daemon_stays_while_the_next_leg_of_a_matrix_is_connected_to_it(box, reaper):
    first = GitHubJob(box, 1)
    second = GitHubJob(box, 1, checkout=first.checkout)
    first.begin_step(f"jobtrack record-pid $$ {'--guard' * (reaper == 'the guard')}", f"{DAEMON} serve {box.path}")
    second.begin_step(f"({DAEMON} use {box.path} && echo built >result || echo failed >result) &")
    text_of(box.path / "work.pid")
    first.end_step()
    first.end()

    if reaper == "a sweep":
        sweep(box)
    wait_until(lambda: box.records("reaped"))

    (box.path / "enough").touch()
    assert text_of(second.checkout / "result") == "built\n"


@pytest.mark.parametrize("system", [GitLabJob, GitHubJob])
def test_a_client_that_has_lost_its_parent_counts_for_as_long_as_its_job_is_alive(box, system):
    starter, client = GitLabJob(box, 1), system(box, 2)
    starter.begin_step("jobtrack record-pid $$", f"{DAEMON} serve {box.path}")
    client.begin_step(f"({DAEMON} use {box.path} &)")
    text_of(box.path / "work.pid")
    pid = int(text_of(box.path / "daemon.pid"))
    starter.end_step()
    assert box.reap(env=starter.variables).item(pid)["outcome"] == "spared"

    client.end_step()
    client.end()
    assert sweep(box).item(pid)["outcome"] == "ended"


def test_a_cell_of_a_jenkins_matrix_leaves_what_a_cell_with_another_output_directory_may_need(box):
    cell, own, server = JenkinsJob(box, 1), JenkinsJob(box, 1), box.workers()
    cell.step("jobtrack record-pid $$", server.script("double_fork"), STAGE_NAME="test")
    own.step("jobtrack run -- true", "jobtrack reap || [ $? = 2 ]", STAGE_NAME="test", JOBTRACK_OUTPUT_DIR=box.folder())
    assert server.left()


@pytest.mark.parametrize("has_output_directory", [True, False])
@pytest.mark.parametrize("other_branch", ["between two steps", "in a later stage"])
def test_a_jenkins_stage_leaves_what_a_parallel_branch_may_need(box, other_branch, has_output_directory):
    if not has_output_directory:
        box.env["JOBTRACK_OUTPUT_DIR"] = None
    branch, own, server = JenkinsJob(box, 1), JenkinsJob(box, 1), box.workers()
    branch.step("jobtrack record-pid $$", server.script("double_fork"), STAGE_NAME="start db")
    if other_branch == "in a later stage":
        branch.begin_step("true", STAGE_NAME="integration")
        own.step("jobtrack reap", STAGE_NAME="clean up")
    else:
        own.step("jobtrack run -- true", "jobtrack reap || [ $? = 2 ]", STAGE_NAME="unit")
    assert server.left()
    own.step("jobtrack reap", STAGE_NAME="Declarative: Post Actions")
    assert server.left() == set()


def dead_job_with_a_build_folder(box, system=GitLabJob):
    job = system(box, 1)
    job.step("jobtrack record-pid $$", "mkdir build", "jobtrack record-path build")
    job.end()
    return job, job.checkout / "build"


@on_each_system
def test_a_path_in_a_checkout_is_left_by_sweeps_and_other_jobs_and_goes_for_a_person_who_names_the_run(box, system):
    """The runner unpacks the next job's artifacts there before that job has any process."""
    dead, build = dead_job_with_a_build_folder(box, system)
    artifact = box.write(build / "app.whl", "")
    item = sweep(box).item(build)
    assert item["outcome"] == "spared"
    sweep(box)
    assert len(box.records("reaped", box.state / "runs")) == 1

    following = system(box, 2, checkout=dead.checkout)
    following.step("export JOBTRACK_OLDER_THAN=0", "jobtrack sweep", "jobtrack reap")
    following.end()
    assert artifact.exists()

    assert box.reap("--run", item["run"]).item(build)["outcome"] == "ended"
    assert not build.exists()


def test_the_next_jobs_hook_leaves_a_path_in_a_checkout_and_its_own_job_removes_it(box):
    dead, build = dead_job_with_a_build_folder(box)
    artifact = box.write(build / "app.whl", "")
    GitLabJob(box, 2, checkout=dead.checkout).step(HOOK, JOBTRACK_AFTER_SCRIPT_WAIT=0)
    wait_until(lambda: not guards(box))
    assert artifact.exists()

    dead.step("jobtrack reap", CI_JOB_STATUS="failed")
    assert not build.exists()


@pytest.mark.parametrize(
    ("system", "between_commands"),
    [(GitLabJob, True), (GitHubJob, False), (BuildkiteJob, False), (JenkinsJob, False)],
    ids=["GitLab, between two commands", "GitHub", "Buildkite", "Jenkins"],
)
def test_no_sweep_runs_an_undo_command_where_a_job_without_jobtrack_works(box, system, between_commands):
    """Between two commands, no process of a GitLab job shows that job's variables."""
    dead = GitLabJob(box, 1)
    dead.step("jobtrack record-pid $$", "mkdir build", "jobtrack record-path build", "jobtrack defer -- touch undone")
    assert box.reap("--dry-run", env=dead.variables).items("command", "planned")
    live = system(box, 2, checkout=dead.checkout)
    live.begin_step("touch build/a.o", between_commands=between_commands)

    sweep(box)
    assert sorted(path.name for path in dead.checkout.rglob("*")) == ["a.o", "build"]

    live.end_step()
    live.end()
    sweep(box)
    assert (dead.checkout / "undone").exists()


def test_no_sweep_runs_an_undo_command_where_an_orphan_of_a_live_job_works(box):
    dead, live, shared = GitLabJob(box, 1), GitHubJob(box, 2), box.folder()
    dead.step("jobtrack record-pid $$", f"cd {shared}", "jobtrack defer -- touch undone")
    live.begin_step(f"(cd {shared}; sleep 600 &)")
    sweep(box)
    assert not (shared / "undone").exists()

    live.end_step()
    live.end()
    sweep(box)
    assert (shared / "undone").exists()


@pytest.mark.parametrize("limit", ["unlimited", "1000"], ids=["with a mark", "where no mark can be set"])
def test_a_reap_does_not_wait_for_a_spared_daemon_that_keeps_starting_commands(box, limit):
    daemon = box.path / "sccache"
    daemon.symlink_to(shutil.which("bash"))
    work = f"while :; do sleep 0.2 & sleep 0.003; : >{box.path}/working; done"
    script = f"setsid -f {daemon} -c '{work}' &>/dev/null; until [ -e {box.path}/working ]; do sleep 0.01; done"

    result = box.jobtrack("run", "--verbose", "--", "bash", "-c", script, via=["prlimit", f"--locks={limit}"])

    assert result.code == 0, result
    assert 1 <= result.err.count("processes: ending") <= 3
    (box.path / "working").unlink()
    wait_until((box.path / "working").exists)
