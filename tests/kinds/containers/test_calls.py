"""Command lines of docker, podman and Compose."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtrack.kinds.containers import calls
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.calls import EngineCall


@pytest.mark.parametrize(
    ("line", "labelled"),
    [
        ("docker run -d nginx", "docker run L -d nginx"),
        ("docker container create nginx run", "docker container create L nginx run"),
        ("docker --context run -D run nginx", "docker --context run -D run L nginx"),
        (
            "docker -Hunix:///a --tls --log-level=info run nginx",
            "docker -Hunix:///a --tls --log-level=info run L nginx",
        ),
        ("podman --root /a --remote network create net", "podman --root /a --remote network create L net"),
        ("docker compose -f run -p up run web", "docker compose -f run -p up run L web"),
        ("docker-compose --verbose up", "docker-compose --verbose up L"),
    ],
)
def test_the_label_goes_right_after_the_command(line, labelled):
    call = EngineCall(line.split())
    assert call.creates
    assert call.with_arguments_first(["L"]) == labelled.split()


@pytest.mark.parametrize(
    "line", ["docker", "docker -H", "docker ps run", "docker volume create a", "docker help run", "docker compose down"]
)
def test_other_calls_create_nothing(line):
    assert not EngineCall(line.split()).creates


@pytest.mark.parametrize(
    ("line", "used"),
    [
        ("docker exec -it -e A=b --user root db psql other", ["db"]),
        ("docker exec -itu root db psql", ["db"]),
        ("docker restart -t 5 db web", ["db", "web"]),
        ("podman container start --attach db", ["db"]),
        ("docker run --network container:db --pid=container:web image", ["db", "web"]),
        ("docker logs db", []),
    ],
)
def test_the_containers_that_a_call_uses(line, used):
    assert EngineCall(line.split()).containers_used() == used


@pytest.mark.parametrize(
    ("line", "used"),
    [
        ("docker run --network a --net=b --name c image", ["a", "b"]),
        ("docker run --network container:db image", []),
        ("docker network create --opt=mtu=1400 a", ["a"]),
        ("podman network connect a db", ["a", "db"]),
        ("docker network rm a", []),
    ],
)
def test_the_networks_that_a_call_may_use(line, used):
    assert EngineCall(line.split()).networks_used() == used


words = st.one_of(st.sampled_from(["run", "exec", "compose", "container", "network", "-", "--", "-H", "-e"]), st.text())


@given(st.sampled_from([calls.DOCKER, calls.PODMAN, calls.COMPOSE]), st.lists(words, max_size=6))
def test_no_word_is_ever_lost_or_moved(program, rest):
    call = EngineCall([program, *rest])
    assert call.with_arguments_first([]) == [program, *rest]
    assert set(call.containers_used()) <= set(rest)


def test_an_address_survives_being_stored():
    stored = Address("podman", [("--root", "/a=b c")], {"HOME": "/home/x\ny"})
    assert Address.from_text(stored.to_text()) == stored


@pytest.mark.parametrize(
    ("line", "is_attached"),
    [
        ("docker run --rm -it --gpus all -e A=-d image python train.py -d --detach", True),
        ("docker container run --name=a --detach-keys x --device /dev/kfd image", True),
        ("podman start -ai db", True),
        ("docker run -itd image", False),
        ("docker run --name a -v /a:/a --detach=true image", False),
        ("podman run --a-switch-of-a-later-release -d image", False),
        ("docker start db", False),
        ("docker create image", False),
        ("docker compose run web", False),
    ],
)
def test_whether_the_client_stays_attached(line, is_attached):
    assert EngineCall(line.split()).stays_attached is is_attached
