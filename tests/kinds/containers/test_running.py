"""Containers that run, under root's private podman. tests/host has Docker and rootless podman."""

import time

import pytest

from jobtrack.kinds.containers.client import ENDING_EXECS
from tests.support.engine import IMAGE
from tests.support.gpus import GIB
from tests.support.live_run import LiveRun
from tests.support.runner import GitLabJob
from tests.support.sandbox import Workers, gitlab, over, wait_until

pytestmark = pytest.mark.root
OURS, THEIRS = gitlab(1, JOBTRACK_GRACE=1), gitlab(2)
# A container's first process ignores SIGTERM unless it handles it.
STUBBORN = f"--network=none {IMAGE} sleep 600"
ENDS_WHEN_ASKED = 'trap "touch /box/asked; exit" TERM; touch /box/up; sleep 600 & wait'
POLITE = f"--network=none -v $PWD:/box {IMAGE} sh -c '{ENDS_WHEN_ASKED}'"
NAMED_WEB = f"--name web {STUBBORN}"
UNTIL_UP = "until [ -e up ]; do sleep 0.01; done"


@pytest.fixture(scope="module")
def trials():
    """One is enough to know what this machine can do."""
    return []


@pytest.fixture(autouse=True)
def able_to_run(box, engine, trials):
    if not trials:
        trials.append(box.run(["docker", "run", "--rm", "--network=none", IMAGE, "true"]))
    if trials[0].code != 0:
        pytest.skip(f"no container can run on this machine: {trials[0].err}")


def run(box, engine, flags, *lines):
    result = box.jobtrack("run", *flags, "--", "bash", "-ec", "\n".join(lines), via=engine.local, env=OURS)
    assert result.code == 0, result
    assert result.err.endswith("Clean.\n"), result
    return result


@pytest.mark.parametrize("program", ["docker", "podman"])
def test_they_are_asked_then_killed_and_removed(box, engine, program):
    box.shell(f"docker run -d --name neighbour {STUBBORN}")
    started = [f"{program} run -d {POLITE}", f"{program} run -d --rm {STUBBORN}", f"{program} exec neighbour true"]
    run(box, engine, ["--containers"], *started, UNTIL_UP)
    assert (box.path / "asked").exists()
    assert engine.names() == {"neighbour"}
    assert engine.running() == {"neighbour"}


def test_without_a_label_podmans_are_stopped_through_podman_and_not_removed(box, engine):
    started = [f"podman run -d --name polite {POLITE}", f"podman run -d --name stubborn {STUBBORN}"]
    result = run(box, engine, ["--no-capture"], *started, UNTIL_UP)
    assert (box.path / "asked").exists()
    assert engine.names("--all", "--filter=status=exited") == {"polite", "stubborn"}
    assert "stopped, and not removed" in result.err


@pytest.mark.parametrize("flags", [[], ["--containers"]])
def test_a_neighbours_container_that_the_run_has_restarted_stays_though_it_has_the_mark(box, engine, flags):
    box.shell(f"docker run -d --name neighbour {STUBBORN}")
    next_second = int(time.time()) + 1.1  # An engine gives a container's age in whole seconds.
    wait_until(lambda: time.time() > next_second)
    assert "has only started it" in run(box, engine, flags, "podman restart --time=0 neighbour").err
    assert engine.running() == {"neighbour"}


def test_a_spared_one_keeps_its_processes_and_so_does_a_neighbours_that_the_run_left_a_command_in(box, engine):
    box.shell(f"docker run -d --name neighbour {STUBBORN}")
    spared = [f"podman run -d --name kept {STUBBORN}", "jobtrack spare --container kept"]
    run(box, engine, [], *spared, "podman exec -d neighbour sleep 601")
    box.jobtrack("sweep", "--older-than=0", via=engine.local)
    assert engine.running() == {"kept", "neighbour"}
    engine.docker("exec", "kept", "true")


