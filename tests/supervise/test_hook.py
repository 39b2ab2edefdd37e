"""`jobtrack hook` on a GitLab runner, with projects that know nothing of jobtrack."""

import os
import signal
import sys

import pytest

from tests.support import history
from tests.support.guards import guards, wait_until_a_guard_waits_for
from tests.support.runner import HOOK, HookedJob
from tests.support.sandbox import CHECKOUT, JOB_SHELL, NOBODY, gitlab, wait_until
from tests.support.terminal import Terminal

TEST = """
import subprocess, time

def test_serve():
    subprocess.run({script!r}, shell=True, check=True)
    time.sleep({seconds})
"""
SUBMIT = "sbatch --hold --output=/dev/null --wrap true >/dev/null"


def leak(workers):
    return f"{{ {workers.script('double_fork')}; }} >/dev/null 2>&1"


def kill_guard(box):
    (guarded,) = box.records("guarded")
    os.kill(guarded["guard"]["pid"], signal.SIGKILL)
    wait_until(lambda: not guards(box))


def finished(box, *script, **how):
    job = HookedJob(box, 1, **how)
    job.start(*script)
    assert job.wait()
    return job


@pytest.mark.parametrize(
    ("end", "how", "ending"),
    [
        ("passes", {}, "exited"),
        ("cancel", {"trapping": True}, "cancelled"),
        ("forced cancel", {}, "cancelled"),
        pytest.param("cancel", {"su": True}, "cancelled", marks=pytest.mark.root),
    ],
    ids=["passes", "cancel", "forced cancel", "cancel under su"],
)
def test_a_jobs_worker_and_slurm_job_end_and_the_history_names_the_test(box, slurm, end, how, ending):
    box.folder("state")
    neighbour, neighbours_workers = HookedJob(box, 2, **how), box.workers()
    neighbour.start(leak(neighbours_workers), "sleep 600")
    neighbours_workers.ready("double_fork")
    job, workers = HookedJob(box, 1, CI_COMMIT_REF_NAME="main", CI_JOB_NAME="gpu", **how), box.workers()
    test = TEST.format(script=f"{SUBMIT}; {leak(workers)}", seconds=0 if end == "passes" else 600)
    (job.checkout / "test_a.py").write_text(test)
    job.start("pytest -q -p no:cacheprovider")
    workers.ready("double_fork")
    if end == "forced cancel":
        os.killpg(job.shell.pid, signal.SIGKILL)
    assert job.cancel() if end == "cancel" else job.wait()

    wait_until(lambda: list(box.state.glob("history/*.jsonl")) and not workers.left() and not slurm.queue())
    user = {"user": NOBODY} if how.get("su") else {}
    (entry,) = wait_until(lambda: history.listed(box, **user))
    assert [entry[key] for key in ("project", "job", "job_name", "branch")] == ["a/b", job.id, "gpu", "main"]
    assert entry["ending"] == ending
    assert (entry["leaks"] > 0) == (ending == "exited")
    assert {one["kind"] for one in entry["things"] if one["test"] == "test_a.py::test_serve"} == {"process", "job"}
    assert neighbours_workers.left()


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize("trouble", ["none", "a bad setting", "no state directory", "OUTPUT_PATH"])
def test_the_output_and_the_exit_code_stay_the_same(box, shell, trouble):
    env = {
        "none": {},
        "a bad setting": {"JOBTRACK_GRACE": "soon", "JOBTRACK_SSH": "a b;", "JOBTRACK_SLURM_BACKEND": "x"},
        "no state directory": {"JOBTRACK_STATE_DIR": box.write("file", "") / "state"},
        "OUTPUT_PATH": {"OUTPUT_PATH": "result.txt", "JOBTRACK_OUTPUT_DIR": None},
    }[trouble] | gitlab(1)
    body = "echo $? $-; ls; sleep 0 & wait; jobs; trap; echo error >&2; exit 7"
    results = [box.run([shell, "-euc", f"{line}; {body}"], env, cwd=box.folder()) for line in (":", HOOK)]
    assert repr(results[1]) == repr(results[0])
    assert not box.output.exists()


def test_a_bad_setting_is_logged_and_the_job_is_protected_anyway(box):
    workers = box.workers()
    finished(box, leak(workers), JOBTRACK_DEADLINE="soon")
    wait_until(lambda: not workers.left())
    assert "JOBTRACK_DEADLINE: 'soon' is not a duration" in (box.state / "hook.log").read_text()
    (check,) = [check for check in box.jobtrack("doctor", "--json").json["checks"] if check["name"] == "hook"]
    assert check["status"] == "warn"
    assert "JOBTRACK_DEADLINE" in check["detail"]


