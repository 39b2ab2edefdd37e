"""Jobs that nobody recorded."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from string import Template

import psutil
import pytest

from jobtrack.kinds.slurm.stand_in import clusters_in
from tests.support.sandbox import CHECKOUT, WITHOUT_SLURM, wait_until
from tests.support.slurm import HELD
from tests.support.terminal import Terminal

BY_ITS_ID, BY_ITS_SESSION = "(submitted by this run)", "(submitted from this run's session)"


def under_run(box, script, *flags, **how):
    return box.jobtrack("run", *flags, "--", "bash", "-c", script, **how)


def start_under_run(box, script, **how):
    return box.start(["jobtrack", "run", "--", "bash", "-c", script], stderr=subprocess.DEVNULL, **how)


def kill_at_once(processes):
    """So that none of them sees another die, and reaps."""
    for signum, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes):
        with contextlib.suppress(psutil.NoSuchProcess):  # A helper of the stand-in may have ended by itself.
            process.send_signal(signum)


@pytest.mark.usefixtures("local_backend")
@pytest.mark.parametrize(
    ("command", "evidence"),
    [
        (f"sbatch {HELD}", BY_ITS_ID),
        (f"sbatch --parsable {HELD}", BY_ITS_ID),
        (f"setsid -w sbatch --quiet {HELD}", BY_ITS_SESSION),
        (f"{shutil.which('sbatch')} {HELD}", BY_ITS_SESSION),
        ("setsid -w salloc --no-shell", BY_ITS_SESSION),
    ],
    ids=["sbatch", "parsable", "quiet", "absolute path", "salloc"],
)
def test_a_job_belongs_to_the_run_however_it_is_submitted(box, slurm, command, evidence):
    neighbour = box.shell(f"sbatch --parsable {HELD}").out.strip()
    result = under_run(box, command)
    assert result.code == 0
    assert list(slurm.queue()) == [neighbour]
    assert "cancelled" in result.err
    assert evidence in result.err
    assert box.files_apart_from_history() == []


@pytest.mark.parametrize("command", ["srun --hold true", "srun sleep 600", "salloc sleep 600"])
def test_an_allocation_is_found_after_all_that_knew_of_it_was_killed(box, slurm, command):
    start_under_run(box, f"setsid -w {command}")
    wait_until(slurm.queue)
    kill_at_once([process for process in box.processes() if "SLURM_STEP_ID" not in process.environ()])
    assert box.reap().code == 0
    assert slurm.queue() == {}


def test_an_sbatch_that_timed_out_made_its_job_all_the_same(box, own_slurm):
    with own_slurm.frozen():
        start_under_run(box, f"sbatch {HELD}; echo $? > code; sleep 600")
        wait_until((box.path / "code").exists)
    wait_until(own_slurm.queue)
    assert (box.path / "code").read_text() != "0\n"
    assert [item["evidence"] for item in box.reap().items("job", "ended")] == ["session"]
    assert own_slurm.queue() == {}


def test_the_jobs_that_a_job_submits_go_too(box, slurm):
    box.write("driver.sh", "#!/bin/sh\nwhile sbatch --hold --output=/dev/null --wrap true; do sleep 0.02; done\n")
    wrapper = start_under_run(box, "sbatch driver.sh; sleep 600")
    wait_until(lambda: len(slurm.queue()) > 5)
    wrapper.terminate()
    assert wrapper.wait() == 143
    assert slurm.queue() == {}


def test_submitit_unmodified(box, slurm):
    code = """
        import submitit, time
        executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
        executor.update_parameters(timeout_min=10, slurm_array_parallelism=2)
        executor.map_array(time.sleep, [600] * 6)
        time.sleep(600)
    """
    wrapper = box.start(["jobtrack", "run", "--", sys.executable, box.write("submit.py", code)])
    wait_until(lambda: list(slurm.queue().values()).count("RUNNING") == 2)
    neighbour = box.shell("sbatch --parsable --wrap 'sleep 600'").out.strip()
    slurm.wait_for(neighbour)
    os.killpg(wrapper.pid, signal.SIGKILL)
    wait_until(lambda: not box.journals(), 60)
    assert slurm.queue() == {neighbour: "RUNNING"}


@pytest.mark.timeout(300)
def test_a_kill_at_any_moment_of_a_submit_loop_leaks_no_job(box, slurm):
    for milliseconds, sbatch in itertools.product(range(0, 80, 5), ["sbatch", shutil.which("sbatch")]):
        wrapper = start_under_run(
            box, f"echo $$; while :; do {sbatch} {HELD} >> submitted; done", stdout=subprocess.PIPE
        )
        root = int(wrapper.stdout.readline())
        time.sleep(milliseconds / 1000)
        os.killpg(os.getpgid(root), signal.SIGKILL)
        wrapper.communicate()
        assert slurm.queue() == {}, f"{sbatch} after {milliseconds} ms"
        shutil.rmtree(box.output)
    submitted = len((box.path / "submitted").read_text().splitlines())
    assert submitted > 8


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("sbatch --version", ""),
        ("sbatch --no-such-flag", "unrecognized option"),
        ("sbatch --partition=nowhere --wrap true", "invalid partition"),
        ("printf '#!/bin/sh\\nexit 7\\n' | sbatch --wait --quiet --output=/dev/null", ""),
        ("echo 'a  b' | srun --quiet sh -c 'cat; echo \"$1\" >&2; exit 3' sh '* $x'", "* $x"),
        ("salloc --quiet sh -c 'echo inside; exit 4'", ""),
        ("sbatch --help | head -1", ""),
    ],
)
def test_the_users_commands_behave_as_before(box, slurm, command, complaint):
    """Their errors go to a file, apart from the report of `run`. srun's own lines and its task's come in any order."""
    before = box.run(["bash", "-c", f"exec 2>before; {command}"])
    captured = under_run(box, f"exec 2>captured; {command}")
    errors_before, errors_captured = ((box.path / name).read_text() for name in ("before", "captured"))
    assert captured.code == before.code
    assert captured.out == before.out
    assert complaint in errors_before
    assert sorted(errors_captured.splitlines()) == sorted(errors_before.splitlines())


def test_the_job_keeps_its_name_comment_wckey_and_environment(box, slurm):
    box.write(
        "job.sh", "#!/bin/bash\n#SBATCH -J mine --comment=note --wckey=key\nmodule; echo ${LC_CTYPE-unset}; sleep 600\n"
    )
    script = "module() { echo loaded; }; export -f module; sbatch --output=log job.sh; sleep 600"
    start_under_run(box, script, env={"LANG": "C"})
    wait_until(lambda: (box.path / "log").exists() and (box.path / "log").read_text().count("\n") == 2)
    assert (box.path / "log").read_text() == "loaded\nunset\n"
    assert slurm.call("squeue", "-h", "-o", "%j %k %w") == "mine note key"


def test_a_signal_reaches_the_real_command_and_a_kill_ends_it(box, slurm):
    script = f"sbatch --wait {HELD} & echo $! > pid; wait $!; echo $? > code; sleep 600"
    for signum in (signal.SIGTERM, signal.SIGKILL):
        wrapper = start_under_run(box, script)
        wait_until(slurm.queue)
        os.kill(int((box.path / "pid").read_text()), signum)
        wait_until(
            lambda: (
                not any(line.startswith("sbatch") for line in box.command_lines().values())
                and (box.path / "code").exists()
            )
        )
        wrapper.terminate()
        wrapper.wait()
        assert (box.path / "code").read_text() == f"{128 + signum}\n"
        assert slurm.queue() == {}
        (box.path / "code").unlink()


def test_an_srun_inside_an_allocation_never_records_it(box, slurm):
    job = slurm.submit()
    slurm.wait_for(job)
    assert under_run(box, f"srun --jobid={job} --overlap true").code == 0
    assert under_run(box, "srun --overlap true", env={"SLURM_JOB_ID": job}).code == 0
    assert slurm.queue() == {job: "RUNNING"}


def test_no_capture_and_spare_leave_a_job_alone(box, slurm):
    under_run(box, f"sbatch {HELD}", "--no-capture")
    under_run(box, f"jobtrack spare -- sbatch {HELD}")
    under_run(box, f"jobtrack spare --job $(sbatch --parsable {HELD})")
    assert len(slurm.queue()) == 3


def test_a_terminals_session_is_too_little_so_the_job_is_reported_and_left(box, slurm):
    script = f"sbatch {HELD}; salloc --no-shell; salloc true; {shutil.which('sbatch')} {HELD}"
    with Terminal(box, ["jobtrack", "run", "--", "bash", "-c", script]) as terminal:
        assert terminal.exit_code() == 0
    assert "UNKNOWN" in terminal.screen
    assert list(slurm.queue().values()) == ["PENDING"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"host": "127.0.0.77"}, "submitted from"),
        ({"directory": "/elsewhere"}, "directory"),
        ({"time": 30}, "submit time"),
    ],
)
def test_a_session_id_counts_only_with_host_place_and_time(box, slurm, change, reason):
    start_under_run(box, f"{shutil.which('sbatch')} {HELD}; sleep 600")
    (job,) = wait_until(slurm.queue)
    kill_at_once([process for process in box.processes() if process.name() not in ("bash", "sleep")])

    def alter(record):
        if record["type"] == "session":
            record.update({name: record["time"] + value if name == "time" else value for name, value in change.items()})

    box.rewrite_journals(alter)
    result = box.reap()
    item = result.item(job, "job")
    assert result.code == 3
    assert item["outcome"] == "unknown"
    assert reason in item["detail"]
    assert list(slurm.queue()) == [job]


def test_an_outer_run_learns_of_a_nested_runs_jobs_without_its_ledger(box, slurm):
    nested = f"JOBTRACK_STATE_DIR={box.folder()} pytest --jobtrack-dir={box.folder()} -p jobtrack"
    box.write("test_it.py", f"import os\ndef test_it(): os.system('sbatch {HELD}')")
    assert "cancelled" in under_run(box, nested).err
    assert slurm.queue() == {}


def test_where_the_stand_ins_python_is_missing_the_command_still_runs(box, slurm):
    script = f'sed -i "s|-x /|-x /nowhere/|" "$(command -v sbatch)"; sbatch {HELD}'
    assert under_run(box, script).out.startswith("Submitted batch job")


def test_a_stand_in_that_0_1_0_left_on_disk_runs_the_real_command(box, slurm):
    """It names a program that has moved since."""
    folder = box.folder("old-stand-ins")
    values = {"PYTHON": sys.executable, "PACKAGE": CHECKOUT / "jobtrack", "FOLDER": folder}
    script = Template(Path(__file__).with_name("sbatch-of-0.1.0.sh").read_text()).safe_substitute(values)
    box.write(folder / "sbatch", script).chmod(0o755)
    result = box.shell(f"PATH={folder}:$PATH sbatch --parsable {HELD}")
    assert result.err == ""
    assert list(slurm.queue()) == result.out.split()


@pytest.mark.parametrize("env", [WITHOUT_SLURM, {}], ids=["absent", "unconfigured"])
def test_without_a_usable_slurm_a_run_that_submitted_nothing_is_not_held_up(box, env):
    result = box.jobtrack("run", "--", "/bin/true", env=env, timeout=30)
    assert result.code == 0
    assert result.err == ""
    assert box.journals() == []


def test_a_caller_that_ignores_sigchld_gets_its_job_and_no_complaint(box, slurm):
    code = f"import os; from signal import *; signal(SIGCHLD, SIG_IGN); os.execvp('sbatch', 'sbatch {HELD}'.split())"
    result = box.jobtrack("run", "--", sys.executable, "-c", code)
    assert result.code == 0
    assert "Traceback" not in result.err
    assert "(submitted by this run)" in result.err


def test_a_submission_to_another_cluster_is_looked_for_there(box, slurm, wrapped):
    wrapped("srun", "exit 1")
    assert "cannot look for them" in under_run(box, "srun -M far true", env={"JOBTRACK_SLURM_TRIES": "1"}).err
    assert under_run(box, "srun --hint=x python -M far").err == ""


@pytest.mark.parametrize(
    ("words", "clusters"),
    [("-M far", ["far"]), ("-Mfar", ["far"]), ("--clusters=far,lab", ["far", "lab"]), ("-J x --cluster far", ["far"])],
)
def test_each_way_to_name_a_cluster_is_read(words, clusters):
    assert clusters_in(["srun", *words.split(), "true"]) == clusters


def test_the_number_that_a_mock_sbatch_prints_cancels_no_neighbour(box, slurm, wrapped):
    neighbour = slurm.submit("--hold")
    submitted = time.time()
    wrapped("sbatch", f"echo Submitted batch job {neighbour}")
    wait_until(lambda: int(time.time()) > submitted)  # Slurm keeps whole seconds.
    assert "came from another session at another time" in under_run(box, "sbatch job.sh").err
    assert list(slurm.queue()) == [neighbour]


def test_a_spared_job_can_still_call_srun_when_its_run_is_over(box, slurm):
    box.write("job.sh", "#!/bin/bash\nsrun touch first\nuntil [ -e go ]; do sleep 0.05; done\nsrun touch second\n")
    under_run(box, "jobtrack spare --job $(sbatch --parsable job.sh); until [ -e first ]; do sleep 0.05; done")
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert box.journals() == []
    (box.path / "go").touch()
    wait_until((box.path / "second").exists)
