"""Containers that run, under a real Docker with both Composes and two SDKs."""

import re
import signal
import sys

import pytest

from tests.host.support.box import stay
from tests.host.support.containers import POLITE, STUBBORN, UNTIL_UP
from tests.host.support.machine import call, unit_property, wait_until
from tests.support.engine import IMAGE
from tests.support.gpus import GIB, Gpus, build_library
from tests.support.live_run import LiveRun
from tests.support.sandbox import CHECKOUT, Workers, gitlab

OURS, THEIRS = gitlab(1, JOBTRACK_GRACE=5), gitlab(2, JOBTRACK_GRACE=5)
COMPOSES = ["docker compose", "docker-compose"]
PROJECT = f"""
    version: "3.8"
    services:
      db:
        image: {IMAGE}
        command: sleep 3600
        volumes: ["data:/data", "/scratch"]
      web:
        image: {IMAGE}
        command: sleep 3600
        depends_on: [db]
    volumes:
      data:
"""


def live_run(box, env, *lines):
    return LiveRun(box, env, lines, ["--containers"])


def test_a_cancelled_runs_containers_are_asked_then_killed_and_a_neighbour_stays(box, docker):
    docker.call(f"run -d --name neighbour {STUBBORN}")
    script = box.script(
        "job.sh",
        "docker network create net",
        f"docker run -d --name polite --network net {POLITE}",
        f"docker run -d --rm --name stubborn -v /scratch -v models:/models {STUBBORN}",
        f"docker run -d --name restarting --restart always {STUBBORN}",
        f"docker run -d --name paused {STUBBORN}; docker pause paused",
        "docker exec neighbour true",
        f"docker run --name attached {STUBBORN}",
    )
    with (box.path / "report").open("w") as report:
        wrapper = box.start(["jobtrack", "run", "--containers", "--", script], OURS, stderr=report)
    wait_until(lambda: docker.states().get("attached") == "running")
    wrapper.send_signal(signal.SIGTERM)

    assert wrapper.wait() == 128 + signal.SIGTERM
    assert (box.path / "report").read_text().endswith("Clean.\n")
    assert (box.path / "asked").exists()
    assert docker.states() == {"neighbour": "running"}
    assert docker.networks() == set()
    assert docker.call("volume ls --quiet") == "models"


def test_without_the_flag_attached_ones_are_stopped_and_a_detached_one_is_named(box, docker):
    lines = [f"docker run -d --name deployed {STUBBORN}", f"docker create --name started {STUBBORN}"]
    script = box.script("job.sh", *lines, "docker start -a started &", f"docker run --name attached {STUBBORN}")
    with (box.path / "report").open("w") as report:
        wrapper = box.start(["jobtrack", "run", "--", script], OURS, stderr=report)
    wait_until(lambda: list(docker.states().values()) == ["running"] * 3)
    wrapper.terminate()
    wrapper.wait()
    assert (box.path / "report").read_text().endswith("Clean, but for 1 container left running.\n")
    assert docker.states() == {"deployed": "running", "started": "exited", "attached": "exited"}


def test_what_an_exec_has_started_gets_a_signal_and_the_grace(box, docker):
    box.write("rank.sh", 'trap "sleep 1; touch /box/asked; exit" TERM; touch /box/up; sleep 3600 & wait')
    lines = [f"docker run -d --name ci -v $PWD:/box {STUBBORN}", "docker exec ci sh /box/rank.sh &", UNTIL_UP]
    result = box.jobtrack("run", "--containers", "--grace=10", "--", box.script("job.sh", *lines), env=OURS)
    assert result.err.endswith("Clean.\n"), result
    assert (box.path / "asked").exists()
    assert docker.states() == {}


def test_a_container_that_shares_the_hosts_processes_signals_none_of_them(box, docker):
    docker.call(f"run -d --name neighbour {POLITE}")
    wait_until((box.path / "up").exists)
    script = box.script(
        "job.sh", f"docker run -d --pid host {STUBBORN}", f"docker run -d --pid container:neighbour {STUBBORN}"
    )
    docker.call("exec -d neighbour sleep 4242")
    assert box.jobtrack("run", "--containers", "--", script, env=OURS).err.endswith("Clean.\n")
    assert docker.states() == {"neighbour": "running"}
    assert "sleep 4242" in docker.call("top neighbour")
    assert not (box.path / "asked").exists()


@pytest.mark.parametrize("compose", COMPOSES)
def test_a_compose_project_goes_with_its_network_and_keeps_its_named_volume(box, docker, compose):
    box.write("compose.yaml", PROJECT)
    live_run(box, OURS, f"{compose} -p ci up -d", f"{compose} -p ci run -d --name once web").abandon()
    assert list(docker.states().values()) == ["running"] * 3
    result = box.reap(env=OURS)
    assert result.code == 0, result
    assert docker.states() == {}
    assert docker.networks() == set()
    assert docker.call("volume ls --quiet") == "ci_data"