def test_after_script_still_finds_what_the_script_has_left(box):
    workers = box.workers()
    job = HookedJob(box, 1, JOBTRACK_AFTER_SCRIPT_WAIT="60")
    job.start(leak(workers))
    assert job.wait()
    between = box.jobtrack("sweep", "--older-than=0", "--json")
    assert between.json["runs"][0]["left"] == "its guard is about to reap it"
    job.start_after_script("timedout", "sh -c 'until [ -e go ]; do sleep 0.01; done'")
    wait_until_a_guard_waits_for(box, job.shell.pid)
    assert finished_next_job(box, 2)
    assert workers.left()
    (job.checkout / "go").touch()
    wait_until(lambda: not workers.left())
    assert [entry["ending"] for entry in history.awaited(box, 2) if entry["job"] == job.id] == ["timed_out"]


def finished_next_job(box, number, *script, **variables):
    job = HookedJob(box, number, **variables)
    job.start(*script)
    return job.wait() and job.shell.returncode == 0


def test_output_that_comes_after_the_script_is_not_cut_off(box):
    late = "sh -c 'until [ -e go ]; do sleep 0.01; done; echo late' &"
    job = HookedJob(box, 1, JOBTRACK_GRACE="60")
    job.start(late, "echo $! >pid")
    job.shell.wait()
    wait_until_a_guard_waits_for(box, int((job.checkout / "pid").read_text()))
    (job.checkout / "go").touch()
    assert job.wait()
    assert job.log == b"late\n"


@pytest.mark.parametrize("grace", ["60", "0.2"], ids=["within the grace", "beyond it"])
def test_a_cancelled_jobs_own_clean_up_gets_no_second_signal(box, grace):
    cleaning = 'trap "echo once; cat go; echo done; exit" TERM; echo $$ >pid; sleep 600 & wait'
    job = HookedJob(box, 1, JOBTRACK_GRACE=grace)
    job.start(f"bash -c '{cleaning}'")
    pid = wait_until(lambda: (job.checkout / "pid").exists() and (job.checkout / "pid").read_text())
    os.mkfifo(job.checkout / "go")
    wait_until_a_guard_waits_for(box, job.shell.pid)
    os.killpg(job.shell.pid, signal.SIGTERM)
    wait_until_a_guard_waits_for(box, int(pid))
    with (job.checkout / "go").open("w"):
        assert not job.wait(1), "the trap was cut short"
    assert job.wait()
    assert job.log == b"once\ndone\n"


def test_a_child_that_holds_the_log_for_ever_no_longer_hangs_the_job(box):
    assert finished(box, "sleep 600 &").shell.returncode == 0


@pytest.mark.parametrize("guard", ["killed", "waiting"])
def test_the_next_job_begins_only_when_the_last_ones_workers_are_gone(box, guard):
    workers = box.workers()
    finished(box, leak(workers), JOBTRACK_AFTER_SCRIPT_WAIT="60" if guard == "killed" else "1")
    if guard == "killed":
        kill_guard(box)
    assert finished_next_job(box, 2, f"flock --nonblock {workers.folder}/double_fork.lock true")


def test_a_run_that_cannot_be_settled_does_not_hold_up_every_job(box):
    box.start_run(env=gitlab(9, ROOT_SCRIPT="jobtrack record-job 12"), via=JOB_SHELL).kill_root()
    for number in (1, 2):
        assert finished_next_job(box, number)
    assert [entry["result"] for entry in history.listed(box) if entry["job"] == "9"] == ["unknown"]
    assert box.jobtrack("sweep", "--include-recent").code == 3


def test_a_project_can_turn_it_off(box):
    workers = box.workers()
    finished(box, leak(workers), 'test -z "${JOBTRACK_RUN:-}"', JOBTRACK_DISABLE="1")
    assert box.journals() == []
    assert guards(box) == []
    assert workers.left()


@pytest.mark.root
@pytest.mark.parametrize("trapping", [False, True])
def test_a_cancel_under_su_stays_a_cancel_when_run_ends_the_script_at_once(box, trapping):
    box.folder("state")
    job, workers = HookedJob(box, 1, su=True, trapping=trapping, JOBTRACK_NO_STACKS="1"), box.workers()
    job.start(leak(workers), "jobtrack run -- sh -c 'touch up; exec sleep 600'")
    wait_until((job.checkout / "up").exists)
    wait_until_a_guard_waits_for(box, box.records("run")[0]["shell"]["pid"])
    job.cancel()
    wait_until(lambda: len(history.listed(box, user=NOBODY)) == 2)
    assert {entry["ending"] for entry in history.listed(box, user=NOBODY)} == {"cancelled"}


