"""Jobs and workers that go around the stand-ins, or that fail a check: none of them ends in "Clean"."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.guards import guards
from tests.support.live_run import LiveRun
from tests.support.missing import cannot_run
from tests.support.runner import HOOK, GitHubJob, GitLabJob
from tests.support.sandbox import alive, gitlab, wait_until
from tests.support.slurm import HELD

MODULES = Path("/usr/share/modules/init/bash")
SBATCH = shutil.which("sbatch")
# It queues its successor when it is cancelled.
CHAIN = f"#!/bin/sh\ntrap '{SBATCH} {HELD}; exit' TERM\ntouch up\nwhile :; do sleep 0.1; done\n"


@pytest.fixture
def without_slurm(box, slurm):
    """Slurm's commands and its configuration come only with `module load slurm`."""
    if not MODULES.exists():
        cannot_run("Environment Modules is not installed: apt-get install environment-modules")
    commands = box.folder("commands")
    for name in ("bash", "sh", "sleep", "cat", "env"):
        (commands / name).symlink_to(shutil.which(name))
    lines = f"#%Module\nprepend-path PATH {os.path.dirname(SBATCH)}\nsetenv SLURM_CONF {slurm.conf}\n"
    box.write("modules/slurm/22.05", lines)
    box.env |= {"PATH": f"{Path(sys.executable).parent}:{commands}", "MODULEPATH": box.path / "modules"}
    del box.env["SLURM_CONF"]
    return f"source {MODULES}; PATH={box.env['PATH']}"  # That file adds /usr/bin.


@pytest.mark.parametrize("also", ["", ":/usr/bin"], ids=["no commands", "no configuration"])
def test_run_loads_the_module_that_its_command_has_loaded(box, slurm, without_slurm, also):
    neighbour = slurm.submit("--hold")
    result = box.shell(f"{without_slurm}{also}; jobtrack run -- bash -c 'module load slurm; sbatch {HELD}'")
    assert "cancelled 1 Slurm job" in result.err
    assert list(slurm.queue()) == [neighbour]


def test_a_later_reap_that_has_slurm_looks_where_run_could_not(box, slurm, without_slurm):
    loading = f"{without_slurm}; module load slurm"
    assert box.jobtrack("run", "--", "bash", "-c", f"{loading}; sbatch {HELD}", env=gitlab(1)).err == ""
    assert "cancelled 1 Slurm job" in box.shell(f"{loading}; jobtrack reap", env=gitlab(1)).out
    assert slurm.queue() == {}


def test_a_host_with_modules_and_no_slurm_is_clean(box, without_slurm):
    shutil.rmtree(box.path / "modules/slurm")
    result = box.shell(f"{without_slurm}; jobtrack run -- sleep 0; jobtrack reap")
    assert (result.code, result.err) == (0, "")


@pytest.mark.parametrize("system", [GitLabJob, GitHubJob], ids=lambda system: system.name)
@pytest.mark.parametrize(("outside", "result"), [("true", "clean"), (f"sbatch -D / {HELD}", "unknown")])
def test_under_the_hook_a_job_from_the_runners_session_goes_by_its_directory(
    box, slurm, without_slurm, system, outside, result
):
    """Both CI jobs have the session of this test."""
    jobs = system(box, 1), system(box, 2)
    for job in jobs:
        job.begin_step(without_slurm, HOOK, "module load slurm", f"sbatch --parsable {HELD} >id", outside)
    ours, theirs = ((job.checkout / "id").read_text().strip() for job in jobs)
    before = set(slurm.queue())

    jobs[0].end_step()
    jobs[0].end()

    wait_until(lambda: len(guards(box)) == 1)
    assert set(slurm.queue()) == before - {ours}
    assert theirs in before
    assert [entry["result"] for entry in box.jobtrack("history", "--json").json["entries"]] == [result]


@pytest.mark.parametrize("seconds", [-3600, 3600])
def test_a_captured_job_is_cancelled_whatever_the_clocks_say(box, slurm, seconds):
    LiveRun(box, gitlab(1), [f"sbatch {HELD}"]).abandon()

    def move(record):
        record.update({key: record[key] + seconds for key in ("time", "since") if key in record})

    box.rewrite_journals(move)
    assert box.reap(env=gitlab(1)).code == 0
    assert slurm.queue() == {}


