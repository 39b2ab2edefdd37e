"""Containers that run, under podman without a service. Their processes inherit the mark."""

import signal

from tests.host.support.containers import POLITE, STUBBORN, UNTIL_UP
from tests.host.support.machine import wait_until
from tests.support.sandbox import gitlab

OURS = gitlab(1, JOBTRACK_GRACE=5)


def run(box, podman, flags, *lines):
    result = box.jobtrack("run", *flags, "--", box.script("job.sh", *lines), env=OURS, user=podman.user)
    assert result.code == 0, result
    assert result.err.endswith("Clean.\n"), result
    return result


def test_without_the_flag_a_detached_one_is_left_running(box, podman):
    script = box.script("job.sh", f"podman run -d --name deployed {STUBBORN}")
    result = box.jobtrack("run", "--", script, env=OURS, user=podman.user)
    assert result.err.endswith("Clean, but for 1 container left running.\n"), result
    assert box.jobtrack("reap", env=OURS, user=podman.user).code == 0
    assert podman.states() == {"deployed": "Up"}
    podman.call("exec deployed true")


def test_without_a_label_they_are_stopped_through_podman_and_not_removed(box, podman):
    started = [f"podman run -d --name polite {POLITE}", f"podman run -d --name stubborn --user 33 {STUBBORN}"]
    result = run(box, podman, ["--no-capture"], *started, UNTIL_UP)
    assert podman.states() == {"polite": "Exited", "stubborn": "Exited"}
    assert (box.path / "asked").exists()
    assert "stopped, and not removed" in result.err
    podman.call("start stubborn")


def test_with_the_flag_they_are_removed_and_a_neighbour_stays(box, podman):
    podman.call(f"run -d --name neighbour {STUBBORN}")
    lines = [
        "podman network create net",
        f"podman run -d --name polite --network net -p 127.0.0.1:8080:80 {POLITE}",
        f"podman run -d --rm --name stubborn -v /scratch -v models:/models {STUBBORN}",
        "podman exec neighbour true",
        UNTIL_UP,
    ]
    run(box, podman, ["--containers"], *lines)
    assert podman.states() == {"neighbour": "Up"}
    assert podman.networks() == set()
    assert podman.call("volume ls --quiet") == "models"
    assert (box.path / "asked").exists()
    podman.call("exec neighbour true")


def test_a_neighbour_that_came_later_keeps_the_helpers_that_the_run_started(box, podman):
    podman.call("network create shared")
    script = box.script("job.sh", f"podman run --name attached --network shared {STUBBORN}")
    wrapper = box.start(["jobtrack", "run", "--containers", "--", script], OURS, user=podman.user)
    wait_until(lambda: podman.states() == {"attached": "Up"})
    podman.call(f"run -d --name neighbour --network shared {STUBBORN}")
    wrapper.send_signal(signal.SIGTERM)
    wrapper.wait()
    assert podman.states() == {"neighbour": "Up"}
    podman.call("exec neighbour true")
    podman.call(f"run --rm --network shared {STUBBORN.replace('3600', '0')}")
