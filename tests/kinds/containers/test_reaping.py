"""What a reap does to containers and networks, through the API of a private podman."""

import re
import signal
import time
import xml.etree.ElementTree as ElementTree

import pytest

from tests.support.engine import IMAGE
from tests.support.sandbox import alive, gist, gitlab, squeezed, wait_until

OURS, THEIRS = gitlab(1), gitlab(2)


def create(name, flags="", program="docker"):
    return f"{program} create --name {name} {flags} {IMAGE} sleep 600"


def run(box, *lines, flags=("--containers",), env=OURS):
    result = box.jobtrack("run", *flags, "--", "bash", "-ec", "\n".join(lines), env=env)
    assert result.code == 0, result
    return result


def by_name(result, kind="container"):
    return {item["name"].split()[0]: item for item in result.items(kind)}


def outcomes(result, kind="container"):
    return {name: item["outcome"] for name, item in by_name(result, kind).items()}


def test_a_run_removes_what_it_created_and_leaves_a_neighbours(box, engine, live_run):
    engine.create("unlabelled"), engine.docker("network", "create", "site")
    live_run(THEIRS, create("theirs"), "docker network create their-net")
    result = run(
        box,
        "docker network create our-net",
        create("web", "--network our-net"),
        create("db", "--network site", program="docker container"),
        create("cache", program="podman"),
    )
    assert engine.names() == {"unlabelled", "theirs"}
    assert engine.networks() == {"site", "their-net"}
    assert gist(result.err) == "jobtrack ended 3 containers, and removed 1 network. Clean."


def test_with_the_variable_for_the_flag_anonymous_volumes_go_and_named_ones_and_images_stay(box, engine):
    lines = [create("db", "-v /scratch -v models:/models"), "docker volume create results", "podman commit -q db built"]
    run(box, *lines, flags=(), env=OURS | {"JOBTRACK_CONTAINERS": "1"})
    assert engine.names() == set()
    assert engine.volumes() == {"models", "results"}
    assert len(engine.docker("images", "--quiet").split()) == 2


@pytest.mark.parametrize(("flags", "labels"), [((), {"jobtrack.run"}), (("--no-capture",), set())])
def test_without_the_flag_a_label_removes_nothing_and_a_record_does(box, engine, flags, labels):
    network = "docker network create --label jobtrack.run=$JOBTRACK_RUN net"
    run(box, create("web"), network, f"jobtrack record-container $({create('recorded')})", flags=flags)
    assert box.reap(env=OURS).code == 0
    assert set(engine.labels("web")) == labels
    assert engine.names() == {"web"}
    assert engine.networks() == {"net"}


@pytest.mark.parametrize("asks", ["outer", "inner"])
def test_of_nested_runs_only_the_one_with_the_flag_has_containers_removed(box, engine, asks):
    flags = {asks: ["--containers"]}
    inner = f"jobtrack run {''.join(flags.get('inner', []))} -- {create('inner')}"
    run(box, create("outer"), inner, flags=flags.get("outer", []))
    assert engine.names() == ({"outer"} if asks == "inner" else set())


def test_a_program_that_uses_docker_py_adds_the_label_itself(box, engine):
    program = f"""
        import os, docker
        containers = docker.from_env().containers
        containers.create("{IMAGE}", "true", name="labelled", labels={{"jobtrack.run": os.environ["JOBTRACK_RUN"]}})
        containers.create("{IMAGE}", "true", name="missed")
    """
    run(box, f"python {box.write('sdk.py', program)}")
    assert engine.names() == {"missed"}


def test_a_nested_runs_containers_go_with_the_outer_run_too(box, engine, live_run):
    inner = f"jobtrack record-pid $$ -o inner; {create('inner')}"
    live_run(OURS, f"JOBTRACK_STATE_DIR=$PWD/other-state bash -ec '{inner}'").abandon()
    assert outcomes(box.reap(env=OURS)) == {"inner": "ended"}


def test_a_sweep_removes_what_a_killed_run_left(box, engine, live_run):
    live_run(OURS, create("web"), "docker network create net").abandon()
    result = box.jobtrack("sweep", "--older-than=0", "--json", env={"DOCKER_HOST": None, "CONTAINER_HOST": None})
    assert result.code == 0, result
    assert outcomes(result) == {"web": "ended"}
    assert outcomes(result, "network") == {"net": "ended"}
    assert by_name(result)["web"]["evidence"] == "labelled"
    assert engine.names() == set()
    assert box.journals() == []


