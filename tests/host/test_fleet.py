"""The shipped units as root, with several users, a home on NFS with root_squash, and the runner's hook."""

import pwd
import time
from pathlib import Path

import pytest

from jobtrack.ci import OUTSIDE_ANY_JOB
from tests.host.support.box import ROOT, daemon, never_signalled, stay
from tests.host.support.machine import RUNNER, call, clock_set_to, unit_log, unit_property, wait_until
from tests.host.support.slurm import submit
from tests.support import history
from tests.support.sandbox import alive, gitlab

ANN = 2001
METRICS = Path("/var/lib/prometheus/node-exporter")


@pytest.fixture
def ann(nfs):
    """A second user. Root may not look into her home."""
    home = nfs / "ann"
    call("useradd", "--user-group", f"--uid={ANN}", f"--home-dir={home}", "ann")
    call("setpriv", f"--reuid={ANN}", f"--regid={ANN}", "--clear-groups", "mkdir", "-m", "700", home)
    yield {"user": ANN, "env": gitlab(2, HOME=home, CI_PROJECT_PATH="ann/app", JOBTRACK_OUTPUT_DIR=None)}
    call("userdel", "--force", "ann")


def abandoned(box, name, **how):
    shell = box.start([box.script(name, "jobtrack record-pid $$", daemon(f"{name}-worker"), stay(name))], **how)
    box.pid(name)
    shell.kill()
    shell.wait()
    return box.pid(f"{name}-worker")


def test_the_units_sweep_both_users_and_write_the_metrics(box, sweep_units, ann):
    box.use_home()
    workers = [abandoned(box, "runner"), abandoned(box, "ann", **ann)]
    neighbour = box.witness(env=gitlab(3))
    METRICS.mkdir(parents=True, exist_ok=True)

    with clock_set_to(time.time() + 11 * 60):
        call("systemctl", "start", "jobtrack-sweep.service", check=False)
        call("systemctl", "start", "jobtrack-metrics.service")

    assert unit_property("jobtrack-sweep.service", "Result") == "success", unit_log("jobtrack-sweep.service")
    assert not any(map(alive, workers))
    assert never_signalled(neighbour)
    for uid in (RUNNER, ANN):
        strangers = box.run(["find", pwd.getpwuid(uid).pw_dir, "-not", "-uid", uid], user=uid)
        assert (strangers.code, strangers.out) == (0, "")
    samples = history.samples_in((METRICS / "jobtrack.prom").read_text())
    assert samples["jobtrack_runs_total", "a/b"] == samples["jobtrack_runs_total", "ann/app"] == 1


def test_root_follows_who_into_a_home_that_it_may_not_read(box, ann):
    box.use_home()
    worker = abandoned(box, "ann", **ann)
    as_root = {"user": ROOT, "env": {"HOME": "/root", "CI_JOB_ID": "", "JOBTRACK_OUTPUT_DIR": None}}

    (command,) = box.jobtrack("who", worker, "--json", **as_root).json["next"]
    result = box.run(command.split(), **as_root)

    assert command.startswith("jobtrack reap --run")
    assert result.code == 0, result
    assert not alive(worker)


def test_the_hook_cleans_up_with_its_state_directory_on_nfs(box, slurm, nfs):
    box.use_directories(state=nfs / "state")
    shell = box.start([box.script("job", 'eval "$(jobtrack hook)"', daemon("worker"), submit("own", "--hold"))])
    assert shell.wait() == 0

    (entry,) = wait_until(lambda: history.listed(box, env=OUTSIDE_ANY_JOB))

    assert entry["leaks"] == 2, entry
    assert not alive(box.pid("worker"))
    assert slurm.queue() == {}