@pytest.mark.parametrize("with_neighbour", [False, True])
def test_the_successor_of_a_recorded_job_is_cancelled_or_named(box, slurm, backend, with_neighbour):
    job = slurm.call("sbatch", "--parsable", f"--chdir={box.path}", box.write("chain.sh", CHAIN))
    wait_until((box.path / "up").exists)
    neighbours = [slurm.submit("--hold") for _ in range(with_neighbour)]
    successor = str(int(job) + len(neighbours) + 1)
    box.jobtrack("record-job", job)
    # The node has another name than its host, and behind a login host nothing shows that they are one.
    is_proved = backend != "ssh"
    assert box.reap().outcomes("job") == {job: "ended", successor: "ended" if is_proved else "unknown"}
    assert set(slurm.queue()) - {*neighbours} == (set() if is_proved else {successor})
    assert {*neighbours} <= set(slurm.queue())


def test_a_successor_that_waits_for_a_recorded_job_is_cancelled_before_it(box, slurm):
    chain = f"#!/bin/sh\n{SBATCH} --output=/dev/null --dependency=afterany:$SLURM_JOB_ID chain.sh\nsleep 600\n"
    job = slurm.call("sbatch", "--parsable", f"--chdir={box.path}", box.write("chain.sh", chain))
    successor = str(int(job) + 1)
    slurm.wait_for(successor, "PENDING")
    box.jobtrack("record-job", job)
    log = box.path / "cancels"
    box.write("bin/scancel", f'#!/bin/sh\necho "$@" >>{log}\nexec {shutil.which("scancel")} "$@"\n').chmod(0o755)

    result = box.reap(env={"PATH": f"{box.path}/bin:{box.env['PATH']}"})

    assert [word for word in log.read_text().split() if word.isdecimal()] == [successor, job]
    assert result.outcomes("job") == {job: "ended", successor: "ended"}


def test_the_successor_of_a_recorded_job_that_has_finished_is_named(box, slurm):
    script = box.write("chain.sh", "#!/bin/sh\nsbatch --hold --output=/dev/null --wrap true\n")
    box.shell(f"jobtrack record-pid $$; sbatch --wait --output=/dev/null {script} | jobtrack record-job -; true")
    (successor,) = wait_until(lambda: len(queue := slurm.queue()) == 1 and queue)
    assert box.reap().outcomes("job")[successor] == "unknown"
    assert list(slurm.queue()) == [successor]


def escaping(box, name, *flags, then="sleep 600"):
    """A line that submits a job, whose worker leaves it."""
    script = box.write(f"{name}.sh", f"#!/bin/sh\nsetsid -f sh -c 'echo $$ >{name}; exec sleep 600'\n{then}\n")
    return f"sbatch --parsable --output=/dev/null {' '.join(flags)} {script}"


def pid_in(box, name):
    return int(wait_until(lambda: (box.path / name).exists() and (box.path / name).read_text()))


@pytest.mark.parametrize(("flags", "then"), [((), "sleep 600"), ((), "sleep 1"), (("--array=3",), "sleep 600")])
def test_a_worker_that_has_left_a_recorded_job_is_ended_and_another_jobs_stays(box, slurm, flags, then):
    box.shell(escaping(box, "theirs"))
    box.shell(f"jobtrack record-pid $$; {escaping(box, 'ours', *flags, then=then)} | jobtrack record-job -; true")
    ours, theirs = pid_in(box, "ours"), pid_in(box, "theirs")
    wait_until(lambda: then != "sleep 1" or len(slurm.queue()) == 1)
    result = box.reap()
    assert result.code == 0, result
    assert result.item(ours, "process")["evidence"] == "in the Slurm job"
    assert not alive(ours)
    assert alive(theirs)


@pytest.mark.parametrize("why", ["it is spared", "its ID may have been reused", "another run has submitted it"])
def test_the_workers_of_a_recorded_job_that_stays_stay_too(box, slurm, why):
    box.shell("jobtrack record-pid $$; true", env=gitlab(1))
    (run_id,) = {path.name.partition(".")[0] for path in box.journals()}
    if why == "another run has submitted it":
        LiveRun(box, gitlab(2), [escaping(box, "worker")])
    else:
        box.shell(escaping(box, "worker"))
    (job,), worker = slurm.queue(), pid_in(box, "worker")
    box.jobtrack("record-job", job, env=gitlab(1, JOBTRACK_RUN=run_id))
    if why == "it is spared":
        box.jobtrack("spare", "--job", job)
    elif why == "its ID may have been reused":
        box.rewrite_journals(lambda record: record.update(time=record["time"] - 600))
    assert box.reap(env=gitlab(1)).code == (3 if "reused" in why else 0)
    assert alive(worker)
    assert list(slurm.queue()) == [job]