def test_a_dry_run_says_that_the_processes_go_with_their_container(box, engine):
    LiveRun(box, OURS | {"JOBTRACK_NO_CAPTURE": 1}, [f"podman run -d {NAMED_WEB}"], via=engine.local).abandon()
    result = box.reap("--dry-run", via=engine.local, env=OURS)
    assert result.code == 0
    assert [item["detail"] for item in result.items("container")] == ["is running; only to be stopped"]
    assert any(item["detail"].startswith("goes with container") for item in result.items("process"))
    assert engine.running() == {"web"}


@pytest.mark.parametrize(("is_freed", "code"), [(True, 0), (False, 1)])
def test_the_gpu_memory_of_a_container_is_named_and_confirmed(box, engine, gpus, live_run, is_freed, code):
    gpus.add_card()
    holder = "/usr/bin/flock --no-fork engine.lock sh -c 'exec <dev/nvidia0; touch up; exec sleep 600'"
    mounts = "-v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro -v $PWD:$PWD -w $PWD"
    ours = live_run(OURS, f"docker run -d --name vllm --network=none {mounts} {IMAGE} {holder}", UNTIL_UP)
    container, pid = engine.inspect("vllm")["Id"], engine.inspect("vllm")["State"]["Pid"]
    if is_freed:
        gpus.add_client(Workers(box.path), "engine", 70 * GIB, pid=pid)
    else:
        gpus.add_client(box.start_run("plain_child", how="none"), "plain_child", 70 * GIB, pid=pid)
    # This engine makes no cgroups.
    in_cgroup = over(box, f"/proc/{pid}/cgroup", f"0::/system.slice/docker-{container}.scope\n")

    found = box.jobtrack("who", "--json", via=in_cgroup).item(pid)
    assert (found["container"], found["container_name"]) == (container, "vllm")
    assert found["ci"]["job"] == "1"

    ours.abandon()
    result = box.reap("--grace=0", "--deadline=8s", via=in_cgroup, env=OURS)
    assert result.code == code, result
    assert result.item(container)["gpus"] == [{"gpu": "0", "memory": 70 * GIB}]
    assert result.outcomes("gpu") == {"0": "ended" if is_freed else "remains"}


@pytest.mark.parametrize("program", ["docker", "podman"])
def test_it_stays_while_a_job_without_jobtrack_is_connected_to_its_port(box, engine, program):
    server = f"{IMAGE} busybox nc -ll -p 80 -e busybox cat"
    started = [f"{program} run -d --name {name} -p {port}:80 {server}" for name, port in (("db", 5432), ("idle", 5433))]
    assert box.run([*engine.local, "ip", "link", "set", "lo", "up"]).code == 0
    ours = LiveRun(box, OURS, started, ["--containers"], engine.local)
    client = GitLabJob(box, 2, via=engine.local)
    wait_until(lambda: box.run([*engine.local, "bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/5432"]).code == 0)
    client.begin_step("exec 3<>/dev/tcp/127.0.0.1/5432")
    ours.abandon()

    assert "is connected to it" in box.jobtrack("reap", via=engine.local, env=OURS).out
    assert engine.names() == engine.running() == {"db"}

    client.end_step()
    assert box.jobtrack("sweep", "--older-than=0", via=engine.local).code == 0
    assert engine.names() == set()


def until_running(name):
    return f"until docker ps | grep -qw {name}; do sleep 0.05; done"


@pytest.mark.parametrize("program", ["docker", "podman"])
def test_by_default_an_attached_one_is_stopped_and_a_detached_one_is_named(box, engine, program):
    lines = [f"{program} run -d --name deployed {STUBBORN}", f"podman run --name done --network=none {IMAGE} true"]
    lines += [f"{program} run --name attached {STUBBORN} &", until_running("attached")]
    # This engine has no events, so its service never tells a client that a container without --rm has ended.
    lines += [f"{program} create --name started {STUBBORN}"]
    if program == "podman":
        lines += ["podman start -a started &", until_running("started")]
    ran = box.jobtrack("run", "--", "bash", "-ec", "\n".join(lines), via=engine.local, env=OURS)
    reaped = box.jobtrack("reap", via=engine.local, env=OURS)
    for report in (ran.err, reaped.out):
        assert "deployed" in report.partition("\n")[2]
        assert " done " not in report
        assert report.endswith("Clean, but for 1 container left running.\n"), report
    for _ in range(2):
        again = box.jobtrack("reap", via=engine.local, env=OURS | {"JOBTRACK_OUTPUT_DIR": None})
        assert again.code == 0, again
    assert engine.running() == {"deployed"}
    assert engine.names() == {"deployed", "done", "attached", "started"}