def test_status_a_dry_run_and_junit_show_them(box, engine, live_run):
    live_run(OURS, create("web"), "docker network create net").abandon()
    short_id = engine.inspect("web")["Id"][:12]
    assert f"holds  container {short_id}  web ({IMAGE}:latest)" in squeezed(box.jobtrack("status", env=OURS).out)
    planned = box.reap("--dry-run", env=OURS)
    assert outcomes(planned) == {"web": "planned"}
    assert outcomes(planned, "network") == {"net": "planned"}
    assert engine.names() == {"web"}

    assert box.reap("--junit=leaks.xml", "--fail-on-leak", env=OURS).code == 1
    failed = [case.get("name") for case in ElementTree.parse(box.path / "leaks.xml").iterfind(".//testcase[failure]")]
    assert any(short_id in name for name in failed)
    assert any("network" in name for name in failed)
    assert engine.names() == engine.networks() == set()
    assert box.journals() == []


def test_a_container_that_is_recorded_in_any_form_goes(box, engine):
    _, by_id, by_short_id, as_printed = ids = [engine.create(name) for name in ("db", "a", "b", "c")]
    engine.create("db2")
    assert box.jobtrack("record-container", "db", by_id, by_short_id[:12], f"{as_printed}\r\n", env=OURS).code == 0
    result = box.reap(env=OURS)
    assert result.code == 0
    assert [result.item(whole)["evidence"] for whole in ids] == ["recorded"] * 4
    assert engine.names() == {"db2"}


def test_a_name_that_has_gone_to_another_container_is_left(box, engine):
    first = engine.create("db")
    box.jobtrack("record-container", "db", env=OURS)
    engine.docker("rm", "db"), engine.create("db")
    assert box.reap(env=OURS).outcomes("container") == {first: "gone"}
    assert engine.names() == {"db"}


def test_what_is_no_container_is_refused_and_the_rest_is_recorded(box, engine):
    engine.create("db")
    a_few_digits = engine.create("neighbour")[:5]
    refused = box.jobtrack("record-container", "no-such", "", "../images/x", "a;b", a_few_digits, "db", env=OURS)
    assert refused.code == 2
    assert refused.err.count("there is no container") == 2
    assert refused.err.count("is not the name or ID of a container") == 3
    assert outcomes(box.reap(env=OURS)) == {"db": "ended"}


def test_a_name_or_a_path_that_is_older_than_the_run_is_left(box, engine):
    engine.create("db"), box.folder("shared")
    by_id = engine.create("meant")
    in_two_seconds = time.time() + 2
    wait_until(lambda: time.time() > in_two_seconds)
    recording = [f"jobtrack record-container db new {by_id}", "jobtrack record-path shared/$UNSET own"]
    warnings = run(box, create("new"), "mkdir own", *recording).err
    assert re.findall(r"(\w+) is older than the run,", warnings) == ["db", "shared"]
    assert engine.names() == {"db"}
    assert (box.path / "shared").exists()
    assert not (box.path / "own").exists()


def test_a_spared_one_that_does_not_run_keeps_what_is_mounted_into_it(box, engine):
    lines = ["mkdir data", "jobtrack record-path data", create("kept", "-v $PWD/data:/data")]
    run(box, *lines, "jobtrack spare --container kept")
    assert (box.path / "data").exists()
    engine.docker("rm", "kept")
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert not (box.path / "data").exists()


def test_recording_does_not_take_a_live_runs_container(box, engine, live_run):
    live_run(THEIRS, create("theirs"))
    box.jobtrack("record-container", "theirs", env=OURS)
    result = box.reap(env=OURS)
    assert result.code == 0
    assert outcomes(result) == {"theirs": "not_ours"}
    assert engine.names() == {"theirs"}


def test_a_container_that_the_run_only_used_stays_and_what_a_spared_command_creates_gets_no_label(box, engine):
    engine.create("shared", "--network=none")
    uses = ["docker start shared || true", "docker exec shared true || true", "docker cp shared:/bin/sh copied"]
    run(box, *uses, f"jobtrack spare -- {create('kept')}")
    assert engine.names() == {"shared", "kept"}
    assert engine.labels("kept") == {}


def test_what_a_live_run_has_taken_over_waits_for_a_later_sweep(box, engine, live_run):
    takeovers = {
        "started": "docker start started || true",
        "recorded": "jobtrack record-container recorded",
        "joined": f"docker rm $(docker create --network container:joined {IMAGE} true)",
    }
    containers = [create(name, "--network=none") for name in takeovers]
    first = live_run(OURS, "docker network create net", *containers, create("web"))
    second = live_run(THEIRS, *takeovers.values(), f"docker rm $(docker create --network net {IMAGE} true)")
    first.abandon()
    result = box.reap(env=OURS)
    assert result.code == 0
    assert outcomes(result) == dict.fromkeys(takeovers, "spared") | {"web": "ended"}
    assert all("taken it over" in by_name(result)[name]["detail"] for name in takeovers)
    assert "taken it over" in by_name(result, "network")["net"]["detail"]
    assert engine.networks() == {"net"}

    second.abandon()
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert engine.names() == set()
    assert box.journals() == []