@pytest.mark.parametrize("guard", ["lives", "is killed"])
def test_observing_writes_the_history_and_nothing_is_ended_then_or_later(box, slurm, gpus, guard):
    earlier = box.start_run("double_fork", env=gitlab(3))
    earlier.kill_root()
    workers, holding = box.workers(), gpus.add_card()
    variables = {"JOBTRACK_OLDER_THAN": "0", "JOBTRACK_AFTER_SCRIPT_WAIT": "0" if guard == "lives" else "60"}
    job = HookedJob(box, 1, hook='eval "$(jobtrack hook --observe)"', **holding, **variables)
    job.start(SUBMIT, leak(workers))
    assert job.wait()
    assert earlier.left()
    if guard == "is killed":
        kill_guard(box)
    wait_until(lambda: not guards(box))
    job.start_after_script("success", "jobtrack reap")
    assert job.wait()
    assert box.jobtrack("sweep", "--all", "--older-than=0").code == 0

    assert workers.left()
    assert len(slurm.queue()) == 1
    (entry,) = [entry for entry in history.listed(box) if entry["observed"]]
    assert {one["kind"]: one["outcome"] for one in entry["things"]} == dict.fromkeys(
        ("gpu", "job", "process"), "planned"
    )
    assert entry["gpus_freed"] == 0
    assert entry["gpus_observed"] == 1

    found = history.ranked(box, "project")["a/b"]
    assert box.jobtrack("reap", "--run", entry["run"]).code == 0
    assert workers.left() == set()
    assert slurm.queue() == {}
    assert history.ranked(box, "project")["a/b"] | {"gpus_freed": 0} == found


@pytest.mark.parametrize("observe", ["0", "1"], ids=["ending", "observing"])
def test_what_a_project_records_and_never_reaps_counts_as_its_leak(box, observe):
    workers = box.workers()
    box.write("builds-1/tests.sh", f"jobtrack record-pid $$\n{leak(workers)}")
    finished(box, "bash tests.sh", JOBTRACK_OBSERVE=observe)
    wait_until(lambda: not guards(box))
    assert history.ranked(box, "project")["a/b"]["leaks"] == 1
    assert bool(workers.left()) == (observe == "1")


@pytest.mark.parametrize("variable", ["JOBTRACK_OBSERVE", "JOBTRACK_DRY_RUN", "JOBTRACK_DISABLE"])
@pytest.mark.parametrize(("value", "is_on"), [("enabled", True), ('"1"', True), ("False ", False), ("0", False)])
def test_only_a_plain_no_turns_off_a_switch_that_keeps_it_from_killing(box, variable, value, is_on):
    workers = box.workers()
    finished(box, leak(workers), **{variable: value})
    wait_until(lambda: not guards(box))
    assert bool(workers.left()) == is_on


def test_an_observed_run_leaves_the_ledger_once_it_holds_nothing(box):
    workers = box.workers()
    finished(box, leak(workers), JOBTRACK_OBSERVE="1")
    wait_until(lambda: not guards(box))
    (journal,) = box.journals()
    os.kill(workers.pid("double_fork"), signal.SIGKILL)
    wait_until(lambda: not box.processes())
    assert finished_next_job(box, 2, JOBTRACK_OBSERVE="1")
    assert not journal.exists()


@pytest.mark.parametrize(
    "how", ["JOBTRACK_STATE_DIR=$PWD/moved", "env -i PATH=$PATH HOME=$PWD"], ids=["moved", "env -i"]
)
def test_a_spare_holds_although_the_job_has_changed_its_state_directory(box, slurm, how):
    finished(box, f"{how} jobtrack spare --job $(sbatch --hold --parsable --wrap true)")
    wait_until(lambda: not guards(box))
    assert len(slurm.queue()) == 1


def test_an_after_script_whose_command_shows_no_variables_is_waited_for(box):
    workers = box.workers()
    job = HookedJob(box, 1)
    job.start(leak(workers), "until [ -e script-may-end ]; do sleep 0.01; done")
    workers.ready("double_fork")
    # It begins first, so that it is there when the guard looks.
    later = HookedJob(box, 1)
    later.start_after_script("success", "env -i /bin/sh -c '>begun; until [ -e go ]; do sleep 0.01; done'", "sleep 600")
    wait_until((job.checkout / "begun").exists)
    (job.checkout / "script-may-end").touch()
    wait_until(lambda: box.records("seen"))
    assert box.jobtrack("status", "--json", env={"JOBTRACK_OUTPUT_DIR": None}).json["runs"][0]["state"] == "running"
    (job.checkout / "go").touch()
    wait_until_a_guard_waits_for(box, later.shell.pid)
    assert workers.left()


