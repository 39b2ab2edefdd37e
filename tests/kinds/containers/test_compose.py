"""Compose gets the label through one more file, and otherwise does what it would have done."""

import pytest

from tests.support.engine import IMAGE, INSTALL, has_compose
from tests.support.missing import cannot_run
from tests.support.sandbox import gitlab

OURS, THEIRS = gitlab(1), gitlab(2)
PROJECT = f"""
    version: "3.8"
    services:
      db:
        image: {IMAGE}
        command: sleep 600
        labels: [team=a]
        volumes: ["data:/data"]
      web:
        image: {IMAGE}
        command: sleep 600
        networks: [default, back]
    networks:
      back:
    volumes:
      data:
"""
ONLY_DB = f'version: "3.8"\nservices:\n  db:\n    image: {IMAGE}\n    command: sleep 600\n'
ONE_MORE = f'version: "3.8"\nservices:\n  extra:\n    image: {IMAGE}\n    command: sleep 600\n'
UP = "-p ci up --no-start"


def installed(box, spelling):
    if not has_compose(box, spelling):
        cannot_run(f"{spelling} is missing: {INSTALL}")
    box.write("compose.yaml", PROJECT)
    return spelling


# Compose 1 attaches to what it creates, and only root's private engine can prepare a container for that.
@pytest.fixture(params=["docker compose", pytest.param("docker-compose", marks=pytest.mark.root)])
def compose(request, box, engine):
    return installed(box, request.param)


@pytest.fixture
def compose_2(box, engine):
    return installed(box, "docker compose")


def services(engine):
    return {engine.labels(name)["com.docker.compose.service"]: name for name in engine.names()}


def test_a_project_is_labelled_and_removed_with_its_networks(box, engine, compose, live_run):
    run = live_run(OURS, f"{compose} {UP}")
    assert engine.labels(services(engine)["db"])["team"] == "a"
    assert engine.networks() == {"ci_default", "ci_back"}
    run.abandon()
    assert box.reap(env=OURS).code == 0
    assert engine.names() == set()
    assert engine.networks() == set()
    assert engine.volumes() == {"ci_data"}


def test_what_existed_before_is_reused_and_stays(box, engine, compose):
    assert box.shell(f"{compose} {UP} db").code == 0
    before = engine.docker("ps", "--all", "--quiet")
    result = box.shell(f"jobtrack run --containers -- {compose} {UP}")
    assert result.code == 0, result
    assert engine.docker("ps", "--all", "--quiet") == before
    assert "ci_default" in engine.networks()


def test_a_project_that_a_live_run_has_taken_over_waits_for_a_sweep(box, engine, compose_2, live_run):
    first = live_run(OURS, f"{compose_2} {UP}")
    before = engine.docker("ps", "--all", "--quiet")
    second = live_run(THEIRS, f"{compose_2} {UP}")
    first.abandon()
    assert set(box.reap(env=OURS).outcomes("container").values()) == {"spared"}
    assert engine.docker("ps", "--all", "--quiet") == before

    second.abandon()
    assert box.jobtrack("sweep", "--older-than=0").code == 0
    assert engine.names() == set()
    assert engine.networks() == set()


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({"compose.override.yaml": ONE_MORE, "sub/empty": ""}, "cd sub; {compose}"),
        ({"more one.yaml": ONE_MORE}, "{compose} -f compose.yaml --file='more one.yaml'"),
        ({"more.yaml": ONE_MORE}, "COMPOSE_FILE=compose.yaml:more.yaml {compose}"),
        ({"more.yaml": ONE_MORE, ".env": b'\xef\xbb\xbfCOMPOSE_FILE="compose.yaml:more.yaml"\r\n'}, "{compose}"),
        ({"compose.override.yaml": ONE_MORE + "    profiles: [gpu]\n"}, "{compose} --profile gpu"),
    ],
    ids=["override from below", "flags", "variable", "env file", "profile"],
)
def test_every_file_that_compose_reads_still_counts(box, engine, compose_2, live_run, files, line):
    box.write("compose.yaml", ONLY_DB)
    for name, text in files.items():
        box.write(name, text)
    live_run(OURS, f"({line.format(compose=compose_2)} {UP})").abandon()
    assert set(services(engine)) == {"db", "extra"}
    assert box.reap(env=OURS).code == 0
    assert engine.names() == set()


def test_an_external_network_stays(box, engine, compose_2):
    engine.docker("network", "create", "site")
    box.write("compose.override.yaml", "networks:\n  back:\n    external: true\n    name: site\n")
    assert box.shell(f"jobtrack run --containers -- {compose_2} {UP}").code == 0
    assert engine.names() == set()
    assert engine.networks() == {"site"}


def test_a_file_on_standard_input_works_unlabelled_and_the_report_says_so(box, engine, compose_2):
    result = box.shell(f"jobtrack run --containers -- {compose_2} -f - {UP} <compose.yaml")
    assert result.code == 0, result
    assert set(services(engine)) == {"db", "web"}
    assert "not labelled" in result.err
    assert result.err.endswith("Not known to be clean.\n")
    assert "its containers may live on" in box.jobtrack("reap").out


def test_the_env_file_still_counts_when_it_names_a_file_in_another_directory(box, engine, compose_2):
    box.write("sub/a.yml", ONE_MORE.replace("sleep 600", "sleep ${SECONDS_TO_SLEEP}"))
    box.write(".env", "COMPOSE_FILE=sub/a.yml\nSECONDS_TO_SLEEP=600\n")
    result = box.shell(f"jobtrack run --containers -- {compose_2} {UP}")
    assert "(labelled by this run)" in result.err
    assert engine.names() == set()


def test_a_mistake_in_the_file_fails_as_it_would_have(box, engine, compose_2):
    box.write("compose.yaml", "services:\n  db:\n    imaeg: x\n")
    plain = box.shell(f"{compose_2} {UP}")
    followed = box.shell(f"jobtrack run --containers -- {compose_2} {UP}")
    assert followed.code == plain.code != 0
    assert plain.err in followed.err


def test_the_runs_own_down_still_works(box, engine, compose_2):
    result = box.shell(
        f"jobtrack run --containers -- sh -ec '{compose_2} {UP}; {compose_2} {UP}; {compose_2} -p ci down'"
    )
    assert result.code == 0, result
    assert "Recreate" not in result.err
    assert "(labelled by this run)" not in result.err
    assert engine.names() == set()