def test_a_network_stays_for_as_long_as_a_neighbour_is_connected(box, engine, live_run):
    ours = live_run(OURS, "docker network create net")
    engine.create("neighbour", "--network=net")
    ours.abandon()
    assert outcomes(box.reap(env=OURS), "network") == {"net": "spared"}
    assert engine.networks() == {"net"}

    engine.docker("rm", "neighbour")
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert engine.networks() == set()


def test_a_spared_container_stays_with_its_network(box, engine):
    lines = ["docker network create net", create("kept", "--network net"), create("web")]
    result = run(box, *lines, "jobtrack spare --container kept")
    assert "spared on request" in result.err
    assert box.reap(env=OURS).code == 0
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert engine.names() == {"kept"}
    assert engine.networks() == {"net"}


def test_a_container_from_an_image_that_the_run_committed_is_not_the_runs(box, engine, live_run):
    ours = live_run(OURS, create("builder"), "podman commit -q builder built")
    engine.docker("create", "--name=neighbour", "built", "true")
    ours.abandon()
    result = box.reap(env=OURS)
    assert result.code == 0
    assert engine.names() == {"neighbour"}


def test_a_label_that_may_come_from_the_image_is_no_proof(box, engine, live_run):
    ours = live_run(OURS, create("builder"))
    box.run(["podman", "commit", "builder", "built"])
    engine.docker("create", "--name=neighbour", "built", "true")
    ours.abandon()
    result = box.reap(env=OURS)
    assert result.code == 3
    assert outcomes(result) == {"builder": "ended", "neighbour": "unknown"}
    assert engine.names() == {"neighbour"}


@pytest.mark.parametrize("fault", ["down", "hangs"])
def test_an_engine_without_an_answer_is_unknown_and_the_rest_is_ended(box, engine, live_run, fault):
    ours = live_run(OURS, create("web"), "touch scratch", "jobtrack record-path scratch", "jobtrack defer -- touch ran")
    ours.abandon()
    engine.stop() if fault == "down" else engine.signal(signal.SIGSTOP)
    result = box.reap("--deadline=8s", env=OURS)
    assert result.code == 3
    (unknown,) = result.items(outcome="unknown")
    assert str(engine.socket) in unknown["detail"]
    assert not alive(ours.root)
    assert (box.path / "ran").exists()
    assert not (box.path / "scratch").exists()

    engine.start() if fault == "down" else engine.signal(signal.SIGCONT)
    assert outcomes(box.reap(env=OURS)) == {"web": "ended"}
    assert box.journals() == []


def test_an_engine_that_is_gone_for_good_can_be_given_up(box, engine, live_run):
    live_run(OURS, create("web")).abandon()
    engine.stop()
    (unknown,) = box.reap(env=OURS).items("engine", "unknown")
    assert f"jobtrack spare --container {unknown['id']}" in unknown["detail"]
    assert box.jobtrack("spare", "--container", unknown["id"]).code == 0
    assert box.reap(env=OURS).code == 0


def test_a_container_is_recorded_also_while_the_engine_is_down(box, engine):
    whole = engine.create("db")
    engine.stop()
    recorded = box.jobtrack("record-container", whole, env=OURS)
    assert recorded.code == 0
    assert "unchecked" in recorded.err
    assert box.reap(env=OURS).code == 3
    engine.start()
    assert box.reap(env=OURS).outcomes("container") == {whole: "ended"}


def test_two_reaps_at_once_both_end_clean(box, engine, live_run):
    live_run(OURS, *(create(f"c{number}") for number in range(5))).abandon()
    reaps = [box.start(["jobtrack", "reap"], OURS) for _ in range(2)]
    assert [reap.wait() for reap in reaps] == [0, 0]
    assert engine.names() == set()


def test_a_container_of_another_host_is_unknown(box, engine):
    box.jobtrack("record-container", engine.create("db"), env=OURS)
    box.rewrite_journals(lambda record: record.get("place", {}).update(host="gpu07", boot="another", machine=1))
    result = box.reap(env=OURS)
    assert result.code == 3
    assert "gpu07" in result.items("container", "unknown")[0]["detail"]
    assert engine.names() == {"db"}


def test_doctor_asks_the_engine_only_where_runs_follow_it(box, engine):
    def check(**env):
        (found,) = [
            one for one in box.jobtrack("doctor", "--json", env=env).json["checks"] if one["name"] == "containers"
        ]
        return found["status"]

    assert check(JOBTRACK_CONTAINERS="1") == "ok"
    engine.stop()
    assert check() == "ok"
    assert check(JOBTRACK_CONTAINERS="1") == "fail"
