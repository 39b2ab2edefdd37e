"""The shipped service and timer, unchanged. The clock is set forward, so that runs are old enough to be swept."""

import math
import time

import pytest

from tests.host.support.box import ROOT, daemon, never_signalled, stay
from tests.host.support.machine import call, clock_set_to, unit_log, unit_property, wait_until
from tests.host.support.slurm import submit, submit_and_record
from tests.support.sandbox import alive, gitlab

SERVICE, TIMER = "jobtrack-sweep.service", "jobtrack-sweep.timer"
PERIOD, OLD_ENOUGH = 5 * 60, 11 * 60


@pytest.fixture(autouse=True)
def units(box, sweep_units):
    box.use_home()
    yield
    call("systemctl", "disable", "--now", TIMER)
    call("systemctl", "reset-failed", SERVICE, check=False)


def start_job(box, number, *lines):
    """A CI job whose shell is recorded, has a detached worker, and goes on."""
    script = box.script(f"job{number}", "jobtrack record-pid $$", daemon(f"worker{number}"), *lines, stay(number))
    shell = box.start([script], gitlab(number))
    box.pid(number)
    return shell


def abandon(shell):
    shell.kill()
    shell.wait()


def sweep_later():
    with clock_set_to(time.time() + OLD_ENOUGH):
        call("systemctl", "start", SERVICE, check=False)


def test_systemd_has_no_complaint_about_them(box, sweep_units):
    result = box.run(["systemd-analyze", "verify", *sweep_units], user=ROOT)

    assert result.code == 0, result
    assert result.out + result.err == ""


def test_the_timer_sweeps_an_abandoned_run_and_leaves_a_live_job_and_a_neighbour(box):
    abandon(start_job(box, 1))
    start_job(box, 2)
    neighbour = box.witness()
    earlier_sweep = unit_property(SERVICE, "ExecMainExitTimestampMonotonic")
    call("systemctl", "enable", "--now", TIMER)

    due = math.ceil((time.time() + OLD_ENOUGH) / PERIOD) * PERIOD
    with clock_set_to(due):
        wait_until(lambda: unit_property(SERVICE, "ExecMainExitTimestampMonotonic") not in (earlier_sweep, "0"))
        call("systemctl", "stop", TIMER)

    assert unit_property(SERVICE, "Result") == "success"
    assert "jobtrack killed 1 process." in unit_log(SERVICE)
    assert "Clean." in unit_log(SERVICE)
    assert not alive(box.pid("worker1"))
    assert alive(box.pid("worker2"))
    assert alive(box.pid(2))
    assert never_signalled(neighbour)


def test_the_service_leaves_a_run_that_was_only_just_abandoned(box):
    abandon(start_job(box, 1))

    call("systemctl", "start", SERVICE)

    assert alive(box.pid("worker1"))
    assert len(box.journals()) == 1


def test_the_service_cancels_an_abandoned_runs_slurm_job(box, slurm):
    abandon(start_job(box, 1, submit_and_record("own", "--hold"), submit("neighbour", "--hold")))

    sweep_later()

    assert unit_property(SERVICE, "Result") == "success", unit_log(SERVICE)
    assert slurm.queue() == {box.job("neighbour"): "PENDING"}
    assert box.journals() == []


def test_the_service_fails_when_it_could_not_check_everything(box):
    abandon(start_job(box, 1))
    with box.journals()[0].open("a") as journal:
        journal.write('{"v":3,"type":"from a later release"}\n')

    sweep_later()

    assert unit_property(SERVICE, "ActiveState") == "failed"
    assert unit_property(SERVICE, "ExecMainStatus") == "3"
    assert not alive(box.pid("worker1"))