@pytest.mark.parametrize("compose", COMPOSES)
def test_a_project_that_a_live_run_reuses_is_not_restarted_and_waits_for_a_sweep(box, docker, compose):
    box.write("compose.yaml", PROJECT)
    first = live_run(box, OURS, f"{compose} -p ci up -d")
    before = docker.call("ps --quiet")
    second = live_run(box, THEIRS, f"{compose} -p ci up -d")
    first.abandon()
    assert box.reap(env=OURS).code == 0
    assert docker.call("ps --quiet") == before

    second.abandon()
    assert box.jobtrack("sweep", "--older-than=0", "--grace=0").code == 0
    assert docker.states() == {}
    assert docker.networks() == set()


@pytest.mark.parametrize("sdk", ["docker", "testcontainers"])
def test_the_manuals_example_for_an_sdk(box, docker, sdk):
    blocks = (CHECKOUT / "docs/containers.md").read_text().split("```")
    (example,) = [block for block in blocks if block.startswith("py\n") and re.search(f"(import|from) {sdk}", block)]
    program = box.write("example.py", example.removeprefix("py\n").replace("busybox", IMAGE))
    run = live_run(box, OURS, f"TESTCONTAINERS_RYUK_DISABLED=true {sys.executable} {program}")
    assert list(docker.states().values()) == ["running"]
    run.abandon()
    assert box.reap("--grace=0", env=OURS).code == 0
    assert docker.states() == {}


def test_who_names_the_container_of_a_gpu_holder_and_the_reap_confirms_the_memory(box, docker):
    gpus = Gpus(box, build_library(box.folder()))
    gpus.add_card()
    mounts = "-v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro -v $PWD:/box"
    holder = "/usr/bin/flock --no-fork /box/engine.lock sh -c 'touch /box/up; exec sleep 3600 </box/dev/nvidia0'"
    run = live_run(box, OURS, f"docker run -d --name vllm {mounts} {IMAGE} {holder}", UNTIL_UP)
    pid, container = docker.call("inspect --format '{{.State.Pid}} {{.Id}}' vllm").split()
    gpus.add_client(Workers(box.path), "engine", 70 * GIB, pid=pid)

    found = box.jobtrack("who", "--json").item(pid)
    assert found["container"] == container
    assert found["container_name"] == "vllm"
    assert found["ci"]["job"] == "1"
    assert "in container vllm" in box.jobtrack("who").out

    run.abandon()
    result = box.reap("--grace=0", env=OURS)
    assert result.code == 0, result
    assert result.item(container)["gpus"] == [{"gpu": "0", "memory": 70 * GIB}]
    assert result.outcomes("gpu") == {"0": "ended"}


def test_a_recorded_path_stays_while_a_neighbours_container_has_it_mounted(box, docker):
    live_run(box, OURS, "mkdir data", "jobtrack record-path data").abandon()
    docker.call(f"run -d --name neighbour -v $PWD/data:/data {STUBBORN}")
    assert box.reap(env=OURS).outcomes("path") == {str(box.path / "data"): "spared"}
    docker.call("rm -f neighbour")
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert not (box.path / "data").exists()


def test_a_container_stays_while_a_job_without_jobtrack_is_connected_to_its_port(box, docker):
    server = f"{IMAGE} busybox nc -ll -p 80 -e busybox cat"
    ports = {"db": 5432, "idle": 5433}
    ours = live_run(box, OURS, *(f"docker run -d --name {name} -p {port}:80 {server}" for name, port in ports.items()))
    talk = "exec 3<>/dev/tcp/127.0.0.1/5432", "echo ping >&3", "read answer <&3"
    client = box.start([box.script("client", *talk, stay("client"))], THEIRS)
    box.pid("client")
    ours.abandon()
    assert box.reap("--grace=0", env=OURS).code == 0
    assert docker.states() == {"db": "running"}

    client.kill()
    client.wait()
    assert box.jobtrack("sweep", "--older-than=0", "--grace=0").code == 0
    assert docker.states() == {}


def test_a_daemon_that_hangs_is_unknown_and_the_next_reap_goes_on(box, docker):
    live_run(box, OURS, f"docker run -d --name web {STUBBORN}").abandon()
    daemon = unit_property("docker", "MainPID")
    call("kill", "-STOP", daemon)
    try:
        assert box.reap("--deadline=20s", env=OURS).code == 3
    finally:
        call("kill", "-CONT", daemon)
    assert box.reap("--grace=0", env=OURS).code == 0
    assert docker.states() == {}