def test_with_the_shipped_launcher_a_jobs_python_variables_change_nothing(box):
    launcher = (CHECKOUT / "docs/recipes/jobtrack").read_text().replace("/opt/jobtrack/bin/python", sys.executable)
    box.write("bin/jobtrack", launcher).chmod(0o755)
    box.write("lib/sitecustomize.py", "print('debug')")
    variables = {
        "PYTHONPATH": str(box.path / "lib"),
        "PYTHONHOME": "/nowhere",
        "PATH": f"{box.path}/bin:{box.env['PATH']}",
    }
    job = finished(box, "setsid -f sleep 600 >/dev/null 2>&1", **variables)
    assert (job.shell.returncode, job.log) == (0, b"")
    assert history.awaited(box)[0]["leaks"] == 1


@pytest.mark.parametrize("own", ["jobtrack run --", "bash -c 'jobtrack record-pid $$; \"$@\"; :' bash"])
def test_a_projects_own_reap_does_what_it_did_without_the_hook(box, slurm, own):
    service, workers = box.workers(), box.workers()
    box.write("builds-1/tests.sh", f"{leak(workers)}\nsbatch --hold --wrap true | jobtrack record-job -")
    job = HookedJob(box, 1, JOBTRACK_AFTER_SCRIPT_WAIT="60")
    job.start(leak(service), f"{own} bash tests.sh", "jobtrack reap")
    assert job.wait()
    assert job.shell.returncode == 0, job.log
    assert workers.left() == set()
    assert slurm.queue() == {}

    job.start_after_script("success", "jobtrack reap --fail-on-leak", "touch reaped", "sleep 600")
    wait_until(lambda: (job.checkout / "reaped").exists() or job.shell.poll() is not None)
    assert (job.checkout / "reaped").exists(), job.log
    assert service.left()
    wait_until_a_guard_waits_for(box, job.shell.pid)
    job.cancel()
    wait_until(lambda: not service.left())


def test_a_job_that_is_recorded_outside_any_run_goes_with_the_projects_reap(box, slurm):
    service = box.workers()
    held = f"flock --nonblock {service.folder}/double_fork.lock true || echo still there"
    job = finished(
        box, leak(service), "sbatch -H --wrap true | jobtrack record-job -", "jobtrack reap", "squeue -h", held
    )
    assert b"jobtrack cancelled 1 Slurm job.\n" in job.log
    assert job.log.endswith(b"Clean.\nstill there\n")


def test_a_project_that_only_reaps_gets_the_report_of_the_hooks_run(box):
    workers = box.workers()
    job = finished(box, leak(workers), "jobtrack spare -- true", ":", JOBTRACK_AFTER_SCRIPT_WAIT="60")
    job.start_after_script("success", "jobtrack reap --fail-on-leak --junit leaks.xml")
    assert job.wait()
    assert job.shell.returncode == 1
    assert workers.left() == set()
    assert "<failure" in (job.checkout / "leaks.xml").read_text()


def test_what_the_job_has_spared_stays(box, slurm):
    by_command, by_pid = box.workers(), box.workers()
    spare_pid = f"jobtrack spare --pid $(cut -d' ' -f1 {by_pid.folder}/double_fork.ready)"
    spare_command = f"jobtrack spare -- {' '.join(by_command.command('double_fork'))} >/dev/null 2>&1"
    spare_job = "jobtrack spare --job $(sbatch --hold --parsable --wrap true)"
    finished(box, spare_command, leak(by_pid), spare_pid, spare_job, "jobtrack reap")
    by_command.ready("double_fork")
    wait_until(lambda: not guards(box))
    assert by_command.left() == by_pid.left() == {"double_fork"}
    assert len(slurm.queue()) == 1


def test_a_spared_last_command_does_not_shield_what_the_job_started_before(box):
    workers = box.workers()
    finished(box, f"{{ {workers.script('plain_child')}; }} >/dev/null 2>&1", "exec jobtrack spare -- true")
    wait_until(lambda: not workers.left())


def test_calling_it_twice_or_through_a_wrapper_records_the_shell_once(box):
    script = f'eval "$(timeout 60 jobtrack hook; true)"; {HOOK}; echo $$; read _'
    shell = box.start(["bash", "-euc", script], gitlab(1), stdin=-1, stdout=-1)
    assert int(shell.stdout.readline()) == shell.pid
    assert [run["root"]["pid"] for run in box.records("run")] == [shell.pid]
    assert len(guards(box)) == 1


def test_outside_ci_and_in_a_persons_shell_it_records_nothing(box):
    assert box.shell(f"{HOOK}; :").code == 0
    with Terminal(box, ["bash", "--norc"], gitlab(1)) as terminal:
        terminal.answer("", f"jobtrack hook; {HOOK}; exit\n")
        assert terminal.exit_code() == 0
    assert "nothing was done" in terminal.screen
    assert box.journals() == []


def test_the_runners_settings_count(box):
    job = finished(box, 'echo "$TMPDIR"; touch "$TMPDIR/file"', JOBTRACK_TMP="1")
    folder = job.log.decode().strip()
    assert folder
    wait_until(lambda: not os.path.exists(folder))
