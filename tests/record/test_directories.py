"""A job does not wait for jobtrack's directories, and finds none of them in its way."""

import sys

import pytest

from tests.support.runner import HOOK
from tests.support.sandbox import PROGRAMS, RUN, gitlab, wait_until
from tests.support.slurm import HELD

PLUGIN = ["pytest", "-qs", "-p", "jobtrack", "-p", "no:cacheprovider", "--jobtrack"]
SET_UPS = {
    "run": [*RUN, "bash", "-e", "step.sh"],
    "plugin": PLUGIN,
    "hook": ["bash", "-ec", f"{HOOK}; bash -e step.sh; true"],
}


def job_with(box, script):
    box.write("step.sh", script)
    box.write("test_it.py", "import subprocess\ndef test_it(): subprocess.check_call(['bash', '-e', 'step.sh'])")
    return gitlab(1, JOBTRACK_AFTER_SCRIPT_WAIT="0", PYTHONDONTWRITEBYTECODE="1")


def while_hung(folder):
    return ["unshare", "--mount", sys.executable, PROGRAMS / "hung_mount.py", folder]


@pytest.mark.root
@pytest.mark.parametrize(
    ("set_up", "variables"),
    [
        ("run", "HOME OUTPUT_PATH"),
        ("run", "JOBTRACK_OUTPUT_DIR PATH"),
        ("hook", "HOME"),
        ("plugin", "XDG_STATE_HOME"),  # pytest itself reads the home directory.
    ],
)
def test_the_job_runs_and_is_tracked_with_one_warning_whatever_hangs(box, slurm, set_up, variables):
    hung = box.folder("x/nfs")
    env = job_with(box, f"jobtrack record-job $(sbatch --parsable {HELD}); touch ran")
    env |= {"JOBTRACK_STATE_DIR": None, "JOBTRACK_OUTPUT_DIR": None}
    for variable in variables.split():
        env[variable] = f"{box.env['PATH']}:{hung}/bin" if variable == "PATH" else hung / "ci"
    command = [*SET_UPS[set_up], *["test_it.py", "--jobtrack-guard"] * (set_up == "plugin")]
    result = box.run([*while_hung(hung), *command], env, timeout=60)
    assert result.code == 0, result
    assert (box.path / "ran").exists()
    hook_logs = "".join(log.read_text() for log in box.path.glob("local/*/state/hook.log"))
    assert (hook_logs if set_up == "hook" else result.err).count("no answer from") == 1
    assert "does not answer" not in result.err
    wait_until(lambda: not slurm.queue())


@pytest.mark.root
def test_a_link_into_a_hung_mount_costs_only_the_capture(box):
    (box.folder("bin") / "sbatch").symlink_to(box.folder("nfs") / "sbatch")
    env = {"PATH": f"{box.path}/bin:{box.env['PATH']}"}
    result = box.run([*while_hung(box.path / "nfs"), *RUN, "echo", "ran"], env, timeout=60)
    assert result.out == "ran\n"
    assert result.err.count("does not answer") == 1


@pytest.mark.root
@pytest.mark.parametrize("folder", ["state", "out"])
def test_commands_and_sbatch_go_on_when_a_directory_begins_to_hang(box, slurm, folder):
    script = ["sh", "-ec", f"date; sbatch {HELD}"]
    result = box.run([*RUN, *while_hung(box.path / folder), *script], timeout=60)
    assert result.code == 0, result
    assert result.err.count("does not answer") == 1
    assert slurm.queue() == {}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_output_path_stays_free_for_the_projects_file(box, set_up):
    env = job_with(box, 'jobtrack doctor || true; jobtrack spare -- true; echo {} >"$OUTPUT_PATH"')
    env |= {"JOBTRACK_OUTPUT_DIR": None, "OUTPUT_PATH": "result.json"}
    assert box.run(SET_UPS[set_up], env).code == 0
    assert (box.path / "result.json").read_text() == "{}\n"
    assert box.reap(env=env).code == 0


def test_the_plugins_fixture_does_not_create_output_path(box):
    box.write("test_it.py", "def test_it(jobtrack): jobtrack.defer('true'); jobtrack.spare_job(12)")
    assert box.run(PLUGIN, {"JOBTRACK_OUTPUT_DIR": None, "OUTPUT_PATH": "result.json"}).code == 0
    assert len(box.records("owns")) == 1
    assert not (box.path / "result.json").exists()


@pytest.mark.parametrize("set_up", ["run", "plugin"])
def test_output_path_is_used_if_it_is_a_directory(box, set_up):
    env = job_with(box, "true") | {"JOBTRACK_OUTPUT_DIR": None, "OUTPUT_PATH": box.folder("results")}
    assert box.run(SET_UPS[set_up], env).code == 0
    assert (box.path / "results/pytest.pid").exists()


@pytest.mark.parametrize(
    "variables",
    [
        {"HOME": "{}", "CI_PROJECT_DIR": "{}"},
        {"HOME": "{}/.home", "XDG_STATE_HOME": "{}/.state", "CI_PROJECT_DIR": "{}"},
        {"HOME": "{}/.home"},
        {"HOME": "."},
    ],
    ids=["the checkout", "inside it", "known by its .git", "relative"],
)
def test_nothing_is_written_into_a_checkout_that_is_the_home(box, variables):
    checkout = box.folder("app")
    names = [] if "CI_PROJECT_DIR" in variables else [box.folder("app/.git").name]
    env = gitlab(1, JOBTRACK_STATE_DIR=None, JOBTRACK_OUTPUT_DIR=None)
    env |= {name: value.format(checkout) for name, value in variables.items()}
    run = box.start_run("double_fork", env=env, cwd=checkout)
    assert box.reap(env=env, cwd=checkout).code == 0
    assert run.left() == set()
    assert [path.name for path in checkout.iterdir()] == names


@pytest.mark.root
@pytest.mark.parametrize("home", [None, "", "/", "/nonexistent"])
def test_a_user_without_an_account_or_a_home_writes_nothing_here_and_root_finds_the_run(box, home):
    checkout = box.folder("app")
    env = gitlab(1, JOBTRACK_STATE_DIR=None, JOBTRACK_OUTPUT_DIR=None, HOME=home)
    run = box.start_run("double_fork", env=env, cwd=checkout, user=23457)
    assert list(checkout.iterdir()) == []
    run.kill_root()
    (journal,) = box.path.glob("local/jobtrack-23457/state/runs/*")
    assert box.reap("--run", journal.name[:8]).item(run.pid("double_fork"))["outcome"] == "ended"