@pytest.mark.parametrize(("then", "running"), [("kill -KILL $!", set()), ("jobtrack spare --pid $!", {"web"})])
def test_an_attached_one_shares_the_fate_of_its_client(box, engine, then, running):
    script = f"docker run {NAMED_WEB} >/dev/null 2>&1 & {until_running('web')}; {then}"
    box.jobtrack("run", "--", "bash", "-ec", script, env=OURS)
    assert engine.running() == running


# An exec's output is closed when its first process exits, and sh would die of writing "Terminated" there.
RANK = """exec 2>/dev/null
trap "sleep 0.3; touch /box/released-$1; exit" TERM; touch /box/up-$1; while :; do sleep 0.1; done"""


@pytest.mark.parametrize("program", ["docker", "podman"])
def test_what_an_exec_has_started_gets_a_signal_and_the_grace(box, engine, program):
    box.write("rank.sh", RANK)
    lines = [f"{program} run -d --name ci -v $PWD:/box {STUBBORN}", "docker exec -d ci sh /box/rank.sh direct"]
    lines += ["docker exec ci sh -c 'sh /box/rank.sh below; true' &"]
    lines += ["docker exec ci sh -c 'sh /box/rank.sh orphan >/dev/null 2>&1 &'"]
    run(box, engine, ["--containers", "--grace=3"], *lines, "until [ $(ls | grep -c up-) = 3 ]; do sleep 0.05; done")
    assert {path.name for path in box.path.glob("released-*")} == {
        f"released-{one}" for one in ("direct", "below", "orphan")
    }
    assert engine.names() == set()


def test_a_container_that_shares_the_hosts_processes_signals_none_of_them(box, engine):
    box.write("rank.sh", RANK)
    box.shell(f"docker run -d --name host -v $PWD:/box {STUBBORN}; docker exec -d host sh /box/rank.sh theirs")
    wait_until((box.path / "up-theirs").exists)
    # The test's engine has no cgroups, and so cannot share a PID namespace. This enters only that of the container.
    inside = ["nsenter", f"--target={engine.inspect('host')['State']['Pid']}", "--pid", "unshare", "--mount-proc"]
    assert box.run([*inside, "sh", "-c", ENDING_EXECS]).code == 1
    assert not (box.path / "released-theirs").exists()


def test_an_ended_exec_in_a_container_that_stays_is_unknown(box, engine):
    box.write("rank.sh", RANK)
    box.shell(f"docker run -d --name shared -v $PWD:/box {STUBBORN}")
    script = "docker exec shared sh /box/rank.sh a & until [ -e up-a ]; do sleep 0.01; done"
    assert "To look: docker top shared" in box.jobtrack("run", "--", "bash", "-c", script, env=OURS).err
    assert box.jobtrack("status").out.endswith("Not known to be clean.\n")
    assert box.reap(env=OURS).code == 3
    assert engine.running() == {"shared"}
    assert box.journals() == []


def test_an_ended_client_that_went_around_the_stand_in_is_unknown_with_the_step_that_ends_it(box, engine):
    script = f"{box.path}/clients/docker run {NAMED_WEB} & {until_running('web')}"
    report = box.jobtrack("run", "--containers", "--", "bash", "-c", script, env=OURS).err
    assert "To end it: docker stop web\n" in report
    assert report.endswith("Not known to be clean.\n")
