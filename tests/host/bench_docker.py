"""A benchmark, which runs only when it is named: `scripts/test-host tests/host/bench_docker.py -s`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engine import IMAGE
from tests.support.live_run import LiveRun
from tests.support.sandbox import gitlab

ENDS_WHEN_ASKED = ["sh", "-c", "trap exit TERM; sleep 7200 & wait"]


def start_100(labels):
    import docker  # Only the emulated host has it.

    containers = docker.from_env(timeout=600).containers
    how = {"detach": True, "network_mode": "none", "labels": labels}
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: containers.run(IMAGE, ENDS_WHEN_ASKED, **how).id, range(100)))


def seconds_for(box, script):
    begin = time.monotonic()
    result = box.shell(script, env=gitlab(1), timeout=1800)
    assert result.code == 0, result
    return time.monotonic() - begin


@pytest.mark.timeout(3600)
def test_100_running_containers(box, docker):
    LiveRun(box, gitlab(1), ["echo -n $JOBTRACK_RUN >run"], ["--containers"]).abandon()
    start_100({"jobtrack.run": (box.path / "run").read_text()})
    ours = seconds_for(box, "jobtrack reap --grace=10s --deadline=30m")
    assert docker.states() == {}

    theirs = seconds_for(box, f"for id in {' '.join(start_100({}))}; do docker rm -f $id; done")
    print(f"\nreap: {ours:.0f} s. A docker rm -f for each: {theirs:.0f} s. {theirs / ours:.2f} times faster.")
