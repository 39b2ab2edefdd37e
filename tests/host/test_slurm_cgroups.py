"""Slurm with proctrack/cgroup, which ends all of a job's processes with the job."""

from pathlib import Path

import pytest

from tests.host.support.box import ROOT, daemon, never_signalled, stay
from tests.host.support.machine import RECIPES, RUNNER, call
from tests.host.support.slurm import submit, submit_and_record
from tests.support.sandbox import RUN, alive, gist, gitlab

# The runner's user on a host of another name, from which the node's processes count as out of sight.
ON_LOGIN_HOST = [
    *("unshare", "--uts", "sh", "-c", 'hostname login && exec "$@"', "sh"),
    *("setpriv", f"--reuid={RUNNER}", f"--regid={RUNNER}", "--clear-groups"),
]
# The user's systemd moves the command out of the job's cgroup.
OUTSIDE_THE_CGROUP = f"XDG_RUNTIME_DIR=/run/user/{RUNNER} systemd-run --user --scope"


@pytest.fixture(autouse=True)
def ci_job(box, slurm):
    box.env |= gitlab(1)


@pytest.fixture(scope="module")
def users_systemd():
    call("systemctl", "start", f"user@{RUNNER}")
    yield
    call("systemctl", "stop", f"user@{RUNNER}")


def start_job(box, name, *lines):
    """Returns the job's ID once it has run these lines. It then goes on."""
    box.shell(submit(name, script=f"exec {box.script(name, *lines, stay(name))}"))
    box.pid(name)
    return box.job(name)


def reap_from_login_host(box):
    return box.reap(via=ON_LOGIN_HOST, user=ROOT)


def cancel(slurm, job):
    call("scancel", job)
    slurm.wait_until_gone(job)


def test_a_reap_cancels_the_recorded_jobs_and_their_daemonised_children_go_too(box, slurm):
    running = start_job(box, "running", daemon("worker", via="env -i"))
    neighbour = start_job(box, "neighbour", daemon("neighbours-worker"))
    box.jobtrack("record-job", running)
    box.shell(submit_and_record("waiting", "--hold"))
    assert f"/job_{running}/" in Path(f"/proc/{box.pid('worker')}/cgroup").read_text()

    result = box.reap()

    assert result.code == 0, result
    assert result.outcomes("job") == {running: "ended", box.job("waiting"): "ended"}
    assert not alive(box.pid("worker"))
    assert slurm.queue() == {neighbour: "RUNNING"}
    assert alive(box.pid("neighbours-worker"))


def test_run_cancels_the_jobs_of_sbatch_and_srun_that_nobody_recorded(box, slurm):
    step = box.script("step", daemon("worker"), stay("step"))
    lines = (submit("batch"), f"srun {step} &", "until [ -s step.pid ]; do sleep 0.1; done")

    result = box.run([*RUN, box.script("job", *lines)])

    assert "Clean." in result.err, result
    assert slurm.queue() == {}
    assert not alive(box.pid("worker"))


def test_a_reap_inside_a_job_ends_the_runs_workers_and_leaves_the_allocation(box, slurm):
    tests = box.script("tests", "jobtrack record-pid $$", daemon("worker"))

    job = start_job(box, "job", daemon("bystander"), str(tests), "jobtrack reap >report")

    assert gist((box.path / "report").read_text()) == "jobtrack killed 1 process. Clean."
    assert not alive(box.pid("worker"))
    assert alive(box.pid("bystander"))
    assert slurm.queue() == {job: "RUNNING"}


def test_a_reap_inside_a_recorded_job_reports_before_it_cancels_that_job(box, slurm):
    lines = (submit_and_record("other", "--hold"), "jobtrack record-job $SLURM_JOB_ID", "jobtrack reap --json >report")
    box.shell(submit("own", script=f"exec {box.script('own', *lines, stay('own'))}"))

    slurm.wait_until_gone(box.job("own"))

    assert box.read_report("report").outcomes("job") == {box.job("other"): "ended", box.job("own"): "requested"}
    assert slurm.field(box.job("own"), "State") == "CANCELLED"
    assert slurm.queue() == {}


def test_a_visit_ends_a_run_in_another_step_of_the_job(box, slurm):
    tests = box.script("tests", "jobtrack record-pid $$", daemon("worker"))
    job = start_job(box, "job", daemon("bystander"), str(tests))

    result = reap_from_login_host(box)

    assert result.code == 0, result
    assert result.item(box.pid("worker"), "process")["outcome"] == "ended"
    assert not alive(box.pid("worker"))
    assert alive(box.pid("bystander"))
    assert slurm.queue() == {job: "RUNNING"}


def test_a_run_whose_job_is_over_is_unknown_from_another_host_and_clean_on_its_node(box, slurm):
    cancel(slurm, start_job(box, "job", "jobtrack record-pid $$", daemon("worker")))

    assert not alive(box.pid("worker"))
    assert reap_from_login_host(box).code == 3
    assert box.reap().code == 0


def test_the_epilog_confirms_such_a_run_for_the_other_host(box, slurm):
    box.use_home()
    slurm.set_epilog((RECIPES / "epilog.sh").read_text())
    cancel(slurm, start_job(box, "job", "jobtrack record-pid $$", daemon("worker")))

    result = reap_from_login_host(box)

    assert result.code == 0, result
    assert result.item(box.pid("job"), "process")["detail"] == "confirmed on testhost"


def test_without_the_epilog_a_worker_that_left_the_cgroup_outlives_its_job(box, slurm, users_systemd):
    cancel(slurm, start_job(box, "job", daemon("worker", via=OUTSIDE_THE_CGROUP)))

    assert alive(box.pid("worker"))


def test_the_epilog_ends_that_worker_and_nothing_else(box, slurm, users_systemd):
    box.use_home()
    slurm.set_epilog((RECIPES / "epilog.sh").read_text())
    job = start_job(box, "job", daemon("worker", via=OUTSIDE_THE_CGROUP))
    start_job(box, "neighbour", daemon("neighbours-worker", via=OUTSIDE_THE_CGROUP))
    same_user = box.witness()
    other_user = box.witness(env={"SLURM_JOB_ID": job}, user=ROOT)

    cancel(slurm, job)

    assert not alive(box.pid("worker"))
    assert alive(box.pid("neighbours-worker"))
    assert never_signalled(same_user)
    assert never_signalled(other_user)
    assert slurm.node_state() == "mixed", "the node was drained"
